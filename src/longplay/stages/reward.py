"""The reward stage: join events into outcomes, look up their groups, and compute every reward."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, field

from longplay.rewards.functions import Listening
from longplay.rewards.moments import UNKNOWN, MomentTable
from longplay.schemas.columns import id_hashes
from longplay.schemas.monitor import HealthRecord, MonitorRecord
from longplay.schemas.packed import Events, Examples, Progress
from longplay.schemas.results import AlertKind
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.stages.faults import Faults, new_records
from longplay.stages.fold import Outcomes, Output, Rewarded
from longplay.stages.grouping import Grouping, GroupingState, JobResults, StartJob
from longplay.stages.join import Join, JoinState
from longplay.stages.plan import Definitions, Plan, check_definitions
from longplay.stages.portraits import Portraits, PortraitsState
from longplay.stages.shelf import Shelf
from longplay.stages.stall import Stall

_EMBEDDED_TOPIC_ID = "log"


class RewardState(Struct):
    definitions: Definitions
    join: JoinState
    overall: MomentTable
    groupings: dict[str, GroupingState] = {}
    examples: int = 0
    """How many have been emitted, which is the number of the next."""
    reported: Progress | None = None
    faults: Faults = field(default_factory=Faults)
    stall: Stall = field(default_factory=Stall)
    portraits: PortraitsState = field(default_factory=PortraitsState)


class RewardStage:
    """The fold over the `events` log."""

    def __init__(
        self, plan: Plan, shelf: Shelf, start_job: StartJob, decisions: JobResults, state: RewardState | None = None
    ) -> None:
        settings, definitions = plan.settings, plan.join_definitions()
        state = state or RewardState(definitions, JoinState.empty(), MomentTable.empty())
        check_definitions(state.definitions, definitions)
        self._plan, self._fingerprints, self.state = plan, plan.fingerprints(), state
        self._join = Join(settings.join.window, shelf, state.join)
        self._groupings = {
            name: Grouping(name, definition, settings.moments, start_job, decisions, state.groupings.get(name))
            for name, definition in plan.groupings.items()
        }
        for key in [key for key in decisions if key.split("/")[0] not in plan.groupings]:
            del decisions[key]
        state.definitions = definitions
        state.groupings = {name: grouping.state for name, grouping in self._groupings.items()}
        self._portraits = Portraits(plan, state.portraits, state.overall.last_stream_ms)

    def step(self, offset: int, record: Events) -> Iterator[Output]:
        state, settings = self.state, self._plan.settings.join
        # A file is read on the replay clock whatever the settings say, and has no feed that could stall.
        live = settings.clock == "wall" and record.source.topic_id != _EMBEDDED_TOPIC_ID
        state.faults.records += new_records(record, state.join.sources.next_offset(record))
        for result in self._join.step(offset, record):
            if isinstance(result, Outcomes):
                yield from self._reward(result, live)
            elif result.dead_letters or result.alerts:
                yield result
        if alerts := state.faults.check(state.join.tally.counts, state.join.sources.clock_ms, settings):
            yield Output(alerts=alerts)
        progress, reported = self.progress(offset), self.state.reported
        # The clock moves many times a second, and learners need it no finer than that.
        if not reported or progress.counts != reported.counts or progress.until_ms // 1000 > reported.until_ms // 1000:
            self.state.reported = progress
            yield Output(examples=Examples.none(self.state.examples, progress))

    def progress(self, offset: int) -> Progress:
        join = self.state.join
        return join.tally.progress(offset, join.sources.clock_ms - self._plan.settings.join.window)

    def save(self) -> RewardState:
        for grouping in self._groupings.values():
            grouping.forget_decisions()
        return self.state

    def standing(self) -> dict[AlertKind, bool]:
        """For each alert that lasts, whether its cause is there now."""
        state = self.state
        return {
            "late_events": state.faults.late.standing,
            "played_past_window": state.join.tally.alerting,
            "unmatched_stream_ends": state.faults.unmatched.standing,
            "dead_letters": state.faults.rejected.standing,
            "stream_ends_stalled": state.stall.standing,
        }

    def report(self) -> Output:
        """The groupings, the listening and the health as they are now."""
        clock_ms = self.state.join.sources.clock_ms
        if clock_ms == NEVER_MS:
            return Output()
        until_ms, standing = self.progress(0).until_ms, [kind for kind, stands in self.standing().items() if stands]
        records: list[MonitorRecord] = [HealthRecord(rfc3339(clock_ms), standing)]
        records += self._portraits.report(None, self.state.overall, until_ms)
        for name, grouping in self._groupings.items():
            if len(grouping.state.users.members):
                records.append(grouping.report(until_ms))
                records += self._portraits.report(name, grouping.state.moments, until_ms)
        return Output(monitor=records)

    def _reward(self, outcomes: Outcomes, live: bool) -> Iterator[Output]:
        time_ms, start = outcomes.impressions.time_ms, 0
        while start < len(time_ms):
            output = Output()
            changes_ms = [grouping.advance(int(time_ms[start]), output) for grouping in self._groupings.values()]
            stop = int(np.searchsorted(time_ms, min(changes_ms))) if changes_ms else len(time_ms)
            self._portraits.regroup(output.monitor, int(time_ms[start]))
            part = outcomes[start:stop]
            output.rewarded = self._rewarded(part)
            examples = _examples(self.state.examples, output.rewarded, self._fingerprints)
            if live and (skipped := self.state.stall.observe(part, self._plan.settings.join.window, output)).any():
                self.state.join.tally.counts.skipped += int(skipped.sum())
                examples = examples.where(~skipped)
            output.examples = examples if len(examples) else None
            self.state.examples += len(examples)
            start = stop
            yield output

    def _rewarded(self, outcomes: Outcomes) -> Rewarded:
        shown, listen_s = outcomes.impressions, outcomes.listen_s
        anyone = np.full(len(shown), UNKNOWN)
        overall = self.state.overall.observe(anyone, anyone, shown.time_ms, listen_s, self._plan.settings.moments)
        users, items = id_hashes(shown.user)[:, 0], id_hashes(shown.item)[:, 0]
        groups = {name: each.observe(shown, users, items, listen_s) for name, each in self._groupings.items()}
        self._portraits.observe(outcomes, items, groups)
        listening = Listening(listen_s, outcomes.signals)
        rewards = {
            name: reward(listening, groups[reward.grouping].moments if reward.grouping else overall)
            for name, reward in self._plan.rewards.items()
        }
        return Rewarded(outcomes, rewards, groups, overall)


def _examples(first: int, rewarded: Rewarded, fingerprints: dict[str, int]) -> Examples:
    shown = rewarded.outcomes.impressions
    cells = {name: np.column_stack([group.users, group.items]) for name, group in rewarded.groups.items()}
    columns = shown.time_ms, shown.propensity, shown.chosen, shown.features, shown.policy, shown.scores
    return Examples(first, *columns, rewarded.outcomes.listen_s, rewarded.rewards, cells, None, fingerprints)
