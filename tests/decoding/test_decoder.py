"""A decoder gives one answer for the events that longplay wrote itself: on Kafka, from a file, and through publish."""

import json
import time

import pytest

from harness.events import at, encoded, offered, write_log
from harness.running import plan_of, run
from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.decoding.reader import decoder_of
from longplay.files import open_log
from longplay.schemas.events import as_json
from longplay.schemas.packed import Source
from longplay.schemas.records import Form, Record
from longplay.serving.decide import Decision, decide
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.validation.requests import validate_request

AGES = {"ann": {"age": 30}, "bob": {"age": 12}, "cy": None}


def served(user):
    request = {"id": user, "user": user, "context": AGES[user], "candidates": offered("a", "b")}
    decide([decision := Decision(validate_request(encoded(request)), at(0))], Snapshot("p", Rule()), b"")
    return decision.impressions[0]


def from_client(user):
    return as_json({"time": at(0), "id": user, "user": user, "item": "a", "context": AGES[user]})


def intake(plan, records):
    records = [Record(offset, at(0), value, form) for offset, (form, value) in enumerate(records)]
    stage, source = IntakeStage(plan.settings.join, decoder_of(plan)), Source(0, "t", "t", 0)
    [events] = stage.pack(source, 0, len(records), records, Probe(at(0), (1,), 0))
    return events


@pytest.mark.parametrize("write", [served, from_client])
@pytest.mark.parametrize(
    ("decoder", "users"),
    [
        ("without_bob", ["ann", "cy"]),
        ("without_children", ["ann", "cy"]),
        ("renamed_user", ["hidden-ann", "hidden-bob", "hidden-cy"]),
        ("play", ["ann", "bob", "cy"]),
        ("only_plays", ["ann", "bob", "cy"]),
        ("lenient_play", ["ann", "bob", "cy"]),
    ],
)
def test_the_same_impressions_count_whichever_way_they_come(decoder, users, write, tmp_path):
    settings, values = f'intake.decoder = "tests.support.decoders:{decoder}"', list(map(write, AGES))
    plan, backtest = plan_of(settings), run(values, settings)
    assert [reward["user"] for reward in backtest.values("rewards")] == users
    assert (backtest.summary["filtered"], backtest.summary["dead_letters"]) == (3 - len(users), 0)

    with open_log([write_log(tmp_path / "log.jsonl", values)], plan, int(time.time() * 1000)) as log:
        published = [record for _, batch, _ in log.batches() for record in batch]
    for records in [(Form.IMPRESSION, value) for value in values], published:
        events = intake(plan, records)
        assert (list(events.impressions.user), len(events.filtered), events.dead_letters) == (users, 3 - len(users), [])


def test_a_clients_stream_end_passes_a_decoder_that_does_not_know_it_and_that_is_said(caplog):
    end = as_json({"time": at(0), "id": 1, "impression": "i", "ms_played": 5})
    events = intake(plan_of('intake.decoder = "tests.support.decoders:only_plays"'), [(Form.STREAM_END, end)] * 2)
    assert list(events.ends.ms_played) == [5, 5]
    assert caplog.text.count("does not let a sample stream end pass") == 1


def test_a_record_that_only_resembles_longplays_is_the_decoders_to_drop_or_refuse():
    similar = json.loads(from_client("ann"))
    values = [encoded(similar), as_json(similar | {"type": "heartbeat"}), from_client("ann")[:-1]]
    events = intake(plan_of('intake.decoder = "tests.support.decoders:only_plays"'), [(None, each) for each in values])
    assert (events.filtered, [letter.cause for letter in events.dead_letters]) == ([0, 1], ["decoder_failed"])
