"""Remembers the users who are being forgotten, for as long as an impression of theirs may still close."""

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array, Ints, is_in
from longplay.schemas.packed import Forget


class Forgetting(Struct):
    requests: list[Forget] = []

    def covers(self, user_hashes: Ints, time_ms: Ints) -> Array:
        """Returns which impressions were shown to such a user before the request."""
        covered = np.zeros(len(time_ms), bool)
        for request in self.requests:
            covered |= (time_ms <= request.time_ms) & is_in(user_hashes, request.user_hashes)
        return covered

    def expire(self, until_ms: int) -> None:
        """Drops the requests that are done, now that all impressions shown before this time have closed."""
        self.requests = [request for request in self.requests if request.time_ms >= until_ms]
