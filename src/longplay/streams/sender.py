"""Moving an outbox's records into a topic, in batches of a size that the topic takes."""

import itertools
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiokafka import errors
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.admin import DescribeConfigsRequest

from longplay.streams.aiokafka_clients import MendedProducer
from longplay.streams.outbox import Outbox

_BATCH_BYTES = 900_000
_CHECK_EVERY_S = 10.0
_CHECK_DENIED_EVERY_S = 60.0
"""A broker logs each denial."""


class InvalidRecordError(errors.BrokerResponseError):  # type: ignore[misc]
    """aiokafka lacks this code, and reports it as an unknown error, which may pass."""

    errno = 87
    message = "INVALID_RECORD"


errors.kafka_errors.setdefault(InvalidRecordError.errno, InvalidRecordError)

_NEEDS_KEY = "Check that its cleanup.policy is delete: a compacted topic takes no record without a key."
_CURES = {
    errors.MessageSizeTooLargeError: "Raise its max.message.bytes to 1000000.",
    errors.RecordListTooLargeError: "Raise its segment.bytes to 1000000 or more.",
    errors.InvalidTimestampError: "Check this machine's clock, or set its message.timestamp.type=LogAppendTime.",
    errors.CorruptRecordException: _NEEDS_KEY,
    InvalidRecordError: _NEEDS_KEY,
}
"""The cures of the errors that the same batch would get again. After any other, the records wait."""


class Sender:
    """A refused batch is halved until the record at fault is alone. That one is dropped, and the rest go on."""

    def __init__(self, topic: str, outbox: Outbox, headers: list[tuple[str, bytes]]) -> None:
        self._topic = topic
        self._outbox = outbox
        self._headers = headers
        self._turns = itertools.count()
        self._batch_bytes = _BATCH_BYTES
        self._next_check_s = -math.inf
        self._limit: int | None = None

    async def send_batch(self, producer: MendedProducer, partitions: Sequence[int]) -> bool:
        """Returns whether more is waiting than it could send.

        A batch that may not have arrived is sent again, to the next partition. The join drops the repeats.
        """
        if time.monotonic() >= self._next_check_s:
            await self._check_topic(producer.client)
        records = self._outbox.oldest(2000)
        batch = BatchBuilder(self._batch_bytes, 0)
        for key, value in records:
            if not batch.append(timestamp=None, key=key, value=value, headers=self._headers):
                break
        if not (count := batch.record_count()):
            return False
        size = batch.size()
        partition = partitions[next(self._turns) % len(partitions)]
        try:
            await producer.deliver(batch, self._topic, partition)
        except tuple(_CURES) as error:
            if count > 1:
                self._batch_bytes = size // 2
            else:
                _, refused = records[0]
                self._drop(len(refused), error)
            return True
        self._outbox.acknowledge(count)
        return count < len(records) or len(self._outbox.waiting) >= 100

    def _drop(self, length: int, error: Any) -> None:
        refusal = f"{self._topic} refused a record of {length:,} bytes ({error.message}). {_CURES[type(error)]}"
        if isinstance(error, errors.MessageSizeTooLargeError) and length <= self._outbox.longest_value:
            self._outbox.refuse_over(length - 1, refusal)
            if self._limit:
                self._next_check_s = -math.inf  # it has been lowered
        self._outbox.drop_oldest(refusal)

    async def _check_topic(self, client: Any) -> None:
        """What refusals have taught is forgotten here, since the limit may have been raised."""
        with suppress(errors.KafkaError):  # the topic's leaders may be up all the same, and sending will tell
            self._limit = await _max_message_bytes(client, self._topic)
        self._batch_bytes = min(self._limit or _BATCH_BYTES, _BATCH_BYTES)
        self._next_check_s = time.monotonic() + (_CHECK_EVERY_S if self._limit else _CHECK_DENIED_EVERY_S)
        if self._limit:
            cause = f"{self._topic} has max.message.bytes={self._limit}, and a record was larger."
            self._outbox.refuse_over(self._limit - self._framing_bytes(), f"{cause} Raise it to 1000000.")
        else:
            self._outbox.refuse_over(math.inf, "")
        self._outbox.topic_checked.set()

    def _framing_bytes(self) -> int:
        """What Kafka adds to a value that is alone in its batch, and nearly fills it."""
        batch = BatchBuilder(self._batch_bytes, 0)
        batch.append(timestamp=None, key=None, value=bytes(self._batch_bytes), headers=self._headers)
        return int(batch.size()) - self._batch_bytes


async def _max_message_bytes(client: Any, topic: str) -> int | None:
    """None if the broker will not say, as to a user with no DescribeConfigs right."""
    request = DescribeConfigsRequest([(ConfigResourceType.TOPIC, topic, ["max.message.bytes"])])
    [(*_, entries)] = (await client.send(client.get_random_node(), request)).resources
    return next((int(value) for name, value, *_ in entries if name == "max.message.bytes" and value), None)
