// This script draws the whole page. A report holds its view, and the live page asks for one again and again.

const REFRESH_MS = 3000;
const HIDDEN_REFRESH_MS = 30000;
const PATIENCE_MS = 15000;
const dark = matchMedia("(prefers-color-scheme: dark)");
const live = !byId("view");
const drawn = new Map();
let view = live ? null : JSON.parse(byId("view").textContent);
/** Since when the requests for the view have failed, and the status of the last. It is null while they succeed. */
let lost = null;
let askedAt = -Infinity;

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
  const isKnown = linked.against === LOGGED || own(view?.policies, linked.against ?? "") !== undefined;
  const against = isKnown ? linked.against : referenceOf(view);
  const unknown = [];
  if (metric && linked.metric !== "" && linked.metric !== metric.name) {
    unknown.push(`There is no metric "${linked.metric}", so ${metric.name} is shown.`);
  }
  if (metric && linked.against != null && !isKnown) {
    unknown.push(`There is no policy "${linked.against}", so lifts are over ${referenceName(against)}.`);
  }
  return { metric, against, unknown };
}

function draw() {
  const failing = failures(view, lost);
  const down = Boolean(lost || view?.is_down);
  const { metric, against, unknown } = followLink();
  drawTitle(failing);
  part(drawWarnings, [failing, unknown, view?.serving, view?.first_results], failing, unknown);
  byId("results").hidden = !view || view.is_starting;
  if (!view) return;
  const { time, ...results } = view.summary ?? {};
  const header = [view.impressions_up_to, failing, view.alerts.length, view.served, results.excluded];
  part(drawHeader, header, failing, down);
  if (view.is_starting) return;
  view.coloured = colouredPolicies(view, metric);
  drawResults(metric, against, down);
  drawGrouping(metric);
  part(drawHealth, [results, view.has_reports, failing], failing);
  part(drawAlerts, [view.alerts, chosen.allAlerts], chosen.allAlerts);
}

function drawResults(metric, against, down) {
  const { answer, summary, coloured } = view;
  const board = leaderboardOf(view, metric);
  part(drawRollout, view.rollout);
  part(drawGoal, [answer?.goal, answer?.checks_in_brief, coloured]);
  part(drawAnswer, [metric?.name, board?.statement, against, down], metric, against, down);
  const figures = [summary?.policies, summary?.served, summary?.means, summary?.judged_share, answer?.checks_in_brief];
  part(drawLeaderboard, [metric?.name, board, figures, against], metric, against);
  part(drawSegments, [metric?.name, ranking(view, metric), answer?.segments], metric);
  part(drawSlates, [metric?.name, summary?.slates, answer?.slates], metric);
  part(drawHistory, [metric?.name, metric?.history, view.alerts, summary?.excluded, ranking(view, metric), coloured], metric);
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
  part(drawListening, [listening, groups, cell, view.coloured, view.first_results], grouping, cell);
  part(drawTopItems, [listening, groups, cell], grouping, cell);
}

/** Says whether a menu is open. Drawing again would shut it under the reader's hand. */
function choosing() {
  const openMenu = CSS.supports("selector(:open)") ? "select:open" : "select:focus:hover";
  return document.querySelector(openMenu) != null;
}

async function ask() {
  askedAt = performance.now();
  let status = null;
  try {
    // This is not relative to the document, since fetch refuses an address that was opened with a password in it.
    const address = new URL("dashboard/view.json", location.origin + location.pathname);
    const headers = { "X-Requested-With": "fetch" }; // so that an outdated token is refused, and not prompted for
    const response = await fetch(address, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.ok) {
      view = await response.json();
      lost = null;
      return;
    }
    status = response.status;
  } catch {
    // No answer came, which the notice says.
  }
  lost = { since: lost?.since ?? Date.now(), status };
}

/** Asks for the view again and again. A tab in the background asks seldom, to keep its title true. */
async function refresh() {
  if (!document.hidden || performance.now() - askedAt >= HIDDEN_REFRESH_MS) await ask();
  setTimeout(refresh, REFRESH_MS);
  if (!choosing()) draw();
}

addEventListener("hashchange", draw);
dark.addEventListener("change", draw);
if (live) refresh();
else draw();
