"""The processor of the agent `reward`, which merges the shards' outcomes, rewards them, and monitors both steps."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import pairwise
from typing import ClassVar

import numpy as np
from msgspec import Struct, field, structs

from longplay.config.definitions import Definitions, check_definitions
from longplay.config.plan import Plan
from longplay.features.store.store import FeatureStore
from longplay.groups.clusters import Clusters
from longplay.groups.lookup import FrozenGrouping, FrozenMoments
from longplay.monitor.alert_times import dated_at_closing
from longplay.monitor.input_alerts import InputAlerts
from longplay.monitor.profiles import ClusterProfiles, ProfilesState
from longplay.schemas.alerts import DATA_LOST, DOMINANT_ACCOUNT, STORE_FULL, STREAM_ENDS_STALLED, Alert, AlertKind
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import HealthRecord, MonitorRecord
from longplay.schemas.packed import Examples, Excluded, Progress, ShardOutcomes
from longplay.schemas.results import Counts
from longplay.schemas.standing import Standing
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.stages.processor import Output
from longplay.stages.reward.decisions import with_slate_sizes
from longplay.stages.reward.grouping import JobResults, StartJob
from longplay.stages.reward.merge import Merge, Shard
from longplay.stages.reward.stage import RewardStage, RewardState

_BATCH_ROWS = 8192


class RewardProcessorState(Struct):
    """The checkpoint of `reward`."""

    stored_as: ClassVar[str] = "reward checkpoint"

    definitions: Definitions
    merge: Merge
    reward: RewardState = field(default_factory=RewardState)
    reported: Progress | None = None
    """The progress that was last sent to the learners."""
    input_alerts: InputAlerts = field(default_factory=InputAlerts, name="faults")
    profiles: ProfilesState = field(default_factory=ProfilesState, name="portraits")
    history_until_ms: int = NEVER_MS
    """The time at which the backfilled history ends. An impression from before that counts as a duplicate."""
    excluded: list[Excluded] = []
    rebuilt_ms: int = 0
    """The real time of the last rebuild, or 0."""
    published_until_ms: int = NEVER_MS
    """Rewards before this time had gone out when that rebuild began, and must not go out again with other values."""

    @property
    def until_ms(self) -> int:
        """The time before which every impression that this state has learned from was shown."""
        return max(self.merge.until_ms, self.history_until_ms)


class RewardProcessor:
    """Puts the outcomes of all shards in one order, and turns them into rewards and examples."""

    def __init__(
        self,
        plan: Plan,
        shards: int,
        start: StartJob,
        results: JobResults,
        state: RewardProcessorState | None = None,
        *,
        feature_names: bool = False,
    ) -> None:
        definitions = plan.reward_definitions()
        state = state or RewardProcessorState(definitions, Merge([Shard() for _ in range(shards)]))
        check_definitions(state.definitions, definitions)
        if len(state.merge.shards) != shards:
            raise LongplayError(
                f"The topics have {shards} shards, and the stored state has {len(state.merge.shards)}. The number"
                " cannot change within a namespace. Use a new [topics] namespace."
            )
        state.definitions = definitions
        self.state = state
        self._settings = plan.settings.join
        self._reward = RewardStage(plan, start, results, state.reward, feature_names)
        self._lag_ms = plan.schedule.lag_ms
        self._profiles = ClusterProfiles(plan, state.profiles, state.reward.overall.last_stream_ms)
        self._new_rows = 0
        self._last_ms = NEVER_MS
        self._memory = plan.settings.moments

    def step(self, shard: int, record: ShardOutcomes) -> Iterator[Output]:
        """Takes one record of a shard. Small ones are gathered into a batch, so call `flush` when none is at hand."""
        if record.forget:
            yield from self._release()  # so it takes effect at one watermark, however the records were fetched
            self._reward.forget(record.forget)
            return
        if record.catalogue:
            self._reward.store_writer.take(record.catalogue)
            return
        merge = self.state.merge
        input_alerts = self.state.input_alerts
        watermark_before_ms = self.watermark_ms
        losses_before = input_alerts.standing().losses
        records_before = merge.shards[shard].counters.records
        merge.shards[shard].add(record)
        alerts = []
        if merge.shards[shard].counters.records < records_before:
            alerts.append(_state_lost(shard, self.watermark_ms))
        # When the watermark has just moved, the counters do not depend on which of two level shards was read first.
        has_moved = self.watermark_ms > watermark_before_ms
        if has_moved and all(merge.shards[number].has_whole_counters for number in merge.slowest):
            counters = [each.counters for each in merge.shards]
            alerts += input_alerts.check(counters, self.watermark_ms, self._settings)
        if alerts:
            yield Output(alerts=alerts)
        self._new_rows += len(record)
        if input_alerts.standing().losses != losses_before:
            # Learners must hear of the change at one place among the examples.
            yield from self.flush()
        elif self._new_rows >= _BATCH_ROWS:
            yield from self._release()

    def flush(self) -> Iterator[Output]:
        """Rewards every outcome that is ready, and tells the learners of any progress."""
        yield from self._release()
        alerts: list[Alert] = []
        self._reward.store_writer.advance(self.state.merge.until_ms, rows=0, alerts=alerts)
        if alerts:
            yield Output(alerts=dated_at_closing(alerts, self._settings.window))
        progress = self.progress()
        self.state.reward.forgetting.expire(progress.until_ms)
        if self._is_news(progress):
            self.state.reported = progress
            yield Output(examples=Examples.none(self.state.reward.examples, progress))

    @property
    def watermark_ms(self) -> int:
        until_ms = self.state.merge.until_ms
        return until_ms + self._settings.window if until_ms > NEVER_MS else NEVER_MS

    @property
    def feature_store(self) -> FeatureStore:
        return self.state.reward.features.store

    @property
    def features_until_ms(self) -> int:
        """The feature store has every row that counts from before this time."""
        until_ms = min(self.state.merge.until_ms, self.state.reward.features.until_ms)
        return until_ms + self._lag_ms if until_ms > NEVER_MS else NEVER_MS

    def progress(self) -> Progress:
        merge = self.state.merge
        closed = self.state.reward.closed
        counters = [shard.counters for shard in merge.shards]
        counts = Counts.total([closed.counts, Counts(open_impressions=merge.held), *(each.counts for each in counters)])
        shown_ms = [time_ms for each in counters for time_ms in each.shown_ms or ()]
        return Progress(
            offset=sum(each.offset for each in counters),
            until_ms=merge.until_ms,
            counts=counts,
            listen_s=closed.listen_time(),
            excluded=list(map(copy, self.state.excluded)),
            rebuilt_ms=self.state.rebuilt_ms,
            losses=self.state.input_alerts.standing().losses,
            shown_ms=(min(shown_ms), max(shown_ms)) if shown_ms else None,
        )

    def moments(self) -> FrozenMoments:
        """Returns a copy of the present clusters and moments, for servers to look up."""
        time_ms = self.state.until_ms
        nobody = Clusters.empty(0)
        at_ms = max(time_ms, self.state.reward.overall.last_stream_ms)
        overall = FrozenGrouping.of(nobody, nobody, self.state.reward.overall, at_ms, self._memory)
        groupings = {name: grouping.frozen(at_ms) for name, grouping in self._reward.groupings.items()}
        return FrozenMoments(time_ms, overall, groupings)

    def save(self) -> RewardProcessorState:
        for grouping in self._reward.groupings.values():
            grouping.drop_applied_job_results()
        return self.state

    def starting_state(self, definitions: Definitions) -> RewardProcessorState:
        """Returns a state with the clusters, moments and features, for a namespace whose counts start from nothing."""
        state = self.save()
        reward = RewardState(
            overall=state.reward.overall,
            groupings=state.reward.groupings,
            calibrations=state.reward.calibrations,
            features=state.reward.features.for_new_namespace(),
        )
        return RewardProcessorState(
            definitions=definitions,
            merge=Merge([Shard()]),
            reward=reward,
            profiles=state.profiles,
            history_until_ms=self._last_ms + 1,
        )

    def standing(self) -> Standing:
        reward = self.state.reward
        return Standing.of(
            self.state.input_alerts.standing(),
            {STREAM_ENDS_STALLED: reward.stall.standing, DOMINANT_ACCOUNT: bool(reward.accounts.dominant)},
            reward.look_up_alerts.standing(),
            {STORE_FULL: reward.features.limits.is_standing(reward.features.until_ms)},
        )

    def report(self, also_standing: Sequence[AlertKind] = ()) -> Output:
        """Reports the active alerts, and each grouping's moments and cluster profiles."""
        standing = [*self.standing().active, *also_standing]
        records: list[MonitorRecord] = [HealthRecord(rfc3339(self.watermark_ms), standing)]
        if self.state.merge.until_ms <= NEVER_MS:
            return Output(monitor=records if also_standing else [])
        until_ms = self.state.until_ms
        records += self._profiles.report(None, self.state.reward.overall, until_ms)
        for name, grouping in self._reward.groupings.items():
            if len(grouping.state.items.members):
                records.append(grouping.report(until_ms))
                records += self._profiles.report(name, grouping.state.moments, until_ms)
        return Output(monitor=records)

    def _is_news(self, progress: Progress) -> bool:
        reported = self.state.reported
        if reported is None:
            return True
        # The wall clock moves the watermark many times a second, and learners need it only once a second.
        step_ms = 1000 if self._settings.clock == "wall" else 1
        has_moved = progress.until_ms // step_ms > reported.until_ms // step_ms
        return has_moved or progress.counts != reported.counts or progress.losses != reported.losses

    def _release(self) -> Iterator[Output]:
        """Rewards the outcomes that every shard has passed, but for those of the history and of excluded ranges."""
        outcomes = self.state.merge.pop()
        self._new_rows = 0
        if outcomes is None:
            return
        known = int(np.searchsorted(outcomes.impressions.time_ms, self.state.history_until_ms))
        self.state.reward.closed.counts.duplicates += known
        self._last_ms = int(outcomes.impressions.time_ms[-1])
        outcomes = structs.replace(outcomes, impressions=with_slate_sizes(outcomes.impressions))[known:]
        for excluded in self.state.excluded:
            removed = excluded.holds(outcomes.impressions.time_ms)
            if removed.any():
                excluded.impressions += int(removed.sum())
                outcomes = outcomes[~removed]
        published = int(np.searchsorted(outcomes.impressions.time_ms, self.state.published_until_ms))
        edges = sorted({*range(0, len(outcomes), _BATCH_ROWS), published, len(outcomes)})
        for start, stop in pairwise(edges):
            for output in self._reward.step(outcomes[start:stop], self._settings.clock == "wall"):
                assert output.rewarded
                self._profiles.observe(output.monitor, output.rewarded)
                yield structs.replace(output, rewarded=None) if stop <= published else output


def _state_lost(shard: int, time_ms: int) -> Alert:
    message = (
        f"Shard {shard} of the join has lost its state, and has started again from the oldest events that Kafka keeps."
        " No impression is rewarded twice, but its counts of stream ends, duplicates and dead letters are now too low."
        " Check whether the checkpoint log of match was deleted, or lost records."
    )
    return DATA_LOST.alert(time_ms, message, about=f"shard/{shard}")
