// This script explains the field's words, each in the first card that uses it.

const TERMS = {
  Impression: "one item shown to one user.",
  Policy: "a way of choosing what to show.",
  Lift: "how much more a policy earns, as a share of what it is compared with.",
  Interval: "the range under each figure, in which the true value very likely lies.",
  Guardrail: "a metric that may fall only so far.",
  Blend: "the weights of the rewards that a policy learns from.",
  "Ship, wait, reject": "it surely meets the goal, that is still open, or it surely fails.",
  Value: "the metric as it would have been with that policy, estimated from the log (by SNIPS).",
  "Effective sample": "how many impressions the estimate is worth.",
  Propensity: "the chance that the logged item had of being shown. Only impressions that have one can judge a policy.",
  Undecided: "the interval of the lift includes 0.",
  Control: "the policy that the other users get.",
  listen_s_per_user: "seconds of listening in this step, for each user of an arm, also those who stopped coming.",
  days_per_user: "the same for days with a play.",
  Bucket: "a small, fixed share of the users, which gets one of the two.",
  Segment: "the impressions that share the value of one feature.",
  Slate: "all the items that one decision shows together.",
  "One slot alone":
    "what a slot would earn if the policy chose only that. It credits one good item in every slot, and decides nothing.",
  item: "the item's id, by which a model knows how well it does.",
  history: "how much the user has listened to the same item, artist, genre and so on.",
  Stream: "an impression that was played.",
  "Co-cluster": "one group of similar users, listening to one group of similar items.",
};
const BASIC_TERMS = ["Impression", "Policy", "Lift", "Interval"];

const terms = (...names) =>
  element(
    "p.terms",
    present(names).map((name) => [element("b", `${name}: `), `${TERMS[name]} `]),
  );

const meanings = (view, names) =>
  element(
    "p.terms",
    view.metrics
      .filter(({ name }) => names.includes(name))
      .map(({ name, meaning }) => [element("b", `${name}: `), `${meaning}. `]),
  );
