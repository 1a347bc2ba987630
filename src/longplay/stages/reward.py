"""The reward stage: join events into outcomes, look up their groups, and compute every reward."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from longplay.rewards.functions import Listening
from longplay.rewards.moments import UNKNOWN, MomentTable
from longplay.schemas.columns import id_hashes
from longplay.schemas.packed import Events, Examples, Progress
from longplay.stages.fold import Outcomes, Output, Rewarded
from longplay.stages.grouping import Decisions, Grouping, GroupingState, StartJob
from longplay.stages.join import Join, JoinState
from longplay.stages.plan import Definitions, Plan, check_definitions
from longplay.stages.shelf import Shelf


class RewardState(Struct):
    definitions: Definitions
    join: JoinState
    overall: MomentTable
    groupings: dict[str, GroupingState] = {}
    examples: int = 0
    """How many have been emitted, which is the number of the next."""
    reported: Progress | None = None


class RewardStage:
    """The fold over the `events` log."""

    def __init__(
        self, plan: Plan, shelf: Shelf, start_job: StartJob, decisions: Decisions, state: RewardState | None = None
    ) -> None:
        settings, definitions = plan.settings, plan.join_definitions()
        state = state or RewardState(definitions, JoinState.empty(), MomentTable.empty())
        check_definitions(state.definitions, definitions)
        self._plan, self.state = plan, state
        self._join = Join(settings.join.window, shelf, state.join)
        self._groupings = {
            name: Grouping(name, definition, settings.moments, start_job, decisions, state.groupings.get(name))
            for name, definition in plan.groupings.items()
        }
        for key in [key for key in decisions if key.split("/")[0] not in plan.groupings]:
            del decisions[key]
        state.definitions = definitions
        state.groupings = {name: grouping.state for name, grouping in self._groupings.items()}

    def step(self, offset: int, record: Events) -> Iterator[Output]:
        for result in self._join.step(offset, record):
            if isinstance(result, Outcomes):
                yield from self._reward(result)
            elif result.dead_letters or result.alerts:
                yield result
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

    def report(self) -> Output:
        """The groupings as they are now."""
        until_ms = self.progress(0).until_ms
        known = [grouping for grouping in self._groupings.values() if len(grouping.state.users.members)]
        return Output(monitor=[grouping.report(until_ms) for grouping in known])

    def _reward(self, outcomes: Outcomes) -> Iterator[Output]:
        time_ms, start = outcomes.impressions.time_ms, 0
        while start < len(time_ms):
            output = Output()
            changes_ms = [grouping.advance(int(time_ms[start]), output) for grouping in self._groupings.values()]
            stop = int(np.searchsorted(time_ms, min(changes_ms))) if changes_ms else len(time_ms)
            shown = outcomes.impressions[start:stop]
            output.rewarded = self._rewarded(
                Outcomes(shown, outcomes.listen_s[start:stop], outcomes.signals[start:stop])
            )
            output.examples = _examples(self.state.examples, output.rewarded)
            self.state.examples += len(shown)
            start = stop
            yield output

    def _rewarded(self, outcomes: Outcomes) -> Rewarded:
        shown, listen_s = outcomes.impressions, outcomes.listen_s
        anyone = np.full(len(shown), UNKNOWN)
        overall = self.state.overall.observe(anyone, anyone, shown.time_ms, listen_s, self._plan.settings.moments)
        users, items = id_hashes(shown.user)[:, 0], id_hashes(shown.item)[:, 0]
        groups = {name: each.observe(shown, users, items, listen_s) for name, each in self._groupings.items()}
        listening = Listening(listen_s, outcomes.signals)
        rewards = {
            name: reward(listening, groups[reward.grouping].moments if reward.grouping else overall)
            for name, reward in self._plan.rewards.items()
        }
        return Rewarded(outcomes, rewards, groups, overall)


def _examples(first: int, rewarded: Rewarded) -> Examples:
    shown = rewarded.outcomes.impressions
    cells = {name: np.column_stack([group.users, group.items]) for name, group in rewarded.groups.items()}
    columns = shown.time_ms, shown.propensity, shown.chosen, shown.features, shown.policy, shown.scores
    return Examples(first, *columns, rewarded.outcomes.listen_s, rewarded.rewards, cells)
