"""A simulated week on a broker in memory, and the commands that repair it."""

import json
from types import SimpleNamespace

import zstandard
from xxhash import xxh3_128_digest

from harness.running import models_of, plan_of
from longplay.agents.rebuild.present import Present
from longplay.agents.rebuild.run import Rebuild
from longplay.groups.lookup import FrozenMoments
from longplay.schemas.packed import ShardOutcomes
from longplay.schemas.packing import pack
from longplay.state.checkpoint_follower import CheckpointFollower
from longplay.streams.commands.forget import forget_requests
from tests.support.memory import MemoryTransport, complete
from tests.support.planted import START_MS, PlantedWorld
from tests.support.simulation import Simulation
from tests.support.stored import feed

HOUR_MS = 3_600_000
SETTINGS = """
join = {window = "1h", clock = "replay"}
learn = {snapshot_every = "2h"}
worker = {checkpoint_every = "3s"}
goal = {metric = "engaged", guardrails = {long = 0.2}}
groupings.taste = {users = 2, items = 2, every = "9h", delay = "2h", starts = 1}
groupings.level = {method = "levels", users = 3, items = 2, every = "1d"}
rewards.long = {kind = "threshold"}
rewards.engaged = {kind = "mean", grouping = "taste"}
policies.plain = {reward = "engaged", params = {bits = 8}}
policies.apart = {reward = "long", params = {bits = 6}, explore = "squarecb", group = "other"}
policies.tuned = {blend = "auto", params = {bits = 8}}
"""
EVENTS = sorted(PlantedWorld(700, users=12, items=8, candidates=3, days=4).events(), key=lambda event: event["time"])
SHOWN_MS = {event["id"]: event["time"] for event in EVENTS if "item" in event}
END = 98
"""The hour by which all have closed."""


def at(hour):
    return START_MS + round(hour * HOUR_MS)


def without(*ranges, events=EVENTS):
    def stays(event):
        return not any(
            at(start) <= SHOWN_MS.get(event.get("impression"), event["time"]) < at(stop) for start, stop in ranges
        )

    return list(filter(stays, events))


def play(simulation, start, stop, events=EVENTS, step=12):
    """The real time follows the events, so there is a restore point for each day."""
    for hour in range(start, stop, step):
        until = min(hour + step, stop)
        feed(simulation, [event for event in events if at(hour) <= event["time"] < at(until)], at(until))
    return simulation


def played(stop=END, settings=SETTINGS, shards=1, events=EVENTS):
    return play(Simulation(plan_of(f"topics.shards = {shards}\n{settings}"), 0), 0, stop, events)


def stop(simulation):
    for process in simulation.owners.values():
        process.finish()


def restart(simulation, settings=None):
    """With no traffic. Returns once every agent has recovered."""
    if settings:
        simulation.plan = plan_of(f"topics.shards = {simulation.shards}\n{settings}")
    simulation.start()
    simulation.work(3000 * simulation.shards)
    return simulation


async def rebuilding(simulation, hours, plan=None, found=None):
    """The steps of the command. `found` gets what they say."""
    log, plan, found = MemoryTransport(simulation.broker), plan or simulation.plan, found or SimpleNamespace()
    present = Present(log, plan, simulation.shards, b"key")
    await present.read(may_add=not hours)
    rebuild = Rebuild(log, plan, simulation.metadata, b"key", present, simulation.broker.now_ms)
    await rebuild.choose(hours and tuple(map(at, hours)))
    found.removal, found.start_ms = hours and await rebuild.removal(), rebuild.start_ms
    await rebuild.run()
    await rebuild.commit()
    await present.replace()
    return found


def exclude(simulation, *hours):
    stop(simulation)
    found = complete(rebuilding(simulation, hours))
    restart(simulation)
    return found


def forget(simulation, users, hour):
    for request in forget_requests(users, at(hour), is_time_of_arrival=False):
        record = pack(ShardOutcomes.asking(request.under(HOUR_MS)))
        simulation.broker.topics[simulation.topics.outcomes(0)][0].append(None, record, simulation.broker.now_ms)


def models(simulation):
    return models_of(simulation.owners[name].agent.processor.save() for name in simulation.plan.learners)


def moments_table(records):
    """What a consumer of the compacted topic ends up with."""
    return {key.decode(): json.loads(value) for key, value in dict(records).items() if value is not None}


def last_cells(run):
    """A backtest's last moments, as that table."""
    groups = {record["grouping"]: record for record in run.values("monitor") if record["kind"] == "groups"}
    return {
        f"{name}/{cell['user']}/{cell['item']}": {key: cell[key] for key in ("mean_s", "std_s", "gamma", "streams")}
        for name, each in groups.items()
        for cell in each["cells"]
    }


def looked_up(simulation):
    """What a server that starts now has."""
    follower = CheckpointFollower("clusters", FrozenMoments)
    for key, value in simulation.broker.records(simulation.topics.clusters):
        follower.add(key, value)
    return follower.changed()


def traces(user):
    """The bytes that would give a user away: the id, and each half of its hash in either order of bytes."""
    digest = xxh3_128_digest(user.encode())
    return [user.encode(), *(half[::order] for half in (digest[:8], digest[8:]) for order in (1, -1))]


def holds(data, user):
    """A private record is searched as it is, and also decompressed."""
    forms = [data, zstandard.decompress(data[3:])] if data.startswith(b"LP") else [data]
    return any(trace in form for trace in traces(user) for form in forms)


def renamed(old, new, events=EVENTS):
    """The user gets an id that nothing else holds. So do their impressions, as those of a table with no ids do."""
    ids = {event["id"]: f"{new}:{event['id']}" for event in events if event.get("user") == old}

    def changed(event):
        if "impression" in event:
            return event | {"impression": ids.get(event["impression"], event["impression"])}
        return event | {"id": ids[event["id"]], "user": new} if event["user"] == old else event

    return list(map(changed, events))
