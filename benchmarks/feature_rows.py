"""The rows of `benchmarks.features`. Each is the standard job, which is simulated, with one thing changed."""

import random
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from benchmarks import formats, job, river_alone

DIMENSIONS = 32
SLOTS = 4
INTERFACES = "small", "large", "decider", "http", "workers"


def write_events(path, plays, catalogue):
    """Writes a log of JSON events. Returns its file and its sums."""
    path = path.with_suffix(".jsonl")
    return path, job.write_log(path, plays, catalogue=catalogue)


def publish(space, path):
    space.do("publish", path)


class Aim(NamedTuple):
    """A row may cost so many `times` the standard job, or its peer, or the sum of both."""

    times: float
    of_standard: bool = True
    peer: Callable | None = None
    """It takes some plays, and returns a `river_alone.PeerCost`."""
    peer_name: str = ""


class Row(NamedTuple):
    name: str
    what: str
    settings: str = ""
    """TOML that follows the standard job's. That ends in the table of its policy, so bare keys belong to the policy."""
    plays: Callable = job.plays
    """It takes what `job.plays` does."""
    catalogue: Callable = tuple
    write: Callable = write_events
    send: Callable = publish
    """It puts what `write` wrote on a namespace's topics, and then moves the replay clock past the last window."""
    interfaces: tuple[str, ...] = INTERFACES
    slots: int = 1
    is_slow: bool = False
    """A slow row's large log is shorter, and is compared with one of the standard job that is as short."""
    aim: Aim | None = None


@cache
def _vectors():
    """Returns a vector for each item and user, by its id."""
    ids = [f"item-{n}" for n in range(job.ITEMS)] + [f"user-{n}" for n in range(job.USERS)]
    numbers = np.random.default_rng(0).normal(size=(len(ids), DIMENSIONS)).round(4)
    return dict(zip(ids, numbers.tolist(), strict=True))


def catalogue_with_vectors():
    return [
        record | {"features": record["features"] | {"taste": _vectors()[record.get("item") or record["user"]]}}
        for record in job.catalogue()
    ]


def with_vectors(count, **options):
    vectors = _vectors()
    for impression, ms_played in job.plays(count, **options):
        context = impression["context"] | {"taste": vectors[impression["user"]]}
        candidates = [
            item | {"features": item["features"] | {"taste": vectors[item["id"]]}} for item in impression["candidates"]
        ]
        yield job.Play(impression | {"context": context, "candidates": candidates}, ms_played)


def with_novel_features(count, **options):
    return job.plays(count, novel=True, **options)


def with_scores(count, **options):
    for impression, ms_played in job.plays(count, **options):
        scored = [item | {"scores": {"ranker": item["features"]["energy"]}} for item in impression["candidates"]]
        yield job.Play(impression | {"candidates": scored}, ms_played)


def with_mixture(count, **options):
    """The live policy drew uniformly, and the challenger showed the first candidate."""
    source = random.Random(0)
    for impression, ms_played in job.plays(count, **options):
        first = impression["candidates"][0]["id"]
        item = first if source.random() < 0.1 else impression["item"]
        mixture = [
            {"policy": "engaged", "share": 0.9, "probability": impression["propensity"]},
            {"policy": "challenger", "share": 0.1, "probability": float(item == first)},
        ]
        propensity = sum(each["share"] * each["probability"] for each in mixture)
        yield job.Play(impression | {"item": item, "propensity": propensity, "mixture": mixture}, ms_played)


def in_slates(count, **options):
    """Each few impressions are the slots of one decision, which are drawn uniformly from what is left."""
    source = random.Random(0)
    for n, (impression, ms_played) in enumerate(job.plays(count, **options)):
        if n % SLOTS == 0:
            first = impression
            left = impression["candidates"]
        shown = source.choice(left)
        slot = {"id": impression["id"], "item": shown["id"], "propensity": 1 / len(left), "candidates": left}
        yield job.Play(first | slot | {"decision": first["id"], "position": 1 + n % SLOTS}, ms_played)
        left = [item for item in left if item is not shown]


def _table(path, plays, catalogue):
    """Returns a table with a row for each impression, and the log's sums."""
    plays = list(plays)
    rows = [
        {name: value for name, value in impression.items() if name != "context"} | impression["context"] | {"ms": ms}
        for impression, ms in plays
    ]
    return pl.read_ndjson(msgspec.json.Encoder().encode_lines(rows)), write_events(path, plays, catalogue)[1]


def write_parquet(path, plays, catalogue):
    table, truth = _table(path, plays, catalogue)
    table.write_parquet(path.with_suffix(".parquet"))
    return path.with_suffix(".parquet"), truth


def write_csv(path, plays, catalogue):
    table, truth = _table(path, plays, catalogue)
    table.with_columns(pl.col("candidates").list.join("|")).write_csv(path.with_suffix(".csv"))
    return path.with_suffix(".csv"), truth


def _log_settings(plays):
    context = list(next(plays(1)).impression["context"])
    columns = "".join(f'{name} = "{name}"\n' for name in ("id", "user", "propensity", "candidates"))
    return f'[log]\n{columns}ms_played = "ms"\ncontext = {context}\n'


_ON_FILES = "small", "large"
_LOGISTIC = 'model = "river.linear_model.LogisticRegression"\nhistory = false\n'
"""Without history the model gets just the dicts that `river_alone` makes."""
_TUNED = """
[policies.tuned]
blend = "auto"

[rewards.long]
kind = "threshold"
seconds = 600

[goal]
metric = "long"
guardrails = {stream_30s = 0.05}
baseline = "engaged"

[serve]
live = "tuned"
"""
_CHALLENGER = """
[policies.challenger]
reward = "stream_30s"

[serve]
challengers = {challenger = 0.1}
"""
_GROUPINGS = """
[groupings]
levels = {method = "levels"}
features = {method = "feature", user_feature = "country", item_feature = "genre"}

[rewards.by_level]
kind = "mean"
grouping = "levels"

[rewards.by_feature]
kind = "mean"
grouping = "features"

[shadow]
metrics = ["stream_30s", "engaged"]
"""

STANDARD = Row("standard", "The standard job, with features inline")
ROWS = [
    STANDARD,
    Row("ids", "Ids and a catalogue, no history", job.NO_HISTORY, job.plays_by_id, job.catalogue),
    Row("history", "Ids and a catalogue, with history", plays=job.plays_by_id, catalogue=job.catalogue),
    Row("novel", "No candidate's feature repeats", plays=with_novel_features, interfaces=_ON_FILES, is_slow=True),
    Row("segment", "A segment", '[shadow]\nsegments = ["plan"]\n', interfaces=(*_ON_FILES, "workers")),
    Row("groupings", "Two more groupings, one by features", _GROUPINGS, interfaces=_ON_FILES),
    Row("scores", "Candidates with scores, and `base_score`", 'base_score = "ranker"\n', with_scores),
    Row("slates", f"Slates of {SLOTS}", plays=in_slates, slots=SLOTS),
    Row("softmax", "`softmax`", 'explore = "softmax"\n'),
    Row("probit", "`probit`", 'model = "probit"\n', interfaces=_ON_FILES),
    Row("thompson", "`probit` with `thompson`", 'model = "probit"\nexplore = "thompson"\n'),
    Row("xgboost", "`xgboost`", 'model = "xgboost"\n'),
    Row("auto", '`blend = "auto"`, with a goal', _TUNED),
    Row("challenger", "A challenger", _CHALLENGER, with_mixture),
    Row(
        "vectors",
        f"Vectors of {DIMENSIONS} from the catalogue",
        plays=job.plays_by_id,
        catalogue=catalogue_with_vectors,
        aim=Aim(1.5),
    ),
    Row("inline-vectors", f"Vectors of {DIMENSIONS} inline", plays=with_vectors, is_slow=True, aim=Aim(5)),
    Row(
        "river",
        "River's `LogisticRegression`, hashed",
        _LOGISTIC,
        is_slow=True,
        aim=Aim(1.5, of_standard=False, peer=river_alone.on_hashed_features, peer_name="river"),
    ),
    Row(
        "named",
        "The same on named features",
        f'{_LOGISTIC}features = "named"\n',
        is_slow=True,
        aim=Aim(1.5, of_standard=False, peer=river_alone.on_named_features, peer_name="river"),
    ),
    Row("paths", "Your own JSON, by paths", formats.PATHS, write=formats.write_own_shape, interfaces=_ON_FILES),
    Row(
        "parquet",
        "Parquet, features inline",
        _log_settings(job.plays),
        write=write_parquet,
        interfaces=_ON_FILES,
        is_slow=True,
    ),
    Row(
        "csv",
        "CSV, with ids and no features of items",
        _log_settings(job.plays_by_id),
        job.plays_by_id,
        write=write_csv,
        interfaces=_ON_FILES,
    ),
]
