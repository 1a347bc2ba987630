// This script draws the small parts of the answer, whose model is in `longplay/answer/model.py`.
// Every verdict and lift comes as text. No script words or rounds one.

const leaderboardOf = (view, metric) => own(view.answer?.leaderboards, metric?.name);

/** Returns the names of the policies on a metric, best first. With a goal, that is the goal's order on every metric. */
const ranking = (view, metric) => leaderboardOf(view, metric)?.rows.map(({ policy }) => policy) ?? [];

/** Sorts things as their policies rank. One whose policy has no rank comes last. */
function inRankOrder(view, metric, things, policyOf) {
  const ranked = ranking(view, metric);
  const place = (thing) => (ranked.includes(policyOf(thing)) ? ranked.indexOf(policyOf(thing)) : ranked.length);
  return things.toSorted((one, other) => place(one) - place(other));
}

/** Returns what lifts are over, unless the reader chooses another. */
const referenceOf = (view) => view?.answer?.reference ?? LOGGED;
const referenceName = (policy) => (policy === LOGGED ? "the logged policy" : policy);

const badge = ({ text, tone }) => element(`span.badge.${tone}`, text);

/** Returns a value or a lift with its interval under it. Any tone but the neutral one sets it in a badge. */
function figure({ text, interval }, tone = "neutral") {
  const spec = tone === "neutral" ? "b" : `b.badge.${tone}`;
  return [element(spec, text ?? NONE), interval && element("small", interval)];
}

function statement({ headline, sureness, rest }) {
  return [
    element("h2", prose(headline), sureness ? element("span", sureness) : null),
    rest ? element("p.rest", prose(rest)) : null,
  ];
}

/** Returns a button that says how the checks on the verdicts stand, and leads to them. */
function checksButton({ checks_in_brief: brief }) {
  if (!brief) return null;
  return element(`button.badge.${brief.tone}`, { "data-key": "checks", onclick: () => goTo("health") }, brief.text);
}
