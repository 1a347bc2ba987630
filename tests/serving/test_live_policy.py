"""Which snapshot a server serves, from the records of the models topic."""

from types import SimpleNamespace

import numpy as np
import pytest

from harness.running import plan_of
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.pickles import pickle_signed
from longplay.bandit.reward_model import FrozenModel
from longplay.bandit.scorers import LinearScorer, PickledScorer
from longplay.bandit.snapshot import Snapshot
from longplay.config.agent_settings import AgentSettings
from longplay.features.scaler import Scaler
from longplay.serving.live_policy import LivePolicy
from longplay.state.model_registry import (
    ModelRegistry,
    pin_records,
    promotions_record,
    settings_record,
    skipped_record,
    snapshot_records,
)
from longplay.state.promotions import Promotion, Served, Split

PLAN = '[join]\nwindow = "50s"\ngrace = "0s"\n[learn]\ndelay = "10s"\nsnapshot_every = "1m"'
MINUTE = 60_000


def records(policy, number, scorer=None):
    """Cut after `number` minutes, and in effect a minute later."""
    scorer = scorer or LinearScorer(np.random.default_rng(number).random(2**17), 0.0, False)
    times = number * MINUTE, (number + 1) * MINUTE
    snapshot = Snapshot(
        policy, Rule(EpsilonGreedy()), number, *times, {"r": FrozenModel(Scaler.empty(), scorer)}, {"r": 1}
    )
    return list(snapshot_records(snapshot, ring_index=number % 4))


def take(serving, pairs, minutes):
    stored = [SimpleNamespace(offset=0, key=key, value=value) for key, value in pairs]
    serving.take(stored, True, round(minutes * MINUTE))
    return serving


def served(serving, minutes):
    snapshot = serving.at(round(minutes * MINUTE))
    return snapshot.policy, snapshot.number


@pytest.fixture
def serving():
    return LivePolicy(plan_of(PLAN), "models", lambda: b"key")


def test_it_is_uniform_at_first_and_each_snapshot_waits_for_its_time(serving):
    take(serving, records("baseline", 1) + records("engaged", 1), 1.9)
    assert serving.at(2 * MINUTE - 1).rule == Rule()
    take(serving, records("baseline", 2), 2.9)
    assert [served(serving, minutes) for minutes in (2.9, 3)] == [("baseline", 1), ("baseline", 2)]


def test_a_snapshot_counts_only_once_all_its_pieces_have_come(serving):
    first, *rest = records("baseline", 2)
    assert rest
    assert served(take(serving, [*records("baseline", 1), first], 5), 5) == ("baseline", 1)
    assert served(take(serving, [first, *rest], 5), 5) == ("baseline", 2)


def test_the_topic_has_an_end_and_a_pinned_snapshot_outlives_its_ring(serving):
    registry, topic = ModelRegistry("models"), dict(records("engaged", 1))
    for key, value in topic.items():
        registry.add(0, key, value)
    [entry] = registry.snapshots("engaged")
    pin = Promotion(1, "engaged", Rule(), entry.id)
    topic.update([*pin_records(pin, entry), promotions_record([pin])])
    for number in range(2, 20):
        topic.update(records("engaged", number))
    assert len(topic) == 5 * len(entry.pieces) + 1
    assert served(take(serving, topic.items(), 30), 30) == ("engaged", 1)
    newest = Promotion(2, "engaged", Rule(), None)
    assert served(take(serving, [promotions_record([pin, newest])], 30), 30) == ("engaged", 19)
    assert served(take(serving, [promotions_record([])], 30), 30) == ("baseline", 0)


def test_what_cannot_be_read_or_trusted_is_logged_and_the_last_snapshot_stays(serving, caplog):
    forged = PickledScorer(pickle_signed(object(), b"another key"), 18)
    take(serving, records("baseline", 1), 2)
    take(serving, [(b"promotions", b"junk"), (None, None), *records("baseline", 2, forged)], 5)
    assert served(serving, 5) == ("baseline", 1)
    assert "not written by longplay" in caplog.text
    assert "signing_key" in caplog.text


def promoted(number, policy, snapshot=None, share=None):
    split = share and Split("id", "salt", Served(0, "baseline", Rule(EpsilonGreedy()), None), share, False)
    return Promotion(number, policy, Rule(EpsilonGreedy()), snapshot, split)


def with_another_key(policy, number):
    return records(policy, number, PickledScorer(pickle_signed(object(), b"another key"), 18))


@pytest.mark.parametrize(
    ("snapshots", "pin", "cause"),
    [
        (with_another_key("engaged", 1), None, "signing_key"),
        ([], None, "no snapshot in effect yet"),
        (records("engaged", 9), None, "no snapshot in effect yet"),
        (records("engaged", 1), "1970-01-01T00:01:00Z", "pinned snapshot is missing"),
    ],
    ids=["another key", "none", "none in effect", "no pinned one"],
)
@pytest.mark.parametrize("share", [None, 0.5])
def test_a_policy_that_cannot_be_served_leaves_everyone_with_the_last_that_can(serving, snapshots, pin, cause, share):
    stack = [promoted(1, "above_mean"), promoted(2, "engaged", pin, share)]
    take(serving, [*records("baseline", 1), *records("above_mean", 1), *snapshots, promotions_record(stack)], 5)
    assert (served(serving, 5), serving.arms(5 * MINUTE).assignment) == (("above_mean", 1), None)
    [problem] = serving.problems.values()
    assert ("is not served, and above_mean is" in problem, cause in problem) == (True, True)


def test_it_is_served_and_the_problem_ends_once_a_snapshot_can_be_loaded(serving):
    take(
        serving,
        [*records("baseline", 1), *with_another_key("engaged", 1), promotions_record([promoted(1, "engaged")])],
        3,
    )
    assert served(serving, 3) == ("baseline", 1)
    assert (served(take(serving, records("engaged", 2), 3), 3), serving.problems) == (("engaged", 2), {})


def test_a_snapshot_that_came_and_cannot_be_loaded_is_not_called_late(serving):
    serving.expect_snapshot(round(0.5 * MINUTE))
    take(serving, with_another_key("baseline", 1), 5)
    assert (serving.stale(5 * MINUTE), serving.is_at_random_by_fault) == ([], True)


@pytest.mark.parametrize("own", [PLAN, 'rewards.r.kind = "mean"\npolicies.baseline.reward = "r"'], ids=["none", "old"])
def test_a_server_whose_settings_have_another_policy_of_that_name_serves_the_workers_one(own):
    workers = plan_of('rewards.r.kind = "mean"\npolicies.baseline.scores = "ranker"')
    serving = take(LivePolicy(plan_of(own), "models", bytes), [settings_record(AgentSettings.of(workers, "learn"))], 1)
    assert serving.at(MINUTE).rule.scores == "ranker"


def test_a_server_with_no_settings_serves_the_workers_live_policy(serving):
    workers = plan_of('rewards.r.kind = "mean"\npolicies.mine.scores = "ranker"\npolicies.baseline.reward = "r"')
    take(serving, [*records("baseline", 1), settings_record(AgentSettings.of(workers, "learn"))], 5)
    assert (served(serving, 5), serving.problems) == (("mine", 0), {})


def test_a_share_holds_on_a_server_whose_own_live_policy_is_the_treatment():
    serving = LivePolicy(plan_of('serve.live = "engaged"'), "models", bytes)
    stack = [promoted(1, "engaged", share=0.05)]
    take(serving, [*records("baseline", 1), *records("engaged", 1), promotions_record(stack)], 5)
    arms = serving.arms(5 * MINUTE)
    assert (arms.control.policy, arms.treatment.policy, arms.assignment.share) == ("baseline", "engaged", 0.05)


def test_a_period_that_a_stall_skipped_owes_no_snapshot_and_the_next_one_does(serving):
    serving.expect_snapshot(round(1.5 * MINUTE))
    serving.expect_snapshot(round(2.5 * MINUTE))
    take(serving, [*records("baseline", 1), skipped_record(2 * MINUTE)], 2.9)
    assert [bool(serving.stale(4 * MINUTE)), bool(serving.stale(4 * MINUTE + 1))] == [False, True]


def test_a_snapshot_that_is_overdue_or_comes_late_is_stale_until_one_comes_in_time(serving):
    take(serving, records("baseline", 1), 1.9)
    assert not bool(serving.stale(100 * MINUTE))  # with no traffic, none is due
    serving.expect_snapshot(round(1.5 * MINUTE))
    assert [bool(serving.stale(3 * MINUTE)), bool(serving.stale(3 * MINUTE + 1))] == [False, True]
    assert take(serving, records("baseline", 2), 3.5).stale(round(3.5 * MINUTE))
    assert not take(serving, records("baseline", 3), 3.9).stale(4 * MINUTE)
