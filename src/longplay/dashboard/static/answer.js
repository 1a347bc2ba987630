// This script draws the small parts of the answer, whose model is in `longplay/answer/model.py`.
// Every verdict and lift comes as text. No script words or rounds one.

const leaderboardOf = (view, metric) => own(view.answer?.leaderboards, metric?.name);

/** Returns the names of the policies on a metric, best first. */
const ranking = (view, metric) => leaderboardOf(view, metric)?.rows.map(({ policy }) => policy) ?? [];

const badge = ({ text, tone }) => element(`span.badge.${tone}`, text);

/** Returns a value or a lift with its interval under it. Any tone but the neutral one sets it in a badge. */
function figure({ text, interval }, tone = "neutral") {
  const spec = tone === "neutral" ? "b" : `b.badge.${tone}`;
  return [element(spec, text ?? NONE), interval && element("small", interval)];
}

function statement({ headline, sureness, rest }) {
  return [element("h2", headline, sureness ? element("span", sureness) : null), rest ? element("p.rest", rest) : null];
}
