// The whole page. A report holds its view, and the live page asks for one again and again.

const REFRESH_MS = 3000;
const PATIENCE_MS = 15000;
const dark = matchMedia("(prefers-color-scheme: dark)");
const live = !byId("view");
const drawn = new Map();
let view = live ? null : JSON.parse(byId("view").textContent);
let lostAt = null;

/** A part is drawn again only when what it shows has changed, so that text stays selected and tips stay up. */
function part(drawPart, shown, ...parameters) {
  const key = JSON.stringify([dark.matches, shown]);
  if (drawn.get(drawPart) === key) return;
  drawn.set(drawPart, key);
  drawPart(view, ...parameters);
}

function draw() {
  const failing = failures(view, lostAt);
  const down = outage(view, lostAt) != null;
  const linked = link();
  const metric = view?.metrics.find(({ name }) => name === linked.metric) ?? view?.metrics[0];
  const against = own(view?.policies, linked.against) === undefined ? LOGGED : linked.against;
  const unknown = present([
    metric &&
      linked.metric !== "" &&
      linked.metric !== metric.name &&
      `There is no metric "${linked.metric}", so ${metric.name} is shown.`,
    metric && linked.against !== against && `There is no policy "${linked.against}", so lifts are over the logged one.`,
  ]);
  part(drawWarnings, [failing, unknown, view?.serving], failing, unknown);
  byId("results").hidden = !view || view.starting != null;
  if (!view) return;
  const { time, ...results } = view.summary ?? {};
  const served = [view.serving, view.pinned, view.rollout?.policy, view.rollout?.share];
  part(drawHeader, [time, failing, view.alerts.length, served, results.excluded], failing, down);
  if (view.starting) return;

  const { listening, alerts } = view;
  const coloured = (view.coloured = colouredPolicies(view, metric));
  const grouping = view.groupings.find(({ name }) => name === chosen.grouping) ?? view.groupings[0];
  const cell = chosen.cell && grouping?.groups?.cells.find((each) => cellKey(each) === cellKey(chosen.cell));
  part(drawRollout, view.rollout);
  part(drawGoal, [results.goal, coloured]);
  part(drawAnswer, [metric?.name, metric?.answer, against, down], metric, against, down);
  const leaderboard = [metric, results.policies, results.served, results.means, results.judged_share, against];
  part(drawLeaderboard, leaderboard, metric, against);
  part(drawSegments, [metric?.name, metric?.ranking, results.segments], metric);
  part(drawSlates, [metric?.name, results.slates], metric);
  part(drawHistory, [metric?.name, metric?.history, alerts, coloured], metric);
  const clusters = [metric?.name, metric?.ranking, grouping, listening, results.cells, alerts.length, chosen];
  part(drawClusters, clusters, metric, grouping, cell);
  part(drawListening, [listening, grouping, cell, coloured], grouping, cell);
  part(drawTopItems, [listening, grouping, cell], grouping, cell);
  part(drawHealth, [results, view.standing, failing], failing);
  part(drawAlerts, [alerts, chosen.allAlerts], chosen.allAlerts);
}

/** Drawing again would shut a menu under the reader's hand. */
const choosing = () =>
  CSS.supports("selector(:open)")
    ? document.querySelector("select:open")
    : document.querySelector("select:focus:hover");

async function refresh() {
  if (!view || !document.hidden) {
    try {
      // Not relative to the document: fetch refuses an address that was opened with a password in it.
      const address = new URL("dashboard/view.json", location.origin + location.pathname);
      const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (!response.ok) throw new Error(response.statusText);
      [view, lostAt] = [await response.json(), null];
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
