"""What the agent `reward` runs on the shards' outcomes: their merge, the reward stage, and the monitoring of both."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import pairwise
from typing import ClassVar

import numpy as np
from msgspec import Struct, field, structs

from longplay.config.definitions import Definitions, check_definitions
from longplay.config.plan import Plan
from longplay.groups.clusters import Clusters
from longplay.groups.lookup import FrozenGrouping, FrozenMoments
from longplay.monitor.input_alerts import InputAlerts
from longplay.monitor.profiles import ClusterProfiles, ProfilesState
from longplay.schemas.alerts import DATA_LOST, DOMINANT_ACCOUNT, STREAM_ENDS_STALLED, Alert, AlertKind
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import HealthRecord, MonitorRecord
from longplay.schemas.packed import Examples, Excluded, Progress, ShardOutcomes
from longplay.schemas.results import Counts
from longplay.schemas.standing import Standing
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.stages.processor import Output
from longplay.stages.reward.grouping import JobResults, StartJob
from longplay.stages.reward.merge import Merge, Shard
from longplay.stages.reward.stage import RewardStage, RewardState

_BATCH_ROWS = 8192


class RewardProcessorState(Struct):
    stored_as: ClassVar[str] = "reward checkpoint"

    definitions: Definitions
    merge: Merge
    reward: RewardState = field(default_factory=RewardState)
    reported: Progress | None = None
    input_alerts: InputAlerts = field(default_factory=InputAlerts, name="faults")
    profiles: ProfilesState = field(default_factory=ProfilesState, name="portraits")
    history_until_ms: int = NEVER_MS
    """Where the history that was backfilled ends. An impression from before that counts as a duplicate."""
    excluded: list[Excluded] = []
    rebuilt_ms: int = 0
    """The real time of the last rebuild, or 0."""
    published_until_ms: int = NEVER_MS
    """The rewards before this had gone out when that began, and must not go out again with other values."""

    @property
    def until_ms(self) -> int:
        """It has learned from no impression of this time or later."""
        return max(self.merge.until_ms, self.history_until_ms)


class RewardProcessor:
    def __init__(
        self, plan: Plan, shards: int, start: StartJob, results: JobResults, state: RewardProcessorState | None = None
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
        self._reward = RewardStage(plan, start, results, state.reward)
        self._profiles = ClusterProfiles(plan, state.profiles, state.reward.overall.last_stream_ms)
        self._new_rows = 0
        self._last_ms = NEVER_MS
        self._memory = plan.settings.moments

    def step(self, shard: int, record: ShardOutcomes) -> Iterator[Output]:
        """Small records are gathered into one batch. Call `flush` when no more are at hand."""
        if record.forget:
            yield from self._release()  # so it takes effect at one watermark, however the records were fetched
            self._reward.forget(record.forget)
            return
        merge = self.state.merge
        before_ms = self.watermark_ms
        losses = self.state.input_alerts.losses
        counted = merge.shards[shard].counters.records
        merge.shards[shard].add(record)
        alerts = [_state_lost(shard, self.watermark_ms)] if merge.shards[shard].counters.records < counted else []
        # When the watermark has just moved, the shards' counters are the same in whatever order equals were read.
        if self.watermark_ms > before_ms and all(merge.shards[number].ends_step for number in merge.slowest):
            counters = [each.counters for each in merge.shards]
            alerts += self.state.input_alerts.check(counters, self.watermark_ms, self._settings)
        if alerts:
            yield Output(alerts=alerts)
        self._new_rows += len(record)
        if self.state.input_alerts.losses != losses:  # learners must hear of it at one place among the examples
            yield from self.flush()
        elif self._new_rows >= _BATCH_ROWS:
            yield from self._release()

    def flush(self) -> Iterator[Output]:
        yield from self._release()
        progress = self.progress()
        reported = self.state.reported
        self.state.reward.forgetting.expire(progress.until_ms)
        # The wall clock moves the watermark many times a second, and learners need it only once a second.
        step_ms = 1000 if self._settings.clock == "wall" else 1
        moved = not reported or progress.until_ms // step_ms > reported.until_ms // step_ms
        if moved or (reported and (progress.counts, progress.losses) != (reported.counts, reported.losses)):
            self.state.reported = progress
            yield Output(examples=Examples.none(self.state.reward.examples, progress))

    @property
    def watermark_ms(self) -> int:
        until_ms = self.state.merge.until_ms
        return until_ms + self._settings.window if until_ms > NEVER_MS else NEVER_MS

    def progress(self) -> Progress:
        merge = self.state.merge
        closed = self.state.reward.closed
        counters = [shard.counters for shard in merge.shards]
        counts = Counts.total([closed.counts, Counts(open_impressions=merge.held), *(each.counts for each in counters)])
        return Progress(
            offset=sum(each.offset for each in counters),
            until_ms=merge.until_ms,
            counts=counts,
            listen_s=closed.listen_time(),
            excluded=list(map(copy, self.state.excluded)),
            rebuilt_ms=self.state.rebuilt_ms,
            losses=self.state.input_alerts.losses,
        )

    def moments(self) -> FrozenMoments:
        time_ms = self.state.until_ms
        nobody = Clusters.empty(0)
        at_ms = max(time_ms, self.state.reward.overall.last_stream_ms)
        overall = FrozenGrouping.of(nobody, nobody, self.state.reward.overall, at_ms, self._memory)
        groupings = {name: grouping.frozen(at_ms) for name, grouping in self._reward.groupings.items()}
        return FrozenMoments(time_ms, overall, groupings)

    def save(self) -> RewardProcessorState:
        for grouping in self._reward.groupings.values():
            grouping.forget_job_results()
        return self.state

    def starting_state(self, definitions: Definitions) -> RewardProcessorState:
        """The clusters and moments, for a namespace whose counts start from nothing."""
        state = self.save()
        reward = RewardState(state.reward.overall, state.reward.groupings, calibrations=state.reward.calibrations)
        return RewardProcessorState(
            definitions, Merge([Shard()]), reward, profiles=state.profiles, history_until_ms=self._last_ms + 1
        )

    def standing(self) -> Standing:
        reward = self.state.reward
        return Standing.join(
            self.state.input_alerts.standing(),
            {STREAM_ENDS_STALLED: reward.stall.standing, DOMINANT_ACCOUNT: bool(reward.accounts.dominant)},
        )

    def report(self, also_standing: Sequence[AlertKind] = ()) -> Output:
        """Reports the active alerts, and each grouping's moments and cluster profiles."""
        until_ms = self.state.merge.until_ms
        standing = [*self.standing().active, *also_standing]
        records: list[MonitorRecord] = [HealthRecord(rfc3339(self.watermark_ms), standing)]
        if until_ms <= NEVER_MS:
            return Output(monitor=records if also_standing else [])
        until_ms = self.state.until_ms
        records += self._profiles.report(None, self.state.reward.overall, until_ms)
        for name, grouping in self._reward.groupings.items():
            if len(grouping.state.items.members):
                records += [grouping.report(until_ms), *self._profiles.report(name, grouping.state.moments, until_ms)]
        return Output(monitor=records)

    def _release(self) -> Iterator[Output]:
        outcomes = self.state.merge.pop()
        self._new_rows = 0
        if outcomes is None:
            return
        known = int(np.searchsorted(outcomes.impressions.time_ms, self.state.history_until_ms))
        self.state.reward.closed.counts.duplicates += known
        self._last_ms = int(outcomes.impressions.time_ms[-1])
        outcomes = outcomes[known:]
        for excluded in self.state.excluded:
            if (removed := excluded.holds(outcomes.impressions.time_ms)).any():
                excluded.impressions += int(removed.sum())
                outcomes = outcomes[~removed]
        published = int(np.searchsorted(outcomes.impressions.time_ms, self.state.published_until_ms))
        for start, stop in pairwise(sorted({*range(0, len(outcomes), _BATCH_ROWS), published, len(outcomes)})):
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
