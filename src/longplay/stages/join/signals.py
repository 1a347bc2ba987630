"""The limit on an impression's signals. Any number of stream ends add to them, and its outcome is one Kafka record."""

import numpy as np

from longplay.schemas.packed import Outcomes
from longplay.schemas.packing import PACK_BYTES, encode
from longplay.schemas.results import Alert
from longplay.schemas.times import rfc3339

_ALWAYS_FITS_BYTES = 30_000
"""Intake keeps an impression within `PACK_BYTES`, and Kafka's limit leaves this much more."""
_VALUE_BYTES = 12


def fit_signals(outcomes: Outcomes) -> list[Alert]:
    """Where an outcome is too large, drops the signals with the longest names, and says so."""
    alerts = []
    for row in np.flatnonzero(outcomes.signals.astype(bool)).tolist():
        signals = outcomes.signals[row]
        if len("".join(signals).encode()) + _VALUE_BYTES * len(signals) <= _ALWAYS_FITS_BYTES:
            continue
        room = max(PACK_BYTES - len(encode(outcomes.impressions[row : row + 1])), 0) + _ALWAYS_FITS_BYTES
        names = sorted(signals, key=lambda name: (len(name), name))
        kept = int(np.searchsorted(np.cumsum([len(name.encode()) + _VALUE_BYTES for name in names]), room))
        if kept < len(names):
            outcomes.signals[row] = {name: signals[name] for name in names[:kept]}
            id, time_ms = outcomes.impressions.id[row], outcomes.impressions.time_ms[row]
            message = (
                f'The impression "{id}" has {len(names):,} different signals, which is more than a Kafka record holds.'
                f" The {len(names) - kept:,} with the longest names were dropped. Send fewer, under fixed names."
            )
            alerts.append(Alert(f"data_lost/signals/{id}", rfc3339(time_ms), "data_lost", "critical", message))
    return alerts
