"""Forgetting a user: the real agents, on a broker in memory, whose bytes are then searched."""

import numpy as np
import pytest

from harness.cluster import without_repeats
from harness.running import plan_of
from longplay.files.id_list import read_ids
from longplay.schemas.columns import id_hashes
from longplay.schemas.errors import LongplayError
from longplay.stages.reward import grouping
from tests.support import repairs
from tests.support.memory import complete
from tests.support.repairs import END, SETTINGS, at, exclude, forget, holds, looked_up, play, played, renamed
from tests.support.simulation import Simulation
from tests.support.stored import feed

pytestmark = pytest.mark.usefixtures("small_models")
GONE, STAYS = "Zq7-forget-me-91x", "Wv3-keep-me-55k"
FIRST, SECOND = sorted({event["user"] for event in repairs.EVENTS if "user" in event})[:2]
EVENTS = renamed(SECOND, STAYS, renamed(FIRST, GONE))


def until_they_leave(hour):
    """The user has an impression that is open at that hour, and none later."""
    shown_ms = {event["id"]: event["time"] for event in EVENTS if event.get("user") == GONE}
    events = [event for event in EVENTS if shown_ms.get(event.get("impression", event["id"]), 0) < at(hour)]
    last = {"id": f"{GONE}:last", "time": at(hour) - 2, "user": GONE, "item": "i"}
    too_long = {"id": 1, "impression": last["id"], "time": at(hour) - 1, "ms_played": 10**8}
    return [*events, last, too_long]


def expire(simulation, before_ms):
    for topic in simulation.topics.layout(simulation.shards):
        for partition in simulation.broker.topics[topic.name]:
            if topic.role == "compacted":
                partition.compact(keep_tombstones=True)
            else:
                old = [entry.offset + 1 for entry in partition.entries.values() if entry.stamp_ms < before_ms]
                partition.delete_before(max(old, default=partition.earliest))


def places(simulation, user):
    found = {
        name
        for name, partitions in simulation.broker.topics.items()
        for partition in partitions
        if any(holds(data or b"", user) for entry in partition.entries.values() for data in (entry.key, entry.value))
    }
    for name, process in simulation.owners.items():
        tables = [*process.disk.tables.values(), *process.disk.stores.values()]
        found |= {f"disk of {name}" for table in tables if any(holds(value, user) for value in table.values())}
    return found


@pytest.mark.long
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("hour", [36, 47], ids=["between jobs", "while a job is under way"])
def test_once_retention_has_passed_no_byte_gives_the_user_away(shards, hour):
    simulation = played(hour, shards=shards, events=(events := until_they_leave(hour)))
    assert bool(simulation.owners["reward"].agent.processor.state.reward.groupings["taste"].job_cut_ms) == (hour == 47)
    before = places(simulation, GONE)
    assert before - {"disk of reward", "disk of match"} <= set(simulation.topics.naming_users(shards))
    assert {"disk of reward", "disk of match", simulation.topics.restore_chunks, simulation.topics.clusters} <= before

    forget(simulation, [GONE, "someone who never came"], hour)
    simulation.work(1000 * shards)
    assert looked_up(simulation).look_up(GONE, "").groups["taste"].user is None, "it takes effect with no traffic"
    play(simulation, hour, hour + 4, events, step=1)
    play(simulation, hour + 4, END, events)
    expire(simulation, at(hour + 4))
    assert places(simulation, GONE) == set()
    assert places(simulation, STAYS) >= {"disk of reward", simulation.topics.restore_chunks, simulation.topics.clusters}
    assert simulation.summary()["impressions"] == sum("item" in event for event in events)
    assert f"{GONE}:last".encode() not in dict(simulation.records("rewards"))


@pytest.mark.slow
def test_when_a_log_has_ended_nothing_is_left_waiting_for_its_next_impression():
    simulation = played(events=EVENTS)
    forget(simulation, [GONE], END - 1.001)  # the time that the command gives when nothing is open
    simulation.work(1000)
    expire(simulation, at(END) + 1)
    assert places(simulation, GONE) == set()


def test_an_impression_from_before_the_request_that_comes_late_is_not_remembered():
    simulation = played(24, events=[event for event in EVENTS if event["time"] < at(22)])
    forget(simulation, [GONE], 24)
    feed(simulation, [], at(24.1))
    shown = {"id": "late", "time": at(23.9), "user": GONE, "item": "i"}
    feed(simulation, [shown, {"id": 1, "impression": "late", "time": at(24.2), "ms_played": 1000}], at(26))
    assert b"late" in dict(simulation.records("rewards"))
    expire(simulation, at(27))
    assert places(simulation, GONE) == set()


@pytest.mark.slow
def test_where_max_streams_binds_a_rebuild_still_gives_the_same_clusters():
    settings = SETTINGS.replace("starts = 1}", "starts = 1, max_streams = 15}")
    simulation = play(Simulation(plan_of(settings), 0), 0, 47, EVENTS, step=1)
    forget(simulation, {str(event["user"]) for event in EVENTS[:8] if "user" in event}, 47)
    before = repairs.models(play(simulation, 47, 60, EVENTS))
    repairs.stop(simulation)
    complete(repairs.rebuilding(simulation, None))
    assert repairs.models(repairs.restart(simulation)) == before


@pytest.mark.slow
def test_a_job_that_is_under_way_starts_again_without_them(monkeypatch):
    simulation, inputs, regroup = played(47, events=EVENTS), [], grouping.regroup
    monkeypatch.setattr(
        grouping, "regroup", lambda method, rows, *rest: inputs.append(rows) or regroup(method, rows, *rest)
    )
    forget(simulation, [GONE], 47)
    play(simulation, 47, 49, EVENTS)
    gone, stays = id_hashes([GONE, STAYS])[:, 0]
    assert (np.isin([gone, stays], inputs[0][:, 1]).tolist(), inputs[0][-1, 0] < at(45)) == ([False, True], True)


@pytest.mark.slow
def test_a_user_who_comes_back_is_clustered_from_their_new_streams_alone():
    simulation = played(36, events=EVENTS)
    forget(simulation, [GONE], 36)
    play(simulation, 36, END, EVENTS)
    rows = simulation.owners["reward"].agent.processor.state.reward.groupings["taste"].history.all()
    assert rows[rows[:, 1] == id_hashes([GONE])[0, 0], 0].min() > at(36) > rows[0, 0]
    assert looked_up(simulation).look_up(GONE, "").groups["taste"].user is not None


@pytest.mark.slow
def test_with_everyone_forgotten_the_next_job_is_left_out():
    simulation = played(47, events=EVENTS)
    forget(simulation, {str(event["user"]) for event in EVENTS if "user" in event}, 47)
    play(simulation, 47, END, EVENTS)
    assert not [key for key, _ in simulation.records("alerts") if key.startswith(b"regroup_failed")]
    assert looked_up(simulation).look_up(STAYS, "").groups["taste"].user is not None


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_a_rebuild_from_before_forgets_them_again_at_the_same_watermark(shards):
    def with_forget(events, shards):
        simulation = played(47, shards=shards, events=events)
        forget(simulation, [GONE], 47)
        return play(play(simulation, 47, 50, events, step=1), 50, 60, events)

    exclude(simulation := with_forget(events := until_they_leave(47), shards), 3, 8)
    clean = with_forget([each for each in events if not at(3) <= shown_ms(each, events) < at(8)], 1)
    assert repairs.models(simulation) == repairs.models(clean)
    play(simulation, 60, END, events)
    expire(simulation, at(51))
    assert places(simulation, GONE) == set(), "the restore point that the rebuild wrote is still there"


def shown_ms(event, events):
    return next(
        each["time"] for each in events if "item" in each and each["id"] == event.get("impression", event["id"])
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
def test_a_replay_after_crashes_gives_the_same_rewards(seed):
    def rewards(faults):
        simulation = play(Simulation(plan_of(f"topics.shards = 2\n{SETTINGS}"), seed), 0, 47, EVENTS)
        forget(simulation, [GONE], 47)
        later = [event for event in EVENTS if at(47) <= event["time"] < at(60)]
        if faults:
            simulation.calm, simulation.FAULTS = False, (Simulation.crash, Simulation.wipe)
            simulation.produce(later)
        else:
            feed(simulation, later, later[-1]["time"] + 3_600_001)
        return without_repeats(simulation.records("rewards"))

    assert rewards(faults=True) == rewards(faults=False)


@pytest.mark.parametrize("data", [b"a\nb 1\n7\n", b"\xef\xbb\xbfa\r\nb 1\r\n7", b"\n a \r\rb 1\t\n7\n\n"])
def test_a_file_of_ids_is_read_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "ids.txt").write_bytes(data)
    assert read_ids(path) == ["a", "b 1", "7"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\nb,2026-01-01\n", "line 2: it has a comma"),
        (b"user_id\na\n", "line 1: .* the name of a column"),
        (b'"a"\n', 'line 1: it starts with "'),
        (b"17.0\n", "a spreadsheet"),
        (b"1.23457E+15\n", "a spreadsheet"),
        ("a\nb\n".encode("utf-16"), "not UTF-8"),
        ("a\nb\n".encode("utf-16-le"), "cannot be seen"),
        (b"\n", "has no ids"),
    ],
)
def test_a_file_that_might_be_misread_is_refused(tmp_path, data, cause):
    (path := tmp_path / "ids.txt").write_bytes(data)
    with pytest.raises(LongplayError, match=cause):
        read_ids(path)
