// This script draws which features a policy's models rely on.

const REST = "other";

/** Returns the policy to draw: the reader's choice, or else the one that is served, or else the one that leads. */
function reliantPolicy(view, metric) {
  const known = Object.keys(view.summary?.relies_on ?? {});
  return [chosen.reliant, view.serving, ...ranking(view, metric), ...known].find((name) => known.includes(name));
}

function drawReliance(view, policy) {
  if (policy === undefined) {
    fill("reliance");
    return;
  }
  const { relies_on: byPolicy } = view.summary;
  const { decisions, shares } = byPolicy[policy];
  const options = Object.keys(byPolicy).map((name) => [name, name === view.serving ? `${name} (served)` : name]);
  const note =
    "Each feature's share of what sets one candidate's score apart from the others'." +
    ` It is from a sample of ${plural(decisions, "decision")}, of which the latest count most.`;
  const largest = Math.max(...Object.values(shares));
  const line = ([name, share]) =>
    element(
      name === REST ? "li.rest" : "li",
      element("bdi", name === REST ? "All others" : name),
      element("i", { "aria-hidden": true, style: { width: `${(100 * share) / largest}%` } }),
      element("span", `${(100 * share).toFixed(1)}%`),
    );
  fill(
    "reliance",
    head("What the models rely on", note, menu("Models of", options, policy, (reliant) => choose({ reliant }))),
    element("ol.shares", { style: { "--colour": policyColour(view, policy) } }, Object.entries(shares).map(line)),
    terms("item", "history"),
  );
}
