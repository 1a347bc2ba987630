"""What the agent `join` runs on each record of `events`: the join stage, the reward stage, and their monitoring."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct, field

from longplay.config.definitions import Definitions, check_definitions
from longplay.config.plan import Plan
from longplay.monitor.input_alerts import InputAlerts, new_records
from longplay.monitor.profiles import ClusterProfiles, ProfilesState
from longplay.rewards.outcomes import Outcomes
from longplay.schemas.monitor import HealthRecord, MonitorRecord
from longplay.schemas.packed import Events, Examples, Progress
from longplay.schemas.results import AlertKind
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.stages.join.event_buffer import EventBuffer
from longplay.stages.join.stage import JoinStage, JoinState
from longplay.stages.processor import Output
from longplay.stages.reward.grouping import JobResults, StartJob
from longplay.stages.reward.stage import RewardStage, RewardState

EMBEDDED_TOPIC_ID = "log"


class JoinProcessorState(Struct):
    stored_as: ClassVar[str] = "join checkpoint"

    definitions: Definitions
    join: JoinState = field(default_factory=JoinState)
    reward: RewardState = field(default_factory=RewardState)
    reported: Progress | None = None
    input_alerts: InputAlerts = field(default_factory=InputAlerts, name="faults")
    profiles: ProfilesState = field(default_factory=ProfilesState, name="portraits")


class JoinProcessor:
    def __init__(
        self, plan: Plan, buffer: EventBuffer, start: StartJob, results: JobResults, state: JoinProcessorState | None
    ) -> None:
        definitions = plan.join_definitions()
        state = state or JoinProcessorState(definitions)
        check_definitions(state.definitions, definitions)
        state.definitions, self.state, self._settings = definitions, state, plan.settings.join
        self._join = JoinStage(self._settings.window, buffer, state.join)
        self._reward = RewardStage(plan, start, results, state.reward)
        self._profiles = ClusterProfiles(plan, state.profiles, state.reward.overall.last_stream_ms)

    def step(self, offset: int, record: Events) -> Iterator[Output]:
        state, counts = self.state, self.state.join.counters.counts
        # A file is read on the replay clock whatever the settings say, and has no feed that could stall.
        live = self._settings.clock == "wall" and record.source.topic_id != EMBEDDED_TOPIC_ID
        state.input_alerts.records += new_records(record, state.join.watermarks.next_offset(record))
        for result in self._join.step(offset, record):
            if isinstance(result, Outcomes):
                for output in self._reward.step(result, detect_stalls=live):
                    assert output.rewarded
                    counts.skipped += len(output.rewarded.outcomes.listen_s) - len(output.examples or ())
                    self._profiles.observe(output.monitor, output.rewarded)
                    yield output
            elif result.dead_letters or result.alerts:
                yield result
        if alerts := state.input_alerts.check(counts, self.watermark_ms, self._settings):
            yield Output(alerts=alerts)
        progress, reported = self.progress(offset), state.reported
        # The watermark moves many times a second, and learners need it only once a second.
        if not reported or progress.counts != reported.counts or progress.until_ms // 1000 > reported.until_ms // 1000:
            state.reported = progress
            yield Output(examples=Examples.none(state.reward.examples, progress))

    @property
    def watermark_ms(self) -> int:
        return self.state.join.watermarks.least_ms

    def progress(self, offset: int) -> Progress:
        return self.state.join.counters.progress(offset, self.watermark_ms - self._settings.window)

    def save(self) -> JoinProcessorState:
        for grouping in self._reward.groupings.values():
            grouping.forget_job_results()
        return self.state

    def standing(self) -> dict[AlertKind, bool]:
        state = self.state
        return {
            "late_events": state.input_alerts.late.standing,
            "played_past_window": state.join.counters.alerting,
            "unmatched_stream_ends": state.input_alerts.unmatched.standing,
            "dead_letters": state.input_alerts.rejected.standing,
            "stream_ends_stalled": state.reward.stall.standing,
        }

    def report(self) -> Output:
        """Reports the active alerts, and each grouping's moments and cluster profiles."""
        if self.watermark_ms == NEVER_MS:
            return Output()
        until_ms, standing = self.progress(0).until_ms, [kind for kind, stands in self.standing().items() if stands]
        records: list[MonitorRecord] = [HealthRecord(rfc3339(self.watermark_ms), standing)]
        records += self._profiles.report(None, self.state.reward.overall, until_ms)
        for name, grouping in self._reward.groupings.items():
            if len(grouping.state.users.members):
                records += [grouping.report(until_ms), *self._profiles.report(name, grouping.state.moments, until_ms)]
        return Output(monitor=records)
