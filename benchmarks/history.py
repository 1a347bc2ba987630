"""What the catalogue and history cost: `python -m benchmarks.history [store] [kafka] [server] [--scale N]`.

The store is simulated: a million users with 50 plays each over 20 days, and a million items with the ten features of
the standard job. Users and items are drawn uniformly, which is the worst case for the processor's caches.
"""

import argparse
import multiprocessing
import random
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

import longplay
from benchmarks import cluster, job
from benchmarks.measure import check, cpu_s, medians
from harness.cluster import eventually
from harness.events import encoded
from harness.running import plan_of, run_files
from longplay.agents.on_kafka.topic_log import run_with_log
from longplay.agents.reward.feature_log import replace_features
from longplay.features.hashing import hash_candidate, hash_plain
from longplay.features.store.runs import Run, TimedRows
from longplay.features.store.single import SingleLookUp
from longplay.features.store.table import KeyRange
from longplay.schemas.catalogue import NumberedChanges
from longplay.schemas.columns import id_hashes
from longplay.schemas.events import as_json
from longplay.schemas.lists import WordLists
from longplay.schemas.packing import array_bytes, pack
from longplay.schemas.times import NEVER_MS
from longplay.serving.decide import Decision, decide
from longplay.serving.live_state import LatestState
from longplay.serving.live_store import LiveStore
from longplay.stages.reward.store_writer import StoreWriter
from longplay.stages.reward_processor import RewardProcessor
from longplay.state.checkpoint_log import CheckpointLog, KeysInMemory, Position
from longplay.state.chunks import split
from longplay.streams.namespace.topic_checks import inspect_topics, metadata_of
from longplay.streams.namespace.topics import Topics
from longplay.validation.catalogue import validate_changes
from longplay.validation.events import Validator
from longplay.validation.requests import validate_request

MILLION = 1_000_000
PLAYS = 50
SPAN_MS = 20 * 86_400_000
IMPRESSIONS = 60_000
DECISIONS = 10_000
CHECKPOINTS = 30
AT_ONCE = 50_000
LIVE = """
join = {window = "5s", grace = "2s"}
learn = {delay = "20s"}
history = {max_users = 100_000_000}
catalogue = {max_items = 100_000_000}
rewards.stream_30s = {kind = "threshold"}
policies.learned = {reward = "stream_30s"}
"""


def now_ms():
    return time.time_ns() // MILLION


def item_record(item, features):
    return {"item": item, "time": 0, "features": features}


def drawn_ids(draw, size):
    return [f"item-{n}" for n in draw.sample(range(size), job.CANDIDATES)]


def with_bare_ids(play):
    return play._replace(impression=play.impression | {"candidates": [c["id"] for c in play.impression["candidates"]]})


def write_logs(folder):
    """The standard job, and the same with bare ids and a catalogue."""
    plays = list(job.plays(IMPRESSIONS))
    job.write_log(folder / "inline.jsonl", plays)
    items = {each["id"]: each["features"] for play in plays for each in play.impression["candidates"]}
    records = [item_record(*item) | {"time": job.START_MS - 3_600_000} for item in items.items()]
    job.write_log(folder / "bare.jsonl", map(with_bare_ids, plays), catalogue=records)
    return {"features in events": folder / "inline.jsonl", "bare ids": folder / "bare.jsonl"}


def show_added(what, cost, per):
    added = (cost["history"] - cost["none"]) / cost["none"]
    verdict = "reached" if added <= 0.5 else "MISSED"
    without_us, with_us = (1e6 * cost[name] / per for name in ("none", "history"))
    print(f"{what}: {without_us:.1f} µs, {with_us:.1f} with history: {added.span('+.0%')} (aim +50%: {verdict})")


def backtest(log, has_history):
    return run_files([log], plan_of(job.SETTINGS + ("" if has_history else job.NO_HISTORY)))


class Large:
    """The state of `reward`, with `size` users and as many items, up to the present."""

    def __init__(self, plan, size):
        self.processor = RewardProcessor(plan, 1, lambda job: job, {})
        state = self.processor.state.reward
        self.store = state.features.store
        self._writer = StoreWriter(plan, state.features, state.forgetting)
        self._draw = np.random.default_rng(0)
        self._changes = 0
        self.time_ms = now_ms() - SPAN_MS - 3_600_000
        batches = [range(start, start + 2000) for start in range(0, size, 2000)]
        self._users = np.concatenate([id_hashes(f"user-{n}" for n in batch)[:, 0].copy() for batch in batches])
        ids = (msgspec.json.encode([{"id": f"item-{n}"} for n in batch]) for batch in batches)
        self._items = np.frombuffer(b"".join(hash_plain(b"null", each) for each in ids), np.int64)
        draw = random.Random(0).random
        records = [encoded(item_record(n, job.item_features(draw))) for n in range(AT_ONCE)]
        self._records = validate_changes(Validator(1), records, np.zeros(AT_ONCE, bool), np.ones(AT_ONCE, int)).changes
        for start in range(0, size, AT_ONCE):
            self.change_items(self._items[start : start + AT_ONCE], time_ms=0)
        if size > MILLION:
            self._add_merged_plays()
        else:
            for _ in range(size * PLAYS // (10 * AT_ONCE)):
                self.play(10 * AT_ONCE, SPAN_MS * 10 * AT_ONCE // (size * PLAYS))

    def change_items(self, keys, time_ms):
        records = self._records[self._draw.permutation(AT_ONCE)[: len(keys)]]
        changes = msgspec.structs.replace(records, key=keys, time_ms=np.full(len(keys), time_ms))
        self._writer.take(NumberedChanges(self._changes, changes))
        self._changes += len(keys)

    def play(self, count, span_ms):
        draw = self._draw
        time_ms = self.time_ms + np.arange(count) * span_ms // count
        users = draw.choice(self._users, count)
        self._writer.add_plays(time_ms, users, draw.choice(self._items, count), draw.uniform(1, 900, count), None)
        self.time_ms += span_ms
        self._writer.advance(self.time_ms, 0, [])

    def change_a_little(self):
        """Ten seconds, with 1,000 plays and 10 changed items."""
        self.change_items(self._draw.choice(self._items, 10), self.time_ms)
        self.play(1000, 10_000)

    def _add_merged_plays(self):
        """Makes each range of users one run, as its daily merge does. Adding the plays in turn would take an hour."""
        draw = self._draw
        self._writer.advance(self.time_ms + SPAN_MS, 0, [])
        ranges = []
        for users in np.array_split(np.sort(self._users), len(self._users) // 15_000):
            count = len(users) * PLAYS
            time_ms = self.time_ms + np.sort(draw.integers(0, SPAN_MS, (len(users), PLAYS))).ravel()
            rows = TimedRows(
                users.repeat(PLAYS), time_ms, draw.integers(1, 900, count), draw.choice(self._items, count)
            )
            ranges.append(KeyRange(int(users[0]) if ranges else -(2**63), [Run.of(rows)]))
        self.time_ms += SPAN_MS
        self.store.plays = msgspec.structs.replace(self.store.plays, ranges=ranges)


def checkpoint_cost(large):
    written = {}
    split(large.processor.state, written)
    names = set(written)
    sizes = []
    costs_s = []
    for _ in range(CHECKPOINTS):
        large.change_a_little()
        chunks = {}
        costs_s.append(cpu_s(split, large.processor.state, chunks))
        sizes.append(sum(len(pack(chunks[name])) for name in chunks.keys() - names) / 1e6)
        names = set(chunks)
    print(
        f"A checkpoint after a small change: {np.median(sizes):.2f} MB in the median, {np.mean(sizes):.2f} on average,"
        f" {max(sizes):.2f} at most, and {np.median(costs_s):.2f} s of CPU to find it"
    )


def decision_cost(large, size, logs):
    """All that `Decider.decide` does, from the request's objects to its impression, but for making dicts of that."""
    draw = random.Random(1)
    requests = [
        {"id": f"d{n}", "user": f"user-{draw.randrange(size)}"}
        | {name: play.impression[name] for name in ("context", "candidates")}
        for n, play in enumerate(job.plays(DECISIONS))
    ]

    def deciding(log, requests, store):
        snapshot = max(backtest(log, bool(store.most_plays)).snapshots.values(), key=lambda each: each.cut_ms)
        features = LiveStore("features", has_wall_clock=True)
        features.live.latest = LatestState(SingleLookUp(store), -NEVER_MS)

        def run():
            for request in requests:
                decision = Decision(validate_request(as_json(request)), large.time_ms)
                features.fill([decision], large.time_ms)
                decide([decision], snapshot, b"key")
            check(not store.most_plays or decision.history.values.any(), "The user has no history.")

        run()
        return partial(cpu_s, run)

    bare = [request | {"candidates": drawn_ids(draw, size)} for request in requests]
    no_catalogue = type(large.store)(most_plays=large.store.most_plays, keep_ms=large.store.keep_ms)
    no_catalogue.plays = large.store.plays
    for (form, log), own, store in zip(logs.items(), (requests, bare), (no_catalogue, large.store), strict=True):
        without = msgspec.structs.replace(store, most_plays=0)
        cost = medians(none=deciding(log, own, without), history=deciding(log, own, store))
        show_added(f"A decision, {form}", cost, DECISIONS)


def look_up_cost(large, size):
    """What `reward` does for an impression outside `[shadow] sample`, which has only its shown item."""
    draw = random.Random(2)
    features = WordLists.of([hash_candidate(f"item-{draw.randrange(size)}", {}) for _ in range(DECISIONS)])
    users = id_hashes(f"user-{draw.randrange(size)}" for _ in range(DECISIONS))[:, 0].copy()
    times_ms = np.full(DECISIONS, large.time_ms)
    check(large.store.look_up(features, users, times_ms).history.values.any(), "The users have no history.")
    [cost] = medians(ours=partial(cpu_s, large.store.look_up, features, users, times_ms)).values()
    print(f"The look-up of an impression's shown item and history: {(cost / (DECISIONS / 1e6)).span('.1f')} µs")


def store_cost(size, logs):
    large = Large(plan_of(LIVE), size)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    items_gb = array_bytes(large.store.items) / 1e9
    plays_gb = array_bytes(large.store.plays) / 1e9
    print(f"The store: {items_gb:.2f} GB of items and {plays_gb:.2f} of plays, in a process of {peak_gb:.2f} at most")
    checkpoint_cost(large)
    look_up_cost(large, size)
    decision_cost(large, size, logs)


def install(plan, size, for_workers):
    """Writes the state as a backfill does."""
    large = Large(plan, size)
    topics = Topics(plan)
    position = Position(metadata_of(topics, inspect_topics(topics)).ids[topics.outcomes(0)], 0)

    async def write(log):
        if for_workers:
            checkpoints = CheckpointLog(log, topics.checkpoint_log("reward"), KeysInMemory())
            await checkpoints.claim_unread()
            await checkpoints.write([position], large.processor.state, {})
        await replace_features(log, topics.features, large.store, NEVER_MS, [])

    run_with_log(plan.settings.kafka, write, "")


def install_apart(space, size, for_workers):
    """This process must stay small, since a child's peak of memory starts from that of its parent."""
    installing = multiprocessing.get_context("spawn").Process(target=install, args=(space.plan, size, for_workers))
    installing.start()
    installing.join()
    check(installing.exitcode == 0, "The state was not written.")


def start_server(space, when):
    started_s = time.monotonic()
    server = space.server()
    eventually(lambda: server.check() and server.get("/readyz") == (200, "ok\n"), "the server", patience_s=900)
    used_s = server.metric("process_cpu_seconds_total")
    print(f"A server {when} is ready after {time.monotonic() - started_s:.0f} s, with {used_s:.0f} s of CPU")
    return server


def server_cost(size):
    """A server alone, for a store of which the machine can hold only one copy."""
    with cluster.broker() as broker, cluster.namespace(broker, LIVE) as space:
        install_apart(space, size, for_workers=False)
        print(f"Its peak memory: {cluster.stopped(start_server(space, 'alone')).peak_mb / 1000:.2f} GB")


def kafka_cost(size):
    """A server starts. Then a worker takes the state over, and the server follows it through a minute of plays."""
    draw = random.Random(2)
    with cluster.broker() as broker, cluster.namespace(broker, LIVE) as space:
        install_apart(space, size, for_workers=True)

        def is_behind():
            request = encoded({"user": f"user-{draw.randrange(size)}", "candidates": drawn_ids(draw, size)})
            started_s = time.monotonic()
            [shown] = msgspec.json.decode(server.get("/v1/decide", request)[1])["impressions"]
            waits_s.append(time.monotonic() - started_s)
            client.send_stream_end(id=0, impression=shown["id"], ms_played=1000, time=shown["time"])
            return shown.get("behind", False)

        server = start_server(space, "on the first copy")
        started_s = time.monotonic()
        worker = space.worker()
        waits_s = []
        with longplay.Client(space.config, bootstrap_servers=space.address, namespace=space.name) as client:
            eventually(lambda: worker.check() and not is_behind(), "the worker", patience_s=900)
            print(f"The worker has published the store again after {time.monotonic() - started_s:.0f} s")
            stamps = []
            stop_s = time.monotonic() + 60
            while time.monotonic() < stop_s:
                stamps.append(is_behind())
                time.sleep(0.01)
        print(f"{sum(stamps)} of {len(stamps)} decisions were behind. The slowest of all took {max(waits_s):.3f} s")
        late = start_server(space, "on a topic that has two copies")
        for name, process in ("the server", server), ("the later server", late), ("the worker", worker):
            print(f"Peak memory of {name}: {cluster.stopped(process).peak_mb / 1000:.2f} GB (aim 1.5)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["kafka", "store"])
    parser.add_argument("--scale", type=float, default=1, help="the millions of users, and of items")
    arguments = parser.parse_args()
    size = int(arguments.scale * MILLION)
    if "kafka" in arguments.parts:
        kafka_cost(size)
    if "server" in arguments.parts:
        server_cost(size)
    if "store" in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            store_cost(size, write_logs(Path(folder)))
