// This script draws the rollout: its step, what it waits for or why it rolled back, and what each arm has earned.

function drawRollout({ rollout }) {
  if (!rollout) {
    fill("rollout");
    return;
  }
  const { headline, rest } = rollout.statement;
  const headings = ["What happened", "Lift", rollout.policy, `${rollout.control} (control)`];
  fill(
    "rollout",
    head(`Rollout of ${rollout.policy}`, null, badge(rollout.state)),
    element("p", element("b", `${headline} `), prose(rest)),
    rollout.measured && [
      table("Rollout", headings, rollout.rows.map(rolloutRow)),
      element("p.soft", `${rollout.measured} The intervals are over users, and allow for every look.`),
      terms("Lift", "Control", "listen_s_per_user", "days_per_user", "Bucket"),
    ],
  );
}

function rolloutRow({ name, treatment, control, lift, tone }) {
  return [name, figure(lift, tone), figure(treatment), figure(control)];
}
