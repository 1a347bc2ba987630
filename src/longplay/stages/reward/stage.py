"""The reward stage turns outcomes into rewards, and into examples for the learners."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, field, structs

from longplay.config.plan import Plan
from longplay.features.hashing import ShownItems
from longplay.monitor.alert_times import dated_at_closing
from longplay.monitor.store_alerts import LookUpAlerts
from longplay.rewards.calibration import CalibratedReward, CalibrationTable, relative_time
from longplay.rewards.exposure import ShownReward
from longplay.rewards.functions import Listening
from longplay.rewards.moments import UNKNOWN, MomentTable
from longplay.rewards.outcomes import Grouped, Rewarded
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.impressions import Impressions
from longplay.schemas.packed import Examples, Forget, Outcomes
from longplay.shadow.estimates.segments import segment_labels
from longplay.shadow.verdicts.checks.accounts import MAX_REWARDS, Accounts
from longplay.stages.processor import Output
from longplay.stages.reward.closed import ClosedImpressions
from longplay.stages.reward.forgetting import Forgetting
from longplay.stages.reward.grouping import Grouping, GroupingState, JobResults, StartJob
from longplay.stages.reward.look_ups import catalogue_values, with_features
from longplay.stages.reward.stall import StallDetector
from longplay.stages.reward.store_writer import StoreWriter, StoreWriterState

_NOBODY = 0
"""The account that the last impressions of forgotten users are put down to."""


class RewardState(Struct):
    overall: MomentTable = field(default_factory=MomentTable.empty)
    groupings: dict[str, GroupingState] = {}
    examples: int = 0
    """How many examples have been emitted, which is the number of the next."""
    stall: StallDetector = field(default_factory=StallDetector)
    calibrations: dict[str, CalibrationTable] = {}
    """The table of each calibrated reward."""
    closed: ClosedImpressions = field(default_factory=ClosedImpressions)
    forgetting: Forgetting = field(default_factory=Forgetting)
    accounts: Accounts = field(default_factory=lambda: Accounts.empty([]))
    features: StoreWriterState = field(default_factory=StoreWriterState)
    look_up_alerts: LookUpAlerts = field(default_factory=LookUpAlerts)


class RewardStage:
    def __init__(
        self, plan: Plan, start_job: StartJob, job_results: JobResults, state: RewardState, feature_names: bool = False
    ) -> None:
        """With `feature_names`, the rewarded impressions have the names of the catalogue's features."""
        self._plan = plan
        self._feature_names = feature_names
        self.store_writer = StoreWriter(plan, state.features, state.forgetting)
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
        # An account is judged by what it does, and not by what it is shown.
        earned = [name for name, each in plan.rewards.items() if not isinstance(each, CalibratedReward | ShownReward)]
        in_goal = [name for name in goal.limits if name in earned] if goal else []
        watched = list(dict.fromkeys([*in_goal, *earned]))[:MAX_REWARDS]
        state.accounts.follow(sorted(watched))
        stored = state.calibrations
        state.calibrations = {}
        for name, reward in plan.calibrated.items():
            moments = state.groupings[reward.grouping].moments if reward.grouping else state.overall
            state.calibrations[name] = stored.get(name) or CalibrationTable.empty(*moments.cells.shape[:2])
            if reward.grouping:
                self.groupings[reward.grouping].calibrations.append(state.calibrations[name])

    def step(self, outcomes: Outcomes, detect_stalls: bool) -> Iterator[Output]:
        """Yields one output for each span of time in which no grouping changes, and no limit is due to be checked."""
        sets, _ = outcomes.impressions.candidate_sets.in_order()
        shown = structs.replace(outcomes.impressions, candidate_sets=sets)
        outcomes = structs.replace(outcomes, impressions=shown)
        time_ms = shown.time_ms
        shown_items = ShownItems.of(sets, shown.chosen)
        items = shown_items.keys
        candidates = shown_items.candidates
        start = 0
        while start < len(time_ms):
            output = Output()
            first_ms = int(time_ms[start])
            changes_ms = [grouping.advance(first_ms, output) for grouping in self.groupings.values()]
            changes_ms.append(self.store_writer.advance(first_ms, len(time_ms) - start, output.alerts))
            stop = int(np.searchsorted(time_ms, min(changes_ms)))
            self.store_writer.add_changes_for(int(time_ms[stop - 1]))
            stop = min(stop, start + self.store_writer.rows_that_fit(candidates[start:stop]))
            span = outcomes if stop - start == len(time_ms) else outcomes[start:stop]
            self._observe(span, items[start:stop], candidates[start:stop], detect_stalls, output)
            yield output
            start = stop

    def _observe(self, outcomes: Outcomes, items: Ints, candidates: Ints, detect_stalls: bool, output: Output) -> None:
        """Puts the rewards and the examples of these outcomes in `output`. In a stall there are no examples.

        `items` are the keys of the shown items, and `candidates` says how many each impression has.
        """
        state = self._state
        shown = outcomes.impressions
        window_ms = self._plan.settings.join.window
        forgotten = state.forgetting.covers(shown.user_hash, shown.time_ms)
        if shown.feature_values:
            shown = structs.replace(shown, feature_values=catalogue_values(state.features.store, shown, items))
            outcomes = structs.replace(outcomes, impressions=shown)
        groups = {name: each.observe(shown, outcomes.listen_s, forgotten) for name, each in self.groupings.items()}
        # These plays come first, since a span can be longer than the time that a play takes to count.
        clusters = next(iter(groups.values()), None)
        kept_s = np.where(forgotten, 0, outcomes.listen_s)
        self.store_writer.add_plays(shown.time_ms, shown.user_hash, items, kept_s, clusters)
        filled = self._look_up(shown, items, candidates, output)
        output.rewarded = self._reward(structs.replace(outcomes, impressions=filled), groups)
        examples = self._examples(output.rewarded)
        accounts = np.where(forgotten, _NOBODY, shown.user_hash)
        limited, alerts = state.accounts.observe(shown.id, accounts, shown.time_ms, outcomes.listen_s, examples.rewards)
        examples.limited = limited if limited.any() else None
        output.alerts = dated_at_closing(output.alerts + alerts, window_ms)
        if detect_stalls:
            skipped = state.stall.observe(outcomes, window_ms, output)
            examples = examples.where(~skipped) if skipped.any() else examples
        output.examples = examples if len(examples) else None
        state.examples += len(examples)
        state.closed.add(outcomes, skipped=len(outcomes) - len(examples))

    def _look_up(self, shown: Impressions, items: Ints, candidates: Ints, output: Output) -> Impressions:
        """Returns the impressions with the catalogue's features, and their history."""
        features = self._state.features
        found = with_features(features.store, shown, items, self._feature_names)
        time_ms = found.impressions.time_ms
        looked_for = np.where((time_ms >= features.first_item_ms) & ~found.is_too_large, candidates, 0)
        counts = self._state.closed.counts
        counts.looked_up += int(looked_for.sum())
        counts.unknown_items += int(np.minimum(found.unknown, looked_for).sum())
        output.alerts += features.limits.check_vectors(time_ms, len(features.store.vectors))
        output.alerts += self._state.look_up_alerts.observe(
            time_ms, looked_for, found.unknown, found.is_too_large, features.categories_from_ms()
        )
        return found.impressions

    def forget(self, request: Forget) -> None:
        self.store_writer.forget(request.user_hashes)
        self._state.forgetting.requests.append(request)
        self._state.accounts.forget(request.user_hashes)
        for grouping in self.groupings.values():
            grouping.forget(request.user_hashes)

    def _reward(self, outcomes: Outcomes, groups: dict[str, Grouped]) -> Rewarded:
        shown = outcomes.impressions
        listen_s = outcomes.listen_s
        settings = self._plan.settings.moments
        anyone = np.full(len(shown), UNKNOWN)
        overall = self._state.overall.observe(anyone, anyone, shown.time_ms, listen_s, settings)
        listening = Listening(listen_s, outcomes.signals)
        everyone = Grouped(users=anyone, items=anyone, moments=overall)
        rewards: dict[str, Floats] = {}
        # Calibrated rewards come last, since they need their targets.
        for name in sorted(self._plan.rewards, key=lambda name: name in self._plan.calibrated):
            reward = self._plan.rewards[name]
            group = groups[reward.grouping] if reward.grouping else everyone
            if isinstance(reward, CalibratedReward):
                relative = relative_time(listen_s, group.moments.mean_s)
                target = _where_seen(outcomes, rewards[reward.target], otherwise=np.nan)
                earned = self._state.calibrations[name].observe(
                    group.users, group.items, shown.time_ms, relative, target, settings.half_life
                )
            elif isinstance(reward, ShownReward):
                items = ShownItems.of(shown.candidate_sets, shown.chosen)
                earned = items.have(reward.feature, reward.values).astype(float)
            else:
                earned = reward(listening, group.moments)
            rewards[name] = _where_seen(outcomes, earned, otherwise=0.0)
        return Rewarded(
            outcomes=outcomes,
            rewards={name: rewards[name] for name in self._plan.rewards},
            groups=groups,
            overall=overall,
        )

    def _examples(self, rewarded: Rewarded) -> Examples:
        shown = rewarded.outcomes.impressions
        return Examples(
            first=self._state.examples,
            time_ms=shown.time_ms,
            propensity=shown.propensity,
            candidate_sets=shown.candidate_sets,
            chosen=shown.chosen,
            policy=shown.policy,
            listen_s=rewarded.outcomes.listen_s,
            decision=shown.decision,
            position=shown.position,
            dropped_candidates=shown.dropped_candidates,
            rewards=rewarded.rewards,
            cells={name: np.column_stack([group.users, group.items]) for name, group in rewarded.groups.items()},
            fingerprints=self._fingerprints,
            segments={name: segment_labels(shown.feature_values, name, len(shown)) for name in self._plan.segments},
            assignments=shown.assignment if shown.assignment.values else None,
            user_hashes=shown.user_hash,
            named=shown.named if any(shown.named) else None,
            cards=shown.cards,
            slots=shown.slots,
            is_unseen=rewarded.outcomes.is_unseen,
            sent_names=shown.sent_names,
            mixtures=shown.mixtures,
        )


def _where_seen(outcomes: Outcomes, values: Floats, otherwise: float) -> Floats:
    return values if outcomes.is_unseen is None else np.where(outcomes.is_unseen, otherwise, values)
