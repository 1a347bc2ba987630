"""This module describes metrics and clusters in plain words, for a reader who has not seen the settings."""

from typing import NamedTuple

import numpy as np

from longplay.rewards import functions as kinds
from longplay.rewards.calibration import CalibratedReward
from longplay.rewards.exposure import ShownReward
from longplay.schemas.columns import Floats
from longplay.schemas.labels import value_label
from longplay.schemas.monitor import GroupsRecord

_UNUSUAL_LENGTH = 1.25
"""How many times longer or shorter than the usual a cluster's mean stream must be to stand out."""
_UNUSUAL_SHARE = 1.5
"""How many times the usual a cluster's share of another cluster must be to stand out."""
_FEWEST_STREAMS = 20


class ClusterLabel(NamedTuple):
    name: str
    traits: list[str]


def metric_meaning(reward: kinds.RewardFunction | CalibratedReward | ShownReward) -> str:
    """Says what the mean of a reward over impressions is."""
    others = "similar users' streams of similar items" if reward.grouping else "all streams"
    match reward:
        case kinds.ThresholdReward() | kinds.RandomThresholdReward():
            return f"the share of impressions that were streamed for {reward.seconds:.4g} s or more"
        case kinds.SignalReward():
            return f"the share of impressions that got the signal “{reward.signal}”, or its mean if it has levels"
        case kinds.TimeReward():
            return f"listening time per impression, where {reward.cap:g} s or more counts as 1"
        case kinds.MeanReward(low=0, high=1):
            return f"the share of impressions that were streamed for at least the mean length of {others}"
        case kinds.CustomReward():
            return f"the mean of your own function {reward.function}"
        case ShownReward():
            value = value_label(reward.value)
            return f"the share of all impressions that were seen, and were of an item whose {reward.feature} is {value}"
        case CalibratedReward():
            return f"how much {reward.target} usually follows streams of such lengths"
    return f"a score from 0 to 1 for how long a stream is beside {others}, and 0 for no stream"


def cluster_labels(groups: GroupsRecord) -> tuple[list[ClusterLabel], list[ClusterLabel]]:
    """Returns the labels of the user clusters and of the item clusters: a name, and what stands out in the streams."""
    shape = (len(groups.users), len(groups.items))
    counts = np.zeros(shape)
    seconds = np.zeros(shape)
    for cell in groups.cells:
        counts[cell.user, cell.item] = cell.count or 0
        seconds[cell.user, cell.item] = (cell.count or 0) * (cell.mean_s or 0)
    users = _names("Users", len(groups.users), groups.user_names)
    items = _names("Items", len(groups.items), groups.item_names)
    user_traits = _traits(counts, seconds, favours=[f"favour {name}" for name in items])
    item_traits = _traits(counts.T, seconds.T, favours=[])
    return _labels(users, user_traits), _labels(items, item_traits)


def _labels(names: list[str], traits: list[list[str]]) -> list[ClusterLabel]:
    return [ClusterLabel(name=name, traits=own) for name, own in zip(names, traits, strict=False)]


def _names(side: str, count: int, known: list[str | None]) -> list[str]:
    if count == 1:
        return [f"All {side.lower()}"]
    return [name or f"{side} {number}" for number, name in enumerate(known or [None] * count)]


def _traits(counts: Floats, seconds: Floats, favours: list[str]) -> list[list[str]]:
    """Returns each row's traits: whether its streams are long or short, and which column it streams unusually often.

    `favours` has the words for each column. If it is empty, no column is named.
    """
    found = []
    for own, own_s in zip(counts, seconds.sum(axis=1), strict=True):
        traits = []
        if own.sum() >= _FEWEST_STREAMS and len(counts) > 1:
            length = own_s / own.sum() / (seconds.sum() / counts.sum())
            usual = counts.sum(axis=0) * own.sum() / counts.sum()
            favourite = int(np.argmax(own - usual))
            if not 1 / _UNUSUAL_LENGTH < length < _UNUSUAL_LENGTH:
                traits.append("long streams" if length > 1 else "short streams")
            if favours and own[favourite] >= max(_UNUSUAL_SHARE * usual[favourite], _FEWEST_STREAMS):
                traits.append(favours[favourite])
        found.append(traits)
    return found
