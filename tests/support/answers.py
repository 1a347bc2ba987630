"""Summaries and studies that are made by hand, so that a test of a page knows every figure and runs no pipeline."""

from longplay.schemas.goal import PolicyVerdict, RelativeLift, SegmentEstimate
from longplay.schemas.results import ListenTime
from longplay.schemas.rollout import ArmComparison, ArmValue, Look, Rollout
from longplay.schemas.study import BASELINE, Measure, Model, Study, Verdict
from longplay.schemas.summary import Check, Comparison, Estimate, Logged, SummaryRecord
from longplay.shadow.verdicts.goal import GoalSettings, conclude

TIME = "2026-01-02T03:04:05Z"
LOGGED_VALUE = 0.1
BASE_VALUE = 0.2
METRICS = "saved", "played"
CHECKS = dict.fromkeys(["fresh_draws", "whole_log", "no_account_decides", "still_true"], Check("passed"))


def verdict(name, saved, played, **fields):
    """A verdict whose lifts over the baseline are known to within 2%."""
    lifts = {"saved": saved, "played": played}
    lifts = {metric: RelativeLift(lift, lift - 0.02, lift + 0.02) for metric, lift in lifts.items()}
    return PolicyVerdict(**{"verdict": name, "blend": {"saved": 1}, "lifts": lifts, "n": 900} | fields)


BAIT = {
    "saves_only": verdict("reject", 1.2, -0.3),
    "bold": verdict("wait", 0.8, -0.04, more_impressions=5000),
    "mixed": verdict("ship", 0.6, -0.01),
}
"""The policy that the goal rejects is declared first, and gains the most on the goal's metric."""


def settings_of(policies, more=""):
    lines = [f'rewards.{metric}.kind = "threshold"' for metric in METRICS]
    lines += [f'policies.{name}.reward = "saved"' for name in ["base", *policies]]
    return "\n".join([*lines, 'goal = {metric = "saved", guardrails.played = 0.05, baseline = "base"}', more])


def goal_of(policies, baseline="base"):
    return conclude(GoalSettings(metric="saved", guardrails={"played": 0.05}, baseline=baseline), policies, alpha=0.05)


def segments_of(policies):
    def estimate(lift):
        gain = BASE_VALUE * lift.relative
        return SegmentEstimate(n=400, snips=BASE_VALUE + gain, lift=gain, lower=gain - 0.01, upper=gain + 0.01)

    by_policy = {name: {metric: estimate(each.lifts[metric]) for metric in METRICS} for name, each in policies.items()}
    return {"tier": {"free": by_policy, "paid": by_policy}}


def _comparison(policy, against, metric, value):
    reference = LOGGED_VALUE if against == "logged" else BASE_VALUE
    lift, margin = value - reference, 0.02 * reference
    side = "better" if lift > margin else "worse" if lift < -margin else "undecided"
    return Comparison(policy, against, metric, 900, lift, lift - margin, lift + margin, side, reference)


def summary_of(policies, **fields):
    """A summary in which the baseline earns twice what was logged, so that each lift shows what it is over."""
    lifts = {name: {metric: each.lifts[metric].relative for metric in METRICS} for name, each in policies.items()}
    estimates, comparisons = {}, []
    for name, by_metric in ({"base": dict.fromkeys(METRICS, 0)} | lifts).items():
        for metric, lift in by_metric.items():
            value = BASE_VALUE * (1 + lift)
            estimates.setdefault(name, {})[metric] = Estimate(n=900, snips=value, ess=500, lower=0.1, upper=0.5)
            comparisons += [_comparison(name, other, metric, value) for other in ("logged", "base") if other != name]
    usual = {
        "agent": "learn",
        "time": TIME,
        "impressions": 900,
        "listen_s": ListenTime(mean=None, std=None),
        "judged_share": 1.0,
        "goal": goal_of(policies),
        "logged": dict.fromkeys(METRICS, Logged(n=900, mean=LOGGED_VALUE)),
        "policies": estimates,
        "comparisons": comparisons,
        "segments": segments_of(policies),
        "checks": CHECKS,
    }
    return SummaryRecord(**usual | fields)


def rollout_of(policy="mixed", **fields):
    """A fixed share whose policy earns next to nothing."""
    arms = ArmComparison(ArmValue(0.01, 0.005, 0.02), ArmValue(0.2, 0.19, 0.21), -0.95, -0.98, -0.9)
    usual = {
        "id": "r",
        "policy": policy,
        "control": "base",
        "share": 0.5,
        "state": "holding",
        "step": 0,
        "started": TIME,
        "message": "It is surely worse on saved. End it with `longplay rollback`.",
        "look": Look(time=TIME, share=0.5, impressions={"treatment": 8000, "control": 8000}),
        "metrics": dict.fromkeys(METRICS, arms),
        "harmed": ["saved"],
    }
    return Rollout(**usual | fields)


def study_of(policies, baseline="base", **fields):
    """A study with a goal, in which no reward wins."""
    usual = {
        "goal": goal_of(policies, baseline),
        "segments": segments_of(policies),
        "train_impressions": 2700,
        "test_impressions": 900,
        "test_from": TIME,
        "ranked_users": 50,
        "duplicates": 0,
        "dead_letters": 0,
        "groupings": {},
        "models": {
            BASELINE: Model("30 s", 0.5, {"saved": {"precision_at_1": Measure(0.5, 0, 0, 0)}}, {}, {"item": 1.0}),
            "long": Model("long", 0.5, {"saved": {"precision_at_1": Measure(0.8, 0.6, -0.01, 1.3)}}, {}, {"item": 1.0}),
        },
        "notes": [],
        "verdicts": {"saved": Verdict(measure="precision_at_1", winner=None, message="On saved, nothing beat it.")},
        "settings": "",
        "warnings": [],
    }
    return Study(**usual | fields)
