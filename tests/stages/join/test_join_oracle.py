"""The join against a plain reading of its rules, on small worlds that are crowded with edge cases."""

import random
from collections import Counter, defaultdict

import pytest

from harness.events import START_MS, encoded
from harness.running import plan_of, run
from longplay.schemas.packed import Source
from longplay.schemas.records import Record
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.stages.join import stage as join
from tests.support.joined import Joined

WINDOW, GRACE = 10, 2
SETTINGS = f'join = {{window = "{WINDOW}ms", grace = "{GRACE}ms"}}\nrewards.saved = {{kind = "signal", signal = "x"}}'


def world(draw):
    """Times are a few milliseconds apart, so ties and the window's edges are common. Ids are reused."""
    events = []
    for _ in range(draw.randint(1, 60)):
        id, time = f"i{draw.randrange(25)}", START_MS + draw.randrange(120)
        if draw.random() < 0.9:
            events.append({"id": id, "time": time, "user": draw.choice("uv"), "item": "a"})
        for _ in range(draw.choice([0, 1, 1, 3])):
            fields = {"ms_played": draw.randrange(7), "signals": {"x": draw.choice([0, 0.25, 1])}}
            events.append({"id": draw.randrange(3), "impression": id, "time": time + draw.randint(-13, 13)} | fields)
    events.append({"id": "last", "time": START_MS + 150, "user": "u", "item": "a"})
    return events + draw.choices(events, k=draw.choice([0, 5, len(events)]))


def oracle(rows):
    """From (event, seen) to the outcomes in order, and the counts."""
    counts = Counter(late=sum(seen > event["time"] for event, seen in rows))
    shown = sorted((e["time"], e["id"], e["user"], seen) for e, seen in rows if "item" in e)
    ends = [
        (e["impression"], e["id"], e["time"], e["ms_played"], e["signals"]["x"], seen)
        for e, seen in rows
        if "impression" in e
    ]
    counts["dead_letters"] = sum(seen > time + WINDOW for time, _, _, seen in shown)
    shown = [row for row in shown if row[3] <= row[0] + WINDOW]
    outcomes, claimed = [], set()
    for place, (time, id, user, seen) in enumerate(shown):
        if any(other[1] == id and other[0] >= time - 2 * WINDOW for other in shown[:place]):
            counts["duplicates"] += 1
            continue
        mine = [n for n, e in enumerate(ends) if e[0] == id and e[5] <= time + WINDOW and seen <= e[2] + WINDOW]
        least = [min(ends[n] for n in mine if ends[n][1] == end_id) for end_id in {ends[n][1] for n in mine}]
        claimed.update(mine)
        counts["duplicates"] += len(mine) - len(least)
        played_ms = min(sum(end[3] for end in least), WINDOW)
        outcomes.append((time, id, user, played_ms / 1000, max([end[4] for end in least], default=0)))
    counts["unclaimed"] = len(ends) - len(claimed)
    counts["distinct_unclaimed"] = len({end[:3] for n, end in enumerate(ends) if n not in claimed})
    return outcomes, counts


def packs(draw, plan, partitions):
    """Each partition's packs, in fetches of any size. Some are read twice, by an intake that has restarted."""
    sizes, last_ms = (len(partitions[0]), len(partitions[1])), START_MS + 1000
    for input, of_input in enumerate(partitions):
        for number, stamped in enumerate(of_input):
            records = [Record(n, stamp, encoded(event), None) for n, (stamp, event) in enumerate(stamped)]
            source, intake = Source(input, str(input), str(input), number), IntakeStage(plan.settings.join, None)
            packed, start = [], 0
            while start < len(records):
                stop = min(start + draw.choice([1, 2, 7, 1000]), len(records))
                probe = Probe(records[stop - 1].stamp_ms, sizes, stop)
                packed += intake.pack(source, start, stop, records[start:stop], probe)
                start = stop
                if draw.random() < 0.1:
                    start, intake = draw.randint(0, start), IntakeStage(plan.settings.join, None)
            yield [*packed, *intake.pack(source, start, start, [], Probe(last_ms, sizes, start))]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_any_order_batch_size_lateness_and_duplication_gives_the_oracles_outcomes(seed, monkeypatch):
    draw, plan = random.Random(seed), plan_of(SETTINGS)
    monkeypatch.setattr(join, "_BATCH_ROWS", draw.choice([1, 3, 8192]))
    delays = draw.choice([(-GRACE, GRACE), (-WINDOW, 3 * WINDOW)])
    stamped = [(event["time"] + draw.randint(*delays), event) for event in world(draw)]
    partitions = [[[] for _ in range(draw.randint(1, 4))] for _ in range(2)]
    for stamp, event in sorted(stamped, key=lambda pair: pair[0]):
        draw.choice(partitions["impression" in event]).append((stamp, event))

    stage, queues = Joined(plan, shards=(1, 3, 8)[seed % 3]), list(packs(draw, plan, partitions))
    order = [queue for queue in queues for _ in queue]
    if draw.random() < 0.7:  # otherwise one partition after another, each far ahead of the next
        draw.shuffle(order)
    outcomes, letters = [], []
    for offset, queue in enumerate(order):
        for output in stage.step(offset, queue.pop(0)):
            letters += output.dead_letters
            if rewarded := output.rewarded:
                shown = rewarded.outcomes.impressions
                columns = shown.time_ms, shown.id, shown.user, rewarded.outcomes.listen_s, rewarded.rewards["saved"]
                outcomes += zip(*(column.tolist() for column in columns), strict=True)
        if draw.random() < 0.1:
            stage.restart()

    expected, truth = oracle([(event, max(event["time"], stamp - GRACE)) for stamp, event in stamped])
    counts, given_up = stage.reward.progress().counts, len(letters) - truth["dead_letters"]
    assert outcomes == expected
    assert counts.late == truth["late"]
    assert counts.dead_letters_by_cause.get("too_late", 0) == truth["dead_letters"]
    # Copies of an unclaimed stream end are one dead letter, unless lateness has parted them.
    assert truth["distinct_unclaimed"] <= given_up <= truth["unclaimed" if truth["late"] else "distinct_unclaimed"]
    assert counts.duplicates == truth["duplicates"] + truth["unclaimed"] - given_up
    assert counts.impressions + counts.stream_ends + counts.duplicates + len(letters) == len(stamped)
    for buffer, state in zip(stage.buffers, (shard.state.join for shard in stage.shards), strict=True):
        held = buffer, state.open, state.shown, state.waiting, state.overdue, state.ends, state.claimed, state.buffered
        assert not any(map(len, held)), "all state has an end"
    assert stage.reward.state.merge.held == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_file_in_any_order_gives_the_oracles_outcomes(seed):
    draw = random.Random(seed)
    events = world(draw)
    draw.shuffle(events)
    result = run(events, SETTINGS, batch_records=draw.choice([1, 5, 4096]))
    listened = defaultdict(list)
    for reward in result.values("rewards"):
        listened[reward["impression"]].append((reward["user"], reward["listen_s"], reward["rewards"]["saved"]))
    expected, truth = oracle([(event, event["time"]) for event in events])
    assert listened == {id: [row[2:] for row in expected if row[1] == id] for _, id, *_ in expected}
    assert result.summary["dead_letters"] == truth["distinct_unclaimed"]
