// The heat map of a grouping's co-clusters, and the top items of its item clusters.

const MEASURES = {
  mean_s: { label: "Mean μ", show: duration, note: "The mean length of a stream." },
  std_s: { label: "Spread σ", show: duration, note: "The standard deviation of a stream's length." },
  streams: { label: "Streams", show: compact, note: "The number of recent streams." },
  lift: { label: "Lift", show: roughly },
};

function drawClusters(view, metric, grouping, cell) {
  const groups = own(view.groups, grouping);
  const names = view.groupings.map((name) => [name, name]);
  const groupings =
    names.length > 1 && menu("Grouping", names, grouping, (grouping) => choose({ grouping, cell: null }));
  if (!groups) {
    const why = empty(`The grouping ${grouping} has not been fitted yet.`);
    return fill("clusters", grouping && [head("Co-clusters", null, groupings), why]);
  }
  const byPolicy = own(view.summary?.cells, grouping);
  const estimates = (policy) => own(own(byPolicy, policy), metric.name);
  const policies = metric?.ranking.filter((policy) => estimates(policy)?.n.length) ?? [];
  const policy = policies.includes(chosen.policy) ? chosen.policy : policies[0];
  const measures = Object.keys(MEASURES).filter((name) => name !== "lift" || policy);
  const measure = measures.includes(chosen.measure) ? chosen.measure : measures[0];
  const isLift = measure === "lift";
  const { squares, ends, gradient } = isLift
    ? liftSquares(estimates(policy), view.least_ess)
    : momentSquares(groups, measure);

  const square = (user, item) => {
    const { text, background, more } = squares.get(`${user}/${item}`) ?? { text: NONE, more: "no estimate" };
    const pressed = cell?.user === user && cell?.item === item;
    const title = `User cluster ${user}, item cluster ${item}: ${more}`;
    const onclick = () => choose({ cell: pressed ? null : { user, item } });
    const attributes = { "data-key": `${user}/${item}`, "aria-pressed": pressed, "aria-label": title, title, onclick };
    return element("button", { ...attributes, style: background ? { background } : {} }, text);
  };
  const grid = element(
    Math.max(groups.users.length, groups.items.length) > 8 ? "div.heat.dense" : "div.heat",
    { style: { "grid-template-columns": `max-content repeat(${groups.items.length}, minmax(min-content, 1fr))` } },
    element("span"),
    groups.items.map((size, item) => {
      const top = own(view.listening, grouping)?.top_items[item]?.[0];
      return element(
        "span",
        { title: plural(size, "member") },
        `I${item}`,
        top && element("small", element("bdi", top.id)),
      );
    }),
    groups.users.map((size, user) => [
      element("span", { title: plural(size, "member") }, `U${user}`),
      groups.items.map((_, item) => square(user, item)),
    ]),
  );
  const note = isLift
    ? `Lift of ${policy} over what was logged, on ${metric.name}: a description, not a verdict. Grey has an effective sample under ${view.least_ess}.`
    : `${MEASURES[measure].note} Rewards that use ${grouping} judge a stream against its own co-cluster.`;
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
    element("div.scroll", grid),
    element(
      "div.scale.soft",
      ends.length > 0 && [
        element("span", MEASURES[measure].show(ends[0])),
        element("i", { style: { background: `linear-gradient(90deg, ${gradient.join(", ")})` } }),
        element("span", MEASURES[measure].show(ends[1])),
      ],
      element("span", "Rows are user clusters, and columns item clusters."),
    ),
  );
}

const tint = (name, share) => `color-mix(in srgb, var(--${name}) ${8 + 92 * share}%, var(--card))`;

/** Times and counts span orders of magnitude, so the colour follows their logarithm. */
function momentSquares(groups, measure) {
  const values = groups.cells.map((cell) => cell[measure]).filter((value) => value != null);
  const ends = values.length ? [Math.min(...values), Math.max(...values)] : [];
  const [low, high] = ends.map(Math.log1p);
  const square = (cell) => ({
    text: MEASURES[measure].show(measure === "streams" ? Math.round(cell.streams) : cell[measure]),
    background: cell[measure] != null && tint("heat", (Math.log1p(cell[measure]) - low) / (high - low || 1)),
    more: `μ ${duration(cell.mean_s)}, σ ${duration(cell.std_s)}, ${whole(cell.streams)} recent streams`,
  });
  const squares = new Map(groups.cells.map((cell) => [`${cell.user}/${cell.item}`, square(cell)]));
  return { squares, ends, gradient: [tint("heat", 0), tint("heat", 1)] };
}

function liftSquares({ user, item, lift, se, ess }, leastEss) {
  const reach = Math.max(...lift.filter((_, n) => ess[n] >= leastEss).map(Math.abs), 0);
  const square = (n) => ({
    text: roughly(lift[n]),
    background: ess[n] >= leastEss && tint(lift[n] < 0 ? "loss" : "gain", Math.abs(lift[n]) / (reach || 1)),
    more: `lift ${signed(lift[n])}, standard error of the value ${number(se[n])}, effective sample ${effective(ess[n])}`,
  });
  const squares = new Map(lift.map((_, n) => [`${user[n]}/${item[n]}`, square(n)]));
  return { squares, ends: reach ? [-reach, reach] : [], gradient: [tint("loss", 1), "var(--card)", tint("gain", 1)] };
}

function drawTopItems(view, grouping, cell) {
  const clusters = own(view.listening, grouping)?.top_items ?? [];
  const line = ({ id, streams }) => element("li", element("bdi", id), element("small", `${whole(streams)}×`));
  const list = (items, item) =>
    element(
      cell?.item === item ? "div.chosen" : "div",
      element("h3", `Item cluster ${item}`),
      items.length ? element("ol", items.map(line)) : element("small", "No recent streams"),
    );
  fill(
    "top-items",
    clusters.length > 0 && [
      head("Top items", `The most streamed in each item cluster of ${grouping}, with their recent streams.`),
      element("div.lists.scroll", clusters.map(list)),
    ],
  );
}
