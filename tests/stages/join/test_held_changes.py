"""The catalogue's way through intake and the join: when each record is seen, and in what order it is sent."""

import json
import random
import tracemalloc

import numpy as np
import pytest

from harness.events import START_MS, at, encoded, impression, item, user
from harness.running import plan_of
from longplay.agents.commit.outgoing import Outgoing
from longplay.schemas import packing
from longplay.schemas.packed import Events, ShardOutcomes, Source
from longplay.schemas.packing import PACK_BYTES, decode, encode, unpack
from longplay.schemas.records import Form, Marker, Record
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.sharding import by_shard
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.stages.match_processor import MatchProcessor, MatchProcessorState

IMPRESSIONS, ENDS, ITEMS, USERS = range(4)


class Flow:
    """Intake and shard 0, with one partition for each input. Times are seconds, and the grace is 30."""

    def __init__(self, clock="wall", partitions=(1, 0, 1, 0)):
        self.plan = plan_of(f'join = {{window = "1m", clock = "{clock}"}}')
        self.partitions = partitions
        self.intake = IntakeStage(self.plan.settings.join, None)
        self.buffer = {}
        self.match = MatchProcessor(self.plan, self.buffer)
        self.ends = [0, 0, 0, 0]
        self.packs = []
        self.records = []
        self.letters = []

    def read(self, input, now_s, *stamped, is_caught_up=True):
        """Each record is the time at which it reached Kafka and its value, then perhaps its form and its key."""
        start = self.ends[input]
        self.ends[input] += len(stamped)
        records = [
            Record(offset, at(stamp_s), value and encoded(value), *(rest or [None]))
            for offset, (stamp_s, value, *rest) in enumerate(stamped, start)
        ]
        end_offset = self.ends[input] if is_caught_up else None
        probe = Probe(NEVER_MS if now_s is None else at(now_s), self.partitions, end_offset)
        source = Source(input, str(input), str(input), 0)
        for events in self.intake.pack(source, start, self.ends[input], records, probe):
            self.packs.append(encode(events))
            outputs = list(self.match.step(len(self.packs), decode(self.packs[-1], Events)))
            self.letters += [letter for output in outputs for letter in output.dead_letters]
            outputs = iter(outputs)
            while True:
                outgoing = Outgoing(outputs)
                self.records += [unpack(value, ShardOutcomes, "") for _, value in outgoing.private["outcomes"]]
                if outgoing.last:
                    break

    def advance(self, now_s):
        for input, count in enumerate(self.partitions):
            if count:
                self.read(input, now_s)

    @property
    def sent(self):
        """The second at which each was seen, or "start", and its features."""
        return [
            ("start" if time_ms == 0 else (time_ms - START_MS) / 1000, json.loads(text or b"null"))
            for time_ms, text in changes_in(self.records)
        ]


def changes_in(records):
    rows = []
    for record in records:
        if record.catalogue is not None:
            assert record.catalogue.first == len(rows)
            rows += zip(record.catalogue.changes.time_ms.tolist(), record.catalogue.changes.text, strict=True)
    return rows


def marker(seconds):
    return 10**6, {"clock_ms": Marker(at(seconds)).watermark_ms}, Form.MARKER


def test_a_record_is_seen_at_the_later_of_its_time_and_the_watermark_and_is_never_too_late():
    flow = Flow()
    flow.advance(0)
    flow.read(ITEMS, 100, (100, item("a", 110, {"v": 1})), (100, item("b", -9999, {"v": 2})), (100, item("c", 90, {})))
    flow.advance(120)
    assert flow.sent == [(70, {"v": 2})]  # the watermark stands at 90, and has not passed that
    flow.advance(141)
    assert flow.sent == [(70, {"v": 2}), (90, {}), (110, {"v": 1})]
    assert (flow.letters, flow.match.state.join.counters.counts.late, flow.buffer) == ([], 0, {})


def test_changes_go_out_before_the_outcomes_and_the_progress_of_their_watermark():
    flow = Flow()
    flow.advance(0)
    flow.read(IMPRESSIONS, 10, (10, impression("i", 10)))
    flow.read(ITEMS, 200, (80, item("a", 80, {})))
    flow.records.clear()
    flow.read(IMPRESSIONS, 200)
    assert [(record.catalogue is not None, len(record), record.until_ms) for record in flow.records] == [
        (True, 0, NEVER_MS),
        (False, 1, at(200 - 30 - 60)),
    ]


def test_what_is_older_than_the_namespace_is_in_effect_from_the_start_and_holds_back_every_outcome():
    flow = Flow()
    flow.read(ITEMS, None, (-900, item("a", -900, {"v": 1})))  # intake does not know the broker's time yet
    flow.read(IMPRESSIONS, 0, (-5000, impression("old", -5000)))
    flow.read(ITEMS, 5, (-800, item("b", -800, {"v": 2})), is_caught_up=False)
    assert flow.match.watermark_ms == NEVER_MS
    flow.read(ITEMS, 10, (-1, item("a", -1, {"v": 3})), (1, item("a", 1, {"v": 4})))
    assert flow.sent == [("start", {"v": 1}), ("start", {"v": 2}), ("start", {"v": 3})]
    assert sum(map(len, flow.records)) == 1
    flow.advance(40)
    assert flow.sent[3:] == [(1, {"v": 4})]


def test_a_namespace_from_before_the_catalogue_keeps_its_watermark_and_changes_nothing_behind_it():
    flow = Flow(partitions=(1,))
    flow.advance(100)
    flow.match.state.join.watermarks.started_ms = NEVER_MS  # which formats 1 and 2 lack
    flow.partitions = (1, 0, 1, 0)
    flow.read(IMPRESSIONS, 200)
    assert flow.match.watermark_ms == at(70)
    flow.read(ITEMS, 200, (-500, item("a", -500, {})))
    assert (flow.match.watermark_ms, flow.sent) == (at(170), [(70, {})])


def test_on_the_replay_clock_time_0_is_the_start_until_a_marker_has_passed():
    flow = Flow("replay")
    table_row = {"item": "a", "time": 0, "features": {}}
    flow.read(ITEMS, None, (10**6, table_row), (10**6, item("a", 5, {"v": 1})), marker(10), (10**6, table_row))
    assert flow.sent == []
    flow.read(IMPRESSIONS, None, marker(20))
    assert flow.sent == [("start", {}), (5, {"v": 1})]
    flow.read(ITEMS, None, marker(20))
    assert flow.sent[2:] == [(10, {})]


@pytest.mark.parametrize("together", [True, False], ids=["in one fetch", "in two"])
def test_a_tombstone_removes_even_the_record_that_was_written_just_before_it(together):
    flow = Flow(partitions=(1, 0, 0, 1))
    flow.advance(0)
    stamped = [(100, user("u", 100, {"v": 1})), (101, None, None, b"u"), (102, None, None, b"other")]
    for fetch in [stamped] if together else [stamped[:1], stamped[1:]]:
        flow.read(USERS, fetch[-1][0], *fetch)
    flow.advance(200)
    assert flow.sent == [(72, None), (100, {"v": 1}), (100, None)]
    changes = flow.records[-2].catalogue.changes
    assert changes.is_user.all()
    assert changes.key[-1] == changes.key[-2]


def test_many_changes_of_one_id_take_little_memory_and_keep_their_order():
    flow = Flow()
    flow.advance(0)
    for _ in range(2):
        flow.read(ITEMS, 100, *[(100, item("a", 110, {"v": 1}))] * 1000)
    tracemalloc.start()
    flow.read(ITEMS, 100, *[(100, item("a", 100, {"v": 2}))] * 1000)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    flow.advance(200)
    assert flow.sent == [(110, {"v": 1})] * 2000 + [(110, {"v": 2})] * 1000
    assert peak_bytes < 20e6  # comparing each with each takes over 100 MB


def test_a_tombstone_whose_key_is_no_plain_id_is_a_dead_letter():
    flow = Flow()
    keys = None, b"", b"\xff", b"\0\0\0\0\x07\x02a", b'"a"', b'{"id":"a"}'
    flow.read(ITEMS, 0, *((0, None, None, key) for key in keys), (0, None, Form.ITEM, b'"a"'))
    flow.advance(100)
    assert [(each.cause, each.field, each.offset) for each in flow.letters] == [
        ("invalid_field", "item", offset) for offset in range(6)
    ]
    assert flow.letters[4].message.startswith('The tombstone\'s key is "\\"a\\"", so it removes nothing. Write the id')
    assert len(flow.sent) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "features",
    [
        lambda n: {},
        lambda n: {"text": "x" * 65_000},
        lambda n: {f"v{each}": [0] * 1024 for each in range(8)},
        lambda n: {f"{n}{'x' * 100}{each}": [1] for each in range(500)},
    ],
    ids=["none", "long text", "long vectors", "many names of vectors"],
)
def test_every_record_of_changes_fits_kafka(features):
    flow = Flow()
    count = 40 if features(0) else 30_000
    flow.read(ITEMS, 0, *((0, item(n, 0, features(n))) for n in range(count)))
    flow.advance(100)
    assert (len(flow.sent), flow.letters) == (count, [])
    assert sum(record.catalogue is not None for record in flow.records) > 1
    assert max(map(len, [*flow.packs, *map(encode, flow.records)])) <= PACK_BYTES


def oracle(partitions, started_ms, grace_ms):
    """A plain reading of the rules. Returns each change's time and text, in the order in which they must be sent."""
    rows = []
    for (input, number), stamped in partitions.items():
        latest_ms = {}
        for offset, (stamp_ms, record) in enumerate(stamped):
            id = record.get("item") or record["user"]
            seen_ms = max(record["time"], stamp_ms - grace_ms, latest_ms.get(id, 0)) if stamp_ms >= started_ms else 0
            latest_ms[id] = seen_ms
            rows.append((seen_ms, input, number, offset, json.dumps(record["features"]).encode()))
    return [(seen_ms, text) for seen_ms, *_, text in sorted(rows)]


@pytest.mark.parametrize("seed", range(60))
def test_any_order_batch_size_repeat_and_restart_gives_the_oracles_changes(seed, monkeypatch):
    draw = random.Random(seed)
    plan = plan_of('join = {window = "10ms", grace = "3ms"}')
    monkeypatch.setattr(packing, "PACK_BYTES", draw.choice([250, 1000, PACK_BYTES]))
    sizes = (1, 0, draw.randint(1, 3), draw.randint(1, 2))
    partitions = {(input, number): [] for input, count in enumerate(sizes) for number in range(count)}
    for serial, stamp_ms in enumerate(sorted(START_MS + draw.randint(-20, 60) for _ in range(draw.randint(1, 80)))):
        place = draw.choice(list(partitions)[1:])
        record = {"item" if place[0] == ITEMS else "user": draw.choice("abc"), "features": {"serial": serial}}
        partitions[place].append((stamp_ms, record | {"time": stamp_ms + draw.randint(-30, 10)}))

    def packs(source, stamped):
        """Some fetches are read again, by an intake that has restarted."""
        records = [Record(n, stamp_ms, encoded(record), None) for n, (stamp_ms, record) in enumerate(stamped)]
        intake = IntakeStage(plan.settings.join, None)
        yield from intake.pack(source, 0, 0, [], Probe(START_MS, sizes, None))
        start = 0
        while start < len(records):
            stop = min(start + draw.choice([1, 2, 7, 1000]), len(records))
            yield from intake.pack(source, start, stop, records[start:stop], Probe(START_MS + 60, sizes, None))
            start = stop
            if draw.random() < 0.1:
                start = draw.randint(0, start)
                intake = IntakeStage(plan.settings.join, None)
        yield from intake.pack(source, start, start, [], Probe(START_MS + 1000, sizes, start))

    queues = [list(packs(Source(input, "t", str(input), n), own)) for (input, n), own in partitions.items()]
    order = [queue for queue in queues for _ in queue]
    if draw.random() < 0.7:
        draw.shuffle(order)
    buffer = {}
    match = MatchProcessor(plan, buffer)
    records = []
    for offset, queue in enumerate(order):
        first, *others = by_shard(queue.pop(0), 3)
        assert [each.catalogue for each in others] == [None, None]
        records += [output.outcomes for output in match.step(offset, first) if output.outcomes is not None]
        if draw.random() < 0.2:
            match = MatchProcessor(plan, buffer, decode(encode(match.save()), MatchProcessorState))

    assert changes_in(records) == oracle(partitions, START_MS, 3)
    reported_ms = NEVER_MS
    for record in records:
        if record.catalogue is not None:
            assert np.all(record.catalogue.changes.time_ms >= reported_ms), "progress has promised that none is left"
        reported_ms = max(reported_ms, record.until_ms + 10)
    held = match.state.join.changes
    assert not any(map(len, (buffer, held.queue, held.ahead, match.state.join.buffered))), "all state has an end"
