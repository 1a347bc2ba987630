"""Some of Kafka's error codes ask a writer to try later. aiokafka takes some of those for refusals."""

import logging
import math
import time

from kafka import errors

log = logging.getLogger(__name__)

_ALSO_PASSING = errors.BrokerNotAvailableError, errors.PolicyViolationError
"""Kafka's protocol does not call these retriable. Azure Event Hubs throttles a writer with the second."""
_THROTTLES = errors.PolicyViolationError.errno, errors.ThrottlingQuotaExceededError.errno
_WARN_EVERY_S = 60


def means_try_later(code: int | None) -> bool:
    """Returns whether the same write may succeed after an answer with this error code."""
    return code is not None and issubclass(errors.for_code(code), (errors.RetriableError, *_ALSO_PASSING))


def is_throttle(code: int | None) -> bool:
    return code in _THROTTLES


def throttle_text(code: int) -> str:
    return (
        f"asks to try later ({errors.for_code(code).__name__}). If that lasts, ask the cluster's operator for a higher"
        " quota, or which of its policies forbids the write."
    )


class ThrottleWarning:
    """This warning says at most once a minute that a producer is throttled."""

    def __init__(self) -> None:
        self._warned_s = -math.inf

    def note(self, topic: str, code: int) -> None:
        if is_throttle(code) and time.monotonic() - self._warned_s >= _WARN_EVERY_S:
            self._warned_s = time.monotonic()
            log.warning("Records for %s wait, since Kafka %s", topic, throttle_text(code))
