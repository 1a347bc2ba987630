"""The batch, against plain rows: what is taken from it, joined to it or stored is what Python's lists would give."""

import json
import math
import random

import numpy as np
import pytest

from harness.events import at, encoded, impression, offered
from longplay.config.settings import JoinSettings
from longplay.features.batch import FeatureBatch
from longplay.features.names import ID, name_keys
from longplay.schemas.impressions import FeatureName, Impressions, WantedColumns
from longplay.schemas.labels import FeatureValue
from longplay.schemas.packed import Source
from longplay.schemas.packing import PACK_BYTES, decode, encode
from longplay.schemas.records import Record
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.state import spilling_buffer
from tests.support.drawn_events import ESCAPED, NOW_MS, TEXTS, drawn, written
from tests.support.rows import batch_of, row_of, rows_of

ROLLOUT = {"id": "r", "salt": "s", "policy": "p", "control": "c", "ramp": False, "step": 0, "share": 0.5}


def drawn_batch(draw, wanted):
    events = []
    for n in range(draw.randrange(1, 12)):
        event = drawn(draw, TEXTS) | {"decision": n}
        if draw.random() < 0.3:
            event["rollout"] = ROLLOUT | {"arm": draw.choice(["control", "treatment"])}
        events += [event | {"id": f"{n}-{slot}", "position": slot} for slot in range(draw.randint(1, 3))]
    return batch_of([json.dumps(event).encode() for event in events], NOW_MS, wanted)


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_the_same_however_batches_are_joined_cut_and_stored(seed):
    draw = random.Random(seed)
    asked = WantedColumns(), WantedColumns(("context.a",)), WantedColumns(("context.a", "item.a"), named=True)
    parts = [drawn_batch(draw, wanted) for wanted in draw.sample(asked, 3)] + [Impressions.none()]
    batch, rows = Impressions.concat(parts), [row for part in parts for row in rows_of(part)]
    assert rows_of(batch) == rows
    while len(rows) > 1:
        start = draw.randrange(len(rows))
        numbers = draw.choice([range(start, len(rows)), draw.choices(range(len(rows)), k=len(rows) - 1)])
        batch = batch[start:] if isinstance(numbers, range) else batch[np.array(numbers)]
        rows = [rows[n] for n in numbers]
        batch = decode(encode(batch), Impressions)
        assert rows_of(batch) == rows
        assert len(batch.candidate_sets.features) == len(set(batch.candidate_sets.number.tolist()))
        assert set(batch.assignment.values) == {row.assignment for row in rows} - {None}


def test_the_slots_of_a_decision_hold_its_candidates_once_and_each_is_scored_at_its_own_position():
    shelf = {"decision": "d", "candidates": offered("a", "b", "c"), "context": {"hour": "20"}}
    slots = [encoded(impression(n, item=item, position=n, **shelf)) for n, item in enumerate("cab")]
    batch = batch_of(slots, at(0))
    assert (len(batch.candidate_sets.features), batch.chosen.tolist()) == (1, [2, 0, 1])
    alone = FeatureBatch.of([row_of(slot, at(0)).features for slot in slots])
    placed = FeatureBatch.of_rows(batch).with_positions()
    assert [each.tolist() for each in placed[:6]] == [each.tolist() for each in alone[:6]]
    assert len(set(alone.keys[alone.context].tolist())) == 3


def test_slots_with_other_candidates_or_another_context_have_sets_of_their_own():
    first = impression(1, decision="d", candidates=offered("a", "b"), context={"hour": "20"})
    events = first, first | {"candidates": offered("a", "c")}, first | {"candidates": offered("a", "c"), "context": {}}
    assert len(batch_of(list(map(encoded, events)), at(0)).candidate_sets.features) == 3


def test_every_feature_of_the_context_and_the_shown_item_has_its_name_beside_its_hash():
    context = {'say "hi"': "x", "age": 3, "tags": ["p", "q"], "taste": [1, 2]}
    candidates = [{"id": "b"}, {"id": "a", "features": {"new": True, "taste": [3, 4]}}]
    event = encoded(impression(1, context=context, candidates=candidates))
    sets = batch_of([encoded(impression(0)), event], at(0), WantedColumns(feature_names=True))[1:].candidate_sets
    names = ["id" if key == ID else sets.names[key] for key in name_keys(sets.features.words).tolist()]
    assert sorted(name.name for name in names[:4]) == ["age", 'say "hi"', "tags", "tags"]
    dimension = FeatureName("taste")
    assert names[4:] == [
        "id",
        "id",
        FeatureName("new"),
        FeatureName("taste", is_dot_product=True),
        dimension,
        dimension,
    ]


def packs_of(events, **options):
    records = [Record(n, at(0), encoded(event), None) for n, event in enumerate(events)]
    intake = IntakeStage(JoinSettings(), None, **options)
    return list(intake.pack(Source(0, "t", "t", 0), 0, len(records), records, Probe(at(0), (1,), 0)))


def test_whether_an_event_is_too_large_does_not_depend_on_the_scores_of_its_neighbours():
    many = [{"id": n, "scores": {f"rank{k:02}": 1 for k in range(20)}} for n in range(2000)]
    long_names = [{"id": n, "scores": {f"{n:0220}": 1}} for n in range(2000)]
    events = [impression(n, item="0", candidates=each) for n, each in enumerate([many, long_names])]
    packs = packs_of([json.dumps(event, separators=(",", ":")).encode() for event in events])
    assert [(len(each.impressions), each.dead_letters) for each in packs] == [(1, [])] * 2
    assert max(len(encode(each)) for each in packs) <= PACK_BYTES


def test_the_candidates_that_a_sample_drops_leave_memory():
    [events] = packs_of([impression(n, candidates=offered(*"abcdefgh")) for n in range(50)], sample=1e-9)
    words = events.impressions.candidate_sets.features.words
    assert (words if words.base is None else words.base).size == 50


@pytest.mark.slow
def test_packs_with_many_names_of_features_come_back_whole_from_the_file_that_they_spill_to(monkeypatch):
    monkeypatch.setattr(spilling_buffer, "MEMORY_BYTES", 0)
    events = [impression(n, context={f"played_the_artist_{n}_{k}": 1 for k in range(15)}) for n in range(4000)]
    packs, buffer = packs_of(events, wanted=WantedColumns(feature_names=True)), spilling_buffer.SpillingBuffer()
    for offset, each in enumerate(packs):
        buffer[offset] = each
    assert len(packs) > 1
    assert [encode(buffer[n].impressions) for n in range(len(packs))] == [encode(each.impressions) for each in packs]


def test_the_values_that_segments_and_groupings_read_are_those_of_each_event():
    draw = random.Random(3)
    texts = TEXTS + ESCAPED
    events = [drawn(draw, texts) for _ in range(600)]
    written_events = [written(draw, event) for event in events]
    for name in texts:
        wanted = WantedColumns(feature_values=(f"context.{name}", f"item.{name}"))
        columns = batch_of(written_events, NOW_MS, wanted).feature_values
        shown = [next(each for each in event["candidates"] if each["id"] == event["item"]) for event in events]
        sides = {"context": [event["context"] for event in events], "item": [each["features"] for each in shown]}
        for side, sets in sides.items():
            values = [(features or {}).get(name) for features in sets]
            numbers = [float(value) if type(value) is int else value for value in values]
            finite = [None if type(value) is float and not math.isfinite(value) else value for value in numbers]
            assert columns[f"{side}.{name}"].mapped(lambda cell: cell, None).tolist() == list(
                map(FeatureValue.of, finite)
            )
