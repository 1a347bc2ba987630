"""The migration of format 2's evidence to format 3: from bettors' wealths to the sums of products of nine terms.

Format 2 lacks some of those products. They are filled in as if each metric were 0 or 1, and as if two policies never
chose alike. Either can only raise the variance, so the new intervals are valid, and at worst wider than they need be.
"""

from typing import NamedTuple

import numpy as np

from longplay.schemas.columns import Floats
from longplay.schemas.migrations.plain_values import Fields, ReadArray, named, stored

_LOGGED = "logged"
SUMS = 10
"""How many numbers a `Sums` has."""
_N, _W, _WW, _R, _WR, _WWR = range(6)
_OLD_TERMS = [0, 1, 2, 3, 4, 5, 6, 3, 4]
"""For each of the nine terms, which of the seven it is. With no prediction, a doubly robust term is the plain one."""
_SWAPPED = [0, 2, 1, 4, 3, 6, 5, 8, 7]
"""The nine terms with the two policies exchanged."""
_ALLOWANCE = 0.1
"""How far from 1 format 2 let a mean weight be. How its propensities were rounded is not known."""
_NEVER_MS = -(2**60)


class _PairTables(NamedTuple):
    """The tables of nine terms, by pair and metric."""

    pairs: list[tuple[str, str]]
    metrics: list[str]
    tables: Floats

    def labelled(self, array: Floats) -> Fields:
        """Returns a `NamedArray` of any array by the same pairs and metrics."""
        return named(stored(array), pair=self.pairs, metric=self.metrics)


def evidence_of(state: Fields, read: ReadArray) -> Fields:
    """Returns the evidence of format 3, from the state of the evaluate stage in format 2."""
    verdicts = state["verdicts"]
    policies = verdicts["policies"]
    metrics = verdicts["metrics"]
    lifts = state.get("lifts")
    slates = state.get("slates") or {"slates": 0, "slots": 0, "incomplete": 0}
    # Slates that were judged slot by slot keep those figures, under that name, and their verdicts start again.
    had_slates = slates["slots"] != slates["slates"] or slates["incomplete"] > slates["slates"] / 50
    kept = 0.0 if had_slates else 1.0
    values = kept * read(verdicts["values"]["sums"])
    paired = _pair_tables(verdicts, lifts, read, kept)
    comparisons = {
        "policies": policies,
        "baseline": lifts["baseline"] if lifts else _LOGGED,
        "tables": paired.labelled(paired.tables),
        "by_bucket": paired.labelled(np.zeros((len(paired.pairs), len(metrics), 128, 2))),
        "segments": _segments(lifts, read, kept) if lifts else {},
    }
    return {
        "comparisons": comparisons,
        "values": {"sums": named(stored(values), policy=policies, metric=metrics)},
        "logged": named(stored(kept * read(state["logged"])), metric=metrics),
        "slates": _slates(slates, policies, metrics, read),
        "fresh_draws": {"sums": named(stored(np.zeros((len(policies), 512, 3))), policy=policies)},
        "whole_log": _whole_log(values, policies),
        "marks": {"by_time": _marks(state, paired, read)},
        "propensities": {"lowest": lifts["lowest_propensity"] if lifts else 1.0, "is_uniform": not state["judged"]},
        "impressions": state["impressions"],
        "sampled": state["impressions"],
        "evaluated": state["judged"],
    }


def _whole_log(values: Floats, policies: list[str]) -> Fields:
    """Takes the sums of each policy's weights from the metric that has had the most impressions."""
    sums = np.zeros((len(policies), 2, SUMS))
    if values.size:
        weights = values[np.arange(len(policies)), values[..., _N].argmax(axis=1)]
        sums[:, :, :_R] = weights[:, None, :_R]
        sums[:, 0, _WR] = _ALLOWANCE * weights[:, _W]
    return {
        "sums": named(stored(sums), policy=policies, quantity=["rounding", "unfilled"]),
        "incomplete": named(stored(np.zeros(len(policies))), policy=policies),
    }


def _pair_tables(verdicts: Fields, lifts: Fields | None, read: ReadArray, kept: float) -> _PairTables:
    metrics = verdicts["metrics"]
    values = dict(zip(verdicts["policies"], read(verdicts["values"]["sums"]), strict=True))
    found = {(name, _LOGGED): _against_logged(own) for name, own in values.items()}
    counts = read(verdicts["between"])[:, :, 0, 0]
    for (a, b), shared, n in zip(verdicts["pairs"], read(verdicts["shared"]), counts, strict=True):
        found[a, b] = _between(values[a], values[b], shared, n)
    if lifts:  # the goal's own tables lack nothing
        for name, own in zip(verdicts["policies"], _with_nine_terms(read(lifts["sums"])), strict=True):
            if name != lifts["baseline"]:
                pair = _pair(name, lifts["baseline"])
                found[pair] = own if pair[0] == name else _swapped(own)
    tables = np.array(list(found.values())).reshape(len(found), len(metrics), 9, 9)
    return _PairTables(pairs=list(found), metrics=metrics, tables=kept * _as_stored(tables))


def _segments(lifts: Fields, read: ReadArray, kept: float) -> dict[str, Fields]:
    """Migrates each feature's tables, which were by policy first, and had room for segments that had not come."""
    found = {}
    for feature, old in lifts["segments"].items():
        segments = ["(other)", "(none)", *old["values"]]
        tables = _as_stored(_with_nine_terms(read(old["sums"]))).swapaxes(0, 1)[: len(segments)]
        sums = named(
            stored(kept * tables), segment=segments, compared_policy=lifts["policies"], metric=lifts["metrics"]
        )
        found[feature] = {"sums": sums}
    return found


def _pair(policy: str, baseline: str) -> tuple[str, str]:
    return (policy, baseline) if baseline == _LOGGED or policy < baseline else (baseline, policy)


def _with_nine_terms(tables: Floats) -> Floats:
    full = tables + np.triu(tables, 1).swapaxes(-1, -2)
    return full[..., _OLD_TERMS, :][..., _OLD_TERMS]


def _as_stored(tables: Floats) -> Floats:
    """Returns the upper triangle, and three empty columns, whose sums could only narrow an interval."""
    return np.concatenate([np.triu(tables), np.zeros((*tables.shape[:-1], 3))], axis=-1)


def _swapped(tables: Floats) -> Floats:
    return tables[..., _SWAPPED, :][..., _SWAPPED]


def _against_logged(own: Floats) -> Floats:
    """Returns a policy's table against the log for each metric, from the products of 1, w, r and wr."""
    n, w, ww, r, wr, wwr = own.T[: _WWR + 1]
    products = [[n, w, r, wr], [w, ww, wr, wwr], [r, wr, r, wr], [wr, wwr, wr, wwr]]
    one, weight, metric, earned = np.eye(4)
    terms = [one, weight, one, earned, metric, weight - one, 0 * one, earned, metric]
    return _products_of(np.array(terms), np.array(products))


def _between(a: Floats, b: Floats, shared: Floats, n: Floats) -> Floats:
    """Returns a pair's table for each metric, from the products of 1, w_A, w_A r, w_B and w_B r.

    Each policy's own squares hold those that it shares.
    """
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


def _marks(state: Fields, paired: _PairTables, read: ReadArray) -> dict[int, Fields]:
    """Migrates the daily marks, which had the goal's plain sums alone. All else is taken to be in proportion."""
    lifts = state.get("lifts")
    tables = paired.tables
    if not (lifts and tables.any()):
        return {_NEVER_MS: {"tables": paired.labelled(0 * tables), "sampled": 0, "evaluated": 0}}
    most = max(tables[..., 0, 0].max(), 1)
    now = read(lifts["sums"])[..., 0, 0]
    marks = {}
    for time_ms, old_mark in lifts["marks"].items():
        totals = read(old_mark)[..., _OLD_TERMS]
        since = (now - totals[..., 0]).max()
        counts = tables[..., :1, :1]
        mark = tables * np.maximum(counts - since, 0) / np.maximum(counts, 1)
        for name, own in zip(state["verdicts"]["policies"], totals, strict=True):
            if name != lifts["baseline"]:
                pair = _pair(name, lifts["baseline"])
                mark[paired.pairs.index(pair), :, 0, :9] = own if pair[0] == name else own[:, _SWAPPED]
        share = max(1 - since / most, 0)
        marks[time_ms] = {
            "tables": paired.labelled(mark),
            "sampled": int(share * state["impressions"]),
            "evaluated": int(share * state["judged"]),
        }
    return marks


def _slates(old: Fields, policies: list[str], metrics: list[str], read: ReadArray) -> Fields:
    """Migrates the sums of each slot. Their estimate is kept, with the weights of the slot that had the least."""
    values = np.zeros((len(policies), len(metrics), SUMS))
    logged = np.zeros((len(metrics), SUMS))
    if old["slates"]:
        by_slot = read(old["sums"])
        n, w, ww, _, wr, *_ = np.moveaxis(by_slot, -1, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            value = np.nansum(n / n[0] * wr / w, axis=0)
            ess = np.where(n > 0, np.nan_to_num(w * w / ww), np.inf).min(axis=0)
            squares = np.where(ess > 0, n[0] * n[0] / ess, 0)
        sums = np.zeros((*value.shape, SUMS))
        sums[..., _N] = n[0]
        sums[..., _W] = n[0] * (squares > 0)
        sums[..., _WW] = squares
        sums[..., _R] = n[0] * value
        sums[..., _WR] = sums[..., _W] * value
        values[: len(sums) - 1] = sums[:-1]
        logged = sums[-1]
    counts = {name: old[name] for name in ("slates", "slots", "incomplete")}
    return counts | {
        "values": {"sums": named(stored(values), policy=policies, metric=metrics)},
        "logged": named(stored(logged), metric=metrics),
    }
