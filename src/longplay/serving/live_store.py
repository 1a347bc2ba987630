"""The feature store that the agent `reward` publishes, as a deciding process follows it and reads it."""

from collections.abc import Sequence

import numpy as np

from longplay.features.hashing import hash_candidate, hash_features
from longplay.features.named import NamedImpression
from longplay.features.store.runs import Retention, TimedRows
from longplay.features.store.single import SingleLookUp
from longplay.features.store.store import FeatureStore
from longplay.schemas.columns import id_hash
from longplay.schemas.events import MAX_CROSSES, MAX_EVENT_FEATURES, Candidate
from longplay.schemas.lists import WordLists
from longplay.schemas.times import NEVER_MS
from longplay.serving.decide import Decision
from longplay.serving.filled import FilledRequest
from longplay.serving.live_state import LiveState
from longplay.validation.rejected import Rejected

TOO_LARGE = (
    f"With the catalogue's features the request has over {MAX_EVENT_FEATURES} features, or those of the context times"
    f" those of a candidate are over {MAX_CROSSES}. Send fewer candidates, or give them fewer features."
)
_NO_STORE = FeatureStore()


def fill(decision: Decision, look_up: SingleLookUp, time_ms: int) -> None:
    """Gives one decision what the store had at that time."""
    candidate_set = decision.request.candidate_set
    user_hash = id_hash(decision.request.user)
    found = look_up(candidate_set.features, len(candidate_set.ids), user_hash, time_ms)
    if found.is_too_large:
        raise Rejected("invalid_field", "candidates", TOO_LARGE)
    decision.filled = FilledRequest(found.features, look_up, user_hash, time_ms)
    decision.history = found.history


class LiveStore:
    """Gives decisions the catalogue's features and their user's history. Any thread may call `fill`."""

    def __init__(self, topic: str, has_wall_clock: bool) -> None:
        self.live = LiveState(topic, FeatureStore, "catalogue and history", SingleLookUp)
        self._has_wall_clock = has_wall_clock
        self.behind_decisions = 0
        self._last_behind_ms = NEVER_MS

    def fill(self, decisions: Sequence[Decision], time_ms: int) -> None:
        """Raises `Rejected` for a request that the catalogue's features make too large."""
        look_up, complete_until_ms = self.live.latest
        is_behind = time_ms >= complete_until_ms
        for decision in decisions:
            decision.is_behind = is_behind
            if look_up is not None:
                fill(decision, look_up, time_ms)
        if is_behind:
            self._count_behind(len(decisions), time_ms)

    def for_page(self, time_ms: int) -> tuple[FeatureStore, bool]:
        """Returns the store as it is, and whether a page of that time is behind."""
        look_up, complete_until_ms = self.live.latest
        is_behind = time_ms >= complete_until_ms
        if is_behind:
            self._count_behind(1, time_ms)
        return _NO_STORE if look_up is None else look_up.store, is_behind

    def _count_behind(self, decisions: int, time_ms: int) -> None:
        self.behind_decisions += decisions
        self._last_behind_ms = time_ms

    def is_overdue(self) -> bool:
        """Returns whether decisions have outrun the store that running workers should have renewed by then."""
        complete_until_ms = self.live.latest.complete_until_ms
        return self._has_wall_clock and NEVER_MS < complete_until_ms <= self._last_behind_ms


def load_store_kernels() -> None:
    """Loads the kernels of a look-up, so that a ready server does not stop to compile for its first catalogue."""
    store = FeatureStore(most_plays=1, vectors=("",))
    features = hash_features({"": [0.0]}) + hash_candidate("", {})
    key = np.zeros(1, np.int64)
    store.users.add(TimedRows.removing(key, time_ms=1, with_content=True), Retention(from_ms=0, rows=1, after_ms=0))
    store.look_up(WordLists.of([features]), key, key)
    store.named(NamedImpression.of("", None, {}, [Candidate("")]), 0, 0)
    SingleLookUp(store)(features, 1, 0, 0)
