"""Limits an impression's signals: any number of stream ends add to them, and its outcome is one Kafka record."""

from collections.abc import Container

import numpy as np

from longplay.schemas.alerts import DATA_LOST, Alert
from longplay.schemas.packed import Outcomes

_MOST_BYTES = 30_000
"""Intake keeps an impression within `PACK_BYTES`, and Kafka's limit leaves this much more."""
_VALUE_BYTES = 12


def fit_signals(outcomes: Outcomes, rewarded: Container[str]) -> list[Alert]:
    """Drops the signals with the longest names from each outcome that has too many, and returns an alert for each.

    The signals named in `rewarded` are the last to go.
    """
    alerts = []
    for row in np.flatnonzero(outcomes.signals.astype(bool)).tolist():
        signals = outcomes.signals[row]
        if len("".join(signals).encode()) + _VALUE_BYTES * len(signals) <= _MOST_BYTES:
            continue
        names = sorted(signals, key=lambda name: (name not in rewarded, len(name), name))
        sizes = np.cumsum([len(name.encode()) + _VALUE_BYTES for name in names])
        kept = int(np.searchsorted(sizes, _MOST_BYTES, side="right"))
        outcomes.signals[row] = {name: signals[name] for name in names[:kept]}
        id = outcomes.impressions.id[row]
        time_ms = outcomes.impressions.time_ms[row]
        message = (
            f'The impression "{id}" has {len(names):,} different signals, which take over {_MOST_BYTES:,} bytes. The'
            f" {len(names) - kept:,} with the longest names were dropped. Send fewer, under short and fixed names."
        )
        alerts.append(DATA_LOST.alert(time_ms, message, about=f"signals/{id}"))
    return alerts
