// The goal: its answer, each policy's verdict, the trade-offs, the segments, and whole slates.

const TONES = { ship: "better", wait: "unreliable", reject: "worse" };
const goalMetrics = (goal) => [goal.metric, ...Object.keys(goal.guardrails)];
const baselineName = (goal) => (!goal || goal.baseline === LOGGED ? "the logged traffic" : goal.baseline);

function blendText(blend) {
  const parts = Object.entries(blend);
  return parts.map(([name, weight]) => (parts.length > 1 ? `${weight} × ${name}` : name)).join(" + ");
}

function drawGoal(view) {
  const goal = view.summary?.goal;
  const [first, ...rest] = goal?.message.split(/(?<=\.) /) ?? [];
  fill("goal-answer", goal && [element("h2", first), rest.length > 0 && element("p.rest", rest.join(" "))]);
  const judged = view.goal_ranking.map((name) => [name, goal.policies[name]]).filter(([, each]) => each.n);
  byId("goal").hidden = !judged.length;
  if (!judged.length) return;
  const lift = ({ relative, lower, upper, recent }) => [
    element("b", share(relative)),
    lower != null && element("small", upper == null ? `${share(lower)} or more` : interval({ lower, upper }, share)),
    recent != null && element("small", `last week ${share(recent)}`),
  ];
  const rows = judged.map(([name, each]) => [
    [name, element("small", blendText(each.blend))],
    [
      element(`span.badge.${TONES[each.verdict]}`, each.verdict),
      each.more_impressions && element("small", `about ${compact(each.more_impressions)} more impressions`),
    ],
    ...goalMetrics(goal).map((metric) => lift(each.lifts[metric])),
  ]);
  const limits = Object.entries(goal.guardrails).map(([name, margin]) => `${name} (may fall ${percent(margin)})`);
  const notes = judged.flatMap(([name, each]) => present([each.reason, each.tuning?.note]).map((n) => `${name}: ${n}`));
  const about =
    `Each policy's lift over ${baselineName(goal)}, on average since it was added.` +
    ` The ${level(1 - view.summary.alpha)} intervals hold however often you look.`;
  fill("goal-head", head("The goal", about));
  fill(
    "goal-table",
    table("The goal", ["Policy", "Verdict", goal.metric, ...limits], rows),
    present([...notes, goal.note]).map((note) => element("p.soft", note)),
    meanings(view, goalMetrics(goal)),
    terms(BASIC_TERMS, limits.length > 0 && "Guardrail", "Blend", "Ship, wait, reject"),
  );
  const charts = byId("trade-offs");
  const guardrails = Object.keys(goal.guardrails);
  while (charts.children.length < guardrails.length)
    charts.append(element("div.chart", { id: `trade-off-${charts.children.length}-chart` }));
  [...charts.children].forEach(({ id }, n) =>
    guardrails[n] ? tradeOff(id, view, judged, guardrails[n]) : plot(id, []),
  );
}

/** Each policy with its intervals, and for a tuned one the blends that it tries, with a star on its choice. */
function tradeOff(id, view, judged, guardrail) {
  const { goal } = view.summary;
  const hovertemplate = `%{text}<br>%{y:+.1%} ${goal.metric}, %{x:+.1%} ${guardrail}<extra></extra>`;
  const traces = judged.flatMap(([name, each]) => {
    const color = policyColour(view, name);
    const [x, y] = [each.lifts[guardrail], each.lifts[goal.metric]];
    const bar = ({ relative, lower, upper }) => ({
      array: [(upper ?? relative) - relative],
      arrayminus: [relative - lower],
      width: 0,
      thickness: 1,
      color,
    });
    const blends = (label, tried, marker) => ({
      name: `${name}, ${label}`,
      x: tried.map(({ lifts }) => lifts[guardrail]),
      y: tried.map(({ lifts }) => lifts[goal.metric]),
      text: tried.map(({ blend }) => blendText(blend)),
      marker: { color, ...marker },
    });
    const point = { name, x: [x.relative], y: [y.relative], text: [name], marker: { color, size: 10 } };
    return present([
      (each.held || !each.reason) && { ...point, error_x: bar(x), error_y: bar(y) },
      each.tuning?.tried.length > 0 && blends("blends tried", each.tuning.tried, { size: 5, opacity: 0.5 }),
      each.tuning?.chosen && blends("chosen now", [each.tuning.chosen], { size: 14, symbol: "star" }),
    ]);
  });
  const limit = -goal.guardrails[guardrail];
  const axis = (metric) => ({ title: { text: `Lift on ${metric}` }, tickformat: "+.1~%", rangemode: "tozero" });
  const line = { color: colour("bad"), width: 1, dash: "dash" };
  plot(
    id,
    traces.map((trace) => ({ ...trace, mode: "markers", hovertemplate })),
    {
      uirevision: guardrail,
      hovermode: "closest",
      xaxis: axis(guardrail),
      yaxis: axis(goal.metric),
      shapes: [{ type: "line", x0: limit, x1: limit, yref: "paper", y0: 0, y1: 1, line }],
      annotations: [{ x: limit, yref: "paper", y: 0.03, text: " guardrail", xanchor: "left", showarrow: false }],
    },
  );
}

function drawSegments(view, metric) {
  const segments = Object.entries(view.summary?.segments ?? {}).filter(([, byValue]) => Object.keys(byValue).length);
  if (!metric || !segments.length) return fill("segments");
  const policies = metric.ranking.filter((policy) => policy !== view.summary.goal?.baseline);
  const cell = (each) => {
    if (each?.lift == null) return NONE;
    const from = each.snips - each.lift;
    return [element("b", liftText(each.lift, from)), element("small", liftInterval(each, from))];
  };
  const tables = segments.map(([feature, byValue]) => {
    const rows = Object.entries(byValue).map(([value, byPolicy]) => {
      const found = policies.map((policy) => own(own(byPolicy, policy), metric.name));
      return [value, whole(Math.max(...found.map((each) => each?.n ?? 0))), ...found.map(cell)];
    });
    return table(feature, [feature, "Impressions", ...policies], rows);
  });
  const note =
    `Each policy's lift on ${metric.name} over ${baselineName(view.summary.goal)} in that segment.` +
    " Segments describe, and only the whole decides.";
  fill("segments", head("Segments", note), tables, terms("Segment"));
}

function drawSlates(view, metric) {
  const slates = view.summary?.slates;
  if (!metric || !slates) return fill("slates");
  const rows = onMetric(slates.policies, metric).map(([policy, each]) => [
    [policy, each.reason && element("small", each.reason)],
    number(each.snips),
    effective(each.ess),
    number(each.per_slot),
  ]);
  rows.push(["As logged", number(own(slates.logged, metric.name)), NONE, NONE]);
  const left = slates.incomplete ? ` Left out for a missing slot or position: ${whole(slates.incomplete)}.` : "";
  const note = `What all slots of a decision would have earned on ${metric.name}, from ${plural(slates.n, "slate")}.`;
  fill(
    "slates",
    head("Whole slates", note + left),
    table("Slates", ["Policy", "Value", "Effective sample", "One slot alone"], rows),
    terms("Slate", "One slot alone"),
  );
}
