"""A request with the features of the catalogue. Each slot must get what `reward` will give its impression."""

import numpy as np
from msgspec import Struct

from longplay.features.named import NamedImpression
from longplay.features.store.single import SingleLookUp
from longplay.features.vectors import vector_keys
from longplay.schemas.events import MAX_DIMENSIONS


class FilledRequest(Struct, gc=False):
    features: bytes
    """The hashed context and candidates."""
    look_up: SingleLookUp
    user_hash: int
    time_ms: int

    def may_unpair(self, slots: int) -> bool:
        """Returns whether a later slot may have no candidate left that pairs with some vector of the context."""
        names = self.look_up.store.vectors
        if not names:
            return False
        keys = np.frombuffer(self.features, np.uint32)[::2]
        return any(0 < np.count_nonzero(keys == vector_keys(name, MAX_DIMENSIONS)[0]) < slots for name in names)

    def of_slot(self, features: bytes, candidates: int) -> bytes:
        """Adds the catalogue's features to those of a later slot, as they were sent."""
        return self.look_up(features, candidates, self.user_hash, self.time_ms).features

    def named(self, named: NamedImpression) -> NamedImpression:
        return self.look_up.store.named(named, self.user_hash, self.time_ms)
