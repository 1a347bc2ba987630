"""The output of the reward stage: the join's outcomes, with their rewards and co-clusters."""

from typing import NamedTuple

from msgspec import Struct

from longplay.rewards.moments import Moments
from longplay.schemas.columns import Array, Floats, Ints, Objects, taken
from longplay.schemas.packed import Outcomes


class Grouped(Struct):
    """Each impression's co-cluster, and the moments that it had then."""

    users: Ints
    items: Ints
    moments: Moments


class GroupColumns(NamedTuple):
    """The columns that one grouping adds to the public reward records: the two clusters, and their μ and σ."""

    users: Ints
    items: Ints
    mean_s: Floats
    std_s: Floats

    def take(self, rows: slice) -> "GroupColumns":
        return GroupColumns(
            users=self.users[rows], items=self.items[rows], mean_s=self.mean_s[rows], std_s=self.std_s[rows]
        )


class RewardRows(Struct, omit_defaults=True):
    """The content of the public reward records, as columns. It is the record of the topic `rewarded`."""

    impression: Objects
    time_ms: Ints
    user: Objects
    item: Objects
    listen_s: Floats
    rewards: dict[str, Floats]
    groups: dict[str, GroupColumns]
    overall: tuple[Floats, Floats]
    """The μ and σ of all streams."""
    is_unseen: Array | None = None

    def __len__(self) -> int:
        return len(self.time_ms)

    def rows(self, start: int, stop: int) -> "RewardRows":
        rows = slice(start, stop)
        mean_s, std_s = self.overall
        return RewardRows(
            impression=self.impression[rows],
            time_ms=self.time_ms[rows],
            user=self.user[rows],
            item=self.item[rows],
            listen_s=self.listen_s[rows],
            rewards={name: column[rows] for name, column in self.rewards.items()},
            groups={name: group.take(rows) for name, group in self.groups.items()},
            overall=(mean_s[rows], std_s[rows]),
            is_unseen=taken(self.is_unseen, rows),
        )


class Rewarded(Struct):
    """A batch of outcomes with its rewards by name, and its co-clusters by grouping."""

    outcomes: Outcomes
    rewards: dict[str, Floats]
    groups: dict[str, Grouped]
    overall: Moments

    def public(self) -> RewardRows:
        shown = self.outcomes.impressions
        overall = (self.overall.mean_s, self.overall.std_s)
        groups = {
            name: GroupColumns(users=each.users, items=each.items, mean_s=each.moments.mean_s, std_s=each.moments.std_s)
            for name, each in self.groups.items()
        }
        return RewardRows(
            impression=shown.id,
            time_ms=shown.time_ms,
            user=shown.user,
            item=shown.item,
            listen_s=self.outcomes.listen_s,
            rewards=self.rewards,
            groups=groups,
            overall=overall,
            is_unseen=self.outcomes.is_unseen,
        )
