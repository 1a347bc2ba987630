"""The standard job in Avro, in Protobuf and in a team's own JSON, beside plain JSON: `python -m benchmarks.formats`.

Only intake reads a format, and the packs that it makes of each must be those of plain JSON. So a format's cost is that
of a backtest of plain JSON, in this process, with the format's intake in place of JSON's. Paths also run through a
backtest of their own. The libraries decode the same bytes, and do nothing with them. No figure has a broker in it,
or the loading of the catalogue.
"""

import base64
import json
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import fastavro
import msgspec
import numpy as np
from google.protobuf import descriptor_pool, json_format, message_factory, struct_pb2, timestamp_pb2

from benchmarks import job
from benchmarks.measure import Cost, check, cpu_s, medians
from harness.running import plan_of
from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.decoding.reader import decoder_of
from longplay.files import open_log
from longplay.schemas.packed import Source
from longplay.schemas.records import INPUT_FORMS, Record, RegisteredSchema
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.streams.registry.protobuf_source import compiled

BACKTEST_COUNT = 40_000
SHORT_COUNT = 2000
INTAKE_COUNT = 3000
FETCH_RECORDS = 1000
AIM = 1.5
NOW_MS = job.START_MS + 365 * 86_400_000
SHIPPED = Path(__file__).parents[1] / "docs" / "schemas"
SETTINGS = job.SETTINGS + job.NO_HISTORY
PATHS = """
[intake.impressions]
filter = { type = "shelf_shown" }
id = "meta.id"
time = "meta.timestamp"
user = "listener.id"
item = "chosen.uri"
propensity = "chosen.probability"
context = "client"
candidates = "shelf.cards"
candidate_id = "uri"

[intake.stream_ends]
filter = { type = "stopped" }
id = "meta.id"
impression = "playback.impression_id"
time = "meta.timestamp"
ms_played = "playback.ms"
"""


class Row(NamedTuple):
    """CPU seconds for an impression and its share of the stream ends."""

    what: str
    ours: Cost
    peer: str
    peers: Cost
    aim: float | None = None
    """The most that ours may be, as a multiple of the peer's."""


class Topic(NamedTuple):
    """The records of the impressions or of the stream ends, in one format."""

    values: list[bytes]
    schema: RegisteredSchema | None = None
    decoders: dict[str, Callable] | None = None
    """The library's ways to decode one of the values, by name."""


def in_json(name, events):
    return Topic(list(map(msgspec.json.encode, events)))


def in_own_shape(name, events):
    return in_json(name, map(own_shape, events))


def own_shape(event):
    meta = {"id": event["id"], "timestamp": event["time"]}
    if "ms_played" in event:
        playback = {"impression_id": event["impression"], "ms": event["ms_played"]}
        return {"type": "stopped", "meta": meta, "playback": playback}
    cards = event["candidates"]
    if not lists_ids(event):
        cards = [{"uri": card["id"], "features": card["features"]} for card in cards]
    return {
        "type": "shelf_shown",
        "meta": meta,
        "listener": {"id": event["user"]},
        "chosen": {"uri": event["item"], "probability": event["propensity"]},
        "client": event["context"],
        "shelf": {"cards": cards},
    }


def lists_ids(event):
    return "candidates" in event and isinstance(event["candidates"][0], str)


def in_avro(name, events):
    schema = json.loads((SHIPPED / f"{name}.avsc").read_text())
    if lists_ids(events[0]):
        [field] = [field for field in schema["fields"] if field["name"] == "candidates"]
        field["type"] = ["null", {"type": "array", "items": "string"}]
    parsed = fastavro.parse_schema(schema)
    prefix = b"\0\0\0\0\1"

    def write(event):
        stream = BytesIO()
        fastavro.schemaless_writer(stream, parsed, event)
        return prefix + stream.getvalue()

    def read(value):
        return fastavro.schemaless_reader(BytesIO(value[len(prefix) :]), parsed)

    registered = RegisteredSchema(format="avro", text=json.dumps(schema), references={})
    return Topic(list(map(write, events)), registered, {"fastavro": read})


def in_protobuf(name, events):
    text = (SHIPPED / f"{name}.proto").read_text()
    if lists_ids(events[0]):
        text = text.replace("repeated Candidate candidates", "repeated string candidates")
    registered = compiled(RegisteredSchema(format="protobuf", text=text, references={}))
    pool = descriptor_pool.DescriptorPool()
    for well_known in struct_pb2, timestamp_pb2:
        pool.AddSerializedFile(well_known.DESCRIPTOR.serialized_pb)
    file = pool.AddSerializedFile(base64.b64decode(registered.text))
    kind = message_factory.GetMessageClass(file.message_types_by_name[name.title().replace("_", "")])
    prefix = b"\0\0\0\0\1\0"

    def write(event):
        time = datetime.fromtimestamp(event["time"] / 1000, UTC)
        return prefix + kind(**event | {"time": time}).SerializeToString()

    def parse(value):
        return kind.FromString(value[len(prefix) :])

    # Parsing makes no Python value of any field. The library's own way to get those is `MessageToDict`.
    decoders = {"FromString": parse, "MessageToDict": lambda value: json_format.MessageToDict(parse(value))}
    return Topic(list(map(write, events)), registered, decoders)


def registry_settings(format):
    """The reader is handed its schemas, so no registry is asked."""
    return f'[intake]\nformat = "{format}"\nregistry_url = "https://registry.example.com"\n'


FORMATS = {
    "JSON": (in_json, ""),
    "Avro": (in_avro, registry_settings("avro")),
    "Protobuf": (in_protobuf, registry_settings("protobuf")),
    "paths": (in_own_shape, PATHS),
}


def intake(topics, settings):
    """Returns the CPU seconds that intake takes, as a worker runs it, and the packs that it makes."""
    plan = plan_of(SETTINGS + settings)
    reader = decoder_of(plan)
    stage = IntakeStage(plan.settings.join, reader, plan.wanted_columns)
    probe = Probe(now_ms=NOW_MS, partitions=(1, 1), end_offset=0)
    packs = []

    def take(source, topic, records):
        form = INPUT_FORMS[source.input]
        if topic.schema:
            for id in reader.lacks(records, form):
                reader.add(form, id, topic.schema)
        packs.extend(stage.pack(source, records[0].offset, records[-1].offset + 1, records, probe))

    spent_s = 0
    for input, topic in enumerate(topics):
        source = Source(input=input, topic="topic", topic_id="topic", partition=0)
        records = [Record(offset, NOW_MS, value, None) for offset, value in enumerate(topic.values)]
        for start in range(0, len(records), FETCH_RECORDS):
            spent_s += cpu_s(take, source, topic, records[start : start + FETCH_RECORDS])
    return spent_s, packs


def contents(packs):
    """All that later stages go by. A map has no order in Protobuf, so features are compared in that of their hashes."""
    impressions = []
    ends = []
    for pack in packs:
        check(not pack.dead_letters and not pack.filtered, "Intake left out some records.")
        shown = pack.impressions
        columns = shown.id, shown.time_ms, shown.user, shown.item, shown.propensity, shown.chosen
        sets = shown.candidate_sets
        hashed = sets.features[sets.number].as_bytes()
        features = [np.sort(np.frombuffer(words, np.uint64)).tobytes() for words in hashed]
        impressions += zip(*(column.tolist() for column in columns), features, strict=True)
        columns = pack.ends.id, pack.ends.impression, pack.ends.time_ms, pack.ends.ms_played
        ends += zip(*(column.tolist() for column in columns), strict=True)
    return impressions, ends


def intake_s(topics, settings, expected):
    spent_s, packs = intake(topics, settings)
    check(contents(packs) == expected, "Intake's packs are not those of plain JSON.")
    return spent_s / len(topics[0].values)


def library_s(topics, name):
    def decode():
        for topic in topics:
            decoder = topic.decoders[name]
            for value in topic.values:
                decoder(value)

    return cpu_s(decode) / len(topics[0].values)


def backtest_s(log, settings, truth):
    """Returns the CPU seconds of one checked backtest."""
    plan = plan_of(SETTINGS + settings)
    pipeline = Pipeline(plan)

    def run():
        with open_log([log], plan, NOW_MS) as opened:
            for _ in backtest(opened, pipeline):
                pass

    spent_s = cpu_s(run)
    wrong = job.faults(msgspec.to_builtins(pipeline.summary()), truth)
    check(not wrong, f"The summary is wrong in {wrong}.")
    return spent_s


def write_own_shape(path, plays, catalogue):
    """Writes a log that `PATHS` reads. Returns its file and its sums."""
    plays = list(plays)
    path = path.with_suffix(".jsonl")
    truth = job.write_log(path, plays)
    with path.open("wb") as file:
        file.write(msgspec.json.Encoder().encode_lines(catalogue))
        for _, event in job.events(plays):
            file.write(msgspec.json.encode(own_shape(event)) + b"\n")
    return path, truth


def backtests(folder, plays, catalogue):
    """Returns the jobs that time an impression of a backtest, in plain JSON and by paths. A short log is taken off."""
    truths = {}
    for count in SHORT_COUNT, BACKTEST_COUNT:
        made = list(plays(count))
        truths[count] = job.write_log(folder / f"plain-{count}.jsonl", made, catalogue=catalogue)
        write_own_shape(folder / f"own-{count}", made, catalogue)

    def steady_s(name, settings):
        short_s, long_s = (backtest_s(folder / f"{name}-{n}.jsonl", settings, truth) for n, truth in truths.items())
        return (long_s - short_s) / (BACKTEST_COUNT - SHORT_COUNT)

    steady_s("plain", "")  # compiles and loads the kernels
    return {"job": partial(steady_s, "plain", ""), "job by paths": partial(steady_s, "own", PATHS)}


def topics_of(plays, write):
    events = list(job.events(plays(INTAKE_COUNT)))
    impressions = [event for is_end, event in events if not is_end]
    ends = [event for is_end, event in events if is_end]
    return write("impression", impressions), write("stream_end", ends)


def rows_of(folder, shape, plays, catalogue=()):
    jobs = backtests(folder, plays, catalogue)
    topics = {format: topics_of(plays, write) for format, (write, _) in FORMATS.items()}
    _, packs = intake(topics["JSON"], "")
    expected = contents(packs)
    for format, (_, settings) in FORMATS.items():
        jobs[format] = partial(intake_s, topics[format], settings, expected)
        for name in topics[format][0].decoders or ():
            jobs[name] = partial(library_s, topics[format], name)
    cost = medians(**jobs)

    def with_job(more):
        return Cost([own + other for own, other in zip(cost["job"].rounds, more.rounds, strict=True)])

    ours = {format: with_job(cost[format] - cost["JSON"]) for format in FORMATS}
    return [
        Row(f"Avro, {shape}", ours["Avro"], "fastavro and the job", with_job(cost["fastavro"]), AIM),
        Row(f"Protobuf, {shape}", ours["Protobuf"], "FromString and the job", with_job(cost["FromString"]), AIM),
        Row(f"Protobuf, {shape}", ours["Protobuf"], "MessageToDict and the job", with_job(cost["MessageToDict"]), AIM),
        Row(f"paths, {shape}", ours["paths"], "the job", cost["job"]),
        Row(f"paths in a backtest, {shape}", cost["job by paths"], "the job", cost["job"]),
    ]


def rows():
    with tempfile.TemporaryDirectory() as scratch:
        yield from rows_of(Path(scratch), "by ids", job.plays_by_id, job.catalogue())
        yield from rows_of(Path(scratch), "features inline", job.plays)


def show(measured):
    for row in measured:
        ratio = row.ours / row.peers
        verdict = "" if row.aim is None else f" (aim {row.aim} at most: {'reached' if ratio <= row.aim else 'MISSED'})"
        costs = f"{row.what}: {row.ours * 1e6:.1f} µs; {row.peer}: {row.peers * 1e6:.1f} µs"
        print(f"{costs}; {ratio.span('.2f')} times its cost{verdict}", flush=True)


if __name__ == "__main__":
    show(rows())
