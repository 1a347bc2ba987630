// This script draws the whole page. A report holds its view, and the live page asks for one again and again.

const REFRESH_MS = 3000;
const PATIENCE_MS = 15000;
const dark = matchMedia("(prefers-color-scheme: dark)");
const live = !byId("view");
const drawn = new Map();
let view = live ? null : JSON.parse(byId("view").textContent);
let lostAt = null;

/** Draws a part only if what it shows has changed, so that text stays selected and tips stay up. */
function part(drawPart, shown, ...parameters) {
  const key = JSON.stringify([dark.matches, shown]);
  if (drawn.get(drawPart) === key) return;
  drawn.set(drawPart, key);
  drawPart(view, ...parameters);
}

/** Returns the metric and the policy that the address names, and a message for each that the view does not have. */
function followLink() {
  const linked = link();
  const metric = view?.metrics.find(({ name }) => name === linked.metric) ?? view?.metrics[0];
  const against = own(view?.policies, linked.against) === undefined ? LOGGED : linked.against;
  const unknown = [];
  if (metric && linked.metric !== "" && linked.metric !== metric.name) {
    unknown.push(`There is no metric "${linked.metric}", so ${metric.name} is shown.`);
  }
  if (metric && linked.against !== against) {
    unknown.push(`There is no policy "${linked.against}", so lifts are over the logged one.`);
  }
  return { metric, against, unknown };
}

function draw() {
  const failing = failures(view, lostAt);
  const down = outage(view, lostAt) != null;
  const { metric, against, unknown } = followLink();
  part(drawWarnings, [failing, unknown, view?.serving], failing, unknown);
  byId("results").hidden = !view || view.starting != null;
  if (!view) return;
  const { time, ...results } = view.summary ?? {};
  const served = [view.serving, view.pinned, view.rollout?.policy, view.rollout?.share];
  part(drawHeader, [time, failing, view.alerts.length, served, results.excluded], failing, down);
  if (view.starting) return;
  view.coloured = colouredPolicies(view, metric);
  drawResults(metric, against, down);
  drawGrouping(metric);
  part(drawHealth, [results, view.standing, failing], failing);
  part(drawAlerts, [view.alerts, chosen.allAlerts], chosen.allAlerts);
}

function drawResults(metric, against, down) {
  const { answer, summary, coloured } = view;
  const board = leaderboardOf(view, metric);
  part(drawRollout, view.rollout);
  part(drawGoal, [answer?.goal, coloured]);
  part(drawAnswer, [metric?.name, board?.statement, against, down], metric, against, down);
  const figures = [summary?.policies, summary?.served, summary?.means, summary?.judged_share];
  part(drawLeaderboard, [metric?.name, board, figures, against], metric, against);
  part(drawSegments, [metric?.name, ranking(view, metric), answer?.segments], metric);
  part(drawSlates, [metric?.name, summary?.slates], metric);
  part(drawHistory, [metric?.name, metric?.history, view.alerts, coloured], metric);
  const reliant = reliantPolicy(view, metric);
  part(drawReliance, [summary?.relies_on, reliant, view.serving, coloured], reliant);
}

function drawGrouping(metric) {
  const { listening } = view;
  const grouping = view.groupings.find(({ name }) => name === chosen.grouping) ?? view.groupings[0];
  const cell = chosen.cell && grouping?.groups?.cells.find((each) => cellKey(each) === cellKey(chosen.cell));
  const clusters = [metric?.name, ranking(view, metric), grouping, listening, view.alerts.length, chosen];
  part(drawClusters, clusters, metric, grouping, cell);
  const groups = [grouping?.name, grouping?.groups];
  part(drawListening, [listening, groups, cell, view.coloured], grouping, cell);
  part(drawTopItems, [listening, groups, cell], grouping, cell);
}

/** Says whether a menu is open. Drawing again would shut it under the reader's hand. */
function choosing() {
  const openMenu = CSS.supports("selector(:open)") ? "select:open" : "select:focus:hover";
  return document.querySelector(openMenu) != null;
}

async function refresh() {
  if (!view || !document.hidden) {
    try {
      // This is not relative to the document, since fetch refuses an address that was opened with a password in it.
      const address = new URL("dashboard/view.json", location.origin + location.pathname);
      const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (!response.ok) throw new Error(response.statusText);
      view = await response.json();
      lostAt = null;
    } catch {
      lostAt ??= Date.now();
    }
  }
  setTimeout(refresh, REFRESH_MS);
  if (!choosing()) draw();
}

addEventListener("hashchange", draw);
dark.addEventListener("change", draw);
if (live) refresh();
else draw();
