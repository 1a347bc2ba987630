"""When a ramp goes up, waits and rolls back. The users are simulated, and the hold is a day."""

import msgspec
import numpy as np
import pytest
from pytest import approx

from harness.events import START_MS
from harness.ramp_worlds import DAY_MS, HOUR_MS, SETTINGS, Population, evaluator_of, new_ramp, observe
from harness.running import plan_of, run
from longplay.dashboard.state import time_ms
from longplay.schemas.columns import Categories
from longplay.schemas.packing import decode, encode
from longplay.schemas.rollout import RampStep
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import Traffic
from longplay.stages.evaluate.state import EvaluateState
from longplay.stages.processor import Output
from longplay.state.promotions import in_force
from tests.support.rows import values_of

PLAN = plan_of(SETTINGS)
CLOSED_MS = 4 * HOUR_MS + 30_000


def shown(hours, share=0.05, step=0, start_h=0, ramp=True, id="a", per_hour=2000, **lifts):
    population = Population(np.random.default_rng(0), 100_000, **lifts)
    assignment = msgspec.structs.replace(in_force(new_ramp("a", share, ramp), []).assignment, step=step, id=id)
    times_ms = (START_MS + round(hour * HOUR_MS) for hour in (start_h, start_h + hours))
    return population.examples(*times_ms, round(hours * per_hour), assignment)


def is_treated(examples):
    return examples.assignments.mapped(lambda each: each.arm == "treatment", False, bool)


def after(*batches, plan=PLAN):
    evaluator = evaluator_of(plan)
    outputs = [observe(evaluator, examples) for examples in batches]
    return evaluator, [alert for each in outputs for alert in each.alerts]


def test_it_goes_up_once_a_whole_hold_has_closed_and_only_once():
    evaluator, _ = after(shown(23.9))
    assert (evaluator.ramp(None), evaluator.report().waiting_for) == ([], "hold")
    observe(evaluator, shown(0.2, start_h=23.9))
    assert evaluator.ramp(None) == [RampStep("a", 1, 0.25)]
    observe(evaluator, shown(30, start_h=24.1))  # from a server that has not heard
    report = evaluator.report()
    assert (evaluator.ramp(None), report.share, report.step, report.waiting_for) == ([], 0.25, 1, "results")


def test_each_arms_value_is_the_mean_of_its_impressions_up_to_the_look():
    examples = shown(25)
    report = after(examples)[0].report()
    seen = np.arange(len(examples)) < sum(report.look.impressions.values())
    assert examples.time_ms[seen][-1] - examples.time_ms[0] == approx(DAY_MS, abs=300_000)
    treated = is_treated(examples)
    for arm, rows, buckets in ("treatment", seen & treated, 500), ("control", seen & ~treated, 9500):
        assert getattr(report.metrics["saved"], arm).mean == approx(examples.rewards["saved"][rows].mean())
        assert getattr(report.per_bucket["impressions"], arm).mean == approx(rows.sum() / buckets)
        assert getattr(report.per_bucket["listen_s"], arm).mean == approx(examples.listen_s[rows].sum() / buckets)


def test_it_does_not_go_up_while_results_are_behind_and_does_once_they_are_not():
    evaluator, _ = after(shown(25))
    caught_up_ms = START_MS + 25 * HOUR_MS + CLOSED_MS
    assert (evaluator.ramp(caught_up_ms + 61_000), evaluator.report().waiting_for) == ([], "behind")
    assert evaluator.ramp(caught_up_ms)


def test_it_does_not_go_up_just_after_a_stall():
    evaluator, _ = after(shown(25))
    evaluator.stalled(START_MS + 25 * HOUR_MS)
    assert (evaluator.ramp(None), evaluator.report().waiting_for) == ([], "behind")
    observe(evaluator, shown(2, start_h=25))
    assert evaluator.ramp(None)


def test_time_without_results_does_not_count_toward_the_hold():
    evaluator, _ = after(shown(2, per_hour=10_000), shown(2, start_h=72, per_hour=10_000))
    assert evaluator.ramp(None) == []
    assert "23% has closed" in evaluator.report().message  # four hours, and an hour and a half of the gap


def test_it_does_not_go_up_on_a_goal_that_nobody_earns_or_on_one_arm_or_with_no_goal():
    unearned, whole = shown(25), shown(25)
    unearned.rewards["saved"] *= 0
    for examples in unearned, whole.where(~is_treated(whole)):
        evaluator, _ = after(examples)
        assert (evaluator.ramp(None), evaluator.report().waiting_for) == ([], "results")
    evaluator, _ = after(whole, plan=plan_of(SETTINGS.partition("}}")[2]))
    assert (evaluator.ramp(None), evaluator.report().waiting_for) == ([], "goal")


@pytest.mark.parametrize(("kept", "from_hour", "cause"), [(0, 1, "results"), (0, 24.5, "results"), (0.05, 0, "shares")])
def test_it_does_not_go_up_while_one_arms_impressions_are_lost(kept, from_hour, cause):
    examples = shown(27, share=0.25)
    lost = is_treated(examples)
    lost &= (examples.time_ms > START_MS + from_hour * HOUR_MS) & (np.arange(len(examples)) % 100 >= 100 * kept)
    evaluator, _ = after(examples.where(~lost))
    assert (evaluator.ramp(None), evaluator.report().waiting_for) == ([], cause)


def test_it_does_not_go_up_while_one_arm_logs_little_more_than_each_users_first_impression():
    examples = shown(25, share=0.25, per_hour=20_000)
    is_first = np.zeros(len(examples), bool)
    is_first[np.unique(examples.user_hashes, return_index=True)[1]] = True
    evaluator, _ = after(examples.where(is_first | ~is_treated(examples)))
    assert (evaluator.ramp(None), evaluator.report().waiting_for) == ([], "results")
    assert "Are some lost?" in evaluator.report().message


def test_the_last_step_is_not_taken_on_too_few_users_even_with_no_guardrail():
    examples, plan = shown(25, share=0.5), plan_of(SETTINGS.replace("streamed = 0.05", ""))
    assert after(examples, plan=plan)[0].ramp(None)
    for arm in is_treated(examples), ~is_treated(examples):
        examples.user_hashes[arm] = examples.user_hashes[arm][0]
    evaluator, _ = after(examples, plan=plan)
    assert (evaluator.ramp(None), evaluator.report().waiting_for) == ([], "results")
    assert "enough users" in evaluator.report().message


def test_a_metric_with_a_gap_starts_its_step_again_when_it_becomes_a_guardrail():
    state, examples, output = EvaluateState(), shown(5), Output()
    before = evaluator_of(plan_of(SETTINGS.replace("streamed = 0.05", "")), state)
    before.observe(examples, np.array([examples.rewards["saved"], np.full(len(examples), np.nan)]), output)
    assert list(before.report().metrics) == ["saved"]
    observe(evaluator := evaluator_of(PLAN, state), shown(5, start_h=5))
    assert list(evaluator.report().metrics) == ["saved", "streamed"]


def test_only_the_last_step_needs_the_guardrails_proved():
    assert after(shown(25, share=0.25, per_hour=100))[0].ramp(None)
    evaluator, _ = after(shown(25, share=0.5, per_hour=100))
    assert (evaluator.ramp(None), evaluator.report().waiting_for) == ([], "guardrails")
    evaluator, _ = after(shown(25, share=0.5, streamed_lift=0.2))
    assert (evaluator.ramp(None), evaluator.report().state) == ([RampStep("a", 1, 1.0)], "done")


@pytest.mark.parametrize(("metric", "lifts"), [("streamed", {"streamed_lift": -0.4}), ("saved", {"saved_lift": -0.5})])
def test_harm_rolls_a_ramp_back_for_good_and_says_why(metric, lifts):
    evaluator = evaluator_of(PLAN)
    output = observe(evaluator, shown(25, share=0.5, per_hour=8000, **lifts))
    [step], [alert], report = output.ramp_steps, output.alerts, evaluator.report()
    assert (step.share, alert.kind, report.state, report.harmed) == (0, "rolled_back", "rolled_back", [metric])
    assert f"{metric} is −" in step.reason == report.message
    assert time_ms(report.rolled_back) == time_ms(report.look.time) + PLAN.settings.join.window
    assert observe(evaluator, shown(50, start_h=25, step=1, streamed_lift=0.3)).ramp_steps == evaluator.ramp(None) == []


def test_harm_at_a_fixed_share_raises_one_alert_and_changes_nothing():
    evaluator, alerts = after(shown(50, share=0.5, ramp=False, streamed_lift=-0.4))
    assert ([each.kind for each in alerts], evaluator.ramp(None)) == (["rollout_harms"], [])
    assert (evaluator.report().state, evaluator.report().share) == ("holding", 0.5)


def test_arms_that_are_not_the_users_own_raise_one_alert_and_hold_the_ramp():
    examples = shown(25)
    examples.user_hashes = examples.user_hashes + 1
    evaluator, alerts = after(examples)
    assert ([each.kind for each in alerts], evaluator.ramp(None)) == (["wrong_arm"], [])
    assert evaluator.report().waiting_for == "arms"


def test_batches_and_restarts_change_nothing_while_servers_disagree_on_the_step():
    examples, ahead, other = shown(30, per_hour=300), *(shown(30, 0.25, 1, per_hour=300, id=id) for id in "ab")
    random = np.random.default_rng(1)
    for source in ahead, other:
        rows = random.random(len(examples)) < np.linspace(-0.3, 0.7, len(examples))
        examples.assignments = Categories.of(
            np.where(rows, values_of(source.assignments), values_of(examples.assignments))
        )
        examples.user_hashes[rows] = source.user_hashes[rows]
    states = []
    for size in len(examples), 97:
        state = EvaluateState()
        for start in range(0, len(examples), size):
            observe(evaluator_of(PLAN, state), examples.rows(start, start + size))
            state = decode(encode(state), EvaluateState)
        assert (state.experiments["a"].logged.step, state.experiments["a"].step.looks > 0) == (1, True)
        states.append(encode(state))
    assert states[0] == states[1]


def test_it_remembers_three_promotions_and_only_those_of_its_own_policies():
    state = EvaluateState()
    for n in range(6):
        observe(evaluator_of(PLAN, state), shown(0.1, start_h=n, id=f"p{n}"))
    assert list(state.experiments) == ["p3", "p4", "p5"]
    assert after(shown(1), plan=plan_of(f"{SETTINGS.rstrip()[:-1]}, group = 'g'}}"))[0].report() is None


SPLIT = """
join = {clock = "replay"}
shadow = {reward_models = false}
rewards.stream_30s = {kind = "threshold"}
policies.old = {reward = "stream_30s", epsilon = 0.6}
policies.new = {reward = "stream_30s", epsilon = 0.1}
policies.random = {explore = "uniform"}
"""


@pytest.mark.long
def test_shadow_estimates_during_a_split_match_the_truth_and_a_backtest_of_its_log_agrees():
    traffic = Traffic("music", 0)
    loop, at_random, events = Loop(plan_of(SPLIT), traffic, "old"), [], []
    loop.roll_out("new", 0.5, ramp=False, salt="s")
    for step in loop.run(40_000, 5 * DAY_MS):
        at_random += traffic.world.truth(step.visits).probability_of_at_least(30).mean(axis=1).tolist()
        events += [value for _, value in step.events]
    summary = loop.pipeline.summary()
    estimate, served = summary.policies["random"]["stream_30s"], summary.served
    assert estimate.snips == approx(np.mean(at_random), abs=3 * estimate.se)
    assert estimate.mean_weight == approx(1, abs=0.03)
    assert summary.logged["stream_30s"].mean > np.mean(at_random) + 8 * estimate.se, "or the log's mean would do"
    for policy in "old", "new":
        estimate = summary.policies[policy]["stream_30s"]
        assert estimate.snips == approx(served[policy]["stream_30s"].mean, abs=4 * estimate.se)
    assert summary.rollout.metrics["stream_30s"].lower > 0
    assert run(events, SPLIT).summary["rollout"] == msgspec.to_builtins(summary.rollout)


@pytest.mark.parametrize("own", ["canary", 3, {"id": "a"}, [1], None])
def test_a_producers_own_field_of_that_name_is_ignored(own):
    summary = run([{"id": 1, "time": START_MS, "user": "u", "item": "i", "rollout": own}]).summary
    assert (summary["impressions"], summary["dead_letters"], summary["rollout"]) == (1, 0, None)
