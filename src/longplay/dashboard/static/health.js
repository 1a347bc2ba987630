// What is wrong now, where the input went, and the alerts.

const ALERTS = {
  value_drift: "Policy value fell",
  stream_rate_drift: "Stream rate changed",
  listen_time_drift: "Listening time changed",
  groups_moved: "Groups moved",
  late_events: "Late events",
  played_past_window: "Played past the window",
  unmatched_stream_ends: "Unmatched stream ends",
  dead_letters: "Dead letters",
  stale_snapshot: "Stale snapshot",
  stream_ends_stalled: "Stream ends stalled",
  regroup_failed: "Regrouping failed",
  data_lost: "Data lost",
  missing_reward: "Reward missing",
  missing_scores: "Scores missing",
  missing_goal: "Goal never seen",
  missing_propensities: "Propensities missing",
  missing_names: "Named features are missing",
  missing_segment: "Segment never seen",
  shard_behind: "A shard is behind",
  rewards_behind: "Rewards not published",
  registry_down: "The schema registry does not answer",
  short_of_replicas: "Too few in-sync replicas",
  rolled_back: "Rolled back",
  rollout_harms: "A rollout harms the goal",
  wrong_arm: "Wrong arm",
  features_differ: "Features differ from the history",
  unknown_keys: "Unknown keys in candidates",
  reused_ids: "Different impressions under one id",
};
const CRITICAL = ["stream_ends_stalled", "shard_behind"];
const ALERTS_SHOWN = 5;

/** Each is a severity, a name and a message. */
function failures(view) {
  const standing = (view.standing ?? []).map((kind) => {
    const alert = view.alerts.find((each) => each.kind === kind);
    return [CRITICAL.includes(kind) ? "critical" : "warning", ALERTS[kind], alert?.message];
  });
  const cure = "Check that the workers run and keep up, and that Kafka answers.";
  const behind = [
    "critical",
    "Results are behind",
    `They are ${duration(view.behind_s)} older than they should be. ${cure}`,
  ];
  return view.behind_s ? [behind, ...standing] : standing;
}

function drawHeader(view, live, lostAt) {
  const failing = failures(view);
  const severity = failing.some(([each]) => each === "critical") ? "critical" : "warning";
  const goTo = (id) => ({ "data-key": id, onclick: () => byId(id).scrollIntoView() });
  const time = view.summary?.time;
  fill(
    "header",
    element("h1", "longplay"),
    view.note && element("span.badge.warning", view.note),
    element(
      "span.soft",
      live ? (lostAt ? "Not connected" : "Live") : "Report",
      view.serving && ` · serving ${view.serving}`,
      view.serving && view.rollout?.share % 1 > 0 && ` and, to ${percent(view.rollout.share)}, ${view.rollout.policy}`,
      time && ` · impressions up to ${moment(time)}`,
    ),
    failing.length > 0 &&
      element(`button.badge.${severity}`, goTo("health"), `${plural(failing.length, "check")} failing`),
    view.summary?.excluded.length > 0 &&
      element(
        "button.badge.undecided",
        { ...goTo("health"), "data-key": "excluded" },
        `${plural(view.summary.excluded.length, "range")} excluded`,
      ),
    view.alerts.length > 0 && element("button.badge.undecided", goTo("alerts"), plural(view.alerts.length, "alert")),
  );
}

function drawWarnings(view, lostAt) {
  const lost = lostAt && [
    "critical",
    "The server does not answer",
    `This page has stood still since ${moment(lostAt)}, and keeps trying.`,
  ];
  const unknown = view?.serving && !Object.hasOwn(view.policies, view.serving);
  const cure = "This server's settings lack it, so it is missing below. Restart the server with the workers' settings.";
  // A fault of the input is no news above the answer, unless it stops the answer from moving.
  const critical = [lost, ...(view ? failures(view) : [])].filter((each) => each?.[0] === "critical");
  fill("warnings", critical.map(notice), unknown && notice(["warning", `${view.serving} is being served`, cure]));
}

const notice = ([severity, name, message]) => element(`p.notice.${severity}`, element("b", `${name}. `), message);

function drawHealth(view) {
  const { summary } = view;
  const failing = failures(view);
  const well = view.standing && !failing.length && element("span.badge.well", "No check is failing");
  const top = [head("Pipeline health", null, well), failing.map(notice)];
  if (!summary) return fill("health", top, empty("No worker has reported yet."));
  const causes = Object.entries(summary.dead_letters_by_cause).sort((a, b) => b[1] - a[1]);
  const counts = [
    [
      "Closed impressions",
      whole(summary.impressions),
      summary.open_impressions > 0 && `and ${whole(summary.open_impressions)} still open`,
    ],
    [
      "Streams",
      whole(summary.streams),
      summary.impressions > 0 && `${percent(summary.streams / summary.impressions)} of impressions`,
    ],
    ["Mean stream", duration(summary.listen_s.mean), summary.streams > 0 && `σ ${duration(summary.listen_s.std)}`],
    ["Stream ends", whole(summary.stream_ends), `within the window of ${view.window}`],
    ["Can be judged", percent(summary.judged_share), view.sample < 1 ? `are in the sample of ${percent(view.sample)}, with a propensity` : "have a propensity and candidates"],
    ["Dead letters", whole(summary.dead_letters), ...causes.map(([cause, count]) => `${whole(count)} ${cause}`)],
    ["Late events", whole(summary.late), "came after the grace"],
    ["Duplicates", whole(summary.duplicates), "were dropped"],
    ["Filtered", whole(summary.filtered), "were left out on purpose"],
    ["Skipped", whole(summary.skipped), "closed in a stall"],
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

function drawAlerts({ alerts }, all) {
  const line = ({ kind, severity, time, message }) =>
    element(
      "li",
      element(
        "div",
        element(`span.badge.${severity}`, { title: `${kind}: ${severity}` }, ALERTS[kind]),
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
      : empty("There have been no alerts."),
  );
}
