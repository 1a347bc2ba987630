"""What a method of grouping is given."""

from typing import NamedTuple, Self

import numpy as np

from longplay.schemas.columns import Floats, Ints


class Streams(NamedTuple):
    """In order of time. Users and items are numbered from 0, with none left out, in the order of their keys."""

    users: Ints
    items: Ints
    listen_s: Floats
    user_keys: Ints
    item_keys: Ints

    @classmethod
    def of(cls, user_keys: Ints, item_keys: Ints, listen_s: Floats) -> Self:
        """From the keys of each stream."""
        user_keys, users = np.unique(user_keys, return_inverse=True)
        item_keys, items = np.unique(item_keys, return_inverse=True)
        return cls(users, items, listen_s, user_keys, item_keys)

    def first(self, count: int) -> Self:
        return self.of(self.user_keys[self.users[:count]], self.item_keys[self.items[:count]], self.listen_s[:count])
