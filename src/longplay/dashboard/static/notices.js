// This script draws what is wrong now: the header, and the notices above the answer.

const WARNINGS_SHOWN = 3;
const LOGS_NAMED = 3;

const critical = (title, message) => ({ severity: "critical", title, message });
const warning = (title, message) => ({ severity: "warning", title, message });
const isCritical = ({ severity }) => severity === "critical";
const notice = ({ severity, title, message }) => element(`p.notice.${severity}`, element("b", `${title}. `), message);

/** Returns why what the page shows may be out of date, or null. */
function outage(view, lostAt) {
  const stale = "What is below may be out of date.";
  if (lostAt) {
    const message = `This page has stood still since ${moment(lostAt)}, and keeps trying.`;
    return critical("The server does not answer", message);
  }
  if (view?.starting) {
    return critical("This server is not ready", `${view.starting[0].toUpperCase()}${view.starting.slice(1)}`);
  }
  if (view?.kafka_problem) return critical("Trouble with Kafka", `${view.kafka_problem} Decisions go on. ${stale}`);
  if (view?.silence) return critical("Workers are missing", `${view.silence} ${stale}`);
  return null;
}

/** Returns all that is failing: an outage or else late results, and then each alert whose cause has not gone. */
function failures(view, lostAt) {
  const failing = [];
  const down = outage(view, lostAt);
  if (down) {
    failing.push(down);
  } else if (view?.behind_s) {
    const message = `They are ${duration(view.behind_s)} older than they should be. Check that the workers keep up.`;
    failing.push(critical("Results are behind", message));
  }
  for (const kind of view?.standing ?? []) {
    const alert = view.alerts.find((each) => each.kind === kind);
    const message = alert && `It has lasted since ${moment(alert.time)}, when this was reported: ${alert.message}`;
    const { severity, title } = view.alert_kinds[kind];
    failing.push({ severity, title, message });
  }
  return failing;
}

function drawHeader(view, failing, down) {
  const { summary, rollout } = view;
  fill(
    "header",
    element("h1", "longplay"),
    view.note && element("span.badge.warning", view.note),
    element(
      "span.soft",
      pageKind(view, down),
      view.serving && ` · serving ${view.serving}`,
      view.pinned && `, pinned to snapshot ${view.pinned}`,
      view.serving && rollout?.is_split && ` and, to ${rollout.share}, ${rollout.policy}`,
      summary?.impressions > 0 && ` · impressions up to ${moment(summary.time)}`,
    ),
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
function headerButtons({ starting, warnings, summary, alerts }, failing) {
  const button = ({ tone, key, target, text }) =>
    element(`button.badge.${tone}`, { "data-key": key, onclick: () => goTo(target) }, text);
  const buttons = [];
  if (failing.length) {
    const tone = failing.some(isCritical) ? "critical" : "warning";
    const target = starting ? "warnings" : "health";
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
    // A fault of live input is no news above the answer, unless it stops the answer from moving.
    failing.filter(isCritical).map(notice),
    servesUnknown && notice(warning(`${view.serving} is being served`, cure)),
    unknownInLink.map((message) => notice(warning("This link does not fit", message))),
    warnings.slice(0, WARNINGS_SHOWN),
    folded.length > 0 &&
      element("details", element("summary", { "data-key": "more" }, plural(folded.length, "more warning")), folded),
  );
}
