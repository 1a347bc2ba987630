// The answer, and the numbers that it rests on.

function answerText(view, metric, down) {
  if (!metric) return "No metric is named in [shadow] metrics, so no policy is judged.";
  if (!live && !view.summary?.impressions) return "The log has no usable impression.";
  if (metric.answer) return metric.answer;
  return down
    ? "There are no results to show."
    : `No results yet. They come once an impression's window of ${view.window} has ended.`;
}

function drawAnswer(view, metric, against, down) {
  const text = answerText(view, metric, down);
  const [first, ...rest] = text.split(/(?<=\.) /);
  const [, claim, sureness] = first.match(/^(.*?)( \([^(]*% sure[^(]*\)\.)?$/s);
  const options = view.metrics.map(({ name }) => [name, name]);
  const pick = (name) => setLink(name, against);
  const picker =
    options.length > 8
      ? menu("Metric", options, metric.name, pick)
      : [element("span.soft", "Judge on"), tabs("Metric", options, metric?.name, pick)];
  fill(
    "answer",
    metric && element("div.tabs", picker),
    metric && meanings(view, [metric.name]),
    element("h2", claim, sureness && element("span", sureness)),
    rest.length > 0 && element("p.rest", rest.join(" ")),
  );
}

function drawLeaderboard(view, metric, against) {
  const { summary } = view;
  const estimate = (policy) => own(own(summary.policies, policy), metric.name);
  if (!metric?.ranking.some((policy) => estimate(policy).n)) return drawUnjudged(view, metric);
  const lifts = new Map(metric.lifts.filter((each) => each.against === against).map((each) => [each.policy, each]));
  const place = forestScale([...lifts.values()]);
  const logged = own(summary.logged, metric.name);
  const sure = level(1 - summary.alpha);

  const row = (policy, about, found, lift) => {
    const baseline = policy === against;
    const drawn = lift?.lift != null && lift.verdict !== "unreliable";
    const verdict = lift?.verdict ?? (found.reason ? "unreliable" : null);
    const reason = found.reason ?? lift?.reason;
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
        lift ? figure("Lift", liftText(lift.lift, lift.reference), liftInterval(lift, lift.reference)) : element("td"),
        element("td.plot", drawn && forest(lift, place)),
        element("td.ess", { "data-label": "Effective sample" }, effective(found.ess)),
        element(
          "td.verdict",
          verdict && element(`span.badge.${verdict}`, verdict),
          !verdict && (baseline || policy !== LOGGED) && element("small", baseline ? "reference" : "not compared"),
        ),
      ),
      reason && element("tr.reason", element("td", { colspan: 6 }, reason)),
    ];
  };
  const rows = metric.ranking.map((policy) => {
    const reward = own(view.policies, policy);
    return row(policy, reward ? `learns from ${reward}` : "learns nothing", estimate(policy), lifts.get(policy));
  });
  if (logged) rows.push(row(LOGGED, "what really happened", { snips: logged.mean, ess: logged.n }));

  const baselines = [[LOGGED, "the logged policy"], ...Object.keys(view.policies).map((name) => [name, name])];
  const note =
    `What each policy would have earned per impression${summary.slates ? ", had it chosen whole slates" : ""}.` +
    ` ${percent(summary.judged_share)} of traffic can be judged.` +
    ` The ${sure} intervals hold however often you look.`;
  const headings = ["Policy", "Value", "Lift", "worse ← lift → better", "Effective sample", "Verdict"];
  const top = element(
    "tr",
    headings.map((heading, n) => element(n === 3 ? "th.plot" : "th", heading)),
  );
  fill(
    "leaderboard",
    head(
      "Leaderboard",
      note,
      menu("Against", baselines, against, (against) => setLink(metric.name, against)),
    ),
    scroller("Leaderboard", element("table.ranks", element("thead", top), element("tbody", rows))),
    terms(byId("goal").hidden && BASIC_TERMS, "Value", "Effective sample", "Undecided", "Propensity"),
    replayed(view, metric),
    evidence(summary, metric),
  );
}

/** With no policy to rank, there is still what really happened. */
function drawUnjudged(view, metric) {
  const { summary } = view;
  const means = Object.entries(summary?.means ?? {}).filter(([, each]) => each.n);
  const names = Object.keys(view.policies);
  if (!means.length) {
    const note = names.length ? `Nothing to rank: ${names.join(", ")}.` : "No policy is declared.";
    return fill("leaderboard", head("Leaderboard"), empty(note));
  }
  const study = "To find which reward trains the best model, run `longplay study` on a log. It needs no propensities.";
  fill(
    "leaderboard",
    head("What really happened", !summary.judged_share && study),
    table(
      "Means",
      ["Metric", "Mean", "Impressions"],
      means.map(([name, each]) => [name, number(each.mean), whole(each.n)]),
    ),
    meanings(
      view,
      means.map(([name]) => name),
    ),
    terms("Impression", "Policy", "Propensity"),
    metric && observed(summary, metric),
  );
}

function replayed(view, metric) {
  const found = onMetric(view.replay, metric);
  const bootstrapped = found.some(([, each]) => each.bootstrap_mean != null);
  const rows = found.map(([policy, each]) => [
    policy,
    ...[each.mean, each.se, ...(bootstrapped ? [each.bootstrap_mean, each.bootstrap_std] : [])].map(number),
    whole(each.kept),
  ]);
  const headings = [
    "Policy",
    "Mean",
    "Standard error",
    ...(bootstrapped ? ["Bootstrap mean", "Bootstrap spread"] : []),
    "Kept",
  ];
  return (
    rows.length > 0 &&
    element(
      "div.replay",
      element("h3", "Replay"),
      element(
        "p.soft",
        "Each policy learned again, from the impressions alone in which it chose the logged item. Those are kept.",
      ),
      table("Replay", headings, rows),
    )
  );
}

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
  const served = observed(summary, metric);
  return element(
    "details",
    element(
      "summary",
      { "data-key": "evidence" },
      served ? "Other estimators, and served policies" : "Other estimators",
    ),
    element("h3", "Every estimator"),
    element(
      "p.soft",
      "Five ways to estimate the same value, which should agree. The mean weight should be near 1, or the propensities are wrong.",
    ),
    table(
      "Every estimator",
      ["Policy", "SNIPS", "IPS", "Control variate", "Direct", "Doubly robust", "Mean weight", "Impressions"],
      estimates,
    ),
    served,
  );
}

function observed(summary, metric) {
  const served = onMetric(summary.served, metric);
  const rows = served.map(([name, each]) => [name, number(each.mean), interval(each, number), whole(each.n)]);
  return (
    rows.length > 0 && [
      element("h3", "Served policies"),
      element("p.soft", "What really happened on the impressions that name each one."),
      table("Served policies", ["Named in impressions", "Observed", "Interval", "Impressions"], rows),
    ]
  );
}

function onMetric(byName, metric) {
  const pairs = Object.entries(byName).map(([name, byMetric]) => [name, own(byMetric, metric.name)]);
  return pairs.filter(([, each]) => each);
}
