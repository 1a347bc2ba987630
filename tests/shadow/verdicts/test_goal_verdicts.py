"""The rule of the goal's verdicts, and their sentences."""

import math

import pytest

from longplay.schemas.goal import RelativeLift
from longplay.shadow.verdicts.goal import GoalSettings, conclude
from longplay.shadow.verdicts.rules import policy_verdict

GOAL = GoalSettings("saved", {"stream_30s": 0.05}, "baseline")
SHIP = (0.55, 0.33, 0.7), (-0.025, -0.039, -0.011)
WAIT = (0.8, 0.6, 1), (-0.04, -0.06, -0.02)
DOOMED = (0.9, 0.6, 1), (-0.06, -0.08, -0.04)
REJECT = (1.2, 1, 1.4), (-0.39, -0.42, -0.36)


def judged(saved, streams, reason=None, times=4, doubt=lambda claim: None):
    lifts = {"saved": RelativeLift(*saved), "stream_30s": RelativeLift(*streams)}
    counts = {"n": 20_000, "impressions": 100_000}
    return policy_verdict(GOAL, lifts, **counts, reason=reason, traffic_needed=lambda claim: times, doubt=doubt)


@pytest.mark.parametrize(
    ("saved", "streams", "expected"),
    [
        (*SHIP, "ship"),
        (*WAIT, "wait"),
        (*REJECT, "reject"),
        ((0.1, 0, 0.2), SHIP[1], "wait"),
        (SHIP[0], (-0.03, -0.05, -0.01), "wait"),
        ((-0.1, -0.2, 0), SHIP[1], "reject"),
        ((0.5, 0.1, None), SHIP[1], "ship"),
        ((None, None, None), SHIP[1], "wait"),
    ],
)
def test_ship_needs_every_limit_to_hold_surely_and_reject_one_to_fail_surely(saved, streams, expected):
    assert judged(saved, streams).verdict == expected
    assert judged(saved, streams, "Few impressions.").verdict == "wait"


@pytest.mark.parametrize(
    ("policies", "recommended", "first"),
    [
        (
            {"rare": REJECT, "bold": WAIT, "tuned": SHIP, "shy": ((0.1, 0.05, 0.2), SHIP[1])},
            "tuned",
            "Ship tuned: +55% saved, for −2.5% stream_30s (at most 5% is allowed). Against baseline, it is 95% sure of"
            " +33% to +70% on saved and −3.9% to −1.1% on stream_30s.",
        ),
        (
            {"rare": REJECT, "doomed": DOOMED, "bold": WAIT},
            None,
            "Wait: bold shows +80% saved, for −4.0% stream_30s (at most 5% is allowed), and about 300,000 more"
            " impressions should prove it.",
        ),
        ({"rare": REJECT, "doomed": DOOMED}, None, "Wait: doomed shows +90% saved, for −6.0% stream_30s"),
        (
            {"rare": REJECT},
            None,
            "Reject every policy: the best on saved, rare, gives +120% saved, for −39% stream_30s",
        ),
        ({"new": (*SHIP, "Few impressions.")}, None, "Wait: new cannot be judged on the goal. Few impressions."),
        ({}, None, "No policy is compared with the baseline."),
    ],
)
def test_the_answer_is_about_the_best_policy_and_names_its_price(policies, recommended, first):
    goal = conclude(GOAL, {name: judged(*each) for name, each in policies.items()}, 0.05)
    assert (goal.recommended, goal.message[: len(first)]) == (recommended, first)


def test_a_policy_at_its_limit_is_promised_no_verdict():
    goal = conclude(GOAL, {"edge": judged(*WAIT, times=math.inf)}, 0.05)
    assert goal.policies["edge"].more_impressions is None
    assert "too near a limit" in goal.message


def test_a_gain_on_a_guardrail_is_not_worded_as_a_cost():
    message = conclude(GOAL, {"p": judged(SHIP[0], (0.63, 0.5, 0.7))}, 0.05).message
    assert message.startswith("Ship p: +55% saved, for +63% stream_30s (it may fall by 5%).")


def test_a_doubt_on_any_limit_holds_a_ship_and_only_doubts_on_all_its_failures_hold_a_reject():
    def on_streams(claim):
        return "It may have changed." if claim.metric == "stream_30s" else None

    assert [judged(*each, doubt=on_streams).verdict for each in (SHIP, REJECT)] == ["wait", "wait"]
    assert judged((-0.2, -0.3, -0.1), REJECT[1], doubt=on_streams).verdict == "reject"


def test_a_policy_that_is_held_back_still_leads_one_with_less_promise_and_is_not_recommended():
    goal = conclude(GOAL, {"doomed": judged(*DOOMED), "held": judged(*SHIP, doubt=lambda _: "Rows may be lost.")}, 0.05)
    assert goal.recommended is None
    assert goal.message.startswith("Wait: held shows +55% saved")
    assert goal.message.endswith("on average. Rows may be lost.")
