"""Alerts on events that are valid, and yet cannot mean what their sender meant."""

import json

from msgspec import Struct

from longplay.schemas.alerts import REUSED_IDS, UNKNOWN_KEYS, Alert
from longplay.schemas.columns import Array
from longplay.schemas.impressions import Impressions
from longplay.schemas.packed import Events
from longplay.schemas.times import NEVER_MS, Duration

_KEYS_REMEMBERED = 100
_QUIET_MS = Duration("1d")


class Misreads(Struct):
    """Remembers which of these alerts a shard has raised, so that it does not repeat them."""

    unknown_keys: list[str] = []
    """The keys that have been reported. Each raises one alert, so a key that is sent on purpose raises no more."""
    reused_ms: int = NEVER_MS
    """The time of the last alert on a reused id."""

    def check_keys(self, events: Events) -> list[Alert]:
        """Returns an alert if candidates have unknown keys that have not been reported yet."""
        new = [key for key in events.unknown_keys if key not in self.unknown_keys]
        if not new or len(self.unknown_keys) >= _KEYS_REMEMBERED:
            return []
        self.unknown_keys += new
        time_ms = max(0, int(events.watermark_ms))
        if len(events.impressions):
            time_ms = max(time_ms, int(events.impressions.time_ms[0]))
        message = (
            f"Candidates have the keys {', '.join(json.dumps(key, ensure_ascii=False) for key in new)}, which are"
            ' ignored, so no model sees them. If they are features, send them as in {"id": 7, "features": {"genre":'
            ' "jazz"}}.'
        )
        return [UNKNOWN_KEYS.alert(time_ms, message, about=len(self.unknown_keys))]

    def check_ids(self, shown: Impressions, duplicate: Array) -> list[Alert]:
        """Returns an alert if a duplicate differs from the impression that counts.

        Only impressions that close together are compared, as the slots of a page do.
        """
        counted = dict(zip(shown.id[~duplicate], (~duplicate).nonzero()[0].tolist(), strict=True))
        columns = {"item": shown.item, "position": shown.position, "user": shown.user}
        for row in duplicate.nonzero()[0].tolist():
            first = counted.get(shown.id[row], row)
            time_ms = int(shown.time_ms[row])
            differing = [name for name, column in columns.items() if column[row] != column[first]]
            if differing and time_ms >= self.reused_ms + _QUIET_MS:
                self.reused_ms = time_ms
                id = shown.id[row][:100]
                message = (
                    f'Impressions that differ in {" and ".join(differing)} have the same id, such as "{id}". Only one'
                    " of them counts, and it gets the listening time of all. Give each slot an id of its own, and put"
                    ' what they share in "decision".'
                )
                return [REUSED_IDS.alert(time_ms, message, about=id)]
        return []
