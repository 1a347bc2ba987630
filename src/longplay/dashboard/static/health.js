// Which checks fail, where the input went, and the alerts.

const ALERTS_SHOWN = 5;

const CHECK_TONES = { passed: "undecided", not_run: "unreliable", in_doubt: "unreliable", failed: "worse" };

/** What the verdicts assume, and whether each is so. */
function assumptions(view, checks) {
  const lines = checks.map(([name, { state, message }]) =>
    element(
      "p.check",
      `${view.check_titles[name]}: `,
      element(`span.badge.${CHECK_TONES[state]}`, state.replace("_", " ")),
      message && element("span.soft", ` ${message}`),
    ),
  );
  return lines.length > 0 && element("div.checks", element("h3", "What verdicts assume"), lines);
}

function drawHealth(view, failing) {
  const { summary } = view;
  const checks = summary?.judged_share ? Object.entries(summary.checks) : [];
  const isSound = !failing.length && checks.every(([, { state }]) => state !== "failed");
  const isWell = view.standing && isSound && !view.warnings.length && (live || summary?.impressions > 0);
  const well = isWell && element("span.badge.well", live ? "No check is failing" : "No check failed");
  const top = [head("Pipeline health", null, well), failing.map(notice), assumptions(view, checks)];
  if (!summary) return fill("health", top, empty("No worker has written a summary."));
  const causes = Object.entries(summary.dead_letters_by_cause).sort((a, b) => b[1] - a[1]);
  const counts = [
    [
      "Closed impressions",
      whole(summary.impressions),
      `have had their ${view.window} to be played`,
      summary.open_impressions > 0 && `and ${whole(summary.open_impressions)} still open`,
    ],
    [
      "Streams",
      whole(summary.streams),
      summary.impressions > 0 && `${percent(summary.streams / summary.impressions)} of impressions`,
    ],
    ["Mean stream", duration(summary.listen_s.mean), summary.streams > 0 && `σ ${duration(summary.listen_s.std)}`],
    ["Stream ends", whole(summary.stream_ends), "reports of playing that counted"],
    [
      "Can be judged",
      percent(summary.judged_share),
      view.sample < 1
        ? `are in the sample of ${percent(view.sample)}, with a propensity`
        : "have a propensity and candidates",
    ],
    [
      "Dead letters",
      whole(summary.dead_letters),
      "events that could not be used",
      ...causes.map(([cause, count]) => `${whole(count)} ${cause}`),
    ],
    ["Late events", whole(summary.late), "came after they were due"],
    ["Duplicates", whole(summary.duplicates), "were dropped"],
    ["Filtered", whole(summary.filtered), "were left out on purpose"],
    ["Skipped", whole(summary.skipped), "closed while stream ends had stopped"],
    ...summary.excluded.map(({ from, to, impressions }) => [
      "Excluded",
      whole(impressions),
      `shown from ${moment(from, true)}`,
      `up to ${moment(to, true)}`,
    ]),
  ];
  const count = ([name, value, ...notes]) =>
    element(
      "div",
      element("dt", name),
      element(
        "dd",
        element("b", value),
        present(notes).map((note) => element("small", note)),
      ),
    );
  fill("health", top, element("dl.counts", counts.map(count)));
}

function drawAlerts({ alerts, alert_kinds }, all) {
  const line = ({ kind, severity, time, message }) =>
    element(
      "li",
      element(
        "div",
        element(`span.badge.${severity}`, { title: `${kind}: ${severity}` }, alert_kinds[kind].title),
        element("small", moment(time)),
      ),
      element("p", message),
    );
  const more = { "data-key": "more", onclick: () => choose({ allAlerts: !all }) };
  fill(
    "alerts",
    head(
      "Alerts",
      null,
      alerts.length > ALERTS_SHOWN &&
        element("button.plain", more, all ? "Show the newest" : `Show all ${alerts.length}`),
    ),
    alerts.length
      ? element("ul", (all ? alerts : alerts.slice(0, ALERTS_SHOWN)).map(line))
      : empty(live ? "There have been no alerts." : "There were no alerts."),
  );
}
