// This script draws the charts of value over time and of listening time.
// Plotly reads labels as a kind of HTML, so it is given only our own words and the settings' names: never an event's.

const TICKS_S = [1, 5, 30, 180, 1800, 10800, 86400];

/** Draws a chart in the style of the page. With no traces, it hides the chart. */
function plot(id, traces, layout) {
  const chart = byId(id);
  chart.hidden = !traces.length;
  if (chart.hidden) {
    Plotly.purge(chart);
    return;
  }
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("soft") };
  const axis = { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true };
  const axes = Object.keys(layout).filter((key) => key.includes("axis"));
  const style = {
    font,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 8, r: 8, t: 8, b: 8 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", maxheight: 0.3, font: { color: colour("ink") } },
    hoverlabel: {
      bgcolor: colour("card"),
      bordercolor: colour("line"),
      namelength: -1,
      font: { color: colour("ink") },
    },
    // On a phone a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  const styled = Object.fromEntries(axes.map((key) => [key, { ...axis, ...layout[key] }]));
  Plotly.react(chart, traces, { ...style, ...layout, ...styled }, { displayModeBar: false, responsive: true });
}

/** Writes a time for Plotly, which would show a number as local time. */
const utc = (time) => new Date(time).toISOString().slice(0, -1);
const isThin = (view, ess) => ess != null && ess < view.least_ess;
const isGrey = (view, policy) => policy !== LOGGED && !view.coloured.includes(policy);

function drawHistory(view, metric) {
  const { lines = [], span_ms, start_ms } = metric?.history ?? {};
  byId("history").hidden = !lines.length;
  if (!lines.length) {
    plot("history-chart", []);
    return;
  }
  const times = lines[0].value.map((_, span) => utc(start_ms + (span + 0.5) * span_ms));
  const traces = inRankOrder(view, metric, lines, ({ policy }) => policy).map((line) => historyTrace(view, line, times));
  const excluded = excludedRanges(view, start_ms, start_ms + times.length * span_ms);
  const marks = driftMarks(view, metric, start_ms);
  if (marks.size) traces.push(driftTrace(marks));
  const markLine = { color: colour("doubt"), width: 1, dash: "dot" };
  const markShape = (at) => ({
    type: "line",
    x0: at,
    x1: at,
    yref: "paper",
    y0: 0,
    y1: 0.97,
    line: markLine,
    layer: "below",
  });
  const xaxis = { type: "date", showgrid: false, showline: true, hoverformat: "%Y-%m-%d %H:%M UTC" };
  if (times.length === 1) xaxis.range = [utc(start_ms), utc(start_ms + span_ms)];
  fill("history-head", head("Value over time", historyNote(view, metric, marks)));
  plot("history-chart", traces, {
    uirevision: metric.name,
    hovermode: "x unified",
    xaxis,
    yaxis: { fixedrange: true },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: [...[...marks.keys()].map(utc).map(markShape), ...excluded],
  });
}

/** Returns a labelled band for each excluded range, as far as that lies within the chart. */
function excludedRanges(view, start_ms, end_ms) {
  return (view.summary?.excluded ?? [])
    .map(({ from, to }) => [Math.max(Date.parse(from), start_ms), Math.min(Date.parse(to), end_ms)])
    .filter(([from_ms, to_ms]) => from_ms < to_ms)
    .map(([from_ms, to_ms]) => ({
      type: "rect",
      x0: utc(from_ms),
      x1: utc(to_ms),
      yref: "paper",
      y0: 0,
      y1: 1,
      layer: "below",
      fillcolor: colour("line"),
      line: { color: colour("bar"), width: 1 },
      label: { text: "excluded", textangle: -90, font: { color: colour("ink") } },
    }));
}

function historyTrace(view, { policy, value, ess }, times) {
  const trace = {
    name: policy === LOGGED ? "As logged" : policy,
    x: times,
    y: value,
    customdata: ess,
    mode: "lines+markers",
    line: { color: policyColour(view, policy), width: 2, dash: policy === LOGGED ? "dot" : "solid" },
    marker: {
      size: ess.map((each) => (isThin(view, each) ? 7 : 4)),
      symbol: ess.map((each) => (isThin(view, each) ? "circle-open" : "circle")),
      opacity: 1,
      line: { width: 0 },
    },
  };
  if (isGrey(view, policy)) return { ...trace, opacity: 0.3, showlegend: false, hoverinfo: "skip" };
  return { ...trace, hovertemplate: "%{y:.3~r} (effective sample %{customdata:,})" };
}

function historyNote(view, metric, marks) {
  const { lines, span } = metric.history;
  const value = view.summary?.slates ? "the value of one slot alone" : "the value";
  const sentences = [`Each point is ${value} on ${metric.name} over ${span}, and carries no verdict.`];
  if (lines.some(({ policy }) => isGrey(view, policy))) {
    sentences.push(`Only ${view.coloured.length} policies are in colour, among them those that lead.`);
  }
  if (lines.flatMap(({ ess }) => ess).some((ess) => isThin(view, ess))) {
    sentences.push(`A hollow one has an effective sample under ${view.least_ess}.`);
  }
  if (marks.size) sentences.push("A mark stands where its alert was raised, which is after the change.");
  return sentences.join(" ");
}

function driftTrace(marks) {
  return {
    name: "Drift alert",
    x: [...marks.keys()].map(utc),
    y: [...marks.keys()].map(() => 0.97),
    yaxis: "y2",
    text: [...marks.values()].map((titles) => [...titles].join(", ")),
    mode: "markers",
    marker: { symbol: "triangle-down", size: 11, color: colour("doubt") },
    hovertemplate: "%{text}",
  };
}

/**
 * Returns the titles of the drift alerts that bear on this metric, by time.
 * An alert about one metric has the id KIND/POLICY/METRIC/TIME.
 */
function driftMarks(view, metric, start_ms) {
  const marks = new Map();
  for (const { id, kind, time } of view.alerts.map(({ alert }) => alert)) {
    const at = Date.parse(time) - view.window_ms; // the chart goes by when impressions were shown
    const { title, is_drift, is_by_metric } = view.alert_kinds[kind];
    if (!is_drift || at < start_ms || (is_by_metric && id.split("/")[2] !== metric.name)) continue;
    marks.set(at, (marks.get(at) ?? new Set()).add(title));
  }
  return marks;
}

/** Draws the lengths of streams, and what each length earns: in the chosen co-cluster, or else for everyone. */
function drawListening(view, grouping, cell) {
  const record = own(view.listening, cell ? grouping.name : "");
  const found = record?.distributions.find((each) => !cell || cellKey(each) === cellKey(cell));
  const title = "Listening time and rewards";
  const back = cell && showAllButton(cell);
  if (!found || cell?.count === 0) {
    fill("listening-head", head(title, null, back), empty(whyNoDistribution(view, cell)));
    plot("listening-chart", []);
    return;
  }
  const whose = cell ? cellName(grouping, cell) : "Everyone";
  const hint = !cell && grouping?.groups ? " Select a co-cluster to see its own." : "";
  const note =
    `${whose}: the mean μ is ${duration(found.mean_s)},` +
    ` with a stream counting half as much after each ${view.half_life}.` +
    ` Lines show the reward that a stream of each length earns.${hint}`;
  fill("listening-head", head(title, note, back));

  // Bins are even in the logarithm of time, so that is the axis.
  const { edges_s } = record;
  const binWidth = Math.log10(edges_s[2] / edges_s[0]) / 2;
  const everyone = own(view.listening, "")?.distributions[0] ?? found;
  const longest_s = edges_s[Math.max(everyone.streams.findLastIndex(Boolean), 12)];
  // Beside a co-cluster's own curves stand those that are the same for everyone.
  const curves = { ...everyone.curves, ...found.curves };
  const traces = [streamBars(found.streams, edges_s, binWidth), ...rewardLines(view, curves)];
  plot("listening-chart", traces, listeningLayout([-binWidth, Math.log10(longest_s)]));
}

function showAllButton(cell) {
  const showAll = () => {
    choose({ cell: null });
    const square = byId("clusters").querySelector(`[data-key="${cellKey(cell)}"]`);
    square.focus();
  };
  return element("button.plain", { "data-key": "all", onclick: showAll }, "Show all streams");
}

function whyNoDistribution(view, cell) {
  if (!cell && !live) return "Nothing was streamed.";
  if (!cell) return view.first_results ?? `A stream shows here once its impression's window of ${view.window} has ended.`;
  if (cell.count === 0) return "This co-cluster is empty.";
  return "Only the busiest co-clusters have a distribution, and this is not one.";
}

function streamBars(streams, edges_s, binWidth) {
  const total = streams.reduce((sum, each) => sum + each, 0);
  const binName = (edge, bin) =>
    bin ? `${duration(edges_s[bin - 1])} to ${duration(edge)}` : `up to ${duration(edge)}`;
  return {
    type: "bar",
    name: "Streams",
    x: edges_s.map((edge) => Math.log10(edge) - binWidth / 2),
    y: streams.map((each) => each / (total || 1)),
    width: binWidth * 0.9,
    customdata: edges_s.map(binName),
    marker: { color: colour("bar"), line: { width: 0 } },
    hovertemplate: "%{customdata}: %{y:.1%} of streams<extra></extra>",
  };
}

function rewardLines(view, curves) {
  const colours = rewardColours(view, Object.keys(curves));
  return Object.entries(curves).map(([name, { listen_s, reward }], index) => ({
    name,
    x: listen_s.map(Math.log10),
    y: reward,
    yaxis: "y2",
    customdata: listen_s.map(duration),
    mode: "lines",
    line: { color: colours[index], width: 2 },
    hovertemplate: "%{customdata} earns %{y}",
  }));
}

function listeningLayout(range) {
  const fixed = { showgrid: false, fixedrange: true };
  return {
    uirevision: "listening",
    hovermode: "closest",
    xaxis: { ...fixed, tickvals: TICKS_S.map(Math.log10), ticktext: TICKS_S.map(duration), range, showline: true },
    yaxis: { ...fixed, title: { text: "Share of streams" }, tickformat: ".0%", rangemode: "tozero" },
    yaxis2: {
      ...fixed,
      title: { text: "Reward" },
      overlaying: "y",
      side: "right",
      range: [0, 1.03],
      tickmode: "linear",
      dtick: 0.25,
    },
  };
}

/**
 * Returns a colour for each reward. It is that of a policy that learns from the reward, which is the policy of the same
 * name if that does. Any other reward gets a colour that is still free.
 */
function rewardColours(view, rewards) {
  const learner = (reward) =>
    [reward, ...view.coloured].find((name) => view.coloured.includes(name) && view.policies[name] === reward);
  const taken = rewards.map(learner).map((policy) => policy && policyColour(view, policy));
  const free = palette().filter((each) => !taken.includes(each));
  return taken.map((each) => each ?? free.pop() ?? colour("soft"));
}
