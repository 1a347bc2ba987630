"""The JSON records that longplay writes."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

Cause = Literal[
    "invalid_json",
    "missing_field",
    "invalid_field",
    "too_large",
    "decoder_failed",
    "unknown_schema",
    "bad_row",
    "future_time",
    "too_late",
    "past_window",
    "unmatched",
]


class DeadLetter(Struct):
    """An input that could not be used, and why."""

    cause: Cause
    field: str | None
    message: str
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    value_base64: bytes | None = None
    file: str | None = None
    line: int | None = None


class GroupMoments(Struct, gc=False):
    """The listening time of a co-cluster's streams. A side that is null is unknown, or pooled."""

    user: int | None
    item: int | None
    mean_s: float | None
    std_s: float | None
    gamma: float | None


class Reward(Struct, gc=False, omit_defaults=True):
    """What one impression earned, and the moments that it was compared with."""

    impression: str
    time: str
    user: str
    item: str
    listen_s: float
    rewards: dict[str, float]
    groups: dict[str, GroupMoments]
    overall: GroupMoments
    seen: bool = True


class ListenTime(Struct):
    mean: float | None
    std: float | None


class Exclusion(Struct):
    """The impressions shown from one time up to another, which `longplay exclude` took back at the time `made`."""

    start: str = field(name="from")
    to: str
    impressions: int
    """They are in no other count. Where ranges overlap, the one that was excluded first has them."""
    made: str


class Counts(Struct, kw_only=True):
    """Where the input went. `late` events are also in one of the other counts."""

    impressions: int = 0
    streams: int = 0
    stream_ends: int = 0
    duplicates: int = 0
    filtered: int = 0
    dead_letters: int = 0
    dead_letters_by_cause: dict[str, int] = {}
    late: int = 0
    open_impressions: int = 0
    skipped: int = 0
    """Impressions that closed while stream ends were stalled. They have rewards, but reached no policy or estimate."""
    unseen: int = 0
    """Those of the impressions that were never scrolled to. They earn 0, and train nothing."""
    with_unknown_keys: int = 0
    """Impressions whose candidates have keys other than id, features and scores. Those keys are ignored."""
    looked_up: int = 0
    """The candidates of the closed impressions, from the time when the catalogue had its first item."""
    unknown_items: int = 0
    """Those of them that came as bare ids, and that the catalogue lacked."""

    @staticmethod
    def total(parts: Sequence["Counts"]) -> "Counts":
        causes: Counter[str] = Counter()
        for part in parts:
            causes.update(part.dead_letters_by_cause)
        numbers = (name for name in Counts.__struct_fields__ if name != "dead_letters_by_cause")
        sums = {name: sum(getattr(part, name) for part in parts) for name in numbers}
        return Counts(**sums, dead_letters_by_cause=dict(causes))
