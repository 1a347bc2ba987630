"""A processor runs the stages of one stateful agent. This is its protocol, and what it emits."""

from typing import Protocol

from msgspec import Struct

from longplay.bandit.snapshot import Snapshot
from longplay.rewards.outcomes import Rewarded
from longplay.schemas.alerts import Alert
from longplay.schemas.monitor import MonitorRecord
from longplay.schemas.packed import Examples, ShardOutcomes
from longplay.schemas.results import DeadLetter
from longplay.schemas.rollout import RampStep


class Output(Struct):
    """A part of what one step emits. Its size is bounded, however many impressions the step closes."""

    outcomes: ShardOutcomes | None = None
    rewarded: Rewarded | None = None
    examples: Examples | None = None
    dead_letters: list[DeadLetter] = []
    alerts: list[Alert] = []
    monitor: list[MonitorRecord] = []
    snapshots: list[tuple[Snapshot, int]] = []
    """The new snapshots, each with its index in the ring of its policy's published snapshots."""
    ramp_steps: list[RampStep] = []
    skipped_until_ms: int | None = None
    """A stall has kept impressions from before this time from the learners, so servers should await no snapshot."""
    job_finished: bool = False
    """Whether a regrouping has finished. A second run might end otherwise, so its result is checkpointed first."""
    restore_point: int | None = None
    """The state, as it is at this output, is to be stored as a part of this restore point."""


class Processor(Protocol):
    """A processor also has a `step` for one input record. The same records always give the same outputs and state."""

    def save(self) -> Struct:
        """Returns the state between two steps. It shares memory with the processor: write it before the next step."""

    def report(self) -> Output:
        """Returns records that describe the present state."""
