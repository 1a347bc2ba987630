"""Draws one candidate by its probability."""

from xxhash import xxh3_64_intdigest

from longplay.bandit.choices import epsilon_greedy_probability, greedy_in_place
from longplay.kernels.compiling import exclusive_kernel, kernel
from longplay.schemas.columns import Floats

Choice = tuple[int, float]
"""The place of a candidate among those that were left, and the probability that it had."""
UNDRAWN = -1
"""This stands for the place that another policy has shown, in a slot that is still to be drawn."""


def uniform_draws(impressions: list[str]) -> list[float]:
    """Returns a number between 0 and 1 for each impression. Its id is all the randomness, so a retry draws the same."""
    return [xxh3_64_intdigest(id.encode()) / 2**64 for id in impressions]


@exclusive_kernel
def epsilon_greedy(
    scores: Floats, count: int, epsilon: float, floor: float, draw: float, shown: int, probabilities: Floats
) -> Choice:
    """Picks one of the first `count` candidates, and takes its score out of `scores`. `probabilities` is scratch."""
    for n in range(count):
        probabilities[n] = scores[n]
    greedy_in_place(probabilities, 0, count)
    for n in range(count):
        probabilities[n] = epsilon_greedy_probability(probabilities[n], count, epsilon, floor)
    place, propensity = pick(probabilities, 0, count, draw, shown)
    for n in range(place, count - 1):
        scores[n] = scores[n + 1]
    return place, propensity


@kernel
def pick(probabilities: Floats, start: int, stop: int, left: float, shown: int) -> Choice:
    """Picks the candidate in whose share of the probability the uniform draw `left` falls.

    Whatever the rounding, the probability that it returns is above 0 and at most 1. But if another policy has `shown` a
    place, it returns that one, whose probability may be 0.
    """
    if shown != UNDRAWN:
        return shown, min(probabilities[start + shown], 1.0) if stop - start > 1 else 1.0
    place = 0
    propensity = 1.0
    for n in range(start, stop):
        if probabilities[n] > 0 and left >= 0 and stop - start > 1:
            place = n - start
            propensity = probabilities[n] if probabilities[n] < 1 else 1.0
        left -= probabilities[n]
    return place, propensity
