"""Input records as intake gets them, from Kafka or from a file."""

from collections.abc import Container
from enum import Enum
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field

from longplay.schemas.times import LAST_MS

FORM_HEADER = "longplay"
MARKER_KEY = b"\0longplay marker"
"""The key of a marker in the catalogue's topics, which are compacted, and so take no record without one."""


class Form(bytes, Enum):
    """What a record holds. `longplay publish` says so in a header. Without one, the topic and the decoder decide."""

    IMPRESSION = b"impression"
    """An impression, or a whole page of them."""
    STREAM_END = b"stream-end"
    """A stream end, or a list of impressions that were not seen."""
    ITEM = b"item"
    USER = b"user"
    DEAD_LETTER = b"dead-letter"
    """A row or line that the reader of a file could not use."""
    MARKER = b"marker"


CATALOGUE_FORMS = Form.ITEM, Form.USER
INPUT_FORMS = Form.IMPRESSION, Form.STREAM_END, *CATALOGUE_FORMS
"""What each input holds, by its number, unless a record says otherwise."""
CATALOGUE_INPUTS = tuple(map(INPUT_FORMS.index, CATALOGUE_FORMS))
_ONLY_IN_EVENTS = "id", "candidates", "impression", "ms_played", "shelves", "unseen"


def form_of(fields: Container[str]) -> Form:
    """Returns which kind of record has these fields. An event may carry another kind's field as one of its own.

    >>> form_of({"user", "time", "features"}).name, form_of({"id", "user", "time", "features"}).name
    ('USER', 'IMPRESSION')
    """
    has_one_id = "features" in fields and ("item" in fields) != ("user" in fields)
    if has_one_id and not any(name in fields for name in _ONLY_IN_EVENTS):
        return Form.ITEM if "item" in fields else Form.USER
    if "unseen" in fields and "item" not in fields and "shelves" not in fields:
        return Form.STREAM_END
    signs_of_end = sum(name in fields for name in ("impression", "ms_played"))
    signs_of_impression = sum(name in fields for name in ("item", "candidates")) if "item" in fields else 0
    return Form.STREAM_END if signs_of_end > signs_of_impression else Form.IMPRESSION


class Record(Struct, gc=False):
    offset: int
    stamp_ms: int
    """When the record reached Kafka. For a file, it is when the command started."""
    value: bytes | None
    form: Form | None
    key: bytes | None = None
    """Only a tombstone's is read, which says what it removes from the catalogue."""


class Fetch(NamedTuple):
    """All committed records of a partition from offset `start` up to `end`. Offsets between them may be unused."""

    topic: str
    partition: int
    start: int
    end: int
    records: list[Record]
    generation: int
    """The consumer group's generation. When it changes, another worker may have had the partition meanwhile."""
    more: bool = False
    """Whether the broker already had records after `end`."""


class RegisteredSchema(NamedTuple):
    """A schema as a schema registry gives it."""

    format: str
    text: str
    references: dict[str, str]
    """The text of each schema that it needs, by name. Each comes after those that it needs itself."""
    has_short_maps: bool = False
    """Whether it is Protobuf whose source has `map<...>`, which hides whether a producer counts the entry's message."""


class Marker(Struct):
    """All events before `watermark_ms` are written. `log` and `sent` let an interrupted publish resume."""

    watermark_ms: Annotated[int, Meta(ge=0, le=2 * LAST_MS)] = field(name="clock_ms")
    log: str = ""
    sent: int = 0
