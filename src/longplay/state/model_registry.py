"""The `models` topic holds snapshots, promotions, ramps' steps, a stall's progress and the agents' settings.

The topic is compacted, and its keys form rings: each policy's snapshots take turns on a fixed set of
keys, and so do the copies that promotions pin. So it is bounded, and the newest
snapshot stays however long a policy is idle. Each step has a key of its own, so that a worker that
replays cannot replace a later one. A command deletes the steps of the rollouts before its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_128_hexdigest

from longplay.bandit.snapshot import Snapshot
from longplay.config.agent_settings import AgentSettings
from longplay.schemas.errors import FormatError
from longplay.schemas.packing import decode, encode, format_of, pack, unpack
from longplay.schemas.rollout import RampStep
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.state.chunks import CHUNK_BYTES
from longplay.state.promotions import (
    MAX_PROMOTIONS,
    Promotion,
    RolloutInForce,
    Served,
    in_force,
    served_outside_rollout,
)
from longplay.state.storage import Pair

_PROMOTIONS = b"promotions"
_SKIPPED = b"skipped"
_SNAPSHOT = b"snapshot/"
_PIN = b"pin/"
_STEP = b"step/"
_SETTINGS = b"settings/"


class Label(NamedTuple):
    policy: str
    cut_ms: int
    effective_ms: int
    digest: str
    pieces: int


class _Piece(Struct):
    label: Label
    data: memoryview


class Entry(NamedTuple):
    """A snapshot as it is stored."""

    label: Label
    pieces: dict[bytes, bytes]

    @property
    def id(self) -> str:
        return rfc3339(self.label.cut_ms)

    def load(self) -> Snapshot:
        place = f"Snapshot {self.id} of {self.label.policy}"
        data = b"".join(unpack(self.pieces[b"%d" % n], _Piece, place).data for n in range(self.label.pieces))
        try:
            return decode(data, Snapshot, format_of(self.pieces[b"0"]))
        except (ValueError, TypeError) as error:
            raise FormatError(f"{place} cannot be read ({error}). Upgrade longplay to the workers' version.") from None


def snapshot_records(snapshot: Snapshot, ring_index: int) -> Iterator[Pair]:
    data = memoryview(encode(snapshot))
    starts = range(0, len(data), CHUNK_BYTES)
    label = Label(
        policy=snapshot.policy,
        cut_ms=snapshot.cut_ms,
        effective_ms=snapshot.effective_ms,
        digest=xxh3_128_hexdigest(data),
        pieces=len(starts),
    )
    for n, start in enumerate(starts):
        piece = _Piece(label, data[start : start + CHUNK_BYTES])
        yield _snapshot_key(snapshot.policy, ring_index, n), pack(piece, quick=True)


def deletion_records(label: Label, ring_index: int) -> list[Pair]:
    return [(_snapshot_key(label.policy, ring_index, n), None) for n in range(label.pieces)]


def _snapshot_key(policy: str, ring_index: int, piece: int) -> bytes:
    return _SNAPSHOT + f"{policy}/{ring_index}/{piece}".encode()


def pin_records(promotion: Promotion, entry: Entry) -> list[Pair]:
    return [(_pin_prefix(promotion) + b"/" + n, piece) for n, piece in entry.pieces.items()]


def promotions_record(promotions: list[Promotion]) -> Pair:
    return _PROMOTIONS, pack(promotions[-MAX_PROMOTIONS:])


def step_record(step: RampStep) -> Pair:
    return _STEP + f"{step.id}/{'back' if step.reason else step.step}".encode(), pack(step)


def skipped_record(until_ms: int) -> Pair:
    return _SKIPPED, pack(until_ms)


def settings_record(settings: AgentSettings) -> Pair:
    return _SETTINGS + settings.agent.encode(), pack(settings)


def _pin_prefix(served: Served) -> bytes:
    return _PIN + b"%d" % (served.number % (MAX_PROMOTIONS + 1))


class ModelRegistry:
    """The snapshots and promotions that a reader of the topic has seen."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._entries: dict[bytes, Entry] = {}
        """The snapshots and pinned copies, by the prefix that their pieces' keys share. It ends in a ring index."""
        self.promotions: list[Promotion] = []
        """The stack of promotions, of which the last is in force."""
        self.steps: dict[bytes, RampStep] = {}
        """The steps of ramps, by key."""
        self.skipped_until_ms = NEVER_MS
        """The last impression that a stall kept from the learners was shown before this."""
        self.agents: dict[str, AgentSettings] = {}
        """The settings with which each agent last started, the latest last."""

    @property
    def rollout(self) -> RolloutInForce | None:
        return in_force(self.promotions, self.steps.values())

    @property
    def served(self) -> Served | None:
        return served_outside_rollout(self.promotions, self.rollout)

    @property
    def arms(self) -> list[Served]:
        """The policies that some users get by a promotion or a rollout."""
        rollout = self.rollout
        treatment = rollout.treatment if rollout and rollout.assignment else None
        return [arm for arm in (self.served, treatment) if arm]

    @property
    def workers_live(self) -> str | None:
        """The `[serve] live` of the workers' settings."""
        return self.agents["learn"].live if "learn" in self.agents else None

    @property
    def unpromoted(self) -> Served | None:
        """The workers' `[serve] live` policy, as its learner runs it."""
        live = self.workers_live
        return self.as_learned(live) if live else None

    def as_learned(self, policy: str) -> Served | None:
        """Returns a policy as its learner runs it, or None if none does."""
        learner = self.learner_of(policy)
        return Served(number=0, policy=policy, rule=learner.policies[policy], snapshot=None) if learner else None

    def learner_of(self, policy: str) -> AgentSettings | None:
        """Returns the settings of the policy's learner. If the policy has moved, it is the one that started last."""
        return next((each for each in reversed(self.agents.values()) if policy in each.policies), None)

    def add(self, offset: int, key: bytes | None, value: bytes | None) -> None:
        place = f"Offset {offset} of {self._topic}"
        key = key or b""
        if key == _PROMOTIONS:
            self.promotions = unpack(value, list[Promotion], place)
        elif key == _SKIPPED:
            self.skipped_until_ms = max(unpack(value, int, place), self.skipped_until_ms)
        elif key.startswith(_SETTINGS):
            settings = unpack(value, AgentSettings, place)
            self.agents.pop(settings.agent, None)  # so that it moves to the end
            self.agents[settings.agent] = settings
        elif key.startswith(_STEP):
            self.steps.pop(key, None)
            if value:
                self.steps[key] = unpack(value, RampStep, place)
        else:
            self._add_piece(key, value, place)

    def _add_piece(self, key: bytes, value: bytes | None, place: str) -> None:
        """Adds a piece of a snapshot, or of a pinned copy. It replaces any other snapshot under its key prefix."""
        prefix, _, number = key.rpartition(b"/")
        if value is None and prefix.startswith(_SNAPSHOT):
            self._entries.pop(prefix, None)
            return
        label = unpack(value, _Piece, place).label
        if prefix not in self._entries or self._entries[prefix].label != label:
            self._entries[prefix] = Entry(label, {})
        self._entries[prefix].pieces[number] = value or b""

    def snapshots(self, policy: str) -> list[Entry]:
        """Returns a policy's complete snapshots, oldest first."""
        unpinned = (entry for prefix, entry in self._entries.items() if not prefix.startswith(_PIN))
        own = (entry for entry in unpinned if entry.label.policy == policy and _whole(entry))
        return sorted(own, key=lambda entry: entry.label.cut_ms)

    def ring(self, policy: str) -> dict[int, Label]:
        """Returns what a policy has at each ring index, oldest first."""
        labels = {}
        for prefix, entry in self._entries.items():
            if prefix.startswith(_SNAPSHOT) and entry.label.policy == policy:
                ring_index = int(prefix.rpartition(b"/")[2])
                labels[ring_index] = entry.label
        return dict(sorted(labels.items(), key=lambda pair: pair[1].cut_ms))

    def drop_contents(self) -> None:
        """Frees the snapshots' bytes, for a reader that needs only their labels."""
        for entry in self._entries.values():
            entry.pieces.update(dict.fromkeys(entry.pieces, b""))

    def drop_promotions(self) -> None:
        """Drops the promotions, after the topic was deleted and made again. The snapshots are as good as before."""
        self.promotions = []
        self.steps = {}

    def pinned(self, served: Served) -> Entry | None:
        entry = self._entries.get(_pin_prefix(served))
        fits = entry and _whole(entry) and (entry.label.policy, entry.id) == served.name
        return entry if fits else None

    def drop_replaced(self, now_ms: int, but: str | None = None) -> None:
        """Drops the snapshots that a later one has replaced by now, except those of the policy `but`."""
        newest: dict[str, int] = {}
        unpinned = {prefix: entry.label for prefix, entry in self._entries.items() if not prefix.startswith(_PIN)}
        for prefix, label in unpinned.items():
            if label.effective_ms <= now_ms and label.policy != but and _whole(self._entries[prefix]):
                newest[label.policy] = max(label.cut_ms, newest.get(label.policy, label.cut_ms))
        for prefix, label in unpinned.items():
            if label.cut_ms < newest.get(label.policy, label.cut_ms):
                del self._entries[prefix]


def _whole(entry: Entry) -> bool:
    return all(b"%d" % n in entry.pieces for n in range(entry.label.pieces))
