// The answer, and the numbers that it rests on.

function drawAnswer(view, metric) {
  const waiting = `No results yet. They come once the workers run, and an impression's window of ${view.window} has ended.`;
  const text = metric ? (metric.answer ?? waiting) : "No metric is named in [shadow] metrics, so no policy is judged.";
  const [first, ...rest] = text.split(/(?<=\.) /);
  const [, claim, sureness] = first.match(/^(.*?)( \([^(]*% sure[^(]*\)\.)?$/s);
  const options = view.metrics.map(({ name }) => [name, name]);
  const pick = (name) => (location.hash = encodeURIComponent(name));
  const picker =
    options.length > 8
      ? menu("Metric", options, metric.name, pick)
      : [element("span.soft", "Judge on"), tabs("Metric", options, metric?.name, pick)];
  fill(
    "answer",
    metric && element("div.tabs", { title: `${metric.name}: ${metric.definition}` }, picker),
    element("h2", claim, sureness && element("span", sureness)),
    rest.length > 0 && element("p.rest", rest.join(" ")),
  );
}

function drawLeaderboard(view, metric) {
  const { summary } = view;
  const estimate = (policy) => summary.policies[policy][metric.name];
  if (!metric?.ranking.some((policy) => estimate(policy).n)) {
    const names = Object.keys(view.policies);
    const note = names.length ? `Nothing to rank yet: ${names.join(", ")}.` : "No policy is declared.";
    return fill("leaderboard", head("Leaderboard"), empty(note), metric && summary && observed(summary, metric));
  }
  const against = metric.ranking.includes(chosen.against) ? chosen.against : LOGGED;
  const lifts = new Map(metric.lifts.filter((each) => each.against === against).map((each) => [each.policy, each]));
  const place = forestScale([...lifts.values()]);
  const logged = own(summary.logged, metric.name);
  const sure = level(1 - summary.alpha);

  const row = (policy, about, found, lift) => {
    const baseline = policy === against;
    const drawn = lift?.lift != null && lift.verdict !== "unreliable";
    const verdict = lift?.verdict ?? (found.reason ? "unreliable" : null);
    const name = policy === LOGGED ? "As logged" : policy;
    const figure = (label, value, range) =>
      element("td", { "data-label": label }, element("b", value), range !== NONE && element("small", range));
    return [
      element(
        "tr",
        element(
          "th",
          { scope: "row", style: { "--colour": policyColour(view, policy) } },
          name,
          element("small", about),
        ),
        figure("Value", number(found.snips), interval(found, number)),
        lift ? figure("Lift", signed(lift.lift), interval(lift, signed)) : element("td"),
        element("td.plot", drawn && forest(lift, place)),
        element("td.ess", { "data-label": "Effective sample" }, effective(found.ess)),
        element(
          "td.verdict",
          verdict && element(`span.badge.${verdict}`, verdict),
          !verdict && (baseline || policy !== LOGGED) && element("small", baseline ? "reference" : "not compared"),
        ),
      ),
      found.reason && element("tr.reason", element("td", { colspan: 6 }, found.reason)),
    ];
  };
  const rows = metric.ranking.map((policy) => {
    const reward = own(view.policies, policy);
    return row(policy, reward ? `learns from ${reward}` : "learns nothing", estimate(policy), lifts.get(policy));
  });
  if (logged) rows.push(row(LOGGED, "what really happened", { snips: logged.mean, ess: logged.n }));

  const baselines = [[LOGGED, "the logged policy"], ...Object.keys(view.policies).map((name) => [name, name])];
  const note =
    `What each policy would have earned per impression. ${percent(summary.judged_share)} of traffic can be judged.` +
    ` The ${sure} intervals hold however often you look.`;
  const headings = ["Policy", "Value (SNIPS)", "Lift", "worse ← lift → better", "Effective sample", "Verdict"];
  const top = element(
    "tr",
    headings.map((heading, n) => element(n === 3 ? "th.plot" : "th", heading)),
  );
  fill(
    "leaderboard",
    head(
      "Leaderboard",
      note,
      menu("Against", baselines, against, (against) => choose({ against })),
    ),
    element("div.scroll", element("table.ranks", element("thead", top), element("tbody", rows))),
    evidence(summary, metric),
  );
}

const policyColour = (view, policy) => seriesColour(Object.keys(view.policies), policy);

/** From a lift to a percentage of the width, with no lift in the middle. */
function forestScale(lifts) {
  const ends = lifts
    .filter((each) => each.verdict !== "unreliable")
    .flatMap((each) => [each.lower, each.lift, each.upper]);
  const reach = Math.max(...ends.map(Math.abs), 0) || 1;
  return (lift) => 50 + (50 * lift) / reach;
}

function forest({ lift, lower, upper, verdict }, place) {
  return element(
    `div.forest.${verdict}`,
    { "aria-hidden": true },
    element("i.zero", { style: { left: "50%" } }),
    element("i.range", { style: { left: `${place(lower)}%`, width: `${place(upper) - place(lower)}%` } }),
    element("i.dot", { style: { left: `${place(lift)}%` } }),
  );
}

function evidence(summary, metric) {
  const estimators = ["snips", "ips", "control_variate", "direct", "doubly_robust", "mean_weight"];
  const estimates = onMetric(summary.policies, metric).map(([policy, each]) => [
    policy,
    ...estimators.map((name) => number(each[name])),
    whole(each.n),
  ]);
  const replays = onMetric(summary.replay, metric).map(([policy, each]) => [
    policy,
    ...[each.mean, each.se, each.bootstrap_mean, each.bootstrap_std].map(number),
    whole(each.kept),
  ]);
  const served = observed(summary, metric);
  const parts = present(["Other estimators", served && "served policies", replays.length > 0 && "replay"]);
  return element(
    "details",
    element("summary", { "data-key": "evidence" }, parts.join(", ")),
    element("h3", "Every estimator"),
    element("p.soft", "They should agree, and the mean weight should be near 1."),
    table(
      ["Policy", "SNIPS", "IPS", "Control variate", "Direct", "Doubly robust", "Mean weight", "Impressions"],
      estimates,
    ),
    served,
    replays.length > 0 && [
      element("h3", "Replay"),
      element("p.soft", "Each policy learned again, from the impressions alone in which it chose the logged item."),
      table(["Policy", "Mean", "Standard error", "Bootstrap mean", "Bootstrap spread", "Kept"], replays),
    ],
  );
}

function observed(summary, metric) {
  const served = onMetric(summary.served, metric);
  const rows = served.map(([name, each]) => [name, number(each.mean), interval(each, number), whole(each.n)]);
  return (
    rows.length > 0 && [
      element("h3", "Served policies"),
      element("p.soft", "What really happened on the impressions that name each one."),
      table(["Named in impressions", "Observed", "Interval", "Impressions"], rows),
    ]
  );
}

function onMetric(byName, metric) {
  const pairs = Object.entries(byName).map(([name, byMetric]) => [name, own(byMetric, metric.name)]);
  return pairs.filter(([, each]) => each);
}
