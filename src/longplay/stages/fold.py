"""What the join and the learners have in common, so that one runner can make either durable."""

from collections.abc import Iterator
from typing import Protocol, TypeVar

from msgspec import Struct

from longplay.bandit.snapshot import Snapshot
from longplay.rewards.moments import Moments
from longplay.schemas.columns import Floats, Ints, Objects
from longplay.schemas.monitor import MonitorRecord
from longplay.schemas.packed import Examples, Impressions
from longplay.schemas.results import Alert, DeadLetter


class Outcomes(Struct):
    """Closed impressions, by (time, id), and what followed each."""

    impressions: Impressions
    listen_s: Floats
    signals: Objects

    def __getitem__(self, rows: slice) -> "Outcomes":
        return Outcomes(self.impressions[rows], self.listen_s[rows], self.signals[rows])


class Grouped(Struct):
    """Each impression's co-cluster, and the moments that it had then."""

    users: Ints
    items: Ints
    moments: Moments


class Rewarded(Struct):
    outcomes: Outcomes
    rewards: dict[str, Floats]
    groups: dict[str, Grouped]
    overall: Moments


class Output(Struct):
    """Part of what one step emits. Its size is bounded, however much the step closes."""

    rewarded: Rewarded | None = None
    examples: Examples | None = None
    dead_letters: list[DeadLetter] = []
    alerts: list[Alert] = []
    monitor: list[MonitorRecord] = []
    snapshots: list[tuple[Snapshot, int]] = []
    """Each with its slot in the ring of its policy's published snapshots."""
    decided: bool = False
    """A job has ended, which might end otherwise a second time. Journal the fold's decisions before this goes out."""


Input_contra = TypeVar("Input_contra", contravariant=True)


class Fold(Protocol[Input_contra]):
    def step(self, offset: int, record: Input_contra) -> Iterator[Output]:
        """The same records always give the same outputs and the same state."""

    def save(self) -> Struct:
        """The state between two steps. It shares memory with the fold, so write it before the next."""

    def report(self) -> Output:
        """Records for the monitor that describe the state as it is."""
