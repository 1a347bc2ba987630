"""What servers do with a rollout, from the records of the models topic."""

import json
from types import SimpleNamespace

import pytest
from pytest import approx

from harness.events import encoded
from harness.running import plan_of
from longplay.bandit.exploration import Rule
from longplay.decoding.decoder import own_form
from longplay.schemas.errors import LongplayError
from longplay.schemas.rollout import RampStep, Rollout
from longplay.serving.decide import Decision, decide
from longplay.serving.live_policy import LivePolicy
from longplay.state.model_registry import promotions_record, step_record
from longplay.state.promotions import Promotion, Served, Split, in_force, rolled_back
from longplay.validation.requests import validate_request

PLAN = plan_of("""
rewards.r = {kind = "threshold"}
policies.ranker = {scores = "mine", epsilon = 0.2}
policies.new = {explore = "uniform"}
""")
CANDIDATES = [{"id": n, "scores": {"mine": n}} for n in range(4)]
REQUESTS = [validate_request(encoded({"id": n, "user": n, "candidates": CANDIDATES})) for n in range(4000)]


def rollout(share=0.05, id="a", salt="s", ramp=True):
    control = Served(0, "ranker", PLAN.policies["ranker"].rule, None)
    return [Promotion(1, "new", Rule(), None, Split(id, salt, control, share, ramp))]


def answers(promotions, *steps):
    serving, decisions = LivePolicy(PLAN, "models", lambda: b""), list(map(Decision, REQUESTS))
    pairs = [promotions_record(promotions), *map(step_record, steps)]
    serving.take([SimpleNamespace(offset=0, key=key, value=value) for key, value in pairs], True, 0)
    for own, snapshot, assignment in serving.arms(0).split(decisions):
        decide(own, snapshot, b"", assignment)
    assert own_form(decisions[0].impressions[0]), "or a decoder would be given it"
    return [json.loads(decision.impressions[0]) for decision in decisions]


def treated(*arguments):
    return {shown["user"] for shown in answers(*arguments) if shown["policy"] == "new"}


def test_each_arm_logs_its_own_propensity_with_the_teams_ranker_as_the_control():
    found = {(shown["rollout"]["arm"], shown["policy"], round(shown["propensity"], 9)) for shown in answers(rollout())}
    assert found == {("treatment", "new", 0.25), ("control", "ranker", 0.85), ("control", "ranker", 0.05)}


def test_a_higher_share_keeps_those_who_are_in_and_a_new_salt_draws_others():
    few, more, others = treated(rollout()), treated(rollout(), RampStep("a", 1, 0.25)), treated(rollout(0.25, salt="t"))
    assert (len(few), len(more), len(others)) == approx((200, 1000, 1000), abs=70)
    assert few < more
    assert len(more & others) == approx(250, abs=50)


def test_the_highest_step_counts_and_a_rollback_is_final_in_any_order():
    first, second, back = RampStep("a", 1, 0.25), RampStep("a", 2, 0.5), RampStep("a", 1, 0, "Harm.")
    assert {shown["rollout"]["share"] for shown in answers(rollout(), second, first)} == {0.5}
    for steps in [back, second, RampStep("a", 3, 1)], [second, back, first]:
        assert {(shown["policy"], "rollout" in shown) for shown in answers(rollout(), *steps)} == {("ranker", False)}
    done = answers(rollout(), RampStep("a", 3, 1))
    assert {(shown["policy"], "rollout" in shown) for shown in done} == {("new", False)}


def test_a_worker_that_wakes_cannot_undo_a_command():
    late = RampStep("a", 4, 1)
    assert treated(rolled_back(rollout(), in_force(rollout(), []), 1), late) == set()
    assert treated(rollout(id="b", ramp=False), late, RampStep("a", 0, 0, "Harm.")) == treated(rollout())


def test_with_no_promotion_below_it_the_control_is_each_servers_own_live_policy_and_stays_after_a_rollback():
    stack = rollout()
    stack[0].split.control = Served(0, "of-other-settings", Rule(), None)
    found = {(shown["policy"], shown["rollout"]["control"]) for shown in answers(stack)}
    assert found == {("new", "ranker"), ("ranker", "ranker")}
    assert {shown["policy"] for shown in answers(rolled_back(stack, in_force(stack, []), 1))} == {"ranker"}


def test_a_rollback_that_comes_just_after_the_ramps_own_does_not_undo_the_control():
    stack, steps = [Promotion(1, "ranker", Rule(), None), *rollout()], [RampStep("a", 0, 0, "Harm.")]
    stack = rolled_back(stack, in_force(stack, steps), 1)
    assert (len(stack), in_force(stack, steps).report(None).message) == (2, "Harm.")
    assert rolled_back(stack, in_force(stack, steps), 1) == []
    with pytest.raises(LongplayError, match="nothing to undo"):
        rolled_back(stack[1:], in_force(stack, steps), 1)


def test_what_a_learner_measured_is_shown_only_for_the_promotion_and_the_step_in_force():
    measured = Rollout(id="a", policy="new", control="ranker", share=0.05, state="ramping", step=0, waiting_for="hold")
    assert in_force(rollout(), []).report(measured).waiting_for == "hold"
    assert in_force(rollout(), []).report(measured, behind=True).waiting_for == "behind"
    assert in_force(rollout(id="b"), []).report(measured).waiting_for == "results"
    assert in_force(rollout(), [RampStep("a", 1, 0.25)]).report(measured).waiting_for == "results"


def test_the_time_of_a_rollback_is_that_of_the_command_or_the_ramp_whichever_came_first():
    by_command = rolled_back(rollout(), in_force(rollout(), []), 120_000)
    harm = RampStep("a", 0, 0, "Harm.", time_ms=60_000)
    cases = (rollout(), []), (by_command, []), (rollout(), [harm]), (by_command, [harm])
    times = [in_force(stack, steps).report(None).rolled_back for stack, steps in cases]
    assert times == [None, "1970-01-01T00:02:00Z", "1970-01-01T00:01:00Z", "1970-01-01T00:01:00Z"]
