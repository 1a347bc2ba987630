"""The methods that a grouping can name. Each labels the users and items of some recent streams."""

from typing import Annotated, ClassVar, NamedTuple, Protocol

import numpy as np
from msgspec import Meta, Struct

from longplay.groups.itcc import cocluster
from longplay.schemas.columns import Floats, Ints

_Count = Annotated[int, Meta(ge=1, le=64)]


class Streams(NamedTuple):
    """Users and items are numbered from 0, with none left out."""

    users: Ints
    items: Ints
    listen_s: Floats


class GroupingMethod(Protocol):
    @property
    def users(self) -> int:
        """How many clusters of users it makes, at most."""

    @property
    def items(self) -> int: ...

    @property
    def traits(self) -> tuple[str, ...]:
        """The features that it needs unhashed, as "context.NAME" or "item.NAME"."""

    def __call__(self, streams: Streams, previous: tuple[Ints, Ints] | None) -> tuple[Ints, Ints]:
        """A label for each user and for each item. `previous` has their old labels, and -1 for those that are new."""


class InformationTheoretic(Struct, frozen=True):
    """Co-clusters of summed listening time, as in Dragone et al."""

    users: _Count = 6
    items: _Count = 13
    starts: Annotated[int, Meta(ge=1, le=1000)] = 10
    rounds: Annotated[int, Meta(ge=1, le=1000)] = 20
    seed: Annotated[int, Meta(ge=0)] = 0
    traits: ClassVar[tuple[str, ...]] = ()

    def __call__(self, streams: Streams, previous: tuple[Ints, Ints] | None) -> tuple[Ints, Ints]:
        # Against a single cluster every clustering of the other side loses all the information, and so is as
        # good as any other. So that side is co-clustered at full size too, and its labels are then dropped.
        size = max(self.users, self.items)
        clusters = (self.users, self.items) if min(self.users, self.items) > 1 else (size, size)
        if previous:
            previous = _unless_single(previous[0], self.users, -1), _unless_single(previous[1], self.items, -1)
        found = cocluster(*streams, clusters, starts=self.starts, rounds=self.rounds, seed=self.seed, previous=previous)
        return _unless_single(found.rows, self.users, 0), _unless_single(found.columns, self.items, 0)


def _unless_single(labels: Ints, clusters: int, otherwise: int) -> Ints:
    return labels if clusters > 1 else np.full_like(labels, otherwise)


METHODS: dict[str, type[GroupingMethod]] = {"itcc": InformationTheoretic}
