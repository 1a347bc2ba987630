// Elements and numbers. All text enters the page through `element`, and so is never read as HTML.

const LOGGED = "logged";
const NONE = "–";

/** What the reader has chosen. It outlasts every refresh. The metric and "Against" are in the address. */
const chosen = { grouping: null, measure: "mean_s", policy: null, cell: null, allAlerts: false };

/** `element("p.soft", {title: "…"}, "text", child)`. Children that are null or false are left out. */
function element(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made[name] = value;
    else if (name === "style") Object.entries(value).forEach(([key, each]) => made.style.setProperty(key, each));
    else if (value != null) made.setAttribute(name, value);
  }
  made.append(...present(children));
  return made;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const byId = (id) => document.getElementById(id);
const own = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const empty = (text) => element("p.empty", text);
const head = (title, note, ...controls) =>
  element("div.head", element("h2", title), controls, note && element("p.soft", note));

/** Replace a part of the page, and keep the reader's place in it: focus, scrolling, and what is unfolded. */
function fill(id, ...children) {
  const part = byId(id);
  const keyed = (key) => part.querySelector(`[data-key="${CSS.escape(key)}"]`);
  const focused = part.contains(document.activeElement) ? document.activeElement.dataset.key : null;
  const scrolled = [...part.querySelectorAll(".scroll")].map((each) => [
    each.dataset.key,
    each.scrollLeft,
    each.scrollTop,
  ]);
  const unfolded = part.querySelector("details[open]");
  part.replaceChildren(...present(children));
  if (unfolded) part.querySelector("details")?.setAttribute("open", "");
  for (const [key, ...place] of scrolled) keyed(key)?.scrollTo(...place);
  if (focused) focusOn(keyed(focused) ?? part);
}

function focusOn(target) {
  if (!target.dataset.key) target.tabIndex = -1;
  target.focus({ preventScroll: true });
}

function goTo(id) {
  byId(id).scrollIntoView();
  focusOn(byId(id));
}

/** The address ends in #METRIC, or #METRIC?against=POLICY. */
function link() {
  const [metric, query] = location.hash.slice(1).split("?");
  const named = new URLSearchParams(`metric=${metric}&${query ?? ""}`);
  return { metric: named.get("metric"), against: named.get("against") ?? LOGGED };
}

function setLink(metric, against) {
  location.hash = encodeURIComponent(metric) + (against === LOGGED ? "" : `?${new URLSearchParams({ against })}`);
}

function choose(choices) {
  Object.assign(chosen, choices);
  draw();
}

/** `options` are pairs of a value and its label. */
function tabs(label, options, current, pick) {
  const button = ([value, text]) =>
    element("button", { "data-key": value, "aria-pressed": value === current, onclick: () => pick(value) }, text);
  return element("div.tabs", { role: "group", "aria-label": label }, options.map(button));
}

function menu(label, options, current, pick) {
  const option = ([value, text]) => element("option", { value, selected: value === current ? "" : null }, text);
  const attributes = { "data-key": label, "aria-label": label, onchange: (event) => pick(event.target.value) };
  return element("label", label, element("select", attributes, options.map(option)));
}

/** `name` is its own within a part of the page. The arrow keys scroll it. */
const scroller = (name, content) =>
  element("div.scroll", { role: "region", "aria-label": name, "data-key": `scroll ${name}`, tabindex: 0 }, content);

function table(name, headings, rows) {
  const row = ([heading, ...cells]) =>
    element(
      "tr",
      element("th", { scope: "row" }, element("bdi", heading)),
      cells.map((cell) => element("td", cell)),
    );
  const top = element(
    "thead",
    element(
      "tr",
      headings.map((heading) => element("th", heading)),
    ),
  );
  return scroller(name, element("table", top, element("tbody", rows.map(row))));
}

const palette = () => colour("series").split(" ");

/** Where there are more policies than colours, those that lead get them, and the rest are grey. */
function colouredPolicies(view, metric) {
  const leaders = metric?.ranking.slice(0, palette().length) ?? [];
  const names = Object.keys(view.policies);
  return names.length > palette().length ? names.filter((name) => leaders.includes(name)) : names;
}

const policyColour = (view, policy) => palette()[view.coloured.indexOf(policy)] ?? colour("soft");

function format(options) {
  const numbers = new Intl.NumberFormat("en-US", options);
  return (value) => (value == null ? NONE : value === 0 ? "0" : numbers.format(value).replace("-", "−"));
}

const number = format({ minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const shareTo = (places) =>
  format({ style: "percent", minimumFractionDigits: places, maximumFractionDigits: places, signDisplay: "exceptZero" });
const share = (value) => (value === 0 ? "0.0%" : shareTo(Math.abs(value) < 0.0995 ? 1 : 0)(value));
/** A difference as a share of the value that it is measured from. Some values are rounded to six places. */
const relative = (difference, from) => (difference == null || !(from >= 2e-6) ? null : Math.max(difference / from, -1));
const liftText = (difference, from) =>
  relative(difference, from) == null ? share(difference).replace("%", " points") : share(relative(difference, from));
const whole = format({ maximumFractionDigits: 0 });
const compact = format({ notation: "compact" });
const percent = (share) => (share == null ? NONE : `${format({ maximumSignificantDigits: 3 })(100 * share)}%`);
const level = format({ style: "percent", maximumSignificantDigits: 10 });
/** No difference can be over 1, so that is no bound. */
const liftInterval = (found, from) =>
  found.upper === 1 ? `${liftText(found.lower, from)} or more` : interval(found, (each) => liftText(each, from));
const interval = (found, form) => (found.lower == null ? NONE : `${form(found.lower)} to ${form(found.upper)}`);
/** Down, as in the reason that an estimate gives. */
const effective = (ess) => whole(ess && Math.floor(ess));
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const moment = (time, withSeconds) =>
  `${new Date(time)
    .toISOString()
    .slice(0, withSeconds ? 19 : 16)
    .replace("T", " ")} UTC`;

function duration(seconds) {
  if (seconds == null) return NONE;
  const [size, unit] = seconds < 90 ? [1, "s"] : seconds < 5400 ? [60, "min"] : [3600, "h"];
  const amount = seconds / size;
  return `${amount < 9.95 ? +amount.toFixed(1) : whole(amount)} ${unit}`;
}
