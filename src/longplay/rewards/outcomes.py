"""What the join finds for each impression, and what the reward stage makes of that."""

from msgspec import Struct

from longplay.rewards.moments import Moments
from longplay.schemas.columns import Floats, Ints, Objects
from longplay.schemas.packed import Impressions


class Outcomes(Struct):
    """Closed impressions, by (time, id), each with its listening time and signals."""

    impressions: Impressions
    listen_s: Floats
    signals: Objects

    def __getitem__(self, rows: slice) -> "Outcomes":
        return Outcomes(self.impressions[rows], self.listen_s[rows], self.signals[rows])


class Grouped(Struct):
    """Each impression's co-cluster, and the moments that it had then."""

    users: Ints
    items: Ints
    moments: Moments


class Rewarded(Struct):
    outcomes: Outcomes
    rewards: dict[str, Floats]
    groups: dict[str, Grouped]
    overall: Moments
    item_hashes: Ints
