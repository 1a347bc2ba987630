"""The profile of each grouping that the dashboard shows: how long its streams are, and its top items."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct, field

from longplay.config.plan import Plan
from longplay.monitor.histograms import EDGES_S, Histograms
from longplay.monitor.top_items import TopItems
from longplay.rewards.moments import MomentTable
from longplay.rewards.outcomes import Rewarded
from longplay.schemas.monitor import GroupsRecord, ListeningRecord, MonitorRecord
from longplay.schemas.times import rfc3339


class ProfilesState(Struct):
    """The stored histograms of all streams, and the histograms and top items of each grouping."""

    overall: Histograms = field(default_factory=lambda: Histograms.empty(1, 1))
    histograms: dict[str, Histograms] = {}
    top_items: dict[str, TopItems] = {}
    half_life_ms: float | None = None
    """The half-life in which the eras of all these are counted. Release 0.1 did not store it."""

    def change_half_life(self, half_life_ms: int, last_stream_ms: int) -> None:
        """Keeps each weight as it was at the last stream, and fades it at the new pace from there, as moments do."""
        era = last_stream_ms // half_life_ms
        old_ms = self.half_life_ms
        if old_ms is None:  # the last stream lies in the stored era, which tells its length closely enough
            old_ms = half_life_ms if era == self.overall.era else last_stream_ms / (self.overall.era + 0.5)
        if old_ms != half_life_ms:
            tables: list[Histograms | TopItems] = [self.overall, *self.histograms.values(), *self.top_items.values()]
            for each in tables:
                weights = each.bins if isinstance(each, Histograms) else each.weights
                weights *= 2 ** (last_stream_ms / half_life_ms - era - (last_stream_ms / old_ms - each.era))
                each.era = era
        self.half_life_ms = int(half_life_ms)


class ClusterProfiles:
    """Updates the profiles from the rewarded streams, and reports them."""

    def __init__(self, plan: Plan, state: ProfilesState, last_stream_ms: int) -> None:
        self._plan = plan
        self._state = state
        self._half_life_ms = plan.settings.moments.half_life
        state.change_half_life(self._half_life_ms, last_stream_ms)
        state.histograms = {name: state.histograms.get(name) or Histograms.empty() for name in plan.groupings}
        state.top_items = {name: state.top_items.get(name) or TopItems() for name in plan.groupings}

    def observe(self, records: Iterable[MonitorRecord], rewarded: Rewarded) -> None:
        """Follows one output of the reward stage: first the regroupings among its `records`, and then its streams."""
        state = self._state
        shown = rewarded.outcomes.impressions
        listen_s = rewarded.outcomes.listen_s
        for record in records:
            if isinstance(record, GroupsRecord):
                state.histograms[record.grouping].regroup(record, int(shown.time_ms[0]), self._half_life_ms)
        everyone = np.zeros(len(shown), np.int64)
        state.overall.observe(everyone, everyone, shown.time_ms, listen_s, self._half_life_ms)
        for name, group in rewarded.groups.items():
            state.histograms[name].observe(group.users, group.items, shown.time_ms, listen_s, self._half_life_ms)
            state.top_items[name].observe(shown, group.items, listen_s, self._half_life_ms)

    def report(self, grouping: str | None, table: MomentTable, time_ms: int) -> list[ListeningRecord]:
        histograms = self._state.histograms[grouping] if grouping else self._state.overall
        if not histograms.bins.any():
            return []
        distributions = histograms.report(self._plan, grouping, table, time_ms)
        clusters = histograms.bins.shape[1]
        top = self._state.top_items[grouping].report(clusters, time_ms, self._half_life_ms) if grouping else []
        return [
            ListeningRecord(
                time=rfc3339(time_ms),
                grouping=grouping,
                edges_s=EDGES_S.round(3).tolist(),
                distributions=distributions,
                top_items=top,
            )
        ]
