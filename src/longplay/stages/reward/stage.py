"""From outcomes to rewards and to the learners' examples."""

from collections.abc import Iterator

import numpy as np
from msgspec import Raw, Struct, field, json

from longplay.config.plan import Plan
from longplay.monitor.alert_times import dated_at_closing
from longplay.rewards.calibration import CalibratedReward, CalibrationTable, relative_time
from longplay.rewards.functions import Listening
from longplay.rewards.moments import UNKNOWN, MomentTable
from longplay.rewards.outcomes import Grouped, Rewarded
from longplay.schemas.columns import Array, Floats, Ints, id_hashes, objects
from longplay.schemas.packed import Examples, Forget, Outcomes
from longplay.shadow.estimates.segments import segment_labels
from longplay.shadow.verdicts.checks.accounts import MAX_REWARDS, Accounts
from longplay.stages.processor import Output
from longplay.stages.reward.closed import ClosedImpressions
from longplay.stages.reward.forgetting import Forgetting
from longplay.stages.reward.grouping import Grouping, GroupingState, JobResults, StartJob
from longplay.stages.reward.stall import StallDetector


class _PassedOn(Struct):
    """The raw features that are meant for the learners."""

    rollout: Raw = Raw()
    named: Raw = Raw()


_read_passed_on = json.Decoder(_PassedOn).decode
_NOBODY = 0
"""The account that the last impressions of forgotten users are put down to."""


class RewardState(Struct):
    overall: MomentTable = field(default_factory=MomentTable.empty)
    groupings: dict[str, GroupingState] = {}
    examples: int = 0
    """How many have been emitted, which is the number of the next."""
    stall: StallDetector = field(default_factory=StallDetector)
    calibrations: dict[str, CalibrationTable] = {}
    """By calibrated reward."""
    closed: ClosedImpressions = field(default_factory=ClosedImpressions)
    forgetting: Forgetting = field(default_factory=Forgetting)
    accounts: Accounts = field(default_factory=lambda: Accounts.empty([]))


class RewardStage:
    def __init__(self, plan: Plan, start_job: StartJob, job_results: JobResults, state: RewardState) -> None:
        self._plan = plan
        self._fingerprints = plan.fingerprints()
        self._state = state
        self.groupings = {
            name: Grouping(name, definition, plan.settings.moments, start_job, job_results, state.groupings.get(name))
            for name, definition in plan.groupings.items()
        }
        for key in [key for key in job_results if key.split("/")[0] not in plan.groupings]:
            del job_results[key]
        state.groupings = {name: grouping.state for name, grouping in self.groupings.items()}
        goal = plan.settings.goal
        measured = [name for name in plan.rewards if name not in plan.calibrated]
        watched = list(dict.fromkeys([*(goal.limits if goal else ()), *measured]))[:MAX_REWARDS]
        state.accounts.follow(sorted(watched))
        stored = state.calibrations
        state.calibrations = {}
        for name, reward in plan.calibrated.items():
            moments = state.groupings[reward.grouping].moments if reward.grouping else state.overall
            state.calibrations[name] = stored.get(name) or CalibrationTable.empty(*moments.cells.shape[:2])
            if reward.grouping:
                self.groupings[reward.grouping].calibrations.append(state.calibrations[name])

    def step(self, outcomes: Outcomes, detect_stalls: bool) -> Iterator[Output]:
        """One output for each span of time in which no grouping changes. In a stall, no examples are emitted."""
        state = self._state
        time_ms = outcomes.impressions.time_ms
        start = 0
        while start < len(time_ms):
            output = Output()
            changes_ms = [grouping.advance(int(time_ms[start]), output) for grouping in self.groupings.values()]
            stop = int(np.searchsorted(time_ms, min(changes_ms))) if changes_ms else len(time_ms)
            part = outcomes[start:stop]
            start = stop
            users = id_hashes(part.impressions.user)[:, 0]
            forgotten = state.forgetting.covers(users, part.impressions.time_ms)
            output.rewarded = self._reward(part, users, forgotten)
            examples = self._examples(output.rewarded, users)
            accounts = np.where(forgotten, _NOBODY, users)
            limited, alerts = state.accounts.observe(
                part.impressions.id, accounts, examples.time_ms, part.listen_s, examples.rewards
            )
            examples.limited = limited if limited.any() else None
            output.alerts = dated_at_closing(output.alerts + alerts, self._plan.settings.join.window)
            if detect_stalls and (skipped := state.stall.observe(part, self._plan.settings.join.window, output)).any():
                examples = examples.where(~skipped)
            output.examples = examples if len(examples) else None
            state.examples += len(examples)
            state.closed.add(part.listen_s, skipped=len(part) - len(examples))
            yield output

    def forget(self, request: Forget) -> None:
        self._state.forgetting.requests.append(request)
        self._state.accounts.forget(request.user_hashes)
        for grouping in self.groupings.values():
            grouping.forget(request.user_hashes)

    def _reward(self, outcomes: Outcomes, users: Ints, forgotten: Array) -> Rewarded:
        shown = outcomes.impressions
        listen_s = outcomes.listen_s
        anyone = np.full(len(shown), UNKNOWN)
        overall = self._state.overall.observe(anyone, anyone, shown.time_ms, listen_s, self._plan.settings.moments)
        items = id_hashes(shown.item)[:, 0]
        groups = {name: each.observe(shown, users, items, listen_s, forgotten) for name, each in self.groupings.items()}
        listening = Listening(listen_s, outcomes.signals)
        everyone = Grouped(anyone, anyone, overall)
        rewards: dict[str, Floats] = {}
        # Calibrated rewards come last, since they need their targets.
        for name, reward in sorted(self._plan.rewards.items(), key=lambda pair: pair[0] in self._plan.calibrated):
            group = groups[reward.grouping] if reward.grouping else everyone
            if isinstance(reward, CalibratedReward):
                known = group.users, group.items, shown.time_ms, relative_time(listen_s, group.moments.mean_s)
                half_life_ms = self._plan.settings.moments.half_life
                rewards[name] = self._state.calibrations[name].observe(*known, rewards[reward.target], half_life_ms)
            else:
                rewards[name] = reward(listening, group.moments)
        return Rewarded(
            outcomes=outcomes,
            rewards={name: rewards[name] for name in self._plan.rewards},
            groups=groups,
            overall=overall,
            item_hashes=items,
        )

    def _examples(self, rewarded: Rewarded, users: Ints) -> Examples:
        shown = rewarded.outcomes.impressions
        listen_s = rewarded.outcomes.listen_s
        cells = {name: np.column_stack([group.users, group.items]) for name, group in rewarded.groups.items()}
        columns = shown.time_ms, shown.propensity, shown.chosen, shown.features, shown.policy, shown.scores, listen_s
        segments = {name: segment_labels(shown.raw_features, name) for name in self._plan.segments}
        found = shown.decision, shown.position, shown.dropped_candidates, rewarded.rewards, cells
        examples = Examples(self._state.examples, *columns, *found, fingerprints=self._fingerprints, segments=segments)
        examples.user_hashes = np.ascontiguousarray(users)
        passed = {text: _read_passed_on(text or b"{}") for text in set(shown.raw_features)}
        if any(each.named for each in passed.values()):
            examples.named = objects([bytes(passed[text].named) for text in shown.raw_features])
        if any(each.rollout for each in passed.values()):
            examples.assignments = objects([bytes(passed[text].rollout) for text in shown.raw_features])
        return examples
