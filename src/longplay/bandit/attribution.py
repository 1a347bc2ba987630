"""Shares out, among the features, how far a model scores a candidate from the mean candidate of its shelf.

The features are given to the model one name at a time, and each name gets the change that it makes to the candidate's
lead over the shelf's mean. That is done in one order and in its reverse. The mean of the two is the Shapley value
wherever no more than two features interact, as in the linear models, and an estimate of it elsewhere. Either way the
changes add up to the lead.
"""

from typing import NamedTuple

import numpy as np

from longplay.bandit.terms import terms_of
from longplay.bandit.withholding import Withholding
from longplay.features.batch import FeatureBatch
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.lists import indexes_in

_WORK = 40_000
"""The most work for one model, in a linear model's scorings of a narrow candidate. `_FEWEST_NAMES` may take more."""
_FEWEST_NAMES = 6
_MOST_NAMES = 64
_SCREENED_CANDIDATES = 16
_NARROW = 200
"""A candidate of so many crosses and terms is twice the work of one that has none."""
_LEAST_PROBABILITY = 1e-15


class Effort(NamedTuple):
    """How much a kind of model can be asked."""

    slowness: float
    """About how many times as long as a linear model it takes to score a candidate."""
    references: int
    """The mean of a larger shelf is that of so many of its candidates, evenly spaced."""


class Attribution(NamedTuple):
    """Each array has a value for each candidate that was asked about, in the units of the score."""

    baseline: Floats
    effects: dict[str, Floats]


def attribute(model: Withholding, cards: Ints, effort: Effort, is_probability: bool) -> Attribution:
    """Returns the score of the mean candidate of each card's shelf, and what each name adds to that.

    A probability is shared out as log odds, in which effects add up. All of a card's effects are then scaled by one
    factor, which makes them add up as probabilities.
    """
    references = evenly_spaced(model.batch.first, effort.references)
    needed = np.union1d(references, cards)
    if len(needed) < len(model.batch.start):
        model = model.only(needed)
    is_reference = np.isin(needed, references)
    cards = np.searchsorted(needed, cards)

    affordable = int(_WORK / (2 * effort.slowness * _work(model.batch)))
    numbers = _strongest(model, min(max(affordable, _FEWEST_NAMES), _MOST_NAMES), is_probability)
    walk = _walk(model, list(numbers[:, None]), is_reference, is_probability)
    mean = walk.mean[cards]
    effects = walk.effects[:, cards]
    if is_probability:
        effects = effects * _mean_slope(mean, walk.own[cards])
        mean = _expit(mean)
    names = [model.names[number] for number in numbers.tolist()]
    return Attribution(baseline=mean, effects=dict(zip(names, effects, strict=True)))


def evenly_spaced(first: Ints, most: int) -> Ints:
    """Returns up to `most` of each row's candidates.

    >>> evenly_spaced(np.array([0, 2, 11]), 3).tolist()
    [0, 1, 3, 6, 9]
    """
    sizes = np.diff(first)
    counts = np.minimum(sizes, most)
    places = indexes_in(np.zeros_like(counts), counts)
    return np.asarray(
        first[:-1].repeat(counts) + (2 * places + 1) * sizes.repeat(counts) // (2 * counts.repeat(counts))
    )


def shelf_means(values: Floats, first: Ints, counts: Array) -> Floats:
    """Returns, for each candidate, the mean of those in its row that `counts` marks. The last axis is by candidate.

    >>> shelf_means(np.array([1.0, 3.0, np.nan, 7.0]), np.array([0, 3, 4]), np.array([True, True, False, True]))
    array([2., 2., 2., 7.])
    """
    totals = np.add.reduceat(np.where(counts, values, 0.0), first[:-1], axis=-1)
    sizes = np.add.reduceat(counts, first[:-1], dtype=np.int64)
    return np.asarray((totals / np.maximum(sizes, 1)).repeat(np.diff(first), axis=-1))


class _Walk(NamedTuple):
    """The last axis of each array is by candidate. A probability is here as its log odds."""

    own: Floats
    mean: Floats
    effects: Floats


def _walk(model: Withholding, bundles: list[Ints], is_reference: Array, is_probability: bool) -> _Walk:
    """Returns the effect of each bundle of names. A name that is in no bundle is always given."""
    count = len(bundles)
    is_before = np.tri(count + 1, count, -1, bool)
    # The first steps go from no bundle to all. The others take them away again, in the same order.
    steps = np.vstack([is_before, ~is_before[1:count]])
    is_given = np.ones((len(steps), len(model.names)), bool)
    for bundle, numbers in enumerate(bundles):
        is_given[:, numbers] = steps[:, bundle, None]
    values = model.scores(is_given)
    if is_probability:
        values = _logit(values)
    own = values[count]
    is_reference = is_reference & np.isfinite(own)
    # A model that has no answer without some feature is taken to answer as it does with all.
    values = np.where(np.isfinite(values), values, np.where(np.isfinite(own), own, 0.0))
    means = shelf_means(values, model.batch.first, is_reference)
    leads = values - means
    changes = np.diff(leads, axis=0, append=leads[:1])
    return _Walk(own=values[count], mean=means[count], effects=(changes[:count] - changes[count : 2 * count]) / 2)


def _strongest(model: Withholding, most: int, is_probability: bool) -> Ints:
    """Returns the numbers of up to `most` names. Of more, it keeps the stronger half again and again, in bundles."""
    numbers = np.arange(len(model.names))
    if len(numbers) <= most:
        return numbers
    first = model.batch.first
    rows = evenly_spaced(np.array([0, len(first) - 1]), 4)
    candidates = evenly_spaced(first, _SCREENED_CANDIDATES // len(rows))
    sample = model.only(candidates[np.isin(np.searchsorted(first, candidates, "right") - 1, rows)])
    is_reference = np.ones(len(sample.batch.start), bool)
    while len(numbers) > most:
        bundles = np.array_split(numbers, min(2 * most, len(numbers)))
        strength = np.abs(_walk(sample, bundles, is_reference, is_probability).effects).sum(axis=1)
        kept = np.sort(np.argsort(-strength, kind="stable")[:most])
        numbers = np.concatenate([bundles[bundle] for bundle in kept.tolist()])
    return numbers


def _work(batch: FeatureBatch) -> float:
    """Returns the work of scoring the batch once."""
    contexts = batch.start[batch.first[:-1]] - batch.context + 1
    words = batch.stop[batch.first[1:] - 1] - batch.start[batch.first[:-1]]
    return len(batch.start) + float(np.maximum(contexts, 10) @ words + terms_of(batch).size) / _NARROW


def _mean_slope(start: Floats, stop: Floats) -> Floats:
    """Returns how much the probability changes for each unit of log odds, between these two."""
    width = stop - start
    is_wide = np.abs(width) > 1e-6
    secant = (_expit(stop) - _expit(start)) / np.where(is_wide, width, 1.0)
    return np.where(is_wide, secant, _expit(start + width / 2) * _expit(-start - width / 2))


def _logit(probability: Floats) -> Floats:
    within = np.clip(probability, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return np.asarray(np.log(within / (1 - within)))


def _expit(log_odds: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-log_odds)))
