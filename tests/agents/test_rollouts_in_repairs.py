"""What `exclude` does to a rollout that its result condemns: the real agents, on a broker in memory."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from harness.ramp_worlds import new_ramp
from harness.running import plan_of
from longplay.schemas.columns import id_hashes
from longplay.serving.live_policy import LivePolicy
from longplay.shadow.rollouts.buckets import buckets_of
from longplay.shadow.rollouts.past import SLOTS
from longplay.state.model_registry import promotions_record
from longplay.state.promotions import in_force
from tests.support.repairs import at, exclude
from tests.support.simulation import Simulation
from tests.support.stored import feed

pytestmark = pytest.mark.usefixtures("small_models")
SETTINGS = """
join = {window = "1h", clock = "replay"}
shadow = {reward_models = false}
goal = {metric = "streamed"}
rollout = {steps = [0.5], hold = "16h"}
rewards.streamed = {kind = "threshold"}
policies.old = {explore = "uniform"}
policies.new = {explore = "uniform"}
"""


def flattered(promotions):
    """For eight hours a player's bug reports a play for all that `new` shows. In truth it is played far less."""
    simulation = Simulation(plan_of(SETTINGS), 0)
    feed(simulation, [], at(0))
    promote(simulation, promotions)
    assignment, events = msgspec.to_builtins(in_force(promotions, []).assignment), []
    for n in range(1700):
        is_treated = buckets_of(id_hashes([f"u{n}"])[:, 0], assignment["salt"])[0] < 5000
        rollout = assignment | {"arm": "treatment" if is_treated else "control"}
        events.append({"id": n, "time": at(n / 100), "user": f"u{n}", "item": "i", "rollout": rollout})
        if (n < 800 or n % 10 == 0) if is_treated else n % 2:
            events.append({"id": 0, "impression": n, "time": at(n / 100), "ms_played": 40_000})
    feed(simulation, events, at(19))
    return simulation


def promote(simulation, promotions):
    simulation.broker.topics[simulation.topics.models][0].append(*promotions_record(promotions), 0)


def served(simulation):
    serving = LivePolicy(simulation.plan, "models", bytes)
    records = simulation.broker.records(simulation.topics.models)
    serving.take([SimpleNamespace(offset=0, key=key, value=value) for key, value in records], True, at(20))
    return serving.at(at(20)).policy, serving.rollout and serving.rollout.state


def critical(simulation):
    alerts = [json.loads(value) for _, value in simulation.records("alerts")]
    return [alert for alert in alerts if alert["severity"] == "critical"]


@pytest.mark.slow
def test_a_ramp_that_was_done_rolls_back_on_the_servers_too():
    simulation = flattered(new_ramp("a", 0.5))
    assert (served(simulation), critical(simulation)) == (("new", "done"), [])
    exclude(simulation, 0, 8)
    assert (served(simulation), simulation.summary()["rollout"]["state"]) == (("old", "rolled_back"), "rolled_back")
    assert [alert["kind"] for alert in critical(simulation)] == ["rolled_back"]


@pytest.mark.slow
def test_excluded_impressions_leave_the_users_past():
    simulation = flattered(new_ramp("a", 0.5, ramp=False))

    def slots():
        return simulation.owners["learn"].agent.processor.state.evaluate.user_past.sums.totals[SLOTS].sum()

    assert slots() == 1700
    exclude(simulation, 0, 8)
    assert slots() == 900


def test_the_summary_that_a_step_rests_on_is_written_with_it():
    simulation = flattered(new_ramp("a", 0.5))
    learner = simulation.owners["learn"].agent
    learner.processor.state.evaluate.experiments["a"].decided = None
    _, summary = (output for output in learner.steps() if output.ramp_steps or output.monitor)
    assert summary.monitor[-1].rollout.state == "done"


@pytest.mark.slow
def test_a_fixed_share_stays_and_raises_its_alert():
    simulation = flattered(new_ramp("a", 0.5, ramp=False))
    exclude(simulation, 0, 8)
    assert (served(simulation), [alert["kind"] for alert in critical(simulation)]) == (
        ("old", "holding"),
        ["rollout_harms"],
    )


@pytest.mark.slow
def test_a_policy_that_a_later_command_keeps_served_raises_an_alert():
    [promotion] = promotions = new_ramp("a", 0.5)
    simulation = flattered(promotions)
    promote(simulation, [msgspec.structs.replace(promotion, split=None)])
    exclude(simulation, 0, 8)
    [alert] = critical(simulation)
    assert (served(simulation), "A later command keeps it served" in alert["message"]) == (("new", None), True)
