"""The one place where a record of an earlier format becomes a present one.

A migration gets the record as plain MessagePack values, under their stored names, and a way to read its arrays. A type
that needs one has a `stored_as`. Any other is read as it is, so a field that is added with a default needs none.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from longplay.schemas.columns import Floats
from longplay.schemas.evidence_migration import Fields, ReadArray, evidence_of_format_3

FORMAT = 3
"""Covers packed records, checkpoints, snapshots, and the hashes of features and ids inside them."""


def metric_model(metric: str) -> str:
    """The name under which a learner stores the model of a metric. No policy's name has a space."""
    return f"model of {metric}"


_COUNTED_WITH_REWARDS = "impressions", "streams", "skipped"


def _match_checkpoint(fields: Fields) -> Fields:
    """One agent held the join and the rewards. The join's part is now the one shard."""
    join = fields["join"] | {"tally": _shard_counters(fields)}
    return {"definitions": {"join": fields["definitions"]["join"]}, "join": join}


def _reward_checkpoint(fields: Fields) -> Fields:
    """The other part of the same checkpoint."""
    old = fields["join"]["tally"]
    counters = _shard_counters(fields)
    reported = fields["reported"]
    shard = {"counters": counters} | ({"until_ms": reported["until_ms"]} if reported else {})
    closed = {name: old[name] for name in ("first_stream_s", "listen_sums")}
    closed["counts"] = {name: old["counts"][name] for name in _COUNTED_WITH_REWARDS}
    past_window = {"seen": counters["playing"], "recent": counters["playing"], "standing": old["alerting"]}
    return fields | {
        "merge": {"shards": [shard]},
        "reward": {name: fields[name] for name in ("overall", "groupings", "examples", "stall")} | {"closed": closed},
        "faults": fields["faults"] | {"past_window": past_window | {"checked_ms": old["checked_ms"]}},
    }


def _shard_counters(fields: Fields) -> Fields:
    old = fields["join"]["tally"]
    reported = fields["reported"]
    return {
        "offset": reported["offset"] if reported else -1,
        "records": fields["faults"]["records"],
        "counts": old["counts"] | dict.fromkeys(_COUNTED_WITH_REWARDS, 0),
        "playing": {name: old[name] for name in ("played_ms", "missed_ms", "cut_ms")},
        "last_cut": (0, *old["last_cut"]),
    }


def _learn_checkpoint(fields: Fields) -> Fields:
    """The learn stage had no state of its own. Each policy held its model, and evaluation held those of the metrics."""
    models: list[Fields] = []

    def with_model(policy: Fields, reward: str) -> Fields:
        serving, *waiting = (_snapshot(each, reward) for each in (policy["serving"], *policy["waiting"]))
        places = {}
        if policy["model"] is not None:
            places[reward] = len(models)
            models.append({"scaler": policy["scaler"], "saved": policy["model"], "has_learned": True})
        return policy | {"serving": serving, "waiting": waiting, "models": places}

    policies = {}
    for name, policy in fields["policies"].items():
        reward = re.search(r'reward = ("[^"]*")', fields["definitions"][f"policies.{name}"])
        policies[name] = with_model(policy, json.loads(reward[1]) if reward else "")
    for metric, old in fields["judge"]["models"].items():
        serving = {"policy": metric_model(metric), "rule": {}, "scaler": old["frozen_scaler"], "scorer": old["frozen"]}
        policies[metric_model(metric)] = with_model(old | {"serving": serving, "waiting": []}, metric)
    return fields | {"learn": {"policies": policies, "models": models}}


def _snapshot(fields: Fields, reward: str = "") -> Fields:
    """A snapshot had one model at most. A server needs no name for its reward."""
    if fields["scorer"] is None:
        return fields
    model = {"scaler": fields["scaler"], "scorer": fields["scorer"]}
    return fields | {"models": {reward: model}, "weights": {reward: 1.0}}


def _with_new_columns(columns: Fields) -> Fields:
    """Impressions had no `decision` and no `position`, and all kept their candidates."""
    _, shape, _ = columns["time_ms"]
    zeros, minus_ones = (("<i8", shape, byte * 8 * shape[0]) for byte in (b"\0", b"\xff"))
    return columns | {"decision": zeros, "position": minus_ones, "dropped_candidates": zeros}


def _with_whole_decisions(fields: Fields, read: ReadArray) -> Fields:
    """Evidence was of single slots, and what was missing had been looked for only until it first came."""
    missing = fields.get("missing", {})
    unseen = missing.get("unseen", {})
    absences = {key: {"seen": 1} if count is None else {"run": count} for key, count in unseen.items()}
    return fields | {
        "judge": evidence_of_format_3(fields["judge"], read),
        "missing": missing | {"absences": absences},
    }


_MIGRATIONS: dict[tuple[int, str], Callable[[Fields, ReadArray], Fields]] = {
    (1, "manifest"): lambda fields, _: fields | {"positions": [fields["position"]]},
    (1, "match checkpoint"): lambda fields, _: _match_checkpoint(fields),
    (1, "reward checkpoint"): lambda fields, _: _reward_checkpoint(fields),
    (1, "learn checkpoint"): lambda fields, _: _learn_checkpoint(fields),
    (1, "snapshot"): lambda fields, _: _snapshot(fields),
    (1, "events"): lambda fields, _: fields | {"impressions": _with_new_columns(fields["impressions"])},
    (1, "examples"): lambda fields, _: _with_new_columns(fields),
    (2, "learn checkpoint"): _with_whole_decisions,
}
"""By the format that each starts from, and the type's `stored_as`. Each gives the next format."""


def migrated(
    data: bytes | bytearray, kind: type[Any], version: int, fetch: Callable[[Any], bytearray]
) -> bytes | bytearray:
    """`fetch` gives the bytes of an array, which may be stored elsewhere."""

    def read(stored: Any) -> Floats:
        dtype, shape, content = stored
        return np.frombuffer(fetch(content), dtype).reshape(shape)

    for step in range(version, FORMAT):
        if migrate := _MIGRATIONS.get((step, getattr(kind, "stored_as", ""))):
            data = msgspec.msgpack.encode(migrate(msgspec.msgpack.decode(data), read))
    return data
