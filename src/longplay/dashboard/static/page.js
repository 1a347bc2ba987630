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
  part(drawWarnings, [view && failures(view), lostAt], lostAt);
  if (!view) return;
  const { summary, groups, listening, alerts } = view;
  const metric = view.metrics.find(({ name }) => `#${encodeURIComponent(name)}` === location.hash) ?? view.metrics[0];
  const grouping = view.groupings.includes(chosen.grouping) ? chosen.grouping : view.groupings[0];
  const cell = own(groups, grouping)?.cells.find(
    ({ user, item }) => user === chosen.cell?.user && item === chosen.cell?.item,
  );
  const { time, ...results } = summary ?? {};
  const header = [time, failures(view), alerts.length, lostAt, view.serving, view.rollout?.share, results.excluded];
  part(drawHeader, header, live, lostAt);
  part(drawRollout, view.rollout);
  part(drawGoal, results.goal);
  part(drawAnswer, [view.metrics.map(({ name }) => name), metric?.name, metric?.answer], metric);
  part(drawLeaderboard, [metric, results.policies, results.served, results.judged_share, chosen.against], metric);
  part(drawSegments, [metric?.name, metric?.ranking, results.segments], metric);
  part(drawSlates, [metric?.name, results.slates], metric);
  part(drawHistory, [metric?.name, metric?.history, alerts], metric);
  part(drawClusters, [metric?.name, metric?.ranking, groups, listening, results.cells, chosen], metric, grouping, cell);
  part(drawListening, [listening, grouping, cell, Object.keys(groups)], grouping, cell);
  part(drawTopItems, [listening, grouping, cell], grouping, cell);
  part(drawHealth, [results, view.standing, failures(view)]);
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
