"""What a policy, or each of many blends, earns on each impression by the doubly robust estimate."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longplay.bandit.choices import epsilon_greedy_probability
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Blend, Snapshot
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Floats, Ints

_BLENDS_AT_ONCE = 32
_BLENDS_IN_A_STEP = 8
"""The number of blends is padded to a multiple of this, on which the compiled loops are quickest."""


class LoggedChoices(NamedTuple):
    """Some impressions that can be evaluated."""

    first: Ints
    shown: Ints
    propensity: Floats
    metrics: Floats
    """What was earned, by metric and impression."""
    predicted: Floats
    """What the models expect, by metric and candidate."""


def earned(probabilities: Floats, logged: LoggedChoices) -> Floats:
    """Returns what a policy earns, by metric and impression. `probabilities` has a value for every candidate."""
    terms = np.empty(logged.metrics.shape)
    _earned(probabilities, logged.first, logged.shown, logged.propensity, logged.metrics, logged.predicted, terms)
    return terms


def earned_by_blends(
    snapshot: Snapshot, blends: Sequence[Blend], predictions: Predictions, logged: LoggedChoices
) -> Iterator[Floats]:
    """Yields `earned` for the snapshot with each of these weights.

    Plain ε-greedy is worked out for many blends at once.
    """
    rewards = sorted({reward for blend in blends for reward in blend})
    epsilon = snapshot.rule.plain_epsilon
    scores = np.array([predictions.on_offer(predictions.of(snapshot.models[reward])) for reward in rewards])
    if epsilon is None or not (np.abs(scores) < 1e50).all():
        yield from (earned(snapshot.with_weights(blend).probabilities(predictions), logged) for blend in blends)
        return
    slots = predictions.offers.slots if predictions.offers else None
    epsilons = np.full(len(logged.shown), epsilon) if slots is None else epsilon / slots
    for start in range(0, len(blends), _BLENDS_AT_ONCE):
        own = blends[start : start + _BLENDS_AT_ONCE]
        width = len(own) + -len(own) % _BLENDS_IN_A_STEP
        shares = np.zeros((len(rewards), width))
        shares[:, : len(own)] = [[blend.get(reward, 0) / sum(blend.values()) for blend in own] for reward in rewards]
        terms = np.empty((*logged.metrics.shape, width))
        _earned_by_blends(
            scores=scores,
            shares=shares,
            epsilons=epsilons,
            floor=float(snapshot.rule.floor),
            first=logged.first,
            shown=logged.shown,
            propensity=logged.propensity,
            metrics=logged.metrics,
            predicted=logged.predicted,
            table=np.empty((np.diff(logged.first).max(), width)),
            highest=np.empty(width),
            best=np.empty(width),
            terms=terms,
        )
        yield from np.ascontiguousarray(np.moveaxis(terms, -1, 0)[: len(own)])


@kernel
def _earned(
    probabilities: Floats,
    first: Ints,
    shown: Ints,
    propensity: Floats,
    metrics: Floats,
    predicted: Floats,
    terms: Floats,
) -> None:
    for m in range(len(metrics)):
        for i in range(len(shown)):
            total = probabilities[shown[i]] / propensity[i] * (metrics[m, i] - predicted[m, shown[i]])
            for candidate in range(first[i], first[i + 1]):
                total += probabilities[candidate] * predicted[m, candidate]
            terms[m, i] = total


@kernel
def _earned_by_blends(
    scores: Floats,
    shares: Floats,
    epsilons: Floats,
    floor: float,
    first: Ints,
    shown: Ints,
    propensity: Floats,
    metrics: Floats,
    predicted: Floats,
    table: Floats,
    highest: Floats,
    best: Floats,
    terms: Floats,
) -> None:
    """Fills `terms` by metric, impression and blend.

    Each inner loop is over the blends. `table` holds each candidate's score in each, and then its probability.
    """
    blends = range(len(best))
    for i in range(len(shown)):
        count = first[i + 1] - first[i]
        epsilon = epsilons[i]
        other = epsilon_greedy_probability(0.0, count, epsilon, floor)
        for b in blends:
            highest[b] = -np.inf
            best[b] = 0.0
        for n in range(count):
            for reward in range(len(scores)):
                score = scores[reward, first[i] + n]
                for b in blends:
                    table[n, b] = (table[n, b] if reward else 0.0) + shares[reward, b] * score
            for b in blends:
                highest[b] = table[n, b] if table[n, b] > highest[b] else highest[b]
        for n in range(count):
            for b in blends:
                best[b] += table[n, b] == highest[b]
        for b in blends:  # from the number that tie, to the probability of each
            best[b] = epsilon_greedy_probability(1 / best[b], count, epsilon, floor)
        for n in range(count):
            for b in blends:
                table[n, b] = best[b] if table[n, b] == highest[b] else other
        for m in range(len(metrics)):
            own = shown[i] - first[i]
            error = metrics[m, i] - predicted[m, shown[i]]
            for b in blends:
                terms[m, i, b] = table[own, b] / propensity[i] * error
            for n in range(count):
                expected = predicted[m, first[i] + n]
                for b in blends:
                    terms[m, i, b] += table[n, b] * expected
