from collections import Counter

import pytest
import zstandard
from pytest import approx

from harness.events import at, encoded, end, impression, stream
from harness.running import plan_of, run
from longplay.config.settings import JoinSettings
from longplay.decoding.decoder import Decoder
from longplay.schemas.packed import Source
from longplay.schemas.records import Record, form_of
from longplay.stages.intake.sharding import by_shard
from longplay.stages.intake.stage import IntakeStage, Probe
from tests.support.joined import Joined
from tests.support.simulation import Simulation
from tests.support.stored import feed


def shards_of(events, shards, sample=1):
    records = [Record(n, at(0), encoded(event), form_of(event)) for n, event in enumerate(events)]
    intake, source = IntakeStage(JoinSettings(), None, None, sample), Source(0, "t", "t", 0)
    packs = intake.pack(source, 0, len(records), records, Probe(at(60), (1,), 0))
    return [by_shard(events, shards) for events in packs]


def test_every_shard_gets_the_watermark_and_one_the_dead_letters():
    [parts] = shards_of([*stream("u7", 0, 45), {"id": "no user"}], 8)
    assert {(part.start, part.end, part.watermark_ms) for part in parts} == {(0, 3, at(30))}
    assert [len(part.dead_letters) for part in parts] == [1] + [0] * 7
    # The second half of this id's hash is 6299218337455129485, which leaves 5.
    assert [(len(part.impressions), len(part.ends)) for part in parts] == [(n == 5, n == 5) for n in range(8)]


def test_impressions_and_the_sample_spread_evenly():
    everyone, inside = Counter(), Counter()
    for parts in shards_of([impression(n) for n in range(8000)], 4, sample=0.1):
        for shard, part in enumerate(parts):
            everyone[shard] += len(part.impressions)
            inside[shard] += int((part.impressions.dropped_candidates == 0).sum())
    assert (list(everyone.values()), list(inside.values())) == (approx([2000] * 4, abs=130), approx([200] * 4, abs=45))


def test_an_outcome_with_too_many_signals_keeps_the_short_names_and_says_so():
    noise = [{f"{n}-{k}-{'x' * 1000}": 1 for k in range(60)} for n in range(20)]
    events = [impression("a"), end("a", 1, 5, signals={"saved": 1})]
    events += [end("a", 2, 0, id=f"more-{n}", signals=signals) for n, signals in enumerate(noise)]
    settings = 'join.clock = "replay"\nrewards.saved = {kind = "signal", signal = "saved"}'
    assert (
        run([*events[:2], end("a", 2, 0, id="more", signals=dict(list(noise[0].items())[:29]))], settings).values(
            "alerts"
        )
        == []
    )
    [alert] = run(events, settings).values("alerts")
    assert (alert["kind"], "has 1,201 different signals" in alert["message"]) == ("data_lost", True)
    feed(simulation := Simulation(plan_of(settings), 0), events, at(20_000))
    assert b'"saved":1.0' in simulation.records("rewards")[0][1]
    sizes = [
        zstandard.frame_content_size(value[3:]) for _, value in simulation.broker.records(simulation.topics.outcomes(0))
    ]
    assert 29_000 < max(sizes) < 32_000


@pytest.mark.parametrize("sample", [1, 0.1])
def test_a_record_that_decodes_to_too_much_is_refused_at_any_sample(sample):
    candidates = [{"id": n, "features": dict.fromkeys("abcdefghijkl", 1)} for n in range(200)]
    events = [impression(n, item="0", candidates=candidates) for n in range(50)]
    intake = IntakeStage(JoinSettings(), Decoder("many", lambda value: events), None, sample)
    packs = list(intake.pack(Source(0, "t", "t", 0), 0, 1, [Record(0, at(0), b"x", None)], Probe(at(0), (1,), 0)))
    assert [letter.cause for each in packs for letter in each.dead_letters] == ["too_large"]
    assert sum(len(each.impressions) for each in packs) == 0


def test_a_gap_in_the_input_that_only_one_shard_has_raises_an_alert():
    joined, intake = Joined(plan_of(), shards=2), IntakeStage(JoinSettings(), None)
    packs = [next(intake.pack(Source(0, "t", "t", 0), n, n + 5, [], Probe(at(0), (1,), 0))) for n in (0, 5, 10)]
    list(joined.step(0, packs[0]))
    list(joined.shards[0].step(1, packs[1]))  # and then intake died, and retention deleted those offsets
    assert [alert.id for output in joined.step(2, packs[2]) for alert in output.alerts] == ["data_lost/t/0/5-10"]
