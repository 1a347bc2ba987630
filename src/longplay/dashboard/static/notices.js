// This script draws what is wrong now: the tab's title, the header, and the notices above the answer.

const WARNINGS_SHOWN = 3;
const LOGS_NAMED = 3;

const warning = (title, message) => ({ severity: "warning", title, message });
const isCritical = ({ severity }) => severity === "critical";
const notice = ({ severity, title, message }) =>
  element(`p.notice.${severity}`, element("b", `${title}. `), message && prose(message));

/** Returns the notice on a request for the view that has failed. `status` is missing if no answer came. */
function lostNotice({ since, status }) {
  const stood = `This page has stood still since ${moment(since)}`;
  const lost = (title, message) => ({ severity: "critical", title, message, is_on_top: true });
  if (status === 401) {
    return lost("The server refuses the token", `${stood}. Load it again, and give [serve] token as the password.`);
  }
  const title = status ? `The server answers with status ${status}` : "The server does not answer";
  return lost(title, `${stood}, and keeps trying.`);
}

/** Returns all that is failing. A page that has lost its server no longer knows of any other outage. */
function failures(view, lost) {
  const notices = view?.notices ?? [];
  return lost ? [lostNotice(lost), ...notices.slice(view?.is_down ? 1 : 0)] : notices;
}

function drawTitle(failing) {
  const titles = failing.filter(({ is_on_top }) => is_on_top).map(({ title }) => title);
  document.title = titles.length ? `⚠ ${titles.join(" · ")} · longplay` : "longplay";
}

function drawHeader(view, failing, down) {
  const upTo = view.impressions_up_to && `impressions up to ${view.impressions_up_to}`;
  fill(
    "header",
    element("h1", "longplay"),
    view.note && element("span.badge.warning", view.note),
    element("span.soft", present([pageKind(view, down), view.served, upTo]).join(" · ")),
    headerButtons(view, failing),
  );
}

function pageKind({ logs }, down) {
  if (live) return down ? "Not live" : "Live";
  if (!logs.length) return "Report";
  const others = logs.length > LOGS_NAMED ? ` and ${plural(logs.length - LOGS_NAMED, "other")}` : "";
  return `Report on ${logs.slice(0, LOGS_NAMED).join(", ")}${others}`;
}

/** Returns a button for each kind of trouble, which leads to the part of the page that tells of it. */
function headerButtons({ is_starting, warnings, summary, alerts }, failing) {
  const button = ({ tone, key, target, text }) =>
    element(`button.badge.${tone}`, { "data-key": key, onclick: () => goTo(target) }, text);
  const buttons = [];
  if (failing.length) {
    const tone = failing.some(isCritical) ? "critical" : "warning";
    const target = is_starting ? "warnings" : "health";
    buttons.push({ tone, key: "health", target, text: `${plural(failing.length, "check")} failing` });
  }
  if (warnings.length) {
    buttons.push({ tone: "warning", key: "warnings", target: "warnings", text: plural(warnings.length, "warning") });
  }
  if (summary?.excluded.length) {
    const text = `${plural(summary.excluded.length, "range")} excluded`;
    buttons.push({ tone: "neutral", key: "excluded", target: "health", text });
  }
  if (alerts.length) {
    buttons.push({ tone: "neutral", key: "alerts", target: "alerts", text: plural(alerts.length, "alert") });
  }
  return buttons.map(button);
}

function drawWarnings(view, failing, unknownInLink) {
  const servesUnknown = view?.serving && !Object.hasOwn(view.policies, view.serving);
  const cure = "This server's settings lack it, so it is missing below. Restart the server with the workers' settings.";
  const warnings = (view?.warnings ?? []).map((message) => notice(warning("Warning", message)));
  const folded = warnings.slice(WARNINGS_SHOWN);
  fill(
    "warnings",
    failing.filter(({ is_on_top }) => is_on_top).map(notice),
    view?.first_results && notice({ severity: "neutral", title: "No results yet", message: view.first_results }),
    servesUnknown && notice(warning(`${view.serving} is being served`, cure)),
    unknownInLink.map((message) => notice(warning("This link does not fit", message))),
    warnings.slice(0, WARNINGS_SHOWN),
    folded.length > 0 &&
      element("details", element("summary", { "data-key": "more" }, plural(folded.length, "more warning")), folded),
  );
}
