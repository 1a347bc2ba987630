"""The processor of the agent `match`, which runs the join stage on each record of its shard of `events`."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct, field

from longplay.config.definitions import Definitions, check_definitions
from longplay.config.plan import Plan
from longplay.rewards.functions import SignalReward
from longplay.schemas.catalogue import NumberedChanges
from longplay.schemas.packed import Events, Outcomes, ShardOutcomes
from longplay.schemas.results import Counts
from longplay.stages.join.event_buffer import EventBuffer
from longplay.stages.join.stage import JoinStage, JoinState
from longplay.stages.processor import Output


class MatchProcessorState(Struct):
    """The checkpoint of one shard of `match`."""

    stored_as: ClassVar[str] = "match checkpoint"

    definitions: Definitions
    join: JoinState = field(default_factory=JoinState)


class MatchProcessor:
    """Turns one shard's events into outcomes. Each record of them says up to what time the shard is complete."""

    def __init__(self, plan: Plan, buffer: EventBuffer, state: MatchProcessorState | None = None) -> None:
        definitions = {"join": plan.reward_definitions()["join"]}
        self.state = state or MatchProcessorState(definitions)
        self._settings = plan.settings.join
        check_definitions(self.state.definitions, definitions)
        signals = {reward.signal for reward in plan.rewards.values() if isinstance(reward, SignalReward)}
        self._join = JoinStage(self._settings.window, signals, buffer, self.state.join)
        self._reported: tuple[Counts, int] | None = None

    def step(self, offset: int, record: Events) -> Iterator[Output]:
        counters = self.state.join.counters
        closed = False
        for result in self._join.step(offset, record):
            if isinstance(result, Outcomes):
                closed = True
                last_ms = int(result.impressions.time_ms[-1])
                yield Output(outcomes=ShardOutcomes(result, last_ms, counters.copy()))
            elif isinstance(result, NumberedChanges):
                yield Output(outcomes=ShardOutcomes.changing(result))
            elif result.dead_letters or result.alerts:
                yield result
        if closed or self._settings.clock == "replay":
            yield self._progress()
        else:
            yield self.report()

    @property
    def watermark_ms(self) -> int:
        return self.state.join.watermarks.least_ms

    def save(self) -> MatchProcessorState:
        return self.state

    def report(self) -> Output:
        """Reports the shard's progress if that is new, so that a shard whose watermark stands still writes nothing."""
        same = self._reported == (self.state.join.counters.counts, self.watermark_ms)
        return Output() if same else self._progress()

    def _progress(self) -> Output:
        counters = self.state.join.counters.copy()
        self._reported = counters.counts, self.watermark_ms
        until_ms = self.watermark_ms - self._settings.window
        return Output(outcomes=ShardOutcomes(Outcomes.none(), until_ms, counters))
