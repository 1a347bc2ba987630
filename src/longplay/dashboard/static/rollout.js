// The rollout: its step, what it waits for or why it rolled back, and what each arm has earned.

const ROLLOUT_STATES = {
  holding: ["undecided", "holding"],
  ramping: ["undecided", "ramping"],
  done: ["better", "done"],
  rolled_back: ["worse", "rolled back"],
};
const PER_BUCKET = { impressions: "Impressions for each bucket of users", listen_s: "Seconds of listening for each" };

function drawRollout({ rollout }) {
  if (!rollout) return fill("rollout");
  const { policy, control, look } = rollout;
  const [tone, state] = ROLLOUT_STATES[rollout.state];
  const step = rollout.state === "ramping" ? `Step ${rollout.step + 1}: ` : "";
  const value = (arm) => [element("b", number(arm.mean)), element("small", interval(arm, number))];
  const row = (name, each, harmed) => [
    name,
    value(each.treatment),
    value(each.control),
    [element(harmed ? "b.badge.worse" : "b", share(each.relative)), element("small", interval(each, share))],
  ];
  const rows = [
    ...Object.entries(rollout.metrics).map(([name, each]) => row(name, each, rollout.harmed.includes(name))),
    ...Object.entries(rollout.per_bucket).map(([name, each]) => row(PER_BUCKET[name], each)),
  ];
  const measured =
    look &&
    `Measured at ${percent(look.share)} of users, up to ${moment(look.time)}:` +
      ` ${plural(look.impressions.treatment, "impression")} of ${policy}, and ${whole(look.impressions.control)} of` +
      ` ${control}. The intervals are over users, and allow for every look.`;
  fill(
    "rollout",
    head(`Rollout of ${policy}`, null, element(`span.badge.${tone}`, state)),
    element("p", element("b", `${step}${percent(rollout.share)} of users get it. `), rollout.message),
    look && [
      table("Rollout", ["What happened", policy, `${control} (control)`, "Lift"], rows),
      element("p.soft", measured),
      terms("Lift", "Control", "Bucket"),
    ],
  );
}
