"""The processor of a `learn` agent, which skips repeated examples, evaluates, and only then learns."""

import logging
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np
from msgspec import Struct, field, structs

from longplay.config.definitions import Definitions, changed_explorations, check_definitions
from longplay.config.plan import Plan
from longplay.features.offers import Offers
from longplay.monitor.alert_times import dated_at_closing
from longplay.monitor.history_features import HistoryFeatures
from longplay.monitor.live_features import LiveFeatures
from longplay.monitor.missing_inputs import MissingInputs
from longplay.monitor.reliance import RelianceState
from longplay.monitor.rollout_alerts import HarmfulRollout
from longplay.schemas.alerts import CHALLENGER_REJECTED, DATA_LOST, FEATURES_DIFFER, Alert
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.results import Counts, ListenTime
from longplay.schemas.standing import Standing
from longplay.schemas.summary import SummaryRecord
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.stages.evaluate.stage import EvaluateStage
from longplay.stages.evaluate.state import EvaluateState
from longplay.stages.learn.stage import LearnStage, LearnState
from longplay.stages.processor import Output

log = logging.getLogger(__name__)

_ENOUGH_FOR_VERDICTS = 1000


class LearnProcessorState(Struct):
    """The checkpoint of one learning agent."""

    stored_as: ClassVar[str] = "learn checkpoint"

    definitions: Definitions
    progress: Progress
    examples: int = 0
    """The number of the next example. Those below it are repeats."""
    last_example_ms: int | None = None
    """The time of the last example. No repeat is later."""
    missing: MissingInputs = field(default_factory=MissingInputs)
    evaluate: EvaluateState = field(default_factory=EvaluateState, name="judge")
    learn: LearnState = field(default_factory=LearnState)
    history_features: HistoryFeatures | None = None
    live_features: LiveFeatures = field(default_factory=LiveFeatures)
    reliance: RelianceState = field(default_factory=RelianceState)
    first_example_ms: int | None = NEVER_MS
    """The time before which it has learned from nothing. It is None until the first example."""
    models_topic_id: str | None = None
    """The id of the topic to which a worker has published its snapshots."""

    @property
    def until_ms(self) -> int:
        """The time before which every impression that this state has learned from was shown."""
        return NEVER_MS if self.last_example_ms is None else self.last_example_ms + 1

    @property
    def rebuilt_ms(self) -> int:
        return self.progress.rebuilt_ms

    @classmethod
    def new(cls, definitions: Definitions) -> Self:
        return cls(
            definitions=definitions,
            progress=Progress(offset=-1, until_ms=NEVER_MS, counts=Counts(), listen_s=ListenTime(mean=None, std=None)),
            first_example_ms=None,
        )


class LearnProcessor:
    """Evaluates and trains the policies of one agent. `key` signs pickled models."""

    def __init__(self, plan: Plan, agent: str, key: bytes, state: LearnProcessorState | None = None) -> None:
        definitions = plan.learn_definitions(agent)
        state = state or LearnProcessorState.new(definitions)
        changed = changed_explorations(state.definitions, definitions)
        places = {f"policies.{name}" for name in changed}
        must_be_same = {place: text for place, text in definitions.items() if place not in places}
        check_definitions(state.definitions, must_be_same)
        state.definitions = definitions
        self.state = state
        self._plan = plan
        self._agent = agent
        self._fingerprints = plan.fingerprints()
        self._learn = LearnStage(plan, agent, key, state.learn)
        if changed:
            self._change_explorations(changed)
        state.missing.follow(plan, agent)
        self._policies = {name: self._learn.learner.policies[name] for name in plan.learners[agent]}
        state.reliance.keep_only(list(self._policies))
        self._evaluate = EvaluateStage(plan, agent, self._learn.learner, state.missing, state.evaluate)
        self.set_progress(state.progress)

    def step(self, record: Examples) -> Iterator[Output]:
        for output in self._step(record):
            output.alerts = dated_at_closing(output.alerts, self._plan.settings.join.window)
            yield output

    def _step(self, record: Examples) -> Iterator[Output]:
        state = self.state
        record = self._as_defined_here(record)
        start = max(state.examples - record.first, 0)  # skips what was written again after a crash
        if state.last_example_ms is not None:
            # No repeat is later than the last example, so a later row is new, whatever its number.
            later = int(np.searchsorted(record.time_ms, state.last_example_ms, side="right"))
            if later < min(start, len(record)):
                start = later
                yield Output(alerts=[self._numbers_went_back(record, start)])
        if start < len(record):
            yield from self._take_examples(record, start)
        new = record.progress
        old = state.progress
        if new and (new.until_ms, new.offset) > (old.until_ms, old.offset):
            yield self._take_progress(new)
        if record.restore_point is not None:
            yield Output(restore_point=record.restore_point)

    def _take_examples(self, record: Examples, start: int) -> Iterator[Output]:
        """Evaluates and learns from the rows from `start` on, in parts that end wherever something is due."""
        state = self.state
        state.examples = record.first + len(record)
        state.last_example_ms = int(record.time_ms[-1])
        if state.first_example_ms is None:
            state.first_example_ms = int(record.time_ms[start])
        while start < len(record):
            output = Output()
            next_due_ms = self._advance(int(record.time_ms[start]), output)
            stop = int(np.searchsorted(record.time_ms, next_due_ms))
            examples = record.rows(start, stop)
            start = stop
            offers = Offers(examples)
            output.alerts += self._check_input(examples, offers)
            self._evaluate.observe(examples, offers, output)
            state.reliance.observe(examples, self._policies, self._learn.learner.key)
            self._learn.observe(examples, offers)
            yield output

    def _check_input(self, examples: Examples, offers: Offers) -> list[Alert]:
        """Returns the alerts on examples that lack what the settings need, or whose features have changed."""
        state = self.state
        alerts = state.missing.observe(self._plan, self._agent, examples, offers.set_sizes)
        shown = offers.shown
        if examples.is_later_slot.any():  # these checks take their rows for independent
            first_slots = np.flatnonzero(~examples.is_later_slot)
            if not len(first_slots):
                return alerts
            examples = examples.where(first_slots)
            shown = shown.only(np.zeros_like(first_slots), first_slots)
        if state.history_features:
            alerts += state.history_features.observe(examples, shown)
            if examples.time_ms[-1] >= state.history_features.until_ms:
                state.history_features = None
        if self._agent == "learn":  # every agent reads the same examples
            alerts += state.live_features.observe(examples, shown, self._plan.settings.moments.half_life)
        return alerts

    def _take_progress(self, progress: Progress) -> Output:
        """Moves on to the watermark of `reward`, which advances even while no example comes."""
        output = Output()
        has_skipped = progress.counts.skipped > self.state.progress.counts.skipped
        self.set_progress(progress)
        if has_skipped:
            self._evaluate.rollouts.stalled(progress.until_ms)
            output.skipped_until_ms = progress.until_ms
        self._advance(max(progress.until_ms, self.state.last_example_ms or NEVER_MS), output)
        return output

    def set_progress(self, progress: Progress) -> None:
        self.state.progress = progress
        self._evaluate.doubts.losses = progress.losses
        self._evaluate.rebuilt = rfc3339(progress.rebuilt_ms) if progress.rebuilt_ms else None

    def ramp(self, now_ms: int | None) -> Output:
        """Takes the steps up that are due. `now_ms` is the real time, by which results may be behind."""
        return Output(ramp_steps=self._evaluate.rollouts.ramp(now_ms))

    def harmful_rollouts(self) -> list[HarmfulRollout]:
        return self._evaluate.rollouts.harmful()

    def publish_again(self) -> Output:
        """Returns the snapshots that a server needs, for a topic that has lost them."""
        output = Output()
        self._learn.publish_again(self._plan.learners[self._agent], output)
        return output

    def save(self) -> LearnProcessorState:
        self._learn.learner.save()
        return self.state

    def starting_state(self, until_ms: int, definitions: Definitions, output: Output) -> LearnProcessorState:
        """Returns a state with only the models, tuned weights and users' past, for a namespace from `until_ms`."""
        self._learn.start_serving(until_ms, self._evaluate.goal.tune, output)
        saved = self.save()
        state = LearnProcessorState.new(definitions)
        state.learn = saved.learn
        state.evaluate.tuners = saved.evaluate.tuners
        state.evaluate.user_past = saved.evaluate.user_past
        state.last_example_ms = until_ms - 1
        state.first_example_ms = NEVER_MS
        return state

    def summary(self) -> SummaryRecord:
        summary = self._evaluate.summary(self.state.progress, self.standing().active)
        summary.relies_on = self.state.reliance.report()
        return summary

    def standing(self) -> Standing:
        state = self.state
        differ_from_history = bool(state.history_features and state.history_features.standing)
        return Standing.of(
            state.missing.standing(),
            state.evaluate.check_alerts.standing(),
            {FEATURES_DIFFER: differ_from_history or state.live_features.standing},
            {CHALLENGER_REJECTED: bool(state.evaluate.rejected_challengers)},
        )

    @property
    def users_unchecked(self) -> bool:
        """Whether there are decisions enough for verdicts, and too few users for the checks that compare users."""
        evidence = self.state.evaluate.evidence
        return (
            bool(evidence.policies) and evidence.evaluated >= _ENOUGH_FOR_VERDICTS and evidence.fresh_draws.lacks_users
        )

    def report(self) -> Output:
        """Reports the period that is still open, and the summary."""
        return Output(monitor=[*self._evaluate.open_period(self.state.progress), self.summary()])

    def _change_explorations(self, policies: list[str]) -> None:
        log.warning(
            "The exploration of %s has changed. What was learned is kept, and servers get the change at once. The"
            " estimates and the verdict start again, and so does the step of a rollout.",
            ", ".join(policies),
        )
        self._learn.change_explorations(policies)
        # Servers are ahead of the examples by the time that a snapshot waits.
        served_from_ms = max(self.state.progress.until_ms, self.state.until_ms) + self._plan.schedule.lag_ms
        self.state.evaluate.start_again(self._plan, policies, served_from_ms)

    def _advance(self, time_ms: int, output: Output) -> int:
        """Does what is due by `time_ms`, and returns the next time at which something may be due."""
        period_end_ms = self._evaluate.advance(time_ms, output)
        learning_due_ms = self._learn.advance(time_ms, self._evaluate.goal.tune, output)
        return min([period_end_ms, *learning_due_ms])

    def _as_defined_here(self, record: Examples) -> Examples:
        """Drops the rewards and cells that `reward` computed from another definition of the same name."""
        if record.fingerprints == self._fingerprints:
            return record

        def is_same(place: str) -> bool:
            return place in self._fingerprints and record.fingerprints.get(place) in (None, self._fingerprints[place])

        rewards = {name: column for name, column in record.rewards.items() if is_same(f"rewards.{name}")}
        cells = {
            name: column
            for name, column in record.cells.items()
            if is_same(f"groupings.{name}") and (column < self._plan.groupings[name].method.shape).all()
        }
        return structs.replace(record, rewards=rewards, cells=cells)

    def _numbers_went_back(self, record: Examples, row: int) -> Alert:
        time_ms = int(record.time_ms[row])
        message = (
            f"The numbers of the examples went back from {self.state.examples:,} to {record.first + row:,}, so the"
            f" reward agent has lost state, and its counts and moments with it. {self._agent} keeps its own and goes"
            " on. Check whether reward's checkpoint log or its input were deleted, or lost records."
        )
        return DATA_LOST.alert(time_ms, message, about=self._agent)
