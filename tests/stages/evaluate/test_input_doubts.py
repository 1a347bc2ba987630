"""A ramp while input is lost. The users are simulated, and the new policy earns nothing on one platform."""

from functools import partial

import msgspec
import numpy as np
import pytest

from harness.events import START_MS
from harness.ramp_worlds import DAY_MS, HOUR_MS, SETTINGS, Crowd, Population, new_ramp, ramp, with_harm_on_one_platform
from harness.running import plan_of, run
from longplay.schemas.columns import id_hashes, objects
from longplay.schemas.times import rfc3339
from longplay.shadow.drift.served import ServedDrift
from longplay.shadow.rollouts.buckets import buckets_of
from longplay.shadow.rollouts.experiment import Experiment, StepSums
from longplay.stages.evaluate.input_doubts import InputDoubts
from longplay.state.promotions import in_force
from tests.support.simulation import Simulation
from tests.support.stored import write

CROWD = Crowd(200_000, 60_000)
BETTER = {"streamed_lift": 0.1, "saved_lift": 0.2}


def with_loss(from_day, to_day, days):
    change = partial(with_harm_on_one_platform, lost_ms=(START_MS + from_day * DAY_MS, START_MS + to_day * DAY_MS))
    return ramp(0, CROWD, days, change=change, days_before=3, **BETTER)


@pytest.mark.slow
def test_a_ramp_does_not_go_up_for_as_long_as_one_platforms_stream_ends_are_lost():
    found = with_loss(-1, 99, days=18)
    assert (found.state, found.highest_share, "input" in found.waited_for) == ("ramping", 0.01, True)


@pytest.mark.slow
def test_once_they_come_again_it_goes_on_and_finds_the_harm_that_was_hidden():
    found = with_loss(-1, 3, days=12)
    assert (found.state, found.days > 3, found.highest_share < 0.5) == ("rolled_back", True, True)


@pytest.mark.slow
def test_a_fall_that_the_new_policy_itself_causes_is_no_doubt():
    def with_fewer_short_streams(examples):
        examples.listen_s[(examples.policy == "new") & (examples.time_ms % 2 == 0)] = 0
        return examples

    found = ramp(0, CROWD, change=with_fewer_short_streams, days_before=1, **BETTER)
    assert (found.state, "input" in found.waited_for) == ("done", False)


def test_the_peak_of_each_day_is_not_taken_for_the_end_of_a_fall():
    drift, random, held = ServedDrift(), np.random.default_rng(0), []
    for hour in range(24 * 14):
        rate = 0.4 * (1 + 0.3 * np.sin(hour * np.pi / 12)) * (0.7 if 24 * 8 + 14 <= hour < 24 * 12 else 1)
        drift.add(objects(["p"] * 5000), {"rate": (random.random(5000) < rate).astype(float)})
        drift.close_period(START_MS + (hour + 1) * HOUR_MS, 14 * DAY_MS)
        held += [hour / 24] if hour > 48 and drift.falls("p") else []
    assert 8.5 < held[0] < 9 < 12 <= held[-1] < 12.5
    assert len(held) == round(24 * (held[-1] - held[0])) + 1


@pytest.mark.parametrize(("control_falls", "expected"), [(True, True), (False, False)])
def test_a_fall_of_all_traffic_counts_for_a_control_that_has_too_little_to_show_it_alone(control_falls, expected):
    drift, alone, random = ServedDrift(), ServedDrift(), np.random.default_rng(0)
    names = objects(["old"] * 1000 + ["new"] * 19_000)
    for hour in range(60):
        is_lower = (hour >= 48) & ((names == "new") | control_falls)
        played = (random.random(len(names)) < np.where(is_lower, 0.28, 0.4)).astype(float)
        for each, rows in (drift, slice(None)), (alone, slice(1000)):
            each.add(names[rows], {"rate": played[rows]})
            each.close_period(START_MS + (hour + 1) * HOUR_MS, 14 * DAY_MS)
    assert (bool(drift.falls("old")), bool(alone.falls("old"))) == (expected, False)


def logged(hours, is_played, ramp=True, per_hour=1100):
    """The events of a rollout at 50%. `is_played` gets the hour, whether the user is treated, and a draw."""
    assignment = msgspec.to_builtins(in_force(new_ramp("a", 0.5, ramp), []).assignment)
    users = [f"u{n}" for n in range(hours * per_hour)]
    is_treated = (buckets_of(id_hashes(users)[:, 0], assignment["salt"]) < 5000).tolist()
    events = []
    for n, draw in enumerate(np.random.default_rng(0).random(len(users))):
        time_ms = START_MS + n * HOUR_MS // per_hour
        arm = {"arm": "treatment" if is_treated[n] else "control"}
        shown = {"id": n, "time": time_ms, "user": users[n], "item": "i", "rollout": assignment | arm}
        events.append(shown | {"policy": "new" if is_treated[n] else "old"})
        if is_played(n / per_hour, is_treated[n], draw):
            events.append({"id": 0, "impression": n, "time": time_ms, "ms_played": 40_000, "signals": {"saved": 1}})
    return events


@pytest.mark.slow
def test_the_whole_pipeline_says_that_it_waits_for_the_input_and_since_when():
    events = logged(40, lambda hour, _, draw: draw < (0.5 if hour < 24 else 0.25))
    rollout = run(events, SETTINGS).summary["rollout"]
    assert rollout["waiting_for"] == "input"
    assert "the control, old, fell on" in rollout["message"]
    assert "at about 2026-03-02T00:00:00Z" in rollout["message"]


def test_it_waits_while_events_are_dead_letters():
    events = logged(2, lambda hour, _, draw: draw < 0.5, per_hour=300)
    assert run(events, SETTINGS).summary["rollout"]["waiting_for"] == "hold"
    broken = [each | {"ms_played": "?"} if "ms_played" in each and each["impression"] % 3 else each for each in events]
    rollout = run(broken, SETTINGS).summary["rollout"]
    assert (rollout["waiting_for"], "dead_letters" in rollout["message"]) == ("input", True)


@pytest.mark.slow
def test_a_doubt_starts_the_step_again_at_the_same_impression_however_the_outcomes_are_fetched(small_models):
    settings = f'join = {{window = "1h", clock = "replay"}}\nrollout.hold = "9h"\n{SETTINGS}'
    events = logged(12, lambda hour, _, draw: draw < 0.5, per_hour=300)
    events = [each | {"ms_played": "?"} if 900 <= each.get("impression", 0) < 960 else each for each in events]
    counted = set()
    for seed in range(5):
        simulation = Simulation(plan_of(settings), 0)
        simulation.calm = True
        for start in range(0, len(events), 150):
            write(simulation, events[start : start + 150], events[start : start + 151][-1]["time"])
            for name in ["intake"] * 400 + ["match"] * 400:
                simulation.owners[name].step()
        write(simulation, [], START_MS + 14 * HOUR_MS)
        simulation.random.seed(seed)
        simulation.settle(START_MS + 13 * HOUR_MS)
        counted.add(simulation.owners["learn"].agent.processor.state.evaluate.experiments["a"].step.impressions.sum())
    [count] = counted
    assert 0 < count < 2700


@pytest.mark.slow
def test_a_fall_from_before_there_was_a_goal_holds_the_ramp_too():
    drift = ServedDrift()
    aimless = InputDoubts(plan_of(SETTINGS.partition("}}")[2]), drift)
    assignment = in_force(new_ramp("a"), []).assignment
    population = Population(np.random.default_rng(0), 100_000)
    for hour in range(-72, 0):
        start_ms = START_MS + hour * HOUR_MS
        examples = population.examples(start_ms, start_ms + HOUR_MS, 5000, assignment)
        aimless.observe(with_harm_on_one_platform(examples, (START_MS - DAY_MS, START_MS)))
        aimless.close_period(start_ms + HOUR_MS)
    experiment = Experiment(assignment, START_MS, StepSums.empty([], START_MS))
    assert "fell on its stream rate" in InputDoubts(plan_of(SETTINGS), drift).about(experiment)


def test_an_alert_is_dated_when_the_impression_that_raised_it_closed():
    events = logged(4, lambda hour, is_treated, draw: not is_treated and draw < 0.5, ramp=False, per_hour=300)
    [alert] = [each for each in run(events, SETTINGS).values("alerts") if each["kind"] == "rollout_harms"]
    shown_ms = int(alert["id"].rpartition("/")[2])
    assert shown_ms in {each["time"] for each in events}
    assert alert["time"] == rfc3339(shown_ms + 4 * HOUR_MS)
