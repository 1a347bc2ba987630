"""Rewards in [0, 1] from listening time. Equations are those of Dragone, Mehrotra and Lalmas (2019)."""

import random
from typing import Annotated, NamedTuple, Protocol

import numpy as np
from msgspec import Meta, Struct

from longplay.rewards.moments import Moments
from longplay.schemas.columns import Floats, Ints, Objects, objects
from longplay.schemas.errors import LongplayError
from longplay.schemas.setting_types import Positive, Share, import_name

_FALLBACK_THRESHOLD_S = 30
"""Before the very first stream there are no moments to compare with, so a stream of this length earns 1."""


class Listening(NamedTuple):
    """The seconds of listening and the signals that followed each impression."""

    seconds: Floats
    signals: Objects


class RewardFunction(Protocol):
    """A reward gives each impression a number from 0 to 1, from its listening and the moments of its group."""

    @property
    def grouping(self) -> str | None:
        """The grouping whose moments it uses. None means the moments of all streams."""

    def __call__(self, listening: Listening, group: Moments) -> Floats: ...


class _Fixed(Struct, frozen=True):
    """A reward that means the same for everyone. A subclass writes `__call__`, and is listed in `REWARDS`."""

    @property
    def grouping(self) -> None:
        return None


class _Relative(Struct, frozen=True, kw_only=True):
    """A reward that compares a stream with others of its group. A subclass writes `level`."""

    grouping: str | None = None

    def __call__(self, listening: Listening, group: Moments) -> Floats:
        level = self.level(listening.seconds, group)
        earned = np.where(np.isnan(group.mean_s), listening.seconds >= _FALLBACK_THRESHOLD_S, level)
        # The paper gives the lowest level to no stream at all too, which would pay for being ignored.
        return np.where(listening.seconds > 0, earned, 0.0)

    def level(self, listen_s: Floats, group: Moments) -> Floats:
        """Returns the reward of each stream. It is ignored where nothing was played, or there are no moments yet."""
        raise NotImplementedError


class ThresholdReward(_Fixed, frozen=True):
    """The reward is 1 for a stream of at least `seconds`, and otherwise 0 (eq. 1)."""

    seconds: Annotated[float, Meta(ge=0)] = 30.0

    def __call__(self, listening: Listening, group: Moments) -> Floats:
        return np.where((listening.seconds >= self.seconds) & (listening.seconds > 0), 1.0, 0.0)


class RandomThresholdReward(_Fixed, frozen=True):
    """The paper's second baseline: one threshold, drawn uniformly up to ten minutes."""

    max_seconds: Positive = 600.0
    seed: int = 0

    @property
    def seconds(self) -> float:
        return random.Random(self.seed).random() * self.max_seconds

    def __call__(self, listening: Listening, group: Moments) -> Floats:
        return ThresholdReward(self.seconds)(listening, group)


class MeanReward(_Relative, frozen=True):
    """Engaged means listening for at least the group's mean time (eq. 5 and 13).

    >>> MeanReward().level(np.array([60.0, 900.0]), Moments(mean_s=600.0, std_s=300.0))
    array([0., 1.])
    """

    low: Share = 0.0
    high: Share = 1.0

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise ValueError("low is above high. Swap them.")

    def level(self, listen_s: Floats, group: Moments) -> Floats:
        return np.where(listen_s >= group.mean_s, self.high, self.low)


class AdditiveReward(_Relative, frozen=True):
    """The reward is one of `levels`, whose edges lie `step` standard deviations apart around the mean (eq. 6 and 14).

    >>> AdditiveReward().level(np.array([299.0, 300.0, 600.0, 900.0]), Moments(mean_s=600.0, std_s=300.0))
    array([0.  , 0.25, 0.75, 1.  ])
    """

    levels: Annotated[tuple[Share, ...], Meta(min_length=2)] = (0.0, 0.25, 0.75, 1.0)
    step: Positive = 1.0

    def __post_init__(self) -> None:
        if list(self.levels) != sorted(self.levels):
            raise ValueError("levels must not fall. List them from the lowest to the highest.")

    def level(self, listen_s: Floats, group: Moments) -> Floats:
        edges = (np.arange(1, len(self.levels)) - len(self.levels) / 2) * self.step
        edges_passed: Ints = np.sum([listen_s >= group.mean_s + edge * group.std_s for edge in edges], axis=0)
        return np.array(self.levels, float)[edges_passed]


class CumulativeReward(_Relative, frozen=True):
    """The share of the group's streams that are shorter, were they exponential (eq. 8, 9 and 15).

    >>> CumulativeReward(floor=0.1).level(np.array([6.0, 600.0]), Moments(mean_s=600.0, std_s=300.0)).round(3)
    array([0.1  , 0.632])
    """

    floor: Share = 0.0

    def level(self, listen_s: Floats, group: Moments) -> Floats:
        shorter: Floats = 1 - np.exp(-group.gamma * listen_s)
        return shorter.clip(min=self.floor)


class QuantileReward(_Relative, frozen=True):
    """The share of the group's streams that are shorter, whatever their distribution. Those as long count half."""

    floor: Share = 0.0

    def level(self, listen_s: Floats, group: Moments) -> Floats:
        return group.rank.clip(self.floor, 1)


class TimeReward(_Fixed, frozen=True):
    """Listening time as a share of a cap, in seconds."""

    cap: Positive = 3600.0

    def __call__(self, listening: Listening, group: Moments) -> Floats:
        return np.minimum(listening.seconds, self.cap) / self.cap


class SignalReward(_Fixed, frozen=True):
    """A signal of the stream ends, such as a save, clipped to [0, 1]. It needs no playing time."""

    signal: str

    def __call__(self, listening: Listening, group: Moments) -> Floats:
        values = [signals.get(self.signal, 0.0) if signals else 0.0 for signals in listening.signals]
        return np.array(values, float).clip(0, 1)


class CustomReward(Struct, frozen=True):
    """The user's own function, which is called as every reward is."""

    function: str
    grouping: str | None = None

    def __post_init__(self) -> None:
        # The function is tried now, since a worker would not call it until a window after its start.
        listening = Listening(seconds=np.array([0.0, 40.0]), signals=objects([None, None]))
        group = Moments(mean_s=np.full(2, 60.0), std_s=np.full(2, 60.0), rank=np.array([0.0, 0.5]))
        try:
            self(listening, group)
        except LongplayError as error:
            raise ValueError(str(error)) from None

    def __call__(self, listening: Listening, group: Moments) -> Floats:
        function = import_name(self.function, "function")
        # It gets copies, so that nothing it does can reach the other rewards.
        signals = objects([dict(each) if each else {} for each in listening.signals])
        listening_copy = Listening(seconds=listening.seconds.copy(), signals=signals)
        group_copy = Moments(mean_s=np.copy(group.mean_s), std_s=np.copy(group.std_s), rank=np.copy(group.rank))
        try:
            earned = np.array(function(listening_copy, group_copy), float)
        except Exception as error:
            raise self._error(f"failed with {repr(error)[:300]}") from error
        if earned.shape != listening.seconds.shape:
            raise self._error(f"gave an array of shape {earned.shape} for {len(listening.seconds)} impressions")
        earned = np.where(np.isnan(earned) & np.isnan(group.mean_s), listening.seconds >= _FALLBACK_THRESHOLD_S, earned)
        is_valid = (earned >= 0) & (earned <= 1)
        if not is_valid.all():
            row = np.flatnonzero(~is_valid)[0]
            raise self._error(f"gave {earned[row]:g} for {listening.seconds[row]:g} s of listening")
        return earned

    def _error(self, problem: str) -> LongplayError:
        return LongplayError(
            f"The reward function {self.function} {problem}. It must take (listening, group), whose fields are arrays,"
            " and return a number from 0 to 1 for each impression."
        )


REWARDS: dict[str, type[RewardFunction]] = {
    "threshold": ThresholdReward,
    "random_threshold": RandomThresholdReward,
    "mean": MeanReward,
    "additive": AdditiveReward,
    "cumulative": CumulativeReward,
    "quantile": QuantileReward,
    "time": TimeReward,
    "signal": SignalReward,
    "custom": CustomReward,
}
