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
from typing import Any

import msgspec

from longplay.schemas.events import CatalogueItem, CatalogueUser, Impression, StreamEnd
from longplay.schemas.records import CATALOGUE_FORMS, Form, form_of
from longplay.validation.rejected import Rejected, check_size

log = logging.getLogger(__name__)

MAX_EVENTS = 1000

_SAMPLES = {
    Form.IMPRESSION: b'{"id":"longplay-sample-1","time":"2026-03-01T20:15:00Z","user":"longplay-sample","item":"a",'
    b'"propensity":1.0,"position":1,"policy":"baseline","snapshot":null,"decision":"longplay-sample","context":{},'
    b'"candidates":[{"id":"a"}]}',
    Form.STREAM_END: b'{"time":1772396145000,"id":"1","impression":"longplay-sample-1","ms_played":45000}',
    Form.ITEM: b'{"time":1772396100000,"item":"longplay-sample","features":{"genre":"ambient"}}',
    Form.USER: b'{"time":1772396100000,"user":"longplay-sample","features":{"country":"SE"}}',
}
_KINDS: dict[Form, Any] = {
    Form.IMPRESSION: Impression,
    Form.STREAM_END: StreamEnd,
    Form.ITEM: CatalogueItem,
    Form.USER: CatalogueUser,
}
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_SERVED_FIELDS = list(_decode_fields(_SAMPLES[Form.IMPRESSION]))


def own_form(value: bytes) -> Form | None:
    """Returns the kind of an event that longplay wrote, or None for any other record.

    A file has no headers, so such an event is recognised by its bytes.

    Servers write all fields in one order. `Client` writes the time first. Neither writes spaces or other fields.
    """
    if not value.startswith((b'{"id":"', b'{"time":')) or value.startswith(b'{"time": '):
        return None
    try:
        fields = list(_decode_fields(value))
    except (ValueError, RecursionError):
        return None
    form = form_of(fields)
    if form in CATALOGUE_FORMS:
        return form if fields == ["time", form.value.decode(), "features"] else None
    from_client = fields[:2] == ["time", "id"] and set(fields) <= set(_KINDS[form].__struct_fields__)
    from_server = [name for name in fields if name not in ("rollout", "behind")] == _SERVED_FIELDS
    return form if from_client or from_server else None


class Decoder:
    """An `EventDecoder` that calls the function which `[intake] decoder` names."""

    def __init__(self, name: str, function: Callable[[bytes], Any]) -> None:
        self._name = name
        self._function = function
        self._reads_own_events: dict[Form, bool] = {}
        """For each kind of event, whether the function is given those that longplay wrote."""

    def __call__(self, value: bytes, form: Form | None = None) -> list[tuple[Form, bytes]]:
        """Returns the events of a record. The fields of each say what kind it is, whatever its topic."""
        check_size(value)
        form = own_form(value)
        if form is None:
            return self._decode(value)
        if form not in self._reads_own_events:
            self._reads_own_events[form] = self._passes_sample(form)
        if self._reads_own_events[form]:
            with suppress(Rejected):
                return self._decode(value)
        return [(form, value)]

    def _passes_sample(self, form: Form) -> bool:
        try:
            events = self._decode(_SAMPLES[form])
        except Rejected:
            return True  # it may only miss a feature, so it is asked about each event
        for _, event in events:
            with suppress(ValueError):
                msgspec.json.decode(event, type=_KINDS[form])
                return True
        log.warning(
            "[intake] decoder does not let a sample %s pass, so those that serve, Decider and Client wrote are used"
            ' without it. If it is meant to filter them too, let the ids that start with "longplay-sample" pass.',
            form.value.decode().replace("-", " "),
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
