"""The migrations from format 2, which release 0.2 wrote, to format 3."""

import numpy as np

from longplay.schemas.migrations.evidence_from_format_2 import SUMS, evidence_of
from longplay.schemas.migrations.plain_values import Fields, ReadArray, named, stored


def learn_checkpoint(fields: Fields, read: ReadArray) -> Fields:
    """Migrates a learner's checkpoint, whose evidence was of single slots and not of whole decisions."""
    return fields | {
        "judge": _evaluate_state(fields["judge"], read),
        "missing": _missing_inputs(fields.get("missing", {})),
    }


def _evaluate_state(old: Fields, read: ReadArray) -> Fields:
    """Gives each table its labels. They were stored once, with the verdicts, and all tables went by those."""
    policies = old["verdicts"]["policies"]
    metrics = old["verdicts"]["metrics"]
    earlier_periods = read(old["verdicts"]["values"]["sums"])
    period = old["period"]
    if period and period["values"]:
        open_sums = period["values"]["sums"]
        earlier_periods = earlier_periods - read(open_sums)
        period = period | {"values": {"sums": named(open_sums, policy=policies, metric=metrics)}}
    closed = old.get("closed")
    if closed is None or not len(read(closed)):  # format 1 had no such sums
        closed = stored(np.zeros((len(metrics), SUMS)))
    value_drift = old["value_watch"]
    return old | {
        "evidence": evidence_of(old, read),
        "logged": named(old["logged"], metric=metrics),
        "closed": named(closed, metric=metrics),
        "period": period,
        "earlier_periods": {"sums": named(stored(earlier_periods), policy=policies, metric=metrics)},
        "cells": {grouping: _cell_sums(each, policies, metrics) for grouping, each in old["cells"].items()},
        "served": _served_results(old["served"], metrics, read),
        "tuners": {policy: _tuner(each) for policy, each in old.get("tuners", {}).items()},
        "experiments": {id: _experiment(each, read) for id, each in old.get("experiments", {}).items()},
        "value_watch": value_drift | {"sums": named(value_drift["sums"], policy=policies, metric=metrics)},
    }


def _cell_sums(old: Fields, policies: list[str], metrics: list[str]) -> Fields:
    """Splits the one axis of co-clusters, which were numbered row by row, into user clusters and item clusters."""
    dtype, (cells, *entry_shape), content = old["sums"]
    items = old["items"]
    users = cells // items
    array = dtype, (users, items, *entry_shape), content
    return {"sums": named(array, user_cluster=range(users), item_cluster=range(items), policy=policies, metric=metrics)}


def _served_results(old: Fields, metrics: list[str], read: ReadArray) -> Fields:
    """Joins the tables of the policies that have served, each of which had its own."""
    sums = np.zeros((len(old["values"]), len(metrics), SUMS))
    for row, values in enumerate(old["values"].values()):
        sums[row] = read(values["sums"])[0]
    return old | {"sums": named(stored(sums), served_policy=list(old["values"]), metric=metrics)}


def _tuner(old: Fields) -> Fields:
    return old | {
        "sums": named(old["sums"], step=old["steps"], goal_metric=list(old["limits"])),
        "earned": named(old["earned"], reward=old["rewards"]),
    }


def _experiment(old: Fields, read: ReadArray) -> Fields:
    """Adds what a rollout's step did not count. An impression stands for one slot. Users and days start from 0."""
    step = old["step"]
    sums = read(step["sums"])
    if old["logged"]["salt"].startswith("fixed-"):
        # Upgraded servers assigned these users. Release 0.2 took them for other buckets', so the step starts again.
        sums = np.zeros_like(sums)
        step = step | {"arm_held_ms": stored(np.zeros(2, np.int64)), "looks": 0, "wrong_arms": 0, "alerted": False}
        old = old | {"look": None, "metrics": {}, "per_bucket": {}, "harmed": []}
    impressions, listen_s, *metrics = sums
    buckets = len(impressions)
    step = step | {
        "sums": stored(np.array([impressions, listen_s, np.zeros(buckets), *metrics])),
        "impressions": stored(impressions),
        "users": stored(np.zeros(buckets)),
        "seen": {"key": 0, "registers": stored(np.zeros((buckets, 32), np.uint8))},
        "exposed": round(old["logged"]["share"] * buckets),
    }
    return old | {"step": step}


def _missing_inputs(missing: Fields) -> Fields:
    """Migrates the counts of absent inputs, each of which had been looked for only until it first came."""
    absences = {}
    for key, count in missing.get("unseen", {}).items():
        absences[key] = {"seen": 1} if count is None else {"run": count}
    return missing | {"absences": absences}
