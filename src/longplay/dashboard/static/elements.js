// This script makes elements, and writes plain numbers.
// All text enters the page through `element`, and so is never read as HTML.

const LOGGED = "logged";
const NONE = "–";

/** This holds what the reader has chosen, and outlasts every refresh. The metric and "Against" are in the address. */
const chosen = { grouping: null, measure: "mean_s", policy: null, reliant: null, cell: null, allAlerts: false };

/** Makes an element, as in `element("p.soft", {title: "…"}, "text", child)`. Null and false are left out. */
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

/** Flattens nested lists, and leaves out null, undefined and false. */
const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const byId = (id) => document.getElementById(id);
/** Looks up a key that comes from the data, which may be a name such as "constructor". */
const own = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
/** Returns a sentence of our own, with each command that it names in backticks set as code. */
const prose = (text) =>
  text.split(/`(longplay [^`]*)`/).map((part, index) => (index % 2 ? element("code", part) : part));
const empty = (text) => element("p.empty", text);
const head = (title, note, ...controls) =>
  element("div.head", element("h2", title), controls, note && element("p.soft", prose(note)));

/** Replaces a part of the page, and keeps the reader's place in it: focus, scrolling, and what is unfolded. */
function fill(id, ...children) {
  const part = byId(id);
  const keyed = (key) => part.querySelector(`[data-key="${CSS.escape(key)}"]`);
  const focused = part.contains(document.activeElement) ? document.activeElement.dataset.key : null;
  const scrolled = [...part.querySelectorAll(".scroll")].map((each) => ({
    key: each.dataset.key,
    left: each.scrollLeft,
    top: each.scrollTop,
  }));
  const unfolded = part.querySelector("details[open]");
  part.replaceChildren(...present(children));
  if (unfolded) part.querySelector("details")?.setAttribute("open", "");
  for (const { key, left, top } of scrolled) keyed(key)?.scrollTo(left, top);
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

/** Returns what the address names. It ends in #METRIC, or #METRIC?against=POLICY. */
function link() {
  const [metric, query] = location.hash.slice(1).split("?");
  const named = new URLSearchParams(`metric=${metric}&${query ?? ""}`);
  return { metric: named.get("metric"), against: named.get("against") };
}

function setLink(view, metric, against) {
  const query = against === referenceOf(view) ? "" : `?${new URLSearchParams({ against })}`;
  location.hash = encodeURIComponent(metric) + query;
}

function choose(choices) {
  Object.assign(chosen, choices);
  draw();
}

/** Returns a row of buttons, of which one is pressed. `options` are pairs of a value and its label. */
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

/** Returns a region that the arrow keys scroll. No other in the same part of the page may have its `name`. */
const scroller = (name, content) =>
  element("div.scroll", { role: "region", "aria-label": name, "data-key": `scroll ${name}`, tabindex: 0 }, content);

/** Returns a table. On a phone each row is stacked under its name, and each cell shows its `data-label`. */
function table(name, headings, rows) {
  const row = ([heading, ...cells]) =>
    element(
      "tr",
      element("th", { scope: "row" }, element("bdi", heading)),
      cells.map((cell, column) => element("td", { "data-label": headings[column + 1] }, cell)),
    );
  const top = headings.map((heading) => element("th", heading));
  const parts = [element("thead", element("tr", top)), element("tbody", rows.map(row))];
  return scroller(name, element("table.figures", { "aria-label": name }, parts));
}

const palette = () => colour("series").split(" ");

/** Returns the policies that get a colour. If colours are too few, the goal's baseline and the leaders get them. */
function colouredPolicies(view, metric) {
  const names = Object.keys(view.policies);
  if (names.length <= palette().length) return names;
  const wanted = new Set([referenceOf(view), ...ranking(view, metric)]);
  const leaders = [...wanted].filter((name) => names.includes(name)).slice(0, palette().length);
  return names.filter((name) => leaders.includes(name));
}

const policyColour = (view, policy) => palette()[view.coloured.indexOf(policy)] ?? colour("soft");

/** Returns a function that writes a number by these options of `Intl.NumberFormat`. */
function format(options) {
  const numbers = new Intl.NumberFormat("en-US", options);
  return (value) => {
    if (value == null) return NONE;
    return value === 0 ? "0" : numbers.format(value).replace("-", "−");
  };
}

const number = format({ minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const whole = format({ maximumFractionDigits: 0 });
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function moment(time, withSeconds) {
  const [date, clock] = new Date(time).toISOString().split("T");
  return `${date} ${clock.slice(0, withSeconds ? 8 : 5)} UTC`;
}

function duration(seconds) {
  if (seconds == null) return NONE;
  const inUnit = (amount, unit) => `${amount < 9.95 ? Number(amount.toFixed(1)) : whole(amount)} ${unit}`;
  if (seconds < 90) return inUnit(seconds, "s");
  if (seconds < 5400) return inUnit(seconds / 60, "min");
  return inUnit(seconds / 3600, "h");
}
