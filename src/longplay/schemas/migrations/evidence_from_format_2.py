"""Turns the evidence of format 2 into that of format 3: from bettors' wealths to the sums of products of nine terms.

Format 2 lacks some of those products. They are filled in as if each metric were 0 or 1, and as if two policies never
chose alike. Either can only raise the variance, so the new intervals are valid, and at worst wider than they need be.
"""

import numpy as np

from longplay.schemas.columns import Floats
from longplay.schemas.migrations.plain_values import Fields, ReadArray, stored

_LOGGED = "logged"
_SUMS = 10
_N, _W, _WW, _R, _WR, _WWR = range(6)
_OLD_TERMS = [0, 1, 2, 3, 4, 5, 6, 3, 4]
"""For each of the nine terms, which of the seven it is. With no prediction, a doubly robust term is the plain one."""
_SWAPPED = [0, 2, 1, 4, 3, 6, 5, 8, 7]
"""The nine terms with the two policies exchanged."""
_ALLOWANCE = 0.1
"""Format 2 let a mean weight be so far from 1. How its propensities were rounded is not known."""
_NEVER_MS = -(2**60)


def with_evidence(judge: Fields, read: ReadArray) -> Fields:
    """`judge` is the state of the evaluate stage."""
    old = judge["verdicts"]
    policies = old["policies"]
    per_slot = read(old["values"]["sums"])
    logged = read(judge["logged"])
    slates = judge.get("slates") or {"slates": 0, "slots": 0, "incomplete": 0}
    lifts = judge.get("lifts")
    # Slates that were judged slot by slot keep those figures, under that name, and their verdicts start again.
    kept = float(slates["slots"] == slates["slates"] and not slates["incomplete"] > slates["slates"] / 50)
    values = kept * per_slot
    comparisons, tables = _comparisons(old, per_slot, lifts, read, kept)
    weights = values[np.arange(len(policies)), values[..., _N].argmax(axis=1)] if values.size else np.zeros((0, _SUMS))
    whole_log = np.zeros((len(policies), 2, _SUMS))
    whole_log[:, :, :_R] = weights[:, None, :_R]
    whole_log[:, 0, _WR] = _ALLOWANCE * weights[:, _W]
    open_period = (judge["period"] or {}).get("values")
    evidence = {
        "comparisons": comparisons,
        "values": {"sums": stored(values)},
        "logged": stored(kept * logged),
        "slates": _slates(slates, per_slot.shape[:2], read),
        "fresh_draws": {"sums": stored(np.zeros((len(policies), 512, 3)))},
        "whole_log": {"sums": stored(whole_log), "incomplete": stored(np.zeros(len(policies)))},
        "marks": {"by_time": _marks(judge, comparisons, tables, read)},
        "propensities": {"lowest": lifts["lowest_propensity"] if lifts else 1.0, "is_uniform": not judge["judged"]},
        "impressions": judge["impressions"],
        "sampled": judge["impressions"],
        "evaluated": judge["judged"],
    }
    earlier_periods = per_slot - (read(open_period["sums"]) if open_period else 0)
    return judge | {"evidence": evidence, "earlier_periods": {"sums": stored(earlier_periods)}}


def _comparisons(
    old: Fields, values: Floats, lifts: Fields | None, read: ReadArray, kept: float
) -> tuple[Fields, Floats]:
    policies = old["policies"]
    found = {(name, _LOGGED): _against_logged(own) for name, own in zip(policies, values, strict=True)}
    counts = read(old["between"])[:, :, 0, 0]
    for (a, b), shared, n in zip(old["pairs"], read(old["shared"]), counts, strict=True):
        found[a, b] = _between(values[policies.index(a)], values[policies.index(b)], shared, n)
    baseline = lifts["baseline"] if lifts else _LOGGED
    for name, own in zip(policies, _with_nine_terms(read(lifts["sums"])), strict=True) if lifts else ():
        if name != baseline:  # the goal's own tables lack nothing
            pair = _pair(name, baseline)
            found[pair] = own if pair[0] == name else _swapped(own)
    segments = {
        feature: {"values": each["values"], "sums": stored(kept * _by_segment(read(each["sums"])))}
        for feature, each in (lifts["segments"] if lifts else {}).items()
    }
    tables = kept * _as_stored(np.array(list(found.values())).reshape(len(found), len(old["metrics"]), 9, 9))
    names = {"policies": policies, "metrics": old["metrics"], "baseline": baseline, "pairs": list(found)}
    by_bucket = np.zeros((*tables.shape[:2], 128, 2))
    return names | {"tables": stored(tables), "by_bucket": stored(by_bucket), "segments": segments}, tables


def _pair(policy: str, baseline: str) -> tuple[str, str]:
    return (policy, baseline) if baseline == _LOGGED or policy < baseline else (baseline, policy)


def _with_nine_terms(tables: Floats) -> Floats:
    full = tables + np.triu(tables, 1).swapaxes(-1, -2)
    return full[..., _OLD_TERMS, :][..., _OLD_TERMS]


def _by_segment(tables: Floats) -> Floats:
    return _as_stored(_with_nine_terms(tables)).swapaxes(0, 1)


def _as_stored(tables: Floats) -> Floats:
    """The upper triangle, and three columns of sums that can only narrow an interval, and so may stay empty."""
    return np.concatenate([np.triu(tables), np.zeros((*tables.shape[:-1], 3))], axis=-1)


def _swapped(tables: Floats) -> Floats:
    return tables[..., _SWAPPED, :][..., _SWAPPED]


def _against_logged(own: Floats) -> Floats:
    """By metric, from the products of 1, w, r and wr."""
    n, w, ww, r, wr, wwr = own.T[: _WWR + 1]
    products = [[n, w, r, wr], [w, ww, wr, wwr], [r, wr, r, wr], [wr, wwr, wr, wwr]]
    one, weight, metric, earned = np.eye(4)
    terms = [one, weight, one, earned, metric, weight - one, 0 * one, earned, metric]
    return _products_of(np.array(terms), np.array(products))


def _between(a: Floats, b: Floats, shared: Floats, n: Floats) -> Floats:
    """By metric, from the products of 1, w_A, w_A r, w_B and w_B r. Each policy's own squares hold those it shares."""
    weight_a, earned_a, weight_b, earned_b, _ = shared.T
    zero = 0 * n
    products = [
        [n, weight_a, earned_a, weight_b, earned_b],
        [weight_a, a[:, _WW], a[:, _WWR], zero, zero],
        [earned_a, a[:, _WWR], a[:, _WWR], zero, zero],
        [weight_b, zero, zero, b[:, _WW], b[:, _WWR]],
        [earned_b, zero, zero, b[:, _WWR], b[:, _WWR]],
    ]
    one, w_a, wr_a, w_b, wr_b = np.eye(5)
    terms = [one, w_a, w_b, wr_a, wr_b, w_a - one, w_b - one, wr_a, wr_b]
    return _products_of(np.array(terms), np.array(products) * (n > 0))


def _products_of(terms: Floats, products: Floats) -> Floats:
    found: Floats = np.einsum("ia,abm,jb->mij", terms, products, terms)
    return found


def _marks(judge: Fields, comparisons: Fields, tables: Floats, read: ReadArray) -> dict[int, Fields]:
    """A mark had the goal's plain sums alone. All else in it is taken to be in proportion."""
    lifts = judge.get("lifts")
    if not (lifts and tables.any()):
        return {_NEVER_MS: {"tables": stored(0 * tables), "sampled": 0, "evaluated": 0}}
    most = max(tables[..., 0, 0].max(), 1)
    now = read(lifts["sums"])[..., 0, 0]
    marks = {}
    for time_ms, old_mark in lifts["marks"].items():
        totals = read(old_mark)[..., _OLD_TERMS]
        since = (now - totals[..., 0]).max()
        counts = tables[..., :1, :1]
        mark = tables * np.maximum(counts - since, 0) / np.maximum(counts, 1)
        for name, own in zip(comparisons["policies"], totals, strict=True):
            if name != lifts["baseline"]:
                pair = _pair(name, lifts["baseline"])
                mark[comparisons["pairs"].index(pair), :, 0, :9] = own if pair[0] == name else own[:, _SWAPPED]
        share = max(1 - since / most, 0)
        traffic = {"sampled": int(share * judge["impressions"]), "evaluated": int(share * judge["judged"])}
        marks[time_ms] = {"tables": stored(mark)} | traffic
    return marks


def _slates(old: Fields, shape: tuple[int, ...], read: ReadArray) -> Fields:
    """Format 2 had sums for each slot. Their estimate is kept, with the weights of the slot that had the least."""
    values = np.zeros((*shape, _SUMS))
    logged = np.zeros((shape[1], _SUMS))
    if old["slates"]:
        by_slot = read(old["sums"])
        n, w, ww, _, wr, *_ = np.moveaxis(by_slot, -1, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            value = np.nansum(n / n[0] * wr / w, axis=0)
            ess = np.where(n > 0, np.nan_to_num(w * w / ww), np.inf).min(axis=0)
            squares = np.where(ess > 0, n[0] * n[0] / ess, 0)
        sums = np.zeros((*value.shape, _SUMS))
        sums[..., _N] = n[0]
        sums[..., _W] = n[0] * (squares > 0)
        sums[..., _WW] = squares
        sums[..., _R] = n[0] * value
        sums[..., _WR] = sums[..., _W] * value
        values[: len(sums) - 1] = sums[:-1]
        logged = sums[-1]
    counts = {name: old[name] for name in ("slates", "slots", "incomplete")}
    return counts | {"values": {"sums": stored(values)}, "logged": stored(logged)}
