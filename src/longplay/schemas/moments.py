"""The moments as other services read them: from the topic `moments`, or by a look-up."""

from msgspec import Struct

from longplay.schemas.results import GroupMoments


class CellMoments(Struct):
    """The listening time of one co-cluster's streams, as of `time`. Its key is GROUPING/USER_CLUSTER/ITEM_CLUSTER.

    The last record of a key counts. One with no value says that the co-cluster is gone.
    """

    mean_s: float
    std_s: float
    gamma: float
    streams: float
    """How many it remembers. With few, its moments are close to those of its two clusters."""
    time: str


class MomentsAnswer(Struct):
    """What a stream of this user and item would be compared with, as of `time`. That is null before any has closed."""

    groups: dict[str, GroupMoments]
    overall: GroupMoments
    time: str | None
