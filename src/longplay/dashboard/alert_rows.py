"""This module makes the page's list of alerts, in which one that several servers raised has one row."""

from collections.abc import Sequence

from msgspec import Struct

from longplay.dashboard.state import time_ms
from longplay.schemas.alerts import Alert

_TOGETHER_MS = 600_000
"""Servers that report the same thing within this time are taken to report one event."""


class AlertRow(Struct):
    alert: Alert
    """The latest of the alerts that the row stands for."""
    servers: list[str]
    """The servers that raised it. A worker's alert has none."""


def alert_rows(newest_first: Sequence[Alert]) -> list[AlertRow]:
    rows = []
    of_servers: dict[tuple[str, str], AlertRow] = {}
    for alert in newest_first:
        if alert.server is None:
            rows.append(AlertRow(alert=alert, servers=[]))
            continue
        row = of_servers.get((alert.kind, alert.message))
        if row and alert.server not in row.servers and time_ms(row.alert.time) - time_ms(alert.time) <= _TOGETHER_MS:
            row.servers = sorted([*row.servers, alert.server])
        else:
            row = AlertRow(alert=alert, servers=[alert.server])
            of_servers[alert.kind, alert.message] = row
            rows.append(row)
    return rows
