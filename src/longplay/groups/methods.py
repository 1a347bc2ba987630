"""The methods that a grouping can name. Each clusters the users and items of some recent streams."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct, structs

from longplay.groups.clusters import Clusters, Sides, Streams
from longplay.groups.counts import MOST, Shape, choose_counts
from longplay.groups.feature_values import cluster_values, value_keys
from longplay.groups.itcc import MAX_CLUSTERS, cocluster
from longplay.groups.levels import bands, effects
from longplay.schemas.columns import Ints
from longplay.schemas.errors import LongplayError
from longplay.schemas.impressions import FeatureValues
from longplay.schemas.labels import ABSENT

_TRIAL_STARTS = 3
_FEATURE_CLUSTERS = 20

_Count = int | Literal["auto"]
_Name = Annotated[str, Meta(min_length=1)]


class GroupingMethod(Struct, frozen=True):
    """The base of every method. Its fields are its settings, and a subclass writes `cluster`."""

    users: _Count
    items: _Count
    overfits: ClassVar[bool] = True
    """Whether it looks at listening times, so that its cells differ more on its input than on later streams."""

    def __post_init__(self) -> None:
        for name, count in ("users", self.users), ("items", self.items):
            if count != "auto" and not 1 <= count <= MAX_CLUSTERS:
                raise ValueError(f'{name} is {count}. It must be from 1 to {MAX_CLUSTERS}, or "auto".')

    @property
    def shape(self) -> Shape:
        """The greatest number of clusters that it makes of users, and of items."""
        users = MOST if self.users == "auto" else self.users
        items = MOST if self.items == "auto" else self.items
        return users, items

    @property
    def features(self) -> tuple[str | None, str | None]:
        """The features by which it groups users, as "context.NAME", and items, as "item.NAME". None means ids."""
        return None, None

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of `Impressions.feature_values` that it needs."""
        return tuple(filter(None, self.features))

    def keys(self, user_hashes: Ints, item_hashes: Ints, feature_values: FeatureValues) -> tuple[Ints, Ints]:
        """Returns the keys that it clusters: one for each impression's user, and one for its item."""
        return user_hashes, item_hashes

    def __call__(self, streams: Streams, previous: Sides | None) -> Sides:
        """Chooses each number of clusters that is "auto", and then clusters the streams."""
        counts = choose_counts(streams, (self.users, self.items), self.trial)
        return self.cluster(streams, counts, previous)

    def trial(self, streams: Streams, counts: Shape) -> Sides:
        """Clusters the streams for `choose_counts`. It ignores the previous clusters, which saw the held-out ones."""
        return self.cluster(streams, counts, None)

    def cluster(self, streams: Streams, counts: Shape, previous: Sides | None) -> Sides:
        """Returns at most `counts` clusters of the users and of the items. It may start from the `previous` ones."""
        raise NotImplementedError


class InformationTheoretic(GroupingMethod, frozen=True):
    """Co-clusters of summed listening time, as in Dragone et al."""

    users: _Count = 6
    items: _Count = 13
    starts: Annotated[int, Meta(ge=1, le=1000)] = 10
    rounds: Annotated[int, Meta(ge=1, le=1000)] = 20
    seed: Annotated[int, Meta(ge=0)] = 0

    def trial(self, streams: Streams, counts: Shape) -> Sides:
        quicker = structs.replace(self, starts=min(self.starts, _TRIAL_STARTS))
        return quicker.cluster(streams, counts, None)

    def cluster(self, streams: Streams, counts: Shape, previous: Sides | None) -> Sides:
        # Against a single cluster every clustering of the other side loses all the information, and so is as
        # good as any other. So that side is co-clustered at full size too, and its labels are then dropped.
        sizes = counts if min(counts) > 1 else (max(counts), max(counts))
        start = None
        if previous:
            old_users, old_items = previous
            user_labels = _previous_labels(old_users, streams.user_keys, sizes[0])
            item_labels = _previous_labels(old_items, streams.item_keys, sizes[1])
            start = user_labels, item_labels
        found = cocluster(
            streams.users,
            streams.items,
            streams.listen_s,
            sizes,
            starts=self.starts,
            rounds=self.rounds,
            seed=self.seed,
            previous=start,
        )
        user_count, item_count = counts
        return (
            Clusters(count=user_count, members=streams.user_keys, labels=found.rows % user_count),
            Clusters(count=item_count, members=streams.item_keys, labels=found.columns % item_count),
        )


def _previous_labels(old: Clusters, keys: Ints, count: int) -> Ints:
    """Returns each key's old cluster as a start for `count` clusters, or -1 where it has none that is of use."""
    labels = old.of(keys)
    return np.where((labels < count) & (old.count > 1), labels, -1)


class Levels(GroupingMethod, frozen=True):
    """Bands of users by how long they listen, and of items by how long they are listened to."""

    users: _Count = 8
    items: _Count = 8

    def cluster(self, streams: Streams, counts: Shape, previous: Sides | None) -> Sides:
        user_count, item_count = counts
        user_effects, item_effects = effects(streams)
        user_bands = bands(user_effects, np.bincount(streams.users), user_count)
        item_bands = bands(item_effects, np.bincount(streams.items), item_count)
        return (
            Clusters(count=user_count, members=streams.user_keys, labels=user_bands),
            Clusters(count=item_count, members=streams.item_keys, labels=item_bands),
        )


class ByFeature(GroupingMethod, frozen=True):
    """Clusters of the values of a feature of the context, of the item, or of each. So a new item has one at once."""

    users: _Count = _FEATURE_CLUSTERS
    items: _Count = _FEATURE_CLUSTERS
    user_feature: _Name | None = None
    item_feature: _Name | None = None
    overfits: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.columns:
            raise ValueError(
                'needs a feature to group by. Add user_feature or item_feature, as in item_feature = "genre".'
            )
        for side, count, feature in ("user", self.users, self.user_feature), ("item", self.items, self.item_feature):
            if feature is None and count not in (1, _FEATURE_CLUSTERS):
                raise ValueError(f"{side}s has no effect without {side}_feature. Add that, or remove {side}s.")

    @property
    def shape(self) -> Shape:
        users, items = super().shape
        return (users if self.user_feature else 1), (items if self.item_feature else 1)

    @property
    def features(self) -> tuple[str | None, str | None]:
        user_column = f"context.{self.user_feature}" if self.user_feature else None
        item_column = f"item.{self.item_feature}" if self.item_feature else None
        return user_column, item_column

    def keys(self, user_hashes: Ints, item_hashes: Ints, feature_values: FeatureValues) -> tuple[Ints, Ints]:
        def keys_of(column: str | None) -> Ints:
            return value_keys(feature_values, column, len(user_hashes)) if column else np.zeros_like(user_hashes)

        user_column, item_column = self.features
        return keys_of(user_column), keys_of(item_column)

    def __call__(self, streams: Streams, previous: Sides | None) -> Sides:
        if np.all(streams.user_keys == ABSENT):
            raise LongplayError(
                f'No stream has "{self.user_feature}" in its context. Check user_feature. A column of the table'
                ' [log] users is named "user.COLUMN".'
            )
        if np.all(streams.item_keys == ABSENT):
            raise LongplayError(
                f'No streamed item has the feature "{self.item_feature}". Check item_feature, and that impressions'
                " list the shown item among their candidates, with its features."
            )
        return super().__call__(streams, previous)

    def cluster(self, streams: Streams, counts: Shape, previous: Sides | None) -> Sides:
        user_count, item_count = counts
        return (
            cluster_values(streams.user_keys, np.bincount(streams.users), user_count),
            cluster_values(streams.item_keys, np.bincount(streams.items), item_count),
        )


METHODS: dict[str, type[GroupingMethod]] = {"itcc": InformationTheoretic, "levels": Levels, "feature": ByFeature}
