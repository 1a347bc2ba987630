// This script draws which checks fail, where the input went, and the alerts.

const ALERTS_SHOWN = 5;

function drawHealth(view, failing) {
  const { summary } = view;
  const checks = view.answer?.checks ?? [];
  const allWell = element("span.badge.well", live ? "No check is failing" : "No check failed");
  fill(
    "health",
    head("Pipeline health", null, isWell(view, failing, checks) && allWell),
    failing.map(notice),
    assumptions(checks),
    summary ? element("dl.counts", counts(view)) : empty("No worker has written a summary."),
  );
}

/** Says whether all is known to be well. With no word from the workers, or with no impression in a log, it is not. */
function isWell(view, failing, checks) {
  if (!view.has_reports || failing.length || view.warnings.length) return false;
  if (checks.some(({ holds_back }) => holds_back)) return false;
  return live || view.summary?.impressions > 0;
}

/** Returns a list of what the verdicts assume, and whether each is so. */
function assumptions(checks) {
  if (!checks.length) return null;
  const line = ({ title, state, message }) =>
    element("p.check", `${title}: `, badge(state), message && element("span.soft", prose(` ${message}`)));
  return element("div.checks", element("h3", "What verdicts assume"), checks.map(line));
}

function counts({ summary, answer, window, sample }) {
  const { proportions } = answer;
  const causes = Object.entries(summary.dead_letters_by_cause).sort(([, one], [, other]) => other - one);
  const judged = sample ? `are in the sample of ${sample}, with a propensity` : "have a propensity and candidates";
  return [
    count(
      "Closed impressions",
      whole(summary.impressions),
      `have had their ${window} to be played`,
      summary.open_impressions > 0 && `and ${whole(summary.open_impressions)} still open`,
    ),
    count("Streams", whole(summary.streams), proportions.streamed && `${proportions.streamed} of impressions`),
    count("Mean stream", duration(summary.listen_s.mean), summary.streams > 0 && `σ ${duration(summary.listen_s.std)}`),
    count("Stream ends", whole(summary.stream_ends), "reports of playing that counted"),
    summary.unseen > 0 && count("Not seen", whole(summary.unseen), "were never scrolled to, and earn 0"),
    count("Can be judged", proportions.judged ?? NONE, judged),
    proportions.in_catalogue &&
      count(
        "In the catalogue",
        proportions.in_catalogue,
        `of ${plural(summary.looked_up, "candidate")}`,
        summary.unknown_items > 0 && `${whole(summary.unknown_items)} were bare ids that it lacked`,
      ),
    count(
      "Dead letters",
      whole(summary.dead_letters),
      "events that could not be used",
      causes.map(([cause, events]) => `${whole(events)} ${cause}`),
    ),
    count("Late events", whole(summary.late), "came after they were due"),
    count("Duplicates", whole(summary.duplicates), "were dropped"),
    count("Filtered", whole(summary.filtered), "were left out on purpose"),
    count("Skipped", whole(summary.skipped), "closed while stream ends had stopped"),
    summary.excluded.map(({ from, to, impressions }) =>
      count("Excluded", whole(impressions), `shown from ${moment(from, true)}`, `up to ${moment(to, true)}`),
    ),
  ];
}

function count(name, value, ...notes) {
  const lines = present(notes).map((note) => element("small", note));
  return element("div", element("dt", name), element("dd", element("b", value), lines));
}

function drawAlerts({ alerts, alert_kinds }, all) {
  const line = ({ alert: { kind, severity, time, message }, servers }) =>
    element(
      "li",
      element(
        "div",
        element(`span.badge.${severity}`, { title: `${kind}: ${severity}` }, alert_kinds[kind].title),
        element("small", moment(time)),
        servers.map((server) => element("small.server", server)),
      ),
      element("p", prose(message)),
    );
  const toggle = element(
    "button.plain",
    { "data-key": "more", onclick: () => choose({ allAlerts: !all }) },
    all ? "Show the newest" : `Show all ${alerts.length}`,
  );
  const shown = all ? alerts : alerts.slice(0, ALERTS_SHOWN);
  const none = live ? "There have been no alerts." : "There were no alerts.";
  fill(
    "alerts",
    head("Alerts", null, alerts.length > ALERTS_SHOWN && toggle),
    shown.length ? element("ul", shown.map(line)) : empty(none),
  );
}
