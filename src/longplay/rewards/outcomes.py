"""What the reward stage makes of the join's outcomes."""

from msgspec import Struct

from longplay.rewards.moments import Moments
from longplay.schemas.columns import Floats, Ints, Objects
from longplay.schemas.packed import Outcomes


class Grouped(Struct):
    """Each impression's co-cluster, and the moments that it had then."""

    users: Ints
    items: Ints
    moments: Moments


class RewardRows(Struct):
    """What the public reward records say, as columns. It is the record of the topic `rewarded`."""

    impression: Objects
    time_ms: Ints
    user: Objects
    item: Objects
    listen_s: Floats
    rewards: dict[str, Floats]
    groups: dict[str, tuple[Ints, Ints, Floats, Floats]]
    """By grouping: the user's and the item's cluster, and their μ and σ."""
    overall: tuple[Floats, Floats]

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
            groups={name: (a[rows], b[rows], c[rows], d[rows]) for name, (a, b, c, d) in self.groups.items()},
            overall=(mean_s[rows], std_s[rows]),
        )


class Rewarded(Struct):
    outcomes: Outcomes
    rewards: dict[str, Floats]
    groups: dict[str, Grouped]
    overall: Moments
    item_hashes: Ints

    def public(self) -> RewardRows:
        shown = self.outcomes.impressions
        overall = (self.overall.mean_s, self.overall.std_s)
        groups = {
            name: (each.users, each.items, each.moments.mean_s, each.moments.std_s)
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
        )
