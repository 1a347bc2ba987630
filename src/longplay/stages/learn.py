"""The learn stage: score each example in shadow with the snapshot of its time, and only then learn from it."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, field, structs

from longplay.bandit.features import FeatureBatch
from longplay.bandit.policy import Policy, PolicyState
from longplay.bandit.snapshot import Snapshot
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.results import Alert, Counts, ListenTime
from longplay.schemas.summary import SummaryRecord
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.stages.fold import Output
from longplay.stages.judge import Judge
from longplay.stages.judge_state import JudgeState
from longplay.stages.missing import MissingInputs
from longplay.stages.plan import Definitions, Plan, check_definitions


class LearnState(Struct):
    definitions: Definitions
    progress: Progress
    examples: int = 0
    """The number of the next example. Those below it are repeats."""
    policies: dict[str, PolicyState] = {}
    judge: JudgeState = field(default_factory=JudgeState)
    last_example_ms: int | None = None
    """The time of the last example. No repeat is later."""
    rings: dict[str, list[int]] = {}
    """By policy, the slots of its published snapshots, in the order in which they will be written again."""
    missing: MissingInputs = field(default_factory=MissingInputs)


class LearnStage:
    """The fold over the `examples` log, for the policies of one agent. `key` signs pickled models."""

    def __init__(self, plan: Plan, agent: str, key: bytes, state: LearnState | None = None) -> None:
        definitions = plan.learn_definitions(agent)
        state = state or LearnState(definitions, Progress(-1, NEVER_MS, Counts(), ListenTime(None, None)))
        check_definitions(state.definitions, definitions)
        state.definitions, self.state = definitions, state
        self.policies = {
            name: Policy(name, plan.policies[name], plan.schedule, key, state.policies.get(name))
            for name in plan.learners[agent]
        }
        self._plan, self._agent, self._fingerprints = plan, agent, plan.fingerprints()
        state.rings = {name: ring for name, ring in state.rings.items() if name in self.policies}
        state.missing.follow(plan, agent)
        self._judge = Judge(plan, agent, self.policies, state.missing, state.judge)

    def step(self, offset: int, record: Examples) -> Iterator[Output]:
        state, record = self.state, self._as_defined_here(record)
        start = max(state.examples - record.first, 0)
        if state.last_example_ms is not None:
            later = int(np.searchsorted(record.time_ms, state.last_example_ms, side="right"))
            if later < min(start, len(record)):
                start = later
                yield Output(alerts=[self._numbers_went_back(record, start)])
        if start < len(record):
            state.examples, state.last_example_ms = record.first + len(record), int(record.time_ms[-1])
        while start < len(record):
            output, time_ms = Output(), int(record.time_ms[start])
            stop = int(np.searchsorted(record.time_ms, self._advance(time_ms, output)))
            examples = record.rows(start, stop)
            batch = FeatureBatch.of(examples.features)
            output.alerts += state.missing.observe(self._plan, self._agent, examples, np.diff(batch.first))
            self._judge.observe(examples, batch)
            self._learn(examples, batch, time_ms)
            start = stop
            yield output
        new, old = record.progress, state.progress
        if new and (new.until_ms, new.offset) > (old.until_ms, old.offset):
            output, state.progress = Output(), new
            self._advance(max(new.until_ms, state.last_example_ms or NEVER_MS), output)
            yield output

    def save(self) -> LearnState:
        self.state.policies = {name: policy.save() for name, policy in self.policies.items()}
        return self.state

    def summary(self) -> SummaryRecord:
        return self._judge.summary(self.state.progress)

    def report(self) -> Output:
        return Output(monitor=self._judge.report(self.state.progress))

    def _advance(self, time_ms: int, output: Output) -> int:
        """Do what is due by `time_ms`. Returns the next time at which something may be."""
        cut: list[Snapshot] = []
        due_ms = [
            self._judge.advance(time_ms, output),
            *(each.advance(time_ms, cut) for each in self.policies.values()),
        ]
        output.snapshots += [(snapshot, self._next_slot(snapshot)) for snapshot in cut]
        return min(due_ms)

    def _next_slot(self, snapshot: Snapshot) -> int:
        """That of the oldest snapshot. A ring never shrinks, since any of its slots may hold one that still waits."""
        size = self._plan.ring(snapshot.policy)
        ring = self.state.rings.get(snapshot.policy) or [(snapshot.number + n) % size for n in range(size)]
        slot, *others = *range(len(ring), size), *ring
        self.state.rings[snapshot.policy] = [*others, slot]
        return slot

    def _as_defined_here(self, record: Examples) -> Examples:
        """Without the rewards and cells that the join computed from another definition of the same name."""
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
            f"The numbers of the examples went back from {self.state.examples:,} to {record.first + row:,}, so the join"
            f" has lost state, and its counts and moments with it. {self._agent} keeps its own and goes on. Check"
            " whether the join's journal or events were deleted, or lost records."
        )
        return Alert(f"data_lost/{self._agent}/{time_ms}", rfc3339(time_ms), "data_lost", "critical", message)

    def _learn(self, examples: Examples, batch: FeatureBatch, time_ms: int) -> None:
        shown, streamed = batch.only(examples.chosen), examples.listen_s > 0
        weights = 1 / np.where(examples.propensity > 0, examples.propensity * np.diff(batch.first), 1)
        for policy in self.policies.values():
            rewards = examples.rewards.get(policy.definition.reward or "")
            if rewards is None:
                continue
            if policy.definition.learn_from == "impressions":
                policy.learn(shown, rewards, time_ms, weights)
            elif streamed.any():
                streams = FeatureBatch.of(examples.features[streamed]).only(examples.chosen[streamed])
                policy.learn(streams, rewards[streamed], time_ms, weights[streamed])
