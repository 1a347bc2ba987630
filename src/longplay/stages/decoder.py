"""The user's own function from a record to events."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from longplay.schemas.errors import SettingsError
from longplay.schemas.records import Form, form_of
from longplay.schemas.tables import import_name
from longplay.stages.rejected import Rejected, check_size

MAX_EVENTS = 1000


class Decoder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._function: Callable[[bytes], Any] = import_name(name, "[intake] decoder")
        if not callable(self._function):
            raise SettingsError(f'[intake] decoder is "{name}", which is not a function. Name one that takes bytes.')

    def __call__(self, value: bytes) -> list[tuple[Form, bytes]]:
        check_size(value)
        try:
            result = self._function(value)
            events = [] if result is None else [result] if isinstance(result, Mapping) else result
            decoded: list[tuple[Form, bytes]] = []
            for event in events:
                if len(decoded) == MAX_EVENTS:
                    raise ValueError(f"more than {MAX_EVENTS} events from one record")
                if not isinstance(event, Mapping):
                    raise TypeError(f"an event is a {type(event).__name__}")
                # The standard encoder, because it keeps a NaN for the door to see.
                decoded.append((form_of(event), json.dumps(dict(event), default=datetime.isoformat).encode()))
        except Exception as error:
            raise Rejected(
                "decoder_failed",
                None,
                f"{self._name} failed with {repr(error)[:300]}. It must return None, a dict or a list of dicts.",
            ) from None
        return decoded
