"""A small namespace as one format stored it, half-way through a simulated log. Every later release must go on from it.

`python -m tests.support.stored` writes that of the current format. Never write a released one again.
"""

import json
from pathlib import Path

import msgspec
import zstandard

from harness.events import encoded
from harness.running import plan_of, run
from longplay.schemas.migrations import FORMAT
from longplay.schemas.records import CATALOGUE_FORMS, MARKER_KEY, Form, Marker, form_of
from tests.support.memory import Entry, Partition
from tests.support.planted import PlantedWorld
from tests.support.simulation import Simulation

FOLDER = Path(__file__).parents[1] / "state"
SETTINGS = """
join = {window = "1h", clock = "replay"}
learn = {snapshot_every = "1h"}
worker = {checkpoint_every = "3s"}
groupings.taste = {users = 2, items = 2, every = "5h", starts = 1}
rewards.engaged = {kind = "mean", grouping = "taste"}
policies.built_in = {reward = "engaged", params = {bits = 8}}
policies.stock = {reward = "engaged", model = "river.linear_model.PARegressor", explore = "squarecb"}
policies.named = {reward = "engaged", model = "river.naive_bayes.MultinomialNB", features = "named"}
policies.bandit = {reward = "engaged", model = "river.bandit.LinUCBDisjoint"}
"""


def feed(simulation, events, watermark_ms):
    """Write events and a marker, and let the agents finish, with no faults."""
    write(simulation, events, watermark_ms)
    simulation.settle(watermark_ms - simulation.plan.settings.join.window)


def write(simulation, events, watermark_ms):
    simulation.calm, simulation.broker.now_ms = True, watermark_ms
    for event in events:
        form = form_of(event)
        key = str(event[form.decode()]).encode() if form in CATALOGUE_FORMS else None
        simulation.broker.topics[simulation.topics.input_for(form)][0].append(key, encoded(event), watermark_ms)
    for topic in simulation.topics.all_inputs:
        key = None if topic in simulation.topics.inputs else MARKER_KEY
        for partition in simulation.broker.topics[topic]:
            if key is None or partition.end:
                partition.append(key, msgspec.json.encode(Marker(watermark_ms)), watermark_ms, Form.MARKER)


def restore(path, seed=0, more_settings=""):
    """A simulation on the stored topics with empty disks, and the rest of the file."""
    stored = msgspec.msgpack.decode(zstandard.decompress(path.read_bytes()))
    simulation = Simulation(plan_of(stored["settings"] + more_settings), seed)
    for name, partitions in stored["topics"].items():
        simulation.broker.topics[name] = [Partition() for _ in partitions]
        for partition, (end, entries) in zip(simulation.broker.topics[name], partitions, strict=True):
            partition.end = end
            partition.entries = {entry[0]: Entry(*entry[:4], entry[4] and Form(entry[4])) for entry in entries}
    simulation.broker.committed = {tuple(key): offset for key, offset in stored["committed"]}
    return simulation, stored


def sample_events():
    events = PlantedWorld(impressions=200, users=12, items=8, candidates=3, days=1).events()
    return sorted(events, key=lambda event: event["time"])


def main():
    events = sample_events()
    simulation, half = Simulation(plan_of(SETTINGS), seed=0), len(events) // 2
    feed(simulation, events[:half], events[half]["time"])
    topics = {}
    for name, partitions in simulation.broker.topics.items():
        if "journal" in name:
            for partition in partitions:
                partition.compact(keep_tombstones=False)
        if "internal" in name or name in simulation.topics.inputs:
            topics[name] = [(partition.end, list(partition.entries.values())) for partition in partitions]
    whole = run(events, SETTINGS)
    stored = {
        "settings": SETTINGS,
        "topics": topics,
        "committed": list(simulation.broker.committed.items()),
        "later_events": events[half:],
        "rewards": whole.values("rewards"),
        "summary": json.loads(json.dumps(whole.summary)),
    }
    (FOLDER / f"format-{FORMAT}.zst").write_bytes(zstandard.compress(msgspec.msgpack.encode(stored), 19))


if __name__ == "__main__":
    main()
