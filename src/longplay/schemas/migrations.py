"""The one place where a record of an earlier format becomes a present one.

A migration gets the record as plain MessagePack values, under their stored names. A type that needs one has a
`stored_as`. Any other is read as it is, so a field that is added with a default needs no migration.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

FORMAT = 2
"""Covers packed records, checkpoints, snapshots, and the hashes of features and ids inside them."""

Fields = dict[str, Any]


def metric_model(metric: str) -> str:
    """The name under which a learner stores the model of a metric. No policy's name has a space."""
    return f"model of {metric}"


def _join_checkpoint(fields: Fields) -> Fields:
    """The reward stage had no state of its own."""
    return fields | {"reward": {name: fields[name] for name in ("overall", "groupings", "examples", "stall")}}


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


def _without_slates(columns: Fields) -> Fields:
    """Impressions had no `decision` and no `position`."""
    _, shape, _ = columns["time_ms"]
    return columns | {
        "decision": ("<i8", shape, bytes(8 * shape[0])),
        "position": ("<i8", shape, b"\xff" * 8 * shape[0]),
    }


_MIGRATIONS: dict[tuple[int, str], Callable[[Fields], Fields]] = {
    (1, "join checkpoint"): _join_checkpoint,
    (1, "learn checkpoint"): _learn_checkpoint,
    (1, "snapshot"): _snapshot,
    (1, "events"): lambda fields: fields | {"impressions": _without_slates(fields["impressions"])},
    (1, "examples"): _without_slates,
}
"""By the format that each starts from, and the type's `stored_as`. Each gives the next format."""


def migrated(data: bytes | bytearray, kind: type[Any], version: int) -> bytes | bytearray:
    for step in range(version, FORMAT):
        if migrate := _MIGRATIONS.get((step, getattr(kind, "stored_as", ""))):
            data = msgspec.msgpack.encode(migrate(msgspec.msgpack.decode(data)))
    return data
