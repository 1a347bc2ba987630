// The heat map of a grouping's co-clusters, and the top items of its item clusters.

const MEASURES = {
  mean_s: {
    label: "Mean μ",
    show: duration,
    note: "The mean length of a stream. Recent ones count most, and with few it is pulled toward its row and column.",
  },
  std_s: { label: "Spread σ", show: duration, note: "The standard deviation of a stream's length." },
  count: { label: "Streams", show: whole },
  lift: { label: "Lift", show: share },
};

const cellKey = ({ user, item }) => `${user}/${item}`;
const cellName = (grouping, { user, item }) => `${grouping.users[user].name} on ${grouping.items[item].name}`;

function drawClusters(view, metric, grouping, cell) {
  const groups = grouping?.groups;
  const names = view.groupings.map(({ name }) => [name, name]);
  const groupings =
    names.length > 1 && menu("Grouping", names, grouping.name, (grouping) => choose({ grouping, cell: null }));
  byId("clusters").classList.toggle("wide", groups?.items.length > 5);
  if (!groups)
    return fill("clusters", grouping && [head("Co-clusters", null, groupings), empty(whyUnfitted(view, grouping))]);
  const byPolicy = own(view.summary?.cells, grouping.name);
  const estimates = (policy) => own(own(byPolicy, policy), metric.name);
  const policies = metric?.ranking.filter((policy) => estimates(policy)?.n.length) ?? [];
  const policy = policies.includes(chosen.policy) ? chosen.policy : policies[0];
  const measures = Object.keys(MEASURES).filter((name) => name !== "lift" || policy);
  const measure = measures.includes(chosen.measure) ? chosen.measure : measures[0];
  const isLift = measure === "lift";
  const { squares, ends, gradient } = isLift
    ? liftSquares(estimates(policy), view.least_ess)
    : momentSquares(groups, measure);

  const square = (place) => {
    const { text, background, more } = squares.get(cellKey(place)) ?? { text: NONE, more: "no estimate" };
    const pressed = cell != null && cellKey(cell) === cellKey(place);
    const title = `${cellName(grouping, place)}: ${more}`;
    const onclick = () => choose({ cell: pressed ? null : place });
    const attributes = { "data-key": cellKey(place), "aria-pressed": pressed, "aria-label": title, title, onclick };
    return element("button", { ...attributes, style: background ? { background } : {} }, text);
  };
  const label = (side, { name, traits }, top) =>
    element(
      `span.${side}`,
      { title: present([name, traits, top && `such as ${top.id}`]).join(", ") },
      element("bdi", name),
      traits.map((trait) => element("small", trait)),
      top && element("small.id", "top: ", element("bdi", top.id)),
    );
  const grid = element(
    groups.users.length > 12 ? "div.heat.dense" : "div.heat",
    { style: { "grid-template-columns": `max-content repeat(${groups.items.length}, minmax(62px, 1fr))` } },
    element("span.row.column"),
    grouping.items.map((each, item) =>
      label("column", each, !grouping.features[1] && topItems(view, grouping)[item]?.[0]),
    ),
    grouping.users.map((each, user) => [label("row", each), groups.items.map((_, item) => square({ user, item }))]),
  );
  const notes = {
    lift: `Lift of ${policy} over what was logged, on ${metric?.name}: a description, not a verdict. Grey has an effective sample under ${view.least_ess}.`,
    count: countNote(groups),
  };
  const note =
    notes[measure] ??
    `${MEASURES[measure].note} Rewards that use ${grouping.name} judge a stream against its own co-cluster.`;
  const [rows, columns] = grouping.features.map((feature) => (feature ? ` by ${feature}` : ""));
  fill(
    "clusters",
    head("Co-clusters", note, groupings),
    element(
      "div.tabs",
      tabs(
        "Measure",
        measures.map((name) => [name, MEASURES[name].label]),
        measure,
        (measure) => choose({ measure }),
      ),
      isLift &&
        menu(
          "of",
          policies.map((name) => [name, name]),
          policy,
          (policy) => choose({ policy }),
        ),
    ),
    metric?.ranking.length > 0 && !policy && element("p.soft", `There is no Lift here. ${whyNoLift(view, byPolicy)}`),
    scroller("Co-clusters", grid),
    element(
      "div.scale.soft",
      ends.length > 0 && [
        element("span", MEASURES[measure].show(ends[0])),
        element("i", { style: { background: `linear-gradient(90deg, ${gradient.join(", ")})` } }),
        element("span", MEASURES[measure].show(ends[1])),
      ],
      element("span", `Rows are groups of users${rows}, and columns groups of items${columns}.`),
    ),
    terms("Stream", "Co-cluster"),
  );
}

function whyUnfitted(view, grouping) {
  const { name, every } = grouping;
  if (view.alerts.some(({ id }) => id.startsWith(`regroup_failed/${name}/`)))
    return `The grouping ${name} could not be fitted. Its alert below says why.`;
  if (live) return `The grouping ${name} has not been fitted yet. That happens every ${every}.`;
  if (!view.summary?.streams) return `The grouping ${name} had no stream to be fitted to.`;
  return `The grouping ${name} was never fitted: that happens every ${every}, and the log ends before the first time.`;
}

function whyNoLift({ summary, most_cell_tables }, byPolicy) {
  if (!summary.judged_share) return "It needs impressions that have a propensity.";
  if (byPolicy) return "No impression in a co-cluster has been judged.";
  return `It is kept for at most ${most_cell_tables} groupings × policies × metrics. Name fewer metrics, or give some policies a "group".`;
}

function countNote({ cells, since, unclustered }) {
  if (!since) return "The workers are of a release that does not count these.";
  const total = cells.reduce((sum, { count }) => sum + count, unclustered);
  const outside = unclustered ? ` ${whole(unclustered)} of them are in none, as their user or item has no group.` : "";
  return `The ${plural(total, "stream")} since ${moment(since)}, by the groups as they are now.${outside}`;
}

const tint = (name, share) => `color-mix(in srgb, var(--${name}) ${8 + 92 * share}%, var(--card))`;

/** Times and counts span orders of magnitude, so the colour follows their logarithm. */
function momentSquares(groups, measure) {
  const filled = groups.cells.filter((cell) => cell.count !== 0 && cell[measure] != null);
  const values = filled.map((cell) => cell[measure]);
  const ends = values.length ? [Math.min(...values), Math.max(...values)] : [];
  const [low, high] = ends.map(Math.log1p);
  const square = (cell) => ({
    text: MEASURES[measure].show(cell[measure]),
    background: tint("heat", (Math.log1p(cell[measure]) - low) / (high - low || 1)),
    more: `μ ${duration(cell.mean_s)}, σ ${duration(cell.std_s)}, ${plural(cell.count, "stream")}`,
  });
  const squares = new Map([
    ...groups.cells
      .filter(({ count }) => count === 0)
      .map((cell) => [cellKey(cell), { text: "empty", more: "no stream" }]),
    ...filled.map((cell) => [cellKey(cell), square(cell)]),
  ]);
  return { squares, ends, gradient: [tint("heat", 0), tint("heat", 1)] };
}

function liftSquares({ user, item, snips, lift, ess }, leastEss) {
  const logged = lift.map((each, n) => snips[n] - each);
  const shares = lift.map((each, n) => (ess[n] >= leastEss ? relative(each, logged[n]) : null));
  const reach = Math.max(...shares.map(Math.abs), 0);
  const square = (n) => ({
    text: liftText(lift[n], logged[n]).replace("points", "pt"),
    background: shares[n] != null && tint(lift[n] < 0 ? "loss" : "gain", Math.abs(shares[n]) / (reach || 1)),
    more: `lift ${liftText(lift[n], logged[n])}, to a value of ${number(snips[n])}, effective sample ${effective(ess[n])}`,
  });
  const squares = new Map(lift.map((_, n) => [cellKey({ user: user[n], item: item[n] }), square(n)]));
  return { squares, ends: reach ? [-reach, reach] : [], gradient: [tint("loss", 1), "var(--card)", tint("gain", 1)] };
}

const topItems = (view, grouping) =>
  (own(view.listening, grouping?.name)?.top_items ?? []).map((items) => items.toSorted((a, b) => b.count - a.count));

function drawTopItems(view, grouping, cell) {
  const clusters = topItems(view, grouping).slice(0, grouping?.items.length);
  const line = ({ id, count, complete }) =>
    element("li", element("bdi", id), count > 0 && element("small", `${complete ? "" : "at least "}${whole(count)}`));
  const list = (items, item) =>
    element(
      cell?.item === item ? "div.chosen" : "div",
      element("h3", element("bdi", grouping.items[item].name)),
      items.length ? element("ol", items.map(line)) : element("small", "No recent streams"),
    );
  const span = live ? "so far" : "in the whole log";
  fill(
    "top-items",
    clusters.length > 0 && [
      head(
        "Top items",
        `The most streamed of late in each group of ${grouping.name}. The number is all of the item's streams ${span}.`,
      ),
      scroller("Top items", element("div.lists", clusters.map(list))),
    ],
  );
}
