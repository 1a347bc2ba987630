// Plotly reads labels as a kind of HTML, so it is given only our own words and the settings' names: never an event's.

const TICKS_S = [1, 5, 30, 180, 1800, 10800, 86400];

function plot(id, traces, layout) {
  const chart = byId(id);
  chart.hidden = !traces.length;
  if (chart.hidden) return Plotly.purge(chart);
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

function drawHistory(view, metric) {
  const { lines = [], span, span_ms, start_ms } = metric?.history ?? {};
  byId("history").hidden = !lines.length;
  if (!lines.length) return plot("history-chart", []);
  // Plotly would show a number as local time.
  const utc = (time) => new Date(time).toISOString().slice(0, -1);
  const x = lines[0].value.map((_, n) => utc(start_ms + (n + 0.5) * span_ms));
  const thin = (ess) => ess != null && ess < view.least_ess;
  const grey = (policy) => policy !== LOGGED && !view.coloured.includes(policy);
  const traces = lines.map(({ policy, value, ess }) => ({
    name: policy === LOGGED ? "As logged" : policy,
    x,
    y: value,
    customdata: ess,
    mode: "lines+markers",
    ...(grey(policy) && { opacity: 0.3, showlegend: false, hoverinfo: "skip" }),
    line: { color: policyColour(view, policy), width: 2, dash: policy === LOGGED ? "dot" : "solid" },
    marker: {
      size: ess.map((each) => (thin(each) ? 7 : 4)),
      symbol: ess.map((each) => (thin(each) ? "circle-open" : "circle")),
      opacity: 1,
      line: { width: 0 },
    },
    hovertemplate: grey(policy) ? "" : "%{y:.3~r} (effective sample %{customdata:,})",
  }));
  const marks = driftMarks(view, metric, start_ms);
  if (marks.size) {
    traces.push({
      name: "Drift alert",
      x: [...marks.keys()].map(utc),
      y: [...marks.keys()].map(() => 0.97),
      yaxis: "y2",
      text: [...marks.values()].map((kinds) => [...kinds].join(", ")),
      mode: "markers",
      marker: { symbol: "triangle-down", size: 11, color: colour("doubt") },
      hovertemplate: "%{text}",
    });
  }
  const line = { color: colour("doubt"), width: 1, dash: "dot" };
  const hollow = lines.some(({ ess }) => ess.some(thin))
    ? ` A hollow one has an effective sample under ${view.least_ess}.`
    : "";
  const marked = marks.size ? " A mark stands where its alert was raised, which is after the change." : "";
  const greyed = lines.some(({ policy }) => grey(policy))
    ? ` The ${view.coloured.length} leading policies are in colour.`
    : "";
  const value = view.summary?.slates ? "the value of one slot alone" : "the value";
  const note = `Each point is ${value} on ${metric.name} over ${span}, and carries no verdict.${greyed}${hollow}${marked}`;
  fill("history-head", head("Value over time", note));
  plot("history-chart", traces, {
    uirevision: metric.name,
    hovermode: "x unified",
    xaxis: {
      type: "date",
      showgrid: false,
      showline: true,
      hoverformat: "%Y-%m-%d %H:%M UTC",
      ...(x.length === 1 && { range: [utc(start_ms), utc(start_ms + span_ms)] }),
    },
    yaxis: { fixedrange: true },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: [...marks.keys()]
      .map(utc)
      .map((at) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 0.97, line, layer: "below" })),
  });
}

/** By time, the names of the drifts that bear on this metric. A value's alert has the id KIND/POLICY/METRIC/TIME. */
function driftMarks(view, metric, start_ms) {
  const marks = new Map();
  for (const { id, kind, time } of view.alerts) {
    const at = Date.parse(time) - view.window_ms; // the chart goes by when impressions were shown
    const { title, is_drift, is_by_metric } = view.alert_kinds[kind];
    if (!is_drift || at < start_ms || (is_by_metric && id.split("/")[2] !== metric.name)) continue;
    marks.set(at, (marks.get(at) ?? new Set()).add(title));
  }
  return marks;
}

function drawListening(view, grouping, cell) {
  const record = own(view.listening, cell ? grouping.name : "");
  const found = record?.distributions.find((each) => !cell || (each.user === cell.user && each.item === cell.item));
  const title = "Listening time and rewards";
  const showAll = () => {
    choose({ cell: null });
    byId("clusters")
      .querySelector(`[data-key="${cellKey(cell)}"]`)
      .focus();
  };
  const back = cell && element("button.plain", { "data-key": "all", onclick: showAll }, "Show all streams");
  if (!found || cell?.count === 0) {
    const rare =
      cell?.count === 0
        ? "This co-cluster is empty."
        : "Only the busiest co-clusters have a distribution, and this is not one.";
    const why = cell ? rare : live ? "Nothing has been streamed yet." : "Nothing was streamed.";
    fill("listening-head", head(title, null, back), empty(why));
    return plot("listening-chart", []);
  }
  // Bins are even in the logarithm of time, so that is the axis.
  const { edges_s } = record;
  const width = Math.log10(edges_s[2] / edges_s[0]) / 2;
  const total = found.streams.reduce((sum, each) => sum + each, 0);
  const bars = {
    type: "bar",
    name: "Streams",
    x: edges_s.map((edge) => Math.log10(edge) - width / 2),
    y: found.streams.map((each) => each / (total || 1)),
    width: width * 0.9,
    customdata: edges_s.map((edge, n) =>
      n ? `${duration(edges_s[n - 1])} to ${duration(edge)}` : `up to ${duration(edge)}`,
    ),
    marker: { color: colour("bar"), line: { width: 0 } },
    hovertemplate: "%{customdata}: %{y:.1%} of streams<extra></extra>",
  };
  // Beside a co-cluster's own curves stand those that are the same for everyone.
  const curves = { ...own(view.listening, "")?.distributions[0]?.curves, ...found.curves };
  const colours = rewardColours(view, Object.keys(curves));
  const lines = Object.entries(curves).map(([name, { listen_s, reward }], n) => ({
    name,
    x: listen_s.map(Math.log10),
    y: reward,
    yaxis: "y2",
    customdata: listen_s.map(duration),
    mode: "lines",
    line: { color: colours[n], width: 2 },
    hovertemplate: "%{customdata} earns %{y}",
  }));
  const whose = cell ? cellName(grouping, cell) : "Everyone";
  const hint = !cell && grouping?.groups ? " Select a co-cluster to see its own." : "";
  const note =
    `${whose}: the mean μ is ${duration(found.mean_s)}, with a stream counting half as much after each ${view.half_life}.` +
    ` Lines show the reward that a stream of each length earns.${hint}`;
  fill("listening-head", head(title, note, back));
  const everyone = own(view.listening, "")?.distributions[0] ?? found;
  const longest = edges_s[Math.max(everyone.streams.findLastIndex(Boolean), 12)];
  plot("listening-chart", [bars, ...lines], {
    uirevision: "listening",
    hovermode: "closest",
    xaxis: {
      tickvals: TICKS_S.map(Math.log10),
      ticktext: TICKS_S.map(duration),
      range: [-width, Math.log10(longest)],
      showgrid: false,
      showline: true,
      fixedrange: true,
    },
    yaxis: {
      title: { text: "Share of streams" },
      tickformat: ".0%",
      rangemode: "tozero",
      showgrid: false,
      fixedrange: true,
    },
    yaxis2: {
      title: { text: "Reward" },
      overlaying: "y",
      side: "right",
      range: [0, 1.03],
      tickmode: "linear",
      dtick: 0.25,
      showgrid: false,
      fixedrange: true,
    },
  });
}

/** For each, that of the policy of the same name, or else of the first that learns from it, or else a free one. */
function rewardColours(view, rewards) {
  const learner = (reward) =>
    [reward, ...view.coloured].find((name) => view.coloured.includes(name) && view.policies[name] === reward);
  const taken = rewards.map(learner).map((policy) => policy && policyColour(view, policy));
  const free = palette().filter((each) => !taken.includes(each));
  return taken.map((each) => each ?? free.pop() ?? colour("soft"));
}
