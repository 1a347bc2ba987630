"""The public table of moments, and look-ups: the real agents, on a broker in memory."""

import json

import msgspec
import numpy as np
import pytest

from harness.running import plan_of, run
from longplay.groups.clusters import Clusters
from longplay.schemas.times import rfc3339
from tests.support import repairs
from tests.support.repairs import EVENTS, SETTINGS, at, looked_up, moments_table, play, played, restart, stop
from tests.support.simulation import Simulation
from tests.support.stored import feed

pytestmark = pytest.mark.usefixtures("small_models")


def test_the_table_has_the_moments_of_the_streams_as_they_are_worked_out_by_hand():
    settings = """
    join = {window = "1h", clock = "replay"}
    worker = {checkpoint_every = "1s"}
    moments = {half_life = "36500d"}
    groupings.one = {method = "levels", users = 1, items = 1, every = "1h"}
    rewards.engaged = {kind = "mean", grouping = "one"}
    """
    events = [{"id": n, "time": at(n), "user": "u", "item": "i"} for n in range(4)]
    events += [{"id": n, "impression": n, "time": at(n), "ms_played": 100_000} for n in range(4)]
    simulation = Simulation(plan_of(settings), 0)
    feed(simulation, events, at(5))
    [(key, cell)] = moments_table(simulation.records("moments")).items()
    assert (key, list(cell)) == ("one/0/0", ["mean_s", "std_s", "gamma", "streams", "time"])
    assert (cell["mean_s"], cell["std_s"], cell["gamma"], cell["time"]) == (100, 0, 0.01, rfc3339(at(4)))


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))])
def test_through_faults_the_topic_and_its_table_end_as_a_backtest_does(seed):
    simulation = Simulation(plan_of(SETTINGS), seed)
    last = {"id": "last", "time": at(40), "user": "u", "item": "i"}
    simulation.produce(events := [*(event for event in EVENTS if event["time"] < at(40)), last])
    simulation.work(3000)
    table, expected = moments_table(simulation.records("moments")), repairs.last_cells(run(events, SETTINGS))
    assert {key: cell | {"time": 0} for key, cell in table.items()} == {k: c | {"time": 0} for k, c in expected.items()}
    assert moments_table(simulation.owners["reward"].disk.tables["moments"].items()) == table
    assert {key: msgspec.to_builtins(cell) for key, cell in looked_up(simulation).cells()} == table


@pytest.mark.slow
def test_what_a_frozen_worker_writes_late_is_put_right_even_with_no_traffic():
    simulation = played(36)
    table, partition = moments_table(simulation.records("moments")), simulation.broker.topics["longplay.moments"][0]
    for key, value in simulation.records("moments")[0], (b"taste/7/7", b"{}"):
        partition.append(key, value, 0)
    assert moments_table(simulation.records("moments")) != table
    simulation.work(3000)
    assert moments_table(simulation.records("moments")) == table


@pytest.mark.slow
def test_the_keys_of_other_writers_stay_even_if_they_look_like_cells():
    simulation = Simulation(plan_of(SETTINGS), 0)
    theirs = {b"user-17": b"gold", b"mood/0/0": b"{}", b"taste/notes": b"1", b"\xff": b"2"}
    for key, value in theirs.items():
        simulation.broker.topics["longplay.moments"][0].append(key, value, 0)
    repairs.exclude(play(simulation, 0, 36), 5, 9)
    table = dict(simulation.records("moments"))
    assert (table.items() >= theirs.items(), bool(table[b"taste/0/0"])) == (True, True)


@pytest.mark.slow
def test_the_cells_of_a_grouping_that_is_removed_get_tombstones_even_from_a_wiped_disk():
    stop(simulation := played(36))
    assert {key.split("/")[0] for key in moments_table(simulation.records("moments"))} == {"taste", "level"}
    simulation.owners["reward"].disk.tables.clear()
    restart(simulation, SETTINGS.replace("groupings.level", "# groupings.level"))
    assert set(moments_table(simulation.records("moments"))) == {"taste/0/0", "taste/0/1", "taste/1/0", "taste/1/1"}
    assert list(looked_up(simulation).groupings) == ["taste"]


@pytest.mark.slow
@pytest.mark.parametrize("hour", [2, 12, 36, 84])
def test_a_look_up_gives_what_the_next_reward_of_that_user_and_item_has(hour):
    by_genre = 'groupings.genre = {method = "feature", item_feature = "genre"}'
    simulation = played(hour + 1, SETTINGS + by_genre, events=[each for each in EVENTS if each["time"] < at(hour)])
    known = next(event for event in EVENTS if "item" in event)
    pairs = [(user, item) for user in (known["user"], "a stranger") for item in (known["item"], "new")]
    probes = [{"id": f"probe {n}", "time": at(hour + 1), "user": u, "item": i} for n, (u, i) in enumerate(pairs)]
    feed(simulation, [probes[0] | {"id": "first"}], at(hour + 2))  # which does what is due
    feed(simulation, probes, at(hour + 2))
    moments = looked_up(simulation)
    feed(simulation, [], at(hour + 2) + 1)
    rewards = [json.loads(value) for key, value in simulation.records("rewards") if key.startswith(b"probe")]
    assert len(rewards) == 4
    for reward in rewards:
        answer = msgspec.to_builtins(moments.look_up(reward["user"], reward["item"]))
        assert answer == {"groups": reward["groups"], "overall": reward["overall"], "time": reward["time"]}


def test_before_any_stream_a_look_up_has_no_numbers():
    simulation = Simulation(plan_of(SETTINGS), 0)
    feed(simulation, [], at(0))
    answer = msgspec.to_builtins(looked_up(simulation).look_up("u", "i"))
    assert answer["overall"] == answer["groups"]["taste"] == dict.fromkeys(["user", "item", "mean_s", "std_s", "gamma"])
    assert simulation.records("moments") == []


@pytest.mark.slow
def test_members_are_sent_again_only_when_they_change():
    simulation = played(25)
    users = simulation.owners["reward"].agent.processor.state.reward.groupings["level"].users
    users.members, users.labels = np.sort(np.random.default_rng(0).integers(0, 2**62, 10**5)), np.zeros(10**5, int)
    play(simulation, 25, 26, step=1)
    sent = len(simulation.broker.records(simulation.topics.clusters))
    play(simulation, 26, 30, step=1)
    later = [value for _, value in simulation.broker.records(simulation.topics.clusters)[sent:] if value]
    assert len(later) >= 8
    assert sum(map(len, later)) < 10**5


@pytest.mark.parametrize("count", [1, 3])
def test_one_id_is_found_as_many_are(count):
    clusters, keys = Clusters(count, np.array([-5, 2, 9]), np.arange(3) % count), np.arange(-7, 12)
    for each in clusters, Clusters.empty(count):
        assert list(map(each.of_id, keys.tolist())) == each.of(keys).tolist()
