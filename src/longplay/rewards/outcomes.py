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
        rows, (mean_s, std_s) = slice(start, stop), self.overall
        return RewardRows(
            self.impression[rows],
            self.time_ms[rows],
            self.user[rows],
            self.item[rows],
            self.listen_s[rows],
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
        shown, overall = self.outcomes.impressions, (self.overall.mean_s, self.overall.std_s)
        groups = {
            name: (each.users, each.items, each.moments.mean_s, each.moments.std_s)
            for name, each in self.groups.items()
        }
        return RewardRows(
            shown.id, shown.time_ms, shown.user, shown.item, self.outcomes.listen_s, self.rewards, groups, overall
        )
