"""An alert is dated by the watermark at which it was raised."""

from collections.abc import Iterable
from datetime import datetime

from msgspec import structs

from longplay.schemas.alerts import Alert
from longplay.schemas.times import epoch_ms, rfc3339


def dated_at_closing(alerts: Iterable[Alert], window_ms: int) -> list[Alert]:
    """Moves alerts a window later. A check of closed impressions knows only when each was shown."""
    dated = []
    for alert in alerts:
        shown_ms = epoch_ms(datetime.fromisoformat(alert.time))
        dated.append(structs.replace(alert, time=rfc3339(shown_ms + window_ms)))
    return dated
