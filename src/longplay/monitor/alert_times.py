"""An alert is dated by the watermark at which it was raised."""

from collections.abc import Iterable
from datetime import datetime

from msgspec import structs

from longplay.schemas.alerts import Alert
from longplay.schemas.times import epoch_ms, rfc3339


def dated_at_closing(alerts: Iterable[Alert], window_ms: int) -> list[Alert]:
    """For those of checks on closed impressions, which know only when each was shown, a window before."""
    return [
        structs.replace(alert, time=rfc3339(epoch_ms(datetime.fromisoformat(alert.time)) + window_ms))
        for alert in alerts
    ]
