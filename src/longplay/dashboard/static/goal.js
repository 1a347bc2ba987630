// This script draws the goal: its answer, each policy's verdict and the trade-offs. It also draws segments and slates.

function drawGoal(view) {
  const goal = view.answer?.goal;
  fill("goal-answer", goal && statement(goal.statement));
  byId("goal").hidden = !goal?.rows.length;
  if (byId("goal").hidden) return;
  const about =
    `Each policy's lift over ${goal.baseline}, on average since it was added.` +
    ` The ${view.answer.confidence} intervals hold however often you look.`;
  fill("goal-head", head("The goal", about, checksButton(view.answer)));
  const metrics = [goal.metric, ...goal.guardrails.map(({ metric }) => metric)];
  const headings = ["Policy", "Verdict", goal.metric, ...goal.guardrails.map(({ heading }) => heading)];
  const rows = goal.rows.map((row) => goalRow(row, metrics));
  fill(
    "goal-table",
    table("The goal", headings, rows),
    goal.notes.map((note) => element("p.soft", prose(note))),
    meanings(view, metrics),
    terms(BASIC_TERMS, goal.guardrails.length > 0 && "Guardrail", "Blend", "Ship, wait, reject"),
  );
  drawTradeOffs(view, goal);
}

function goalRow(row, metrics) {
  const liftCell = (lift) => [figure(lift.figure), lift.last_week && element("small", `last week ${lift.last_week}`)];
  return [
    [row.policy, element("small", row.blend), row.served && element("small.served", row.served)],
    [badge(row.verdict), row.more_needed && element("small", row.more_needed)],
    ...metrics.map((metric) => liftCell(row.lifts[metric])),
  ];
}

/** Draws a chart for each guardrail. The charts of guardrails that are gone are emptied. */
function drawTradeOffs(view, goal) {
  const charts = byId("trade-offs");
  while (charts.children.length < goal.guardrails.length) {
    charts.append(element("div.chart", { id: `trade-off-${charts.children.length}-chart` }));
  }
  for (const [index, chart] of [...charts.children].entries()) {
    const guardrail = goal.guardrails[index];
    if (guardrail) drawTradeOff(chart.id, view, goal, guardrail);
    else plot(chart.id, []);
  }
}

function drawTradeOff(id, view, goal, guardrail) {
  const traces = goal.rows.flatMap((row) =>
    tradeOffTraces(row, guardrail.metric, goal.metric, policyColour(view, row.policy)).map((trace) =>
      isGrey(view, row.policy) ? { ...trace, opacity: 0.4, showlegend: false } : trace,
    ),
  );
  const axis = (metric) => ({ title: { text: `Lift on ${metric}` }, tickformat: "+.1~%", rangemode: "tozero" });
  const line = { color: colour("bad"), width: 1, dash: "dash" };
  const { limit } = guardrail;
  plot(id, traces, {
    uirevision: guardrail.metric,
    hovermode: "closest",
    xaxis: axis(guardrail.metric),
    yaxis: axis(goal.metric),
    shapes: [{ type: "line", x0: limit, x1: limit, yref: "paper", y0: 0, y1: 1, line }],
    annotations: present([
      { x: limit, yref: "paper", y: 0.03, text: " guardrail", xanchor: "left", showarrow: false },
      leaderLabel(goal, guardrail),
    ]),
  });
}

/** Returns the label that points to the policy which the answer is about, if that is in the chart. */
function leaderLabel(goal, guardrail) {
  const leader = goal.rows.find(({ policy }) => policy === goal.leader);
  if (!leader?.is_reliable) return null;
  return {
    x: leader.lifts[guardrail.metric].bar.lift,
    y: leader.lifts[goal.metric].bar.lift,
    text: `<b>${leader.policy}</b>: ${leader.verdict.text}`,
    font: { color: colour("ink") },
    bgcolor: colour("card"),
    arrowcolor: colour("soft"),
    arrowwidth: 1,
    arrowhead: 0,
    standoff: 6,
    ax: -30,
    ay: 34,
  };
}

/** Returns a policy's point with its intervals. A tuned one also has the blends that it tries, and its choice. */
function tradeOffTraces(row, xMetric, yMetric, color) {
  const tip = (name, xText, yText) => `${name}<br>${yText} ${yMetric}, ${xText} ${xMetric}`;
  const blends = (label, points, marker) => ({
    name: `${row.policy}, ${label}`,
    x: points.map(({ lifts }) => lifts[xMetric]),
    y: points.map(({ lifts }) => lifts[yMetric]),
    text: points.map(({ blend, lift_texts }) => tip(blend, lift_texts[xMetric], lift_texts[yMetric])),
    marker: { color, ...marker },
  });
  const traces = [];
  if (row.is_reliable) {
    const x = row.lifts[xMetric];
    const y = row.lifts[yMetric];
    traces.push({
      name: row.policy,
      x: [x.bar.lift],
      y: [y.bar.lift],
      text: [tip(row.policy, x.figure.text, y.figure.text)],
      marker: { color, size: 10 },
      error_x: errorBar(x.bar, color),
      error_y: errorBar(y.bar, color),
    });
  }
  if (row.tried.length) traces.push(blends("blends tried", row.tried, { size: 5, opacity: 0.5 }));
  if (row.chosen) traces.push(blends("chosen now", [row.chosen], { size: 14, symbol: "star" }));
  return traces.map((trace) => ({ ...trace, mode: "markers", hoverinfo: "text" }));
}

/** Returns Plotly's error bar for an interval. A side that has no bound gets no length. */
function errorBar({ lift, lower, upper }, color) {
  return { array: [(upper ?? lift) - lift], arrayminus: [lift - (lower ?? lift)], width: 0, thickness: 1, color };
}

function drawSegments(view, metric) {
  const features = Object.entries(view.answer?.segments.tables ?? {});
  if (!metric || !features.length) {
    fill("segments");
    return;
  }
  const policies = ranking(view, metric).filter((policy) => policy !== referenceOf(view));
  fill(
    "segments",
    head("Segments", `Each policy's lift on ${metric.name}. ${view.answer.segments.note}`),
    features.map(([feature, rows]) => segmentTable(feature, rows, metric, policies)),
    terms("Segment"),
  );
}

/** Returns a table with a row for each segment, and a column for each policy. */
function segmentTable(feature, rows, metric, policies) {
  const bySegment = new Map(rows.map(({ segment }) => [segment, new Map()]));
  for (const row of rows) {
    if (row.metric === metric.name) bySegment.get(row.segment).set(row.policy, row);
  }
  const lines = [...bySegment].map(([segment, byPolicy]) => {
    const found = policies.map((policy) => byPolicy.get(policy));
    const impressions = Math.max(0, ...found.map((row) => row?.n ?? 0));
    const name = [segment, element("small", plural(impressions, "impression"))];
    return [name, ...found.map((row) => (row?.lift.text ? figure(row.lift) : NONE))];
  });
  return table(feature, [feature, ...policies], lines);
}

function drawSlates(view, metric) {
  const slates = own(view.answer?.slates, metric?.name);
  if (!slates) {
    fill("slates");
    return;
  }
  const rows = slates.rows.map((row) => [
    [row.policy, row.reason && element("small", row.reason)],
    row.value ?? NONE,
    whole(row.ess),
    row.one_slot ?? NONE,
  ]);
  rows.push(["As logged", slates.logged ?? NONE, NONE, NONE]);
  const { n, incomplete } = view.summary.slates;
  let note = `What all slots of a decision would have earned on ${metric.name}, from ${plural(n, "slate")}.`;
  if (incomplete) note += ` Left out for a missing slot or position: ${whole(incomplete)}.`;
  fill(
    "slates",
    head("Whole slates", note),
    table("Slates", ["Policy", "Value", "Effective sample", "One slot alone"], rows),
    terms("Slate", "One slot alone"),
  );
}
