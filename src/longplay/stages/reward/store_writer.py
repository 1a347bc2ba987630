"""Writes the catalogue, the plays and the clusters to the feature store, each with the time from which it counts.

The writer follows the time of the impressions, and is ahead of that by the time that a snapshot waits. So a server has
each row before it counts, and finds at a decision just what `reward` finds for that impression a window later.
"""

import numpy as np
from msgspec import Struct, field, structs

from longplay.config.plan import Plan
from longplay.features.names import name_keys, names_by_key
from longplay.features.scan import CANDIDATE, MAGNITUDE, name_key
from longplay.features.store.abbreviations import Abbreviations
from longplay.features.store.reading import find_latest
from longplay.features.store.runs import MAX_NUMBER, REMOVED, Retention, TimedRows
from longplay.features.store.store import FeatureStore, read_features
from longplay.features.store.table import TimedTable
from longplay.monitor.store_alerts import StoreLimits
from longplay.rewards.moments import UNKNOWN
from longplay.rewards.outcomes import Grouped
from longplay.schemas.alerts import Alert
from longplay.schemas.catalogue import FROM_THE_START_MS, CatalogueChanges, NumberedChanges
from longplay.schemas.columns import Floats, Ints, is_in, lengths
from longplay.schemas.events import MAX_EVENT_FEATURES
from longplay.schemas.lists import WordLists
from longplay.schemas.times import NEVER_MS, Duration, period_end
from longplay.stages.reward.forgetting import Forgetting

_CHECK_LIMITS_EVERY_MS = int(Duration("10m"))
_MOST_NAMES = 256
"""The store notes so many names of categories, and so many of vectors."""
_FOR_EVER_MS = -NEVER_MS
_HISTORY_WORDS = 28
"""The history of one candidate takes at most the room of so many features."""
_WORDS_AT_ONCE = 2**22


class StoreWriterState(Struct):
    store: FeatureStore = field(default_factory=FeatureStore)
    until_ms: int = NEVER_MS
    """The store has all that follows from the impressions before this time."""
    lag_ms: int = 0
    """How far ahead of that time the writer last was."""
    earliest_ms: int = NEVER_MS
    """No new row counts from before this. Servers were told that they had all such rows, under a longer lag."""
    waiting: list[CatalogueChanges] = []
    """The changes that the store does not have yet, each with the time from which it counts."""
    next_change: int = 0
    last_seen_ms: int = NEVER_MS
    first_item_ms: int = _FOR_EVER_MS
    """The time from which the catalogue has had items."""
    categories_ms: dict[str, int] = {}
    """The time from which it has had each of the store's categories."""
    widest_item: int = 0
    """The most features that any item has had."""
    widest_user: int = 0
    limits: StoreLimits = field(default_factory=StoreLimits)

    def categories_from_ms(self) -> dict[str, int]:
        """Returns the time from which the catalogue has had each category of `[history] by`."""
        names = self.store.by if self.store.most_plays else None
        return {name: self.categories_ms.get(name, _FOR_EVER_MS) for name in names or ()}

    def for_new_namespace(self) -> "StoreWriterState":
        """Returns the state for a namespace whose join numbers its changes from 0."""
        return structs.replace(self, next_change=0, last_seen_ms=NEVER_MS, limits=StoreLimits())


class StoreWriter:
    def __init__(self, plan: Plan, state: StoreWriterState, forgetting: Forgetting) -> None:
        settings = plan.settings
        self._state = state
        self._forgetting = forgetting
        self._lag_ms = plan.schedule.lag_ms
        self._change_delay_ms = settings.join.grace + settings.learn.delay
        if self._lag_ms < state.lag_ms:
            state.earliest_ms = max(state.earliest_ms, state.until_ms + state.lag_ms)
        state.lag_ms = self._lag_ms
        store = state.store
        self._store = store
        if settings.history.plays > store.most_plays or settings.history.keep > store.keep_ms:
            # Otherwise the rows that no merge had dropped yet would come back, with gaps between them.
            for table in store.plays, store.user_clusters, store.item_clusters:
                table.trim(self._retention(table))
        store.most_plays = settings.history.plays
        store.keep_ms = int(settings.history.keep)
        store.by = settings.history.by
        self._limits = {
            "[history] max_users": (store.plays, settings.history.max_users),
            "[catalogue] max_items": (store.items, settings.catalogue.max_items),
            "[catalogue] max_users": (store.users, settings.catalogue.max_users),
        }

    @property
    def _ahead_ms(self) -> int:
        """The writer adds the rows that count from before this time."""
        return max(self._state.until_ms + self._lag_ms, self._state.earliest_ms)

    def take(self, numbered: NumberedChanges) -> None:
        """Takes changes of the catalogue, but for those that the join has sent again and those of forgotten users."""
        state = self._state
        changes = numbered.changes
        numbers = numbered.first + np.arange(len(changes))
        # A shard that has lost its state counts from 0 again, but no repeat was seen later than the last change.
        is_new = (numbers >= state.next_change) | (changes.time_ms > state.last_seen_ms)
        if not is_new.any():
            return
        state.next_change = numbered.first + len(changes)
        state.last_seen_ms = int(changes.time_ms[-1])
        changes = changes[is_new & ~(changes.is_user & self._forgetting.covers(changes.key, changes.time_ms))]
        is_from_the_start = changes.time_ms <= FROM_THE_START_MS
        delayed_ms = np.maximum(changes.time_ms + self._change_delay_ms, state.earliest_ms)
        effective_ms = np.where(is_from_the_start, FROM_THE_START_MS, delayed_ms)
        if len(changes):
            state.waiting.append(structs.replace(changes, time_ms=effective_ms))
        self._add_changes(before_ms=max(self._ahead_ms, FROM_THE_START_MS + 1))

    def advance(self, time_ms: int, rows: int, alerts: list[Alert]) -> int:
        """Moves on to a time before which all plays have been added. Up to `rows` impressions come next.

        Returns the time before which those must lie, since the limits may have to be checked then.
        """
        state = self._state
        while self._may_pass_a_limit(rows):
            check_ms = period_end(state.until_ms, _CHECK_LIMITS_EVERY_MS)
            if check_ms > time_ms:
                break
            self._move_to(check_ms)
            alerts += self._keep_to_limits()
            if state.waiting:  # the checks up to the next change would find nothing new
                self._move_to(min(int(state.waiting[0].time_ms[0]) - self._lag_ms, time_ms))
            else:
                self._move_to(time_ms)
        self._move_to(time_ms)
        store = self._store
        for table in store.items, store.users, store.plays, store.user_clusters, store.item_clusters:
            table.sweep(self._retention(table))
        return period_end(time_ms, _CHECK_LIMITS_EVERY_MS) if self._may_pass_a_limit(rows) else _FOR_EVER_MS

    def rows_that_fit(self, candidates: Ints) -> int:
        """Returns how many of some impressions can get their features at once, in a bounded amount of memory."""
        state = self._state
        words = np.minimum(
            candidates * (state.widest_item + _HISTORY_WORDS) + state.widest_user, 2 * MAX_EVENT_FEATURES
        )
        return int(np.searchsorted(np.cumsum(words), _WORDS_AT_ONCE))

    def add_changes_for(self, last_ms: int) -> None:
        """Adds the changes that impressions up to this time need. It must lie before the time that `advance` gave."""
        self._add_changes(before_ms=last_ms + 1)

    def add_plays(self, time_ms: Ints, users: Ints, items: Ints, listen_s: Floats, clusters: Grouped | None) -> None:
        """Adds the impressions that have some listening, and notes their users' and items' clusters."""
        store = self._store
        played = np.flatnonzero(listen_s > 0)
        if not (store.most_plays and len(played)):
            return
        effective_ms = np.maximum(time_ms[played] + self._lag_ms, self._state.earliest_ms)
        seconds = np.minimum(np.ceil(listen_s[played]), MAX_NUMBER).astype(np.int64)
        plays = TimedRows(key=users[played], time_ms=effective_ms, number=seconds, value=items[played])
        store.plays.add(plays, self._retention(store.plays))
        if clusters:
            self._add_clusters(store.user_clusters, users[played], effective_ms, clusters.users[played])
            self._add_clusters(store.item_clusters, items[played], effective_ms, clusters.items[played])

    def forget(self, user_hashes: Ints) -> None:
        store = self._store
        for table in store.users, store.plays, store.user_clusters:
            table.delete(user_hashes)
        kept = [changes[~(changes.is_user & is_in(changes.key, user_hashes))] for changes in self._state.waiting]
        self._state.waiting = [changes for changes in kept if len(changes)]

    def _move_to(self, time_ms: int) -> None:
        self._state.until_ms = max(self._state.until_ms, time_ms)
        self._add_changes(before_ms=self._ahead_ms)

    def _retention(self, table: TimedTable) -> Retention:
        store = self._store
        from_ms = self._state.until_ms
        if table is store.items or table is store.users:
            return Retention(from_ms=max(from_ms, FROM_THE_START_MS), rows=1, after_ms=NEVER_MS)
        rows = store.most_plays if table is store.plays else min(store.most_plays, 1)
        return Retention(from_ms=from_ms, rows=rows, after_ms=from_ms - store.keep_ms)

    def _add_changes(self, before_ms: int) -> None:
        state = self._state
        store = self._store
        due = []
        while state.waiting and state.waiting[0].time_ms[0] < before_ms:
            changes = state.waiting.pop(0)
            stop = int(np.searchsorted(changes.time_ms, before_ms))
            if stop < len(changes):
                state.waiting.insert(0, changes[stop:])
            due.append(changes[:stop])
        if not due:
            return
        changes = CatalogueChanges.concat(due)
        items = changes[~changes.is_user]
        users = changes[changes.is_user]
        store.items.add(_catalogue_rows(items, store.items.abbreviations), self._retention(store.items))
        store.users.add(_catalogue_rows(users, store.users.abbreviations), self._retention(store.users))
        state.widest_item = int(items.features.sizes.max(initial=state.widest_item))
        state.widest_user = int(users.features.sizes.max(initial=state.widest_user))
        state.first_item_ms = int(items.time_ms.min(initial=state.first_item_ms))
        state.categories_ms |= _new_categories(items, store.categories)
        store.categories = tuple(state.categories_ms)
        self._note_vectors(changes)

    def _note_vectors(self, changes: CatalogueChanges) -> None:
        names = dict.fromkeys(self._store.vectors)
        codes, firsts = np.unique(changes.vectors.codes, return_index=True)
        for row in np.sort(firsts[codes >= 0]).tolist():
            for shape in changes.vectors.values[changes.vectors.codes[row]]:
                if shape.name in names or len(names) < _MOST_NAMES:
                    names[shape.name] = None
                else:
                    self._state.limits.leave_out_vector(shape.name, int(changes.time_ms[row]))
        self._store.vectors = tuple(names)

    def _add_clusters(self, table: TimedTable, keys: Ints, effective_ms: Ints, clusters: Ints) -> None:
        """Adds a row wherever a key's cluster is new, and once in each half of `keep`, so that it does not expire."""
        known = np.flatnonzero(clusters != UNKNOWN)
        if not len(known):
            return
        rows = TimedRows(key=keys, time_ms=effective_ms, number=clusters + 1, value=np.zeros_like(keys)).where(known)
        last_ms = np.zeros(len(known), np.int64)
        last_number = np.full(len(known), REMOVED)
        find_latest(table.directory, rows.key, _FOR_EVER_MS, last_ms, last_number)
        order = np.argsort(rows.key, kind="stable")
        follows = np.flatnonzero(rows.key[order[1:]] == rows.key[order[:-1]])
        last_ms[order[follows + 1]] = rows.time_ms[order[follows]]
        last_number[order[follows + 1]] = rows.number[order[follows]]
        period_ms = max(self._store.keep_ms // 2, 1)
        is_news = (rows.number != last_number) | (rows.time_ms // period_ms != last_ms // period_ms)
        table.add(rows.where(is_news), self._retention(table))

    def _may_pass_a_limit(self, rows: int) -> bool:
        coming = rows + sum(map(len, self._state.waiting))
        return any(table.most_keys + coming > limit for table, limit in self._limits.values())

    def _keep_to_limits(self) -> list[Alert]:
        """Removes the least recent keys of each table that is past its limit. Servers, too, must do so at one time."""
        store = self._store
        effective_ms = self._ahead_ms
        alerts = []
        for setting, (table, limit) in self._limits.items():
            if table.most_keys <= limit:
                continue
            is_history = table is store.plays
            keys = table.keys_by_age(after_ms=effective_ms - store.keep_ms if is_history else NEVER_MS)
            if len(keys) > limit:
                removals = TimedRows.removing(keys[:-limit], effective_ms, with_content=not is_history)
                table.add(removals, self._retention(table))
                alerts += self._state.limits.passed(setting, limit, self._state.until_ms)
        return alerts


def _catalogue_rows(changes: CatalogueChanges, abbreviations: Abbreviations) -> TimedRows:
    """Returns rows whose content is the hashed features, and then their short text."""
    features = changes.features.as_bytes()
    texts = abbreviations.shorten(changes.text.tolist())
    return TimedRows(
        key=changes.key,
        time_ms=changes.time_ms,
        number=np.where(lengths(changes.text) > 0, changes.features.sizes + 1, REMOVED),
        value=np.zeros_like(changes.key),
        content=WordLists.of([hashed + text for hashed, text in zip(features, texts, strict=True)]),
    )


def _new_categories(items: CatalogueChanges, known: tuple[str, ...]) -> dict[str, int]:
    """Returns the names of the items' other categories in the order in which they come, each with its first time."""
    words = items.features.words
    places = np.flatnonzero(words & np.uint64(MAGNITUDE | CANDIDATE) == 0)
    keys, firsts = np.unique(name_keys(words[places]), return_index=True)
    is_new = ~np.isin(keys, list(map(name_key, known)))
    new = {}
    for place in np.sort(places[firsts[is_new]])[: _MOST_NAMES - len(known)].tolist():
        row = int(np.searchsorted(items.features.offsets, place, "right")) - 1
        [key] = name_keys(words[place : place + 1]).tolist()
        new[names_by_key(read_features(items.text[row]))[key].name] = int(items.time_ms[row])
    return new
