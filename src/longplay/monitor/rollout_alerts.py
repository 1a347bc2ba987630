"""The alerts of a rollout. The id of each names its promotion, so that a reader can tell whether that is in force."""

from collections.abc import Mapping
from typing import NamedTuple

from longplay.answer.numbers import interval, percent
from longplay.schemas.alerts import ROLLED_BACK, ROLLOUT_HARMS, SAMPLE_RATIO_MISMATCH, WRONG_ARM, Alert
from longplay.schemas.rollout import END_BY_COMMAND, Assignment, share_text
from longplay.shadow.rollouts.experiment import Experiment


class HarmfulRollout(NamedTuple):
    """A rollout whose policy is surely worse than its control, and the sentence that says by how much."""

    logged: Assignment
    evidence: str


def evidence_of_harm(experiment: Experiment, limits: Mapping[str, float]) -> str:
    logged = experiment.logged
    costs = []
    for name in experiment.harmed:
        found = experiment.comparisons[name]
        margin = f", where it may fall by {share_text(-limits[name])}" if limits.get(name) else ""
        costs.append(f"{name} is {percent(found.relative)} ({interval(found)}){margin}")
    share = share_text(logged.share)
    return f"At {share} of users, {logged.policy} is surely worse than {logged.control}: {' and '.join(costs)}."


def harm_alert(logged: Assignment, evidence: str, time_ms: int) -> Alert:
    if not logged.ramp:
        return ROLLOUT_HARMS.alert(time_ms, f"{evidence} {END_BY_COMMAND}", about=logged.id)
    message = f"{evidence} Its ramp has rolled back, unless a command had ended it. `longplay status` says more."
    return ROLLED_BACK.alert(time_ms, message, about=logged.id)


def promoted_since_alert(logged: Assignment, evidence: str, time_ms: int) -> Alert:
    """Makes the alert for a harmful policy that is still served. Its id names the policy, as the rollout is over."""
    message = f"{evidence} A later command keeps it served. Undo that with `longplay rollback`, or promote another."
    return ROLLOUT_HARMS.alert(time_ms, message, about=logged.policy)


def wrong_arms_text(experiment: Experiment) -> str:
    return (
        f"{experiment.step.wrong_arms:,} impressions of the rollout of {experiment.logged.policy} log another arm than"
        " their user's hash gives, and are left out. Publish each impression with the user that its request named."
    )


def mismatch_text(experiment: Experiment) -> str:
    logged = experiment.logged
    users = experiment.look.users if experiment.look else None
    assert users, "only a look finds a mismatch"
    return (
        f"At {share_text(logged.share)} of users, {logged.policy} has had {users.treatment:,} users and"
        f" {logged.control} {users.control:,}. The treatment is surely off its share, by {percent(users.mismatch)}, so"
        " the arms cannot be compared. Look for requests that fail, come back empty or are not logged in one arm. Then"
        " roll back, and promote again."
    )


def mismatch_alert(experiment: Experiment) -> Alert:
    return SAMPLE_RATIO_MISMATCH.alert(experiment.step.last_ms, mismatch_text(experiment), about=experiment.logged.id)


def wrong_arm_alert(experiment: Experiment) -> Alert:
    return WRONG_ARM.alert(experiment.step.last_ms, wrong_arms_text(experiment), about=experiment.logged.id)
