"""The migrations from format 1, which release 0.1 wrote, to format 2."""

import json
import re

import numpy as np

from longplay.schemas.migrations.plain_values import Fields, ReadArray, stored

_COUNTED_WITH_REWARDS = "impressions", "streams", "skipped"
_HOUR_MS = 3_600_000
_KEPT_HOURS = 21 * 24


def manifest(fields: Fields) -> Fields:
    """Migrates a checkpoint's manifest, which had the position in one input alone."""
    return fields | {"positions": [fields["position"]]}


def match_checkpoint(fields: Fields) -> Fields:
    """Gives the one shard its part of the checkpoint of the agent that held both the join and the rewards."""
    join = fields["join"] | {"tally": _shard_counters(fields)}
    return {"definitions": {"join": fields["definitions"]["join"]}, "join": join}


def reward_checkpoint(fields: Fields) -> Fields:
    """Gives `reward` the other part of the same checkpoint."""
    old = fields["join"]["tally"]
    counters = _shard_counters(fields)
    shard = {"counters": counters}
    if reported := fields["reported"]:
        shard["until_ms"] = reported["until_ms"]
    closed = {name: old[name] for name in ("first_stream_s", "listen_sums")}
    closed["counts"] = {name: old["counts"][name] for name in _COUNTED_WITH_REWARDS}
    past_window = {
        "seen": counters["playing"],
        "recent": counters["playing"],
        "standing": old["alerting"],
        "checked_ms": old["checked_ms"],
    }
    return fields | {
        "merge": {"shards": [shard]},
        "reward": {name: fields[name] for name in ("overall", "groupings", "examples", "stall")} | {"closed": closed},
        "faults": fields["faults"] | {"past_window": past_window},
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


def learn_checkpoint(fields: Fields, read: ReadArray) -> Fields:
    """Migrates a learner's checkpoint, in which the learn stage had no state and a drift series no hourly history."""
    evaluate = fields["judge"]
    traffic = evaluate["traffic_watch"]
    for blocks in evaluate["value_watch"], traffic["rate"], *traffic["times"].values():
        blocks["series"] = {name: series_with_hours(series, read) for name, series in blocks["series"].items()}
    return fields | {"learn": _learn_stage(fields)}


def _learn_stage(fields: Fields) -> Fields:
    """Gathers the models. Each policy held its own, and evaluation held those of the metrics."""
    models: list[Fields] = []

    def with_model(policy: Fields, reward: str) -> Fields:
        serving = snapshot(policy["serving"], reward)
        waiting = [snapshot(each, reward) for each in policy["waiting"]]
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
        name = f"model of {metric}"
        serving = {"policy": name, "rule": {}, "scaler": old["frozen_scaler"], "scorer": old["frozen"]}
        policies[name] = with_model(old | {"serving": serving, "waiting": []}, metric)
    return {"policies": policies, "models": models}


def series_with_hours(series: Fields, read: ReadArray) -> Fields:
    """Gives a drift series the hourly means that it would have kept of its blocks."""
    hourly = np.empty(0, np.float16)
    last_end_ms = 0
    for block_end_ms, block_mean, _ in read(series["blocks"]).tolist():
        end_ms = int(block_end_ms)
        mean = min(block_mean, float(np.finfo(np.float16).max))
        means = hourly.astype(float)
        new_hours = 1
        if len(means):
            if begun_ms := last_end_ms % _HOUR_MS:
                added_ms = min(end_ms - last_end_ms, _HOUR_MS - begun_ms)
                means[-1] += (mean - means[-1]) * added_ms / (begun_ms + added_ms)
            new_hours = min(_hour_rounded_up(end_ms) - _hour_rounded_up(last_end_ms), _KEPT_HOURS)
        hourly = np.append(means, np.full(new_hours, mean))[-_KEPT_HOURS:].astype(np.float16)
        last_end_ms = end_ms
    return series | {"hours": {"means": stored(hourly), "end_ms": last_end_ms}}


def _hour_rounded_up(time_ms: int) -> int:
    return -(-time_ms // _HOUR_MS)


def snapshot(fields: Fields, reward: str = "") -> Fields:
    """Migrates a snapshot, which had one model at most. A server needs no name for its reward."""
    if fields["scorer"] is None:
        return fields
    model = {"scaler": fields["scaler"], "scorer": fields["scorer"]}
    return fields | {"models": {reward: model}, "weights": {reward: 1.0}}


def events(fields: Fields) -> Fields:
    return fields | {"impressions": with_new_columns(fields["impressions"])}


def with_new_columns(columns: Fields) -> Fields:
    """Migrates impressions or examples, which had no `decision` and no `position`, and all kept their candidates."""
    _, shape, _ = columns["time_ms"]
    zeros = stored(np.zeros(shape, "<i8"))
    minus_ones = stored(np.full(shape, -1, "<i8"))
    return columns | {"decision": zeros, "position": minus_ones, "dropped_candidates": zeros}
