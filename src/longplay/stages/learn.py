"""The learn stage: score each example in shadow with the snapshot of its time, and only then learn from it."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, field

from longplay.bandit.features import FeatureBatch
from longplay.bandit.policy import Policy, PolicyState
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.results import Counts, ListenTime
from longplay.schemas.summary import SummaryRecord
from longplay.schemas.times import NEVER_MS
from longplay.stages.fold import Output
from longplay.stages.judge import Judge
from longplay.stages.judge_state import JudgeState
from longplay.stages.plan import Definitions, Plan, check_definitions


class LearnState(Struct):
    definitions: Definitions
    progress: Progress
    examples: int = 0
    """The number of the next example. Those below it are repeats."""
    policies: dict[str, PolicyState] = {}
    judge: JudgeState = field(default_factory=JudgeState)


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
        self._judge = Judge(plan, agent, self.policies, state.judge)

    def step(self, offset: int, record: Examples) -> Iterator[Output]:
        state = self.state
        start = max(state.examples - record.first, 0)
        state.examples = max(state.examples, record.first + len(record))
        while start < len(record):
            output, time_ms = Output(), int(record.time_ms[start])
            stop = int(np.searchsorted(record.time_ms, self._advance(time_ms, output)))
            examples = record.rows(start, stop)
            batch = FeatureBatch.of(examples.features)
            self._judge.observe(examples, batch)
            self._learn(examples, batch, time_ms)
            start = stop
            yield output
        if record.progress and record.progress.offset > state.progress.offset:
            output, state.progress = Output(), record.progress
            self._advance(record.progress.until_ms, output)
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
        judge_ms = self._judge.advance(time_ms, output)
        return min([judge_ms, *(policy.advance(time_ms, output.snapshots) for policy in self.policies.values())])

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
