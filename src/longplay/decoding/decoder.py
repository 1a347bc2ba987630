"""The user's own function from a record to events.

It gets every record, on Kafka and in a backtest alike, so that one which drops a user drops all of their events. But
many decoders know only their own shape, and do not expect the events that `serve`, `Decider` and `Client` write. So
such an event is kept as it is if the decoder fails on it, or does not let a sample of its kind pass.
"""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from longplay.schemas.events import CatalogueItem, CatalogueUser, Impression, StreamEnd
from longplay.schemas.pages import Page, Unseen
from longplay.schemas.records import Form, form_of
from longplay.validation.pages import is_page
from longplay.validation.rejected import Rejected, check_size

log = logging.getLogger(__name__)

MAX_EVENTS = 1000


class _OwnKind(NamedTuple):
    """A kind of record that longplay writes."""

    name: str
    form: Form
    type: Any
    sample: bytes
    """That of an impression or a page has the fields that servers always write, in their order."""


_IMPRESSION = _OwnKind(
    name="impression",
    form=Form.IMPRESSION,
    type=Impression,
    sample=b'{"id":"longplay-sample-1","time":"2026-03-01T20:15:00Z","user":"longplay-sample","item":"a",'
    b'"propensity":1.0,"position":1,"policy":"baseline","snapshot":null,"decision":"longplay-sample","context":{},'
    b'"candidates":[{"id":"a"}]}',
)
_PAGE = _OwnKind(
    name="page",
    form=Form.IMPRESSION,
    type=Page,
    sample=b'{"id":"longplay-sample","time":"2026-03-01T20:15:00Z","user":"longplay-sample","policy":"baseline",'
    b'"snapshot":null,"context":{},"shelves":[{"name":"top","slots":1,"candidates":[{"id":"a"}],"items":["a"],'
    b'"propensities":[1.0]}]}',
)
_STREAM_END = _OwnKind(
    name="stream end",
    form=Form.STREAM_END,
    type=StreamEnd,
    sample=b'{"time":1772396145000,"id":"1","impression":"longplay-sample-1","ms_played":45000}',
)
_UNSEEN = _OwnKind(
    name="list of unseen cards",
    form=Form.STREAM_END,
    type=Unseen,
    sample=b'{"time":1772396145000,"unseen":["longplay-sample-1"]}',
)
_ITEM = _OwnKind(
    name="item",
    form=Form.ITEM,
    type=CatalogueItem,
    sample=b'{"time":1772396100000,"item":"longplay-sample","features":{"genre":"ambient"}}',
)
_USER = _OwnKind(
    name="user",
    form=Form.USER,
    type=CatalogueUser,
    sample=b'{"time":1772396100000,"user":"longplay-sample","features":{"country":"SE"}}',
)
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_BY_FIELDS = {tuple(_decode_fields(kind.sample)): kind for kind in (_IMPRESSION, _PAGE, _UNSEEN, _ITEM, _USER)}


def own_form(value: bytes) -> Form | None:
    """Returns the form of a record that longplay wrote, or None for any other."""
    kind = _own_kind(value)
    return kind.form if kind else None


def _own_kind(value: bytes) -> _OwnKind | None:
    """A file has no headers, so a record that longplay wrote is recognised by its bytes.

    Servers write all fields in one order. `Client` writes the time first. Neither writes spaces or other fields.
    """
    if not value.startswith((b'{"id":"', b'{"time":')) or value.startswith(b'{"time": '):
        return None
    try:
        fields = tuple(_decode_fields(value))
    except (ValueError, RecursionError):
        return None
    if fields[0] == "id":
        return _BY_FIELDS.get(tuple(name for name in fields if name not in ("rollout", "mixture", "behind")))
    if fields[1:2] != ("id",):
        return _BY_FIELDS.get(fields)
    kind = _IMPRESSION
    if form_of(fields) is Form.STREAM_END:
        kind = _STREAM_END
    elif "shelves" in fields:
        kind = _PAGE
    return kind if set(fields) <= set(kind.type.__struct_fields__) else None


class Decoder:
    """An `EventDecoder` that calls the function which `[intake] decoder` names."""

    def __init__(self, name: str, function: Callable[[bytes], Any]) -> None:
        self._name = name
        self._function = function
        self._reads_own_events: dict[_OwnKind, bool] = {}
        """For each kind of event, whether the function is given those that longplay wrote."""

    def __call__(self, value: bytes, form: Form | None = None) -> list[tuple[Form, bytes]]:
        """Returns the events of a record. The fields of each say what kind it is, whatever its topic."""
        check_size(value)
        kind = _own_kind(value)
        if kind is None:
            return self._decode(value)
        if kind not in self._reads_own_events:
            self._reads_own_events[kind] = self._passes_sample(kind)
        if self._reads_own_events[kind]:
            with suppress(Rejected):
                return self._decode(value)
        return [(kind.form, value)]

    def _passes_sample(self, kind: _OwnKind) -> bool:
        try:
            events = self._decode(kind.sample)
        except Rejected:
            return True  # it may only miss a feature, so it is asked about each event
        for form, event in events:
            with suppress(ValueError):
                msgspec.json.decode(event, type=kind.type)
                if form is kind.form and is_page(event) == (kind is _PAGE):
                    return True
        log.warning(
            "[intake] decoder does not let a sample %s pass, so those that serve, Decider and Client wrote are used"
            ' without it. If it is meant to filter them too, let the ids that start with "longplay-sample" pass.',
            kind.name,
        )
        return False

    def _decode(self, value: bytes) -> list[tuple[Form, bytes]]:
        try:
            events = self._function(value)
            if events is None:
                return []
            if isinstance(events, Mapping):
                events = [events]
            decoded: list[tuple[Form, bytes]] = []
            for event in events:
                if len(decoded) == MAX_EVENTS:
                    raise ValueError(f"more than {MAX_EVENTS} events from one record")
                if not isinstance(event, Mapping):
                    raise TypeError(f"an event is a {type(event).__name__}")
                # The standard encoder, because it keeps a NaN for validation to see.
                decoded.append((form_of(event), json.dumps(dict(event), default=datetime.isoformat).encode()))
        except Exception as error:
            raise Rejected(
                "decoder_failed",
                None,
                f"{self._name} failed with {repr(error)[:300]}. It must return None, a dict or a list of dicts.",
            ) from None
        return decoded
