// What is wrong now: the header, and the notices above the answer.

const WARNINGS_SHOWN = 3;

/** Why what the page shows may be out of date. Each failure is a severity, a name and a message. */
function outage(view, lostAt) {
  const stale = "What is below may be out of date.";
  if (lostAt)
    return [
      "critical",
      "The server does not answer",
      `This page has stood still since ${moment(lostAt)}, and keeps trying.`,
    ];
  if (view?.starting)
    return ["critical", "This server is not ready", `${view.starting[0].toUpperCase()}${view.starting.slice(1)}`];
  if (view?.kafka_problem) return ["critical", "Trouble with Kafka", `${view.kafka_problem} Decisions go on. ${stale}`];
  if (view?.silence) return ["critical", "Workers are missing", `${view.silence} ${stale}`];
  return null;
}

function failures(view, lostAt) {
  const down = outage(view, lostAt);
  const standing = (view?.standing ?? []).map((kind) => {
    const alert = view.alerts.find((each) => each.kind === kind);
    const message = alert && `It has lasted since ${moment(alert.time)}, when this was reported: ${alert.message}`;
    const { severity, title } = view.alert_kinds[kind];
    return [severity, title, message];
  });
  const behind = view?.behind_s &&
    !down && [
      "critical",
      "Results are behind",
      `They are ${duration(view.behind_s)} older than they should be. Check that the workers keep up.`,
    ];
  return [down, behind, ...standing].filter(Boolean);
}

function drawHeader(view, failing, down) {
  const severity = failing.some(([each]) => each === "critical") ? "critical" : "warning";
  const badge = (tone, key, id, text) =>
    element(`button.badge.${tone}`, { "data-key": key, onclick: () => goTo(id) }, text);
  const { summary, logs, rollout } = view;
  const more = logs.length > 3 ? ` and ${plural(logs.length - 3, "other")}` : "";
  const report = logs.length ? `Report on ${logs.slice(0, 3).join(", ")}${more}` : "Report";
  const warnings = view.warnings.length;
  fill(
    "header",
    element("h1", "longplay"),
    view.note && element("span.badge.warning", view.note),
    element(
      "span.soft",
      live ? (down ? "Not live" : "Live") : report,
      view.serving && ` · serving ${view.serving}`,
      view.pinned && `, pinned to snapshot ${view.pinned}`,
      view.serving && rollout?.share % 1 > 0 && ` and, to ${percent(rollout.share)}, ${rollout.policy}`,
      summary?.impressions > 0 && ` · impressions up to ${moment(summary.time)}`,
    ),
    failing.length > 0 &&
      badge(severity, "health", view.starting ? "warnings" : "health", `${plural(failing.length, "check")} failing`),
    warnings > 0 && badge("warning", "warnings", "warnings", plural(warnings, "warning")),
    summary?.excluded.length > 0 &&
      badge("undecided", "excluded", "health", `${plural(summary.excluded.length, "range")} excluded`),
    view.alerts.length > 0 && badge("undecided", "alerts", "alerts", plural(view.alerts.length, "alert")),
  );
}

function drawWarnings(view, failing, unknownInLink) {
  const unknown = view?.serving && !Object.hasOwn(view.policies, view.serving);
  const cure = "This server's settings lack it, so it is missing below. Restart the server with the workers' settings.";
  const warnings = (view?.warnings ?? []).map((message) => notice(["warning", "Warning", message]));
  const folded = warnings.splice(WARNINGS_SHOWN);
  fill(
    "warnings",
    // A fault of live input is no news above the answer, unless it stops the answer from moving.
    failing.filter(([severity]) => severity === "critical").map(notice),
    unknown && notice(["warning", `${view.serving} is being served`, cure]),
    unknownInLink.map((message) => notice(["warning", "This link does not fit", message])),
    warnings,
    folded.length > 0 &&
      element("details", element("summary", { "data-key": "more" }, plural(folded.length, "more warning")), folded),
  );
}

const notice = ([severity, name, message]) => element(`p.notice.${severity}`, element("b", `${name}. `), message);
