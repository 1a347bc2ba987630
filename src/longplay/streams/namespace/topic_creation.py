"""This module creates a topic, on a service that may refuse some of its configs."""

import time
from contextlib import suppress
from typing import Any

from kafka.errors import (
    InvalidConfigurationError,
    InvalidRequestError,
    NodeNotReadyError,
    PolicyViolationError,
    ThrottlingQuotaExceededError,
    TopicAlreadyExistsError,
)

from longplay.schemas.errors import LongplayError

_REFUSALS = InvalidConfigurationError, InvalidRequestError, PolicyViolationError
_WITHOUT = {
    "retention.ms": "the broker's own retention holds",
    "retention.bytes": "the broker's own limit on a partition's size holds",
    "segment.ms": "old records may stay longer",
    "segment.bytes": "a recovery may take longer",
    "min.compaction.lag.ms": "a worker may have to read a checkpoint twice",
    "max.compaction.lag.ms": "what `longplay forget` has replaced may stay longer",
    "delete.retention.ms": "a recovery may take longer",
    "message.timestamp.type": "its timestamps are the broker's default kind",
}
"""The configs that a topic can be made without, and what follows."""
_THROTTLED_S = 120


def create_topic(admin: Any, name: str, partitions: int, replication: int | None, config: dict[str, str]) -> list[str]:
    """Creates a topic, and returns a warning for each config that it was made without."""

    def refusal(keys: list[str], validate_only: bool = True) -> str | None:
        options = {"num_partitions": partitions, "replication_factor": replication or -1}
        topic = {name: options | {"configs": {key: config[key] for key in keys}}}
        try:
            with suppress(TopicAlreadyExistsError):
                _create_when_allowed(admin, topic, validate_only)
        except _REFUSALS as error:
            return _broker_message(error)
        return None

    if not refusal(list(config), validate_only=False):
        return []
    # Each service words its refusal in its own way, so the broker is asked about one config after another.
    kept = [key for key in config if key not in _WITHOUT]
    for key in config:
        if key in _WITHOUT and not refusal([*kept, key]):
            kept.append(key)
    if message := refusal(kept, validate_only=False):
        raise LongplayError(
            f"Kafka refused to create {name}: {message}. Check [topics] partitions and replication, or ask for what"
            " `longplay topics create --dry-run` prints. Topics that were made stay, and are used by the next run."
        )
    refused = (key for key in config if key not in kept)
    return [f"{name} was made without {key}={config[key]}, which Kafka refused. So {_WITHOUT[key]}." for key in refused]


def _create_when_allowed(admin: Any, topic: dict[str, Any], validate_only: bool) -> None:
    """Creates a topic, and waits while a cluster limits how many partitions a user creates in a second."""
    deadline = time.monotonic() + _THROTTLED_S
    while True:
        try:
            admin.create_topics(topic, validate_only=validate_only)
            return
        except (ThrottlingQuotaExceededError, NodeNotReadyError):  # the second is kafka-python's while it is throttled
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def _broker_message(error: Exception) -> str:
    """Returns the broker's own words, from an error in which kafka-python quotes the whole request and response."""
    quoted = str(error).partition("error_message=")[2]
    return quoted[1:].partition(f"{quoted[:1]}, ")[0].rstrip(".") or type(error).__name__
