"""Metrics and clusters in plain words, for a reader who has not seen the settings."""

from typing import NamedTuple

import numpy as np

from longplay.rewards import functions as kinds
from longplay.rewards.calibration import CalibratedReward
from longplay.schemas.columns import Floats
from longplay.schemas.monitor import GroupsRecord

_UNUSUAL_LENGTH = 1.25
_UNUSUAL_SHARE = 1.5
"""How many times the usual a cluster's mean stream, or its share of another cluster, must be to stand out."""
_FEWEST_STREAMS = 20


class ClusterLabel(NamedTuple):
    name: str
    traits: list[str]


def metric_meaning(reward: kinds.RewardFunction | CalibratedReward) -> str:
    """What the mean of a reward over impressions is."""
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
        case CalibratedReward():
            return f"how much {reward.target} usually follows streams of such lengths"
    return f"a score from 0 to 1 for how long a stream is beside {others}, and 0 for no stream"


def cluster_labels(groups: GroupsRecord) -> tuple[list[ClusterLabel], list[ClusterLabel]]:
    """Those of users, and those of items: each one's name, and what stands out in its streams."""
    counts, seconds = np.zeros((2, len(groups.users), len(groups.items)))
    for cell in groups.cells:
        counts[cell.user, cell.item] = cell.count or 0
        seconds[cell.user, cell.item] = (cell.count or 0) * (cell.mean_s or 0)
    users = _names("Users", len(groups.users), groups.user_names)
    items = _names("Items", len(groups.items), groups.item_names)
    return (
        list(map(ClusterLabel, users, _traits(counts, seconds, [f"favour {name}" for name in items]))),
        list(map(ClusterLabel, items, _traits(counts.T, seconds.T, []))),
    )


def _names(side: str, count: int, known: list[str | None]) -> list[str]:
    if count == 1:
        return [f"All {side.lower()}"]
    return [name or f"{side} {number}" for number, name in enumerate(known or [None] * count)]


def _traits(counts: Floats, seconds: Floats, favours: list[str]) -> list[list[str]]:
    """For each row: whether its streams are long or short, and which of the columns' `favours` it has most of."""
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
