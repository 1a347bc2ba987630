// This script draws the answer on one metric, and the numbers that it rests on.

const MOST_METRIC_TABS = 8;

/** Returns the metric's statement or one that says why there is none. With a goal it is null: the goal's is the one. */
function metricStatement(view, metric, down) {
  if (view.answer?.goal) return null;
  if (!metric) return { headline: "No metric is named in [shadow] metrics, so no policy is judged." };
  if (!live && !view.summary?.impressions) return { headline: "The log has no usable impression." };
  if (view.answer) return leaderboardOf(view, metric).statement;
  if (down) return { headline: "There are no results to show." };
  return { headline: "No results yet.", rest: `They come once an impression's window of ${view.window} has ended.` };
}

function drawAnswer(view, metric, against, down) {
  const said = metricStatement(view, metric, down);
  fill(
    "answer",
    metric && [element("div.tabs", metricPicker(view, metric, against)), meanings(view, [metric.name])],
    said && statement(said),
  );
}

function metricPicker(view, metric, against) {
  const options = view.metrics.map(({ name }) => [name, name]);
  const pick = (name) => setLink(view, name, against);
  if (options.length > MOST_METRIC_TABS) return menu("Metric", options, metric.name, pick);
  return [element("span.soft", "Judge on"), tabs("Metric", options, metric.name, pick)];
}

function drawLeaderboard(view, metric, against) {
  const board = leaderboardOf(view, metric);
  if (!board?.rows.some(({ n }) => n)) {
    drawUnjudged(view, metric);
    return;
  }
  const { summary, answer } = view;
  const references = [LOGGED, ...Object.keys(view.policies)].map((name) => [name, referenceName(name)]);
  const pick = (reference) => setLink(view, metric.name, reference);
  const note =
    `What each policy would have earned per impression${summary.slates ? ", had it chosen whole slates" : ""}.` +
    ` ${answer.proportions.judged ?? NONE} of traffic can be judged.` +
    ` The ${answer.confidence} intervals hold however often you look.` +
    (answer.goal ? " The policies are in the goal's order, and one metric alone decides nothing." : "");
  const title = answer.goal ? `Each policy on ${metric.name}` : "Leaderboard";
  fill(
    "leaderboard",
    head(title, note, !answer.goal && checksButton(answer), menu("Against", references, against, pick)),
    scroller("Leaderboard", leaderboardTable(view, board, against)),
    terms(byId("goal").hidden && BASIC_TERMS, "Value", "Effective sample", "Undecided", "Propensity"),
    replayTable(view, metric),
    otherEstimators(view, metric),
  );
}

function leaderboardTable(view, board, against) {
  const place = forestScale(present(board.rows.map((row) => own(row.against, against)?.bar)));
  const rows = present([board.rows, board.logged]).map((row) => leaderboardRow(view, row, against, place));
  const headings = [
    element("th", "Policy"),
    element("th", "Value"),
    element("th", "Lift"),
    element("th.plot", "worse ← lift → better"),
    element("th", "Effective sample"),
    element("th", "Verdict"),
  ];
  return element("table.ranks", element("thead", element("tr", headings)), element("tbody", rows));
}

/** Returns a policy's row, and under it the reason why its verdict is unreliable or held back, if there is one. */
function leaderboardRow(view, row, against, place) {
  const contrast = own(row.against, against);
  const reason = row.reason ?? contrast?.reason;
  const cells = [
    policyHeading(view, row.policy),
    element("td", { "data-label": "Value" }, figure(row.value)),
    contrast ? element("td", { "data-label": "Lift" }, figure(contrast.lift)) : element("td"),
    element("td.plot", contrast?.bar && forest(contrast, place)),
    element("td.ess", { "data-label": "Effective sample" }, whole(row.ess)),
    element("td.verdict", verdictCell(row, contrast, against), row.on_goal && goalVerdict(row.on_goal)),
  ];
  const reasonRow = reason && element("tr.reason", element("td", { colspan: cells.length }, prose(reason)));
  return [element("tr", cells), reasonRow];
}

const goalVerdict = ({ text, tone }) => element(`small.on-goal.${tone}`, `on the goal: ${text}`);

function policyHeading(view, policy) {
  const attributes = { scope: "row", style: { "--colour": policyColour(view, policy) } };
  if (policy === LOGGED) return element("th", attributes, "As logged", element("small", "what really happened"));
  const reward = own(view.policies, policy);
  return element("th", attributes, policy, element("small", reward ? `learns from ${reward}` : "learns nothing"));
}

function verdictCell(row, contrast, against) {
  const label = contrast?.verdict ?? row.label;
  if (label) return badge(label);
  if (row.policy === against) return element("small", "reference");
  return row.policy === LOGGED ? null : element("small", "not compared");
}

/** Returns a function from a lift to a percentage of the plot's width. A lift of 0 is in the middle. */
function forestScale(bars) {
  const ends = bars.flatMap(({ lower, lift, upper }) => [lower, lift, upper]);
  const largest = Math.max(...ends.map(Math.abs), 0) || 1;
  return (lift) => 50 + (50 * lift) / largest;
}

/** Returns one line of a forest plot: the lift as a dot on its interval. */
function forest({ bar, verdict }, place) {
  const left = place(bar.lower);
  return element(
    `div.forest.${verdict.tone}`,
    { "aria-hidden": true },
    element("i.zero", { style: { left: "50%" } }),
    element("i.range", { style: { left: `${left}%`, width: `${place(bar.upper) - left}%` } }),
    element("i.dot", { style: { left: `${place(bar.lift)}%` } }),
  );
}

/** Draws what really happened, for when there is no policy to rank. */
function drawUnjudged(view, metric) {
  const { summary } = view;
  const means = Object.entries(summary?.means ?? {}).filter(([, each]) => each.n);
  if (!means.length) {
    const policies = Object.keys(view.policies);
    const note = policies.length ? `Nothing to rank: ${policies.join(", ")}.` : "No policy is declared.";
    fill("leaderboard", head("Leaderboard"), empty(note));
    return;
  }
  const study = "To find which reward trains the best model, run `longplay study` on a log. It needs no propensities.";
  const metrics = means.map(([name]) => name);
  const rows = means.map(([name, each]) => [name, number(each.mean), whole(each.n)]);
  fill(
    "leaderboard",
    head("What really happened", !summary.judged_share && study),
    table("Means", ["Metric", "Mean", "Impressions"], rows),
    meanings(view, metrics),
    terms("Impression", "Policy", "Propensity"),
    metric && servedTable(summary, metric),
  );
}

function replayTable(view, metric) {
  const replays = onMetric(view.replay, metric);
  if (!replays.length) return null;
  const columns = { mean: "Mean", se: "Standard error" };
  if (replays.some(([, each]) => each.bootstrap_mean != null)) {
    columns.bootstrap_mean = "Bootstrap mean";
    columns.bootstrap_std = "Bootstrap spread";
  }
  const rows = replays.map(([policy, each]) => [policy, ...numbersOf(each, columns), whole(each.kept)]);
  const about =
    "Each policy learned again, from the impressions alone in which it chose the logged item. Those are kept.";
  return element(
    "div.replay",
    element("h3", "Replay"),
    element("p.soft", about),
    table("Replay", ["Policy", ...Object.values(columns), "Kept"], rows),
  );
}

function otherEstimators(view, metric) {
  const { summary } = view;
  const columns = {
    snips: "SNIPS",
    ips: "IPS",
    control_variate: "Control variate",
    direct: "Direct",
    doubly_robust: "Doubly robust",
    mean_weight: "Mean weight",
  };
  const estimates = inRankOrder(view, metric, onMetric(summary.policies, metric), ([policy]) => policy);
  const rows = estimates.map(([policy, each]) => [policy, ...numbersOf(each, columns), whole(each.n)]);
  const served = servedTable(summary, metric);
  const title = served ? "Other estimators, and served policies" : "Other estimators";
  const about =
    "Five ways to estimate the same value, which should agree." +
    " The mean weight should be near 1, or the propensities are wrong.";
  return element(
    "details",
    element("summary", { "data-key": "evidence" }, title),
    element("h3", "Every estimator"),
    element("p.soft", about),
    table("Every estimator", ["Policy", ...Object.values(columns), "Impressions"], rows),
    served,
  );
}

function servedTable(summary, metric) {
  const served = onMetric(summary.served, metric);
  if (!served.length) return null;
  const range = ({ lower, upper }) => (lower == null ? NONE : `${number(lower)} to ${number(upper)}`);
  const rows = served.map(([name, each]) => [name, number(each.mean), range(each), whole(each.n)]);
  return [
    element("h3", "Served policies"),
    element("p.soft", "What really happened on the impressions that name each one."),
    table("Served policies", ["Named in impressions", "Observed", "Interval", "Impressions"], rows),
  ];
}

/** Returns the fields of a record that `columns` has headings for, as text. */
const numbersOf = (record, columns) => Object.keys(columns).map((field) => number(record[field]));

/** Takes results by name and metric, and returns a pair of the name and its result for each that has this metric. */
function onMetric(byName, metric) {
  const pairs = Object.entries(byName).map(([name, byMetric]) => [name, own(byMetric, metric.name)]);
  return pairs.filter(([, each]) => each);
}
