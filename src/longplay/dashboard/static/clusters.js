// This script draws the heat map of a grouping's co-clusters, and the top items of its item clusters.

const MEASURES = {
  mean_s: {
    label: "Mean μ",
    show: duration,
    note: "The mean length of a stream. Recent ones count most, and with few it is pulled toward its row and column.",
  },
  std_s: { label: "Spread σ", show: duration, note: "The standard deviation of a stream's length." },
  count: { label: "Streams", show: whole },
  lift: { label: "Lift" },
};

const cellKey = ({ user, item }) => `${user}/${item}`;
const cellName = (grouping, { user, item }) => `${grouping.users[user].name} on ${grouping.items[item].name}`;
const asOptions = (names) => names.map((name) => [name, name]);

function drawClusters(view, metric, grouping, cell) {
  const groups = grouping?.groups;
  byId("clusters").classList.toggle("wide", groups?.items.length > 5);
  if (!grouping) {
    fill("clusters");
    return;
  }
  if (!groups) {
    fill("clusters", head("Co-clusters", null, groupingMenu(view, grouping)), empty(whyUnfitted(view, grouping)));
    return;
  }
  const liftsOf = (policy) => own(own(grouping.lifts, policy), metric.name);
  const ranked = ranking(view, metric);
  const policies = ranked.filter((policy) => liftsOf(policy)?.cells.length);
  const policy = policies.includes(chosen.policy) ? chosen.policy : policies[0];
  const measures = Object.keys(MEASURES).filter((name) => name !== "lift" || policy);
  const measure = measures.includes(chosen.measure) ? chosen.measure : measures[0];
  const heat = measure === "lift" ? liftHeat(liftsOf(policy)) : momentHeat(groups, measure);
  const measureOptions = measures.map((name) => [name, MEASURES[name].label]);
  fill(
    "clusters",
    head("Co-clusters", measureNote(view, metric, grouping, measure, policy), groupingMenu(view, grouping)),
    element(
      "div.tabs",
      tabs("Measure", measureOptions, measure, (picked) => choose({ measure: picked })),
      measure === "lift" && menu("of", asOptions(policies), policy, (picked) => choose({ policy: picked })),
    ),
    ranked.length > 0 && !policy && element("p.soft", `There is no Lift here. ${whyNoLift(view, grouping)}`),
    scroller("Co-clusters", heatGrid(view, grouping, heat.squares, cell)),
    heatLegend(grouping, heat),
    terms("Stream", "Co-cluster"),
  );
}

function groupingMenu(view, grouping) {
  const names = view.groupings.map(({ name }) => name);
  if (names.length < 2) return null;
  return menu("Grouping", asOptions(names), grouping.name, (picked) => choose({ grouping: picked, cell: null }));
}

function measureNote(view, metric, grouping, measure, policy) {
  if (measure === "count") return countNote(grouping.groups);
  if (measure === "lift") {
    return (
      `Lift of ${policy} over ${referenceName(referenceOf(view))}, on ${metric.name}: a description, not a verdict.` +
      ` Grey has an effective sample under ${view.least_ess}.`
    );
  }
  return `${MEASURES[measure].note} Rewards that use ${grouping.name} judge a stream against its own co-cluster.`;
}

function heatGrid(view, grouping, squares, chosenCell) {
  const { users, items } = grouping.groups;
  const [, itemFeature] = grouping.features;
  const examples = itemFeature ? [] : topItems(view, grouping);
  const columnLabels = grouping.items.map((label, item) => clusterLabel("column", label, examples[item]?.[0]));
  const rows = grouping.users.map((label, user) => [
    clusterLabel("row", label),
    items.map((_, item) => heatSquare(grouping, { user, item }, squares, chosenCell)),
  ]);
  return element(
    users.length > 12 ? "div.heat.dense" : "div.heat",
    { style: { "grid-template-columns": `max-content repeat(${items.length}, minmax(62px, 1fr))` } },
    element("span.row.column"),
    columnLabels,
    rows,
  );
}

function clusterLabel(side, { name, traits }, topItem) {
  return element(
    `span.${side}`,
    { title: present([name, traits, topItem && `such as ${topItem.id}`]).join(", ") },
    element("bdi", name),
    traits.map((trait) => element("small", trait)),
    topItem && element("small.id", "top: ", element("bdi", topItem.id)),
  );
}

function heatSquare(grouping, cell, squares, chosenCell) {
  const key = cellKey(cell);
  const { text, background, details } = squares.get(key) ?? { text: NONE, details: "no estimate" };
  const pressed = chosenCell != null && cellKey(chosenCell) === key;
  const title = `${cellName(grouping, cell)}: ${details}`;
  const attributes = {
    "data-key": key,
    "aria-pressed": pressed,
    "aria-label": title,
    title,
    onclick: () => choose({ cell: pressed ? null : cell }),
    style: background ? { background } : {},
  };
  return element("button", attributes, text);
}

function heatLegend(grouping, { scale, gradient }) {
  const [userFeature, itemFeature] = grouping.features;
  const by = (feature) => (feature ? ` by ${feature}` : "");
  return element(
    "div.scale.soft",
    scale.length > 0 && [
      element("span", scale[0]),
      element("i", { style: { background: `linear-gradient(90deg, ${gradient.join(", ")})` } }),
      element("span", scale[1]),
    ],
    element("span", `Rows are groups of users${by(userFeature)}, and columns groups of items${by(itemFeature)}.`),
  );
}

function whyUnfitted(view, grouping) {
  const { name, every } = grouping;
  if (view.alerts.some(({ alert }) => alert.id.startsWith(`regroup_failed/${name}/`)))
    return `The grouping ${name} could not be fitted. Its alert below says why.`;
  if (live) return `The grouping ${name} has not been fitted yet. That happens every ${every}.`;
  if (!view.summary?.streams) return `The grouping ${name} had no stream to be fitted to.`;
  return `The grouping ${name} was never fitted: that happens every ${every}, and the log ends before the first time.`;
}

function whyNoLift({ summary, most_cell_tables }, grouping) {
  if (!summary.judged_share) return "It needs impressions that have a propensity.";
  if (grouping.lifts) return "No impression in a co-cluster has been judged.";
  const limit = `It is kept for at most ${most_cell_tables} groupings × policies × metrics.`;
  return `${limit} Name fewer metrics, or give some policies a "group".`;
}

function countNote({ cells, since, unclustered }) {
  if (!since) return "The workers are of a release that does not count these.";
  const total = cells.reduce((sum, { count }) => sum + count, unclustered);
  const outside = unclustered ? ` ${whole(unclustered)} of them are in none, as their user or item has no group.` : "";
  return `The ${plural(total, "stream")} since ${moment(since)}, by the groups as they are now.${outside}`;
}

const tint = (name, share) => `color-mix(in srgb, var(--${name}) ${8 + 92 * share}%, var(--card))`;

/** Returns a moment's heat map. Times and counts span orders of magnitude, so colour follows their logarithm. */
function momentHeat(groups, measure) {
  const { show } = MEASURES[measure];
  const filled = groups.cells.filter((cell) => cell.count !== 0 && cell[measure] != null);
  const values = filled.map((cell) => cell[measure]);
  const least = Math.min(...values);
  const most = Math.max(...values);
  const span = Math.log1p(most) - Math.log1p(least) || 1;
  const squares = new Map();
  for (const cell of groups.cells) {
    if (cell.count === 0) squares.set(cellKey(cell), { text: "empty", details: "no stream" });
  }
  for (const cell of filled) {
    squares.set(cellKey(cell), {
      text: show(cell[measure]),
      background: tint("heat", (Math.log1p(cell[measure]) - Math.log1p(least)) / span),
      details: `μ ${duration(cell.mean_s)}, σ ${duration(cell.std_s)}, ${plural(cell.count, "stream")}`,
    });
  }
  const scale = values.length ? [show(least), show(most)] : [];
  return { squares, scale, gradient: [tint("heat", 0), tint("heat", 1)] };
}

/** Returns the heat map of a policy's lifts. */
function liftHeat({ cells, scale }) {
  const squares = new Map();
  for (const cell of cells) {
    squares.set(cellKey(cell), {
      text: cell.brief_lift,
      background: cell.shade != null && tint(cell.shade < 0 ? "loss" : "gain", Math.abs(cell.shade)),
      details: `lift ${cell.lift}, to a value of ${cell.value}, effective sample ${whole(cell.ess)}`,
    });
  }
  return { squares, scale, gradient: [tint("loss", 1), "var(--card)", tint("gain", 1)] };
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
