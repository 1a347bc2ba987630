"""Migrates the batches of format 2, which had a `bytes` for each impression's features and JSON for much else."""

from typing import Any

import msgspec

from longplay.schemas.columns import Array, Categories, id_hashes, objects
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.labels import FeatureValue
from longplay.schemas.lists import WORD_BYTES
from longplay.schemas.migrations.plain_values import Fields, ReadArray, stored
from longplay.schemas.rollout import Assignment


def events(fields: Fields, read: ReadArray) -> Fields:
    return fields | {"impressions": _impressions(fields["impressions"], read)}


def shard_outcomes(fields: Fields, read: ReadArray) -> Fields:
    return fields | {"outcomes": events(fields["outcomes"], read)}


def reward_checkpoint(fields: Fields, read: ReadArray) -> Fields:
    """Migrates the outcomes that wait in the merge for the other shards."""
    shards = []
    for shard in fields["merge"]["shards"]:
        shards.append(shard | {"held": [events(outcomes, read) for outcomes in shard.get("held", [])]})
    return fields | {"merge": fields["merge"] | {"shards": shards}}


def examples(fields: Fields, read: ReadArray) -> Fields:
    new: Fields = {"candidate_sets": _candidate_sets(fields, read)}
    if fields.get("assignments") is not None:
        new["assignments"] = _assignments(_decoded(read(fields["assignments"])))
    if fields.get("named") is not None:
        new["named"] = _packed(_decoded(read(fields["named"])))
    return fields | _plain(new)


def _impressions(old: Fields, read: ReadArray) -> Fields:
    """`traits` was a JSON object of the values of some features, and of the keys "rollout" and "named"."""
    traits = [each or {} for each in _decoded(read(old["traits"]))]
    feature_values = {}
    for column in sorted({key for each in traits for key in each} - {"rollout", "named"}):
        feature_values[column] = Categories.of(
            [FeatureValue.of(each[column]) if column in each else None for each in traits]
        )
    new = {
        "user_hash": id_hashes(read(old["user"]))[:, 0],
        "item_hash": id_hashes(read(old["item"]))[:, 0],
        "candidate_sets": _candidate_sets(old, read),
        "assignment": _assignments([each.get("rollout") for each in traits]),
        "feature_values": feature_values,
        "named": _packed([each.get("named") for each in traits]),
    }
    return old | _plain(new)


def _candidate_sets(old: Fields, read: ReadArray) -> CandidateSets:
    """Builds the candidate sets, without the position with which format 2 began an impression's features."""
    features = []
    for own, position in zip(read(old["features"]), read(old["position"]), strict=True):
        features.append(own[WORD_BYTES:] if position >= 0 else own)
    return CandidateSets.of(features, [scores or () for scores in _decoded(read(old["scores"]))])


def _assignments(values: list[Any]) -> Categories[Assignment]:
    return Categories.of(msgspec.convert(values, list[Assignment | None]))


def _packed(values: list[Any]) -> Array:
    return objects([b"" if value is None else msgspec.msgpack.encode(value) for value in values])


def _decoded(texts: Array) -> list[Any]:
    return [msgspec.json.decode(text) if text else None for text in texts]


def _plain(new: Fields) -> Fields:
    plain: Fields = msgspec.msgpack.decode(msgspec.msgpack.encode(new, enc_hook=stored))
    return plain
