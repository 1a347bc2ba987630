"""A sender moves the records of an outbox into a topic, and keeps track of how large a record the topic takes."""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from aiokafka import errors
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.partitioner import murmur2
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.admin import DescribeConfigsRequest

from longplay.schemas.errors import LongplayError
from longplay.streams.sending.outbox import Outbox, WaitingRecord
from longplay.streams.sending.producer import BATCH_BYTES, CURES, REFUSALS, Producer

_MOST_RECORDS = 2000
_WORTH_A_BATCH = 100
"""With fewer records waiting, the sender lingers for more."""
_LINGER_S = 0.02
_CHECK_EVERY_S = 10.0
_CHECK_DENIED_EVERY_S = 60.0
"""The topic's limit is asked for less often where the user may not read it, since a broker logs each denial."""


class Sender:
    """A sender outlasts each connection. It drops a record that the topic refuses, and the rest go on."""

    def __init__(self, topic: str, outbox: Outbox) -> None:
        self._topic = topic
        self._outbox = outbox
        self._turns = itertools.count()
        self._next_check_s = -math.inf
        self._limit: int | None = None
        self.hurry = asyncio.Event()
        """Setting this event ends the wait for a fuller batch."""

    async def send_batch(self, producer: Producer) -> bool:
        """Sends the oldest records, and returns whether enough others are waiting for another batch.

        The partitions that have a leader take turns. Only one batch is in flight, so waiting for a leader would hold
        up all the rest. A batch that may not have arrived is sent again, to the next partition, and the join drops the
        repeats.
        """
        if time.monotonic() >= self._next_check_s:
            await self._check_topic(producer)
        self._drop_after(self._outbox.give_up_after_s, str(self._outbox.problem or "Kafka took them too slowly."))
        self._outbox.problem = None
        records = self._outbox.oldest(_MOST_RECORDS)
        if not records:
            return False
        if self._outbox.is_keyed:
            await self._send_by_key(producer, records)
            return len(self._outbox.waiting) >= _WORTH_A_BATCH
        partitions = await producer.available_partitions(self._topic)
        partition = partitions[next(self._turns) % len(partitions)]
        try:
            receipt = await producer.write_batch(self._topic, partition, records)
        except REFUSALS as error:
            self._drop_refused(len(records[0].value), error)
            return True
        self._outbox.acknowledge(receipt.records)
        return receipt.records < len(records) or len(self._outbox.waiting) >= _WORTH_A_BATCH

    async def _send_by_key(self, producer: Producer, records: list[WaitingRecord]) -> None:
        """Sends each record to the partition that Kafka's Java producer would choose, in their order.

        After a failure all of them are sent again, so the last record of each key is still the last.
        """
        numbers = await producer.partition_numbers(self._topic)
        by_partition: dict[int, list[WaitingRecord]] = defaultdict(list)
        for record in records:
            partition = (murmur2(record.key) & 0x7FFFFFFF) % len(numbers) if len(numbers) > 1 else 0
            by_partition[partition].append(record)
        refused = []
        for partition, own in by_partition.items():
            done = 0
            while done < len(own):
                try:
                    done += (await producer.write_batch(self._topic, partition, own[done:])).records
                except REFUSALS as error:
                    refused.append((len(own[done].value), error))
                    done += 1
        for length, refusal in refused:
            self._drop_refused(length, refusal)
        self._outbox.acknowledge(len(records) - len(refused))

    async def linger(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                await self.hurry.wait()
        self.hurry.clear()

    def note_failure(self, error: Exception, problem: LongplayError) -> None:
        """Drops the records that are overdue. An outbox that gives up at all does not wait for the right to write."""
        self._outbox.problem = problem
        patience_s = self._outbox.give_up_after_s
        if isinstance(error, errors.TopicAuthorizationFailedError) and patience_s < math.inf:
            patience_s = 0
        self._drop_after(patience_s, str(problem))

    def _drop_after(self, seconds: float, reason: str) -> None:
        if count := self._outbox.count_waiting_for(seconds):
            self._outbox.drop_oldest(count, reason)

    def _drop_refused(self, length: int, error: Any) -> None:
        refusal = f"{self._topic} refused a record of {length:,} bytes ({error.message}). {CURES[type(error)]}"
        if isinstance(error, errors.MessageSizeTooLargeError) and length <= self._outbox.longest_value:
            self._outbox.refuse_over(length - 1, refusal)
            if self._limit:
                self._next_check_s = -math.inf  # it has been lowered
        self._outbox.drop_oldest(1, refusal)

    async def _check_topic(self, producer: Producer) -> None:
        """Reads the topic's limit. What refusals have taught is forgotten, since the limit may have been raised."""
        with suppress(errors.KafkaError):  # the topic's leaders may be up all the same, and sending will tell
            self._limit = await _max_message_bytes(producer.client, self._topic)
        batch_bytes = min(self._limit or BATCH_BYTES, BATCH_BYTES)
        producer.batch_bytes[self._topic] = batch_bytes
        if self._limit:
            self._next_check_s = time.monotonic() + _CHECK_EVERY_S
            cause = f"{self._topic} has max.message.bytes={self._limit}, and a record was larger."
            self._outbox.refuse_over(self._limit - self._framing_bytes(batch_bytes), f"{cause} Raise it to 1000000.")
        else:
            self._next_check_s = time.monotonic() + _CHECK_DENIED_EVERY_S
            self._outbox.refuse_over(math.inf, "")
        self._outbox.topic_checked.set()

    def _framing_bytes(self, length: int) -> int:
        """Returns what Kafka adds to a value of this length that is alone in its batch."""
        batch = BatchBuilder(length, 0)
        batch.append(timestamp=None, key=None, value=bytes(length), headers=self._outbox.headers)
        return int(batch.size()) - length


async def _max_message_bytes(client: Any, topic: str) -> int | None:
    """Returns the topic's limit, or None if the broker will not say, as to a user with no DescribeConfigs right."""
    request = DescribeConfigsRequest([(ConfigResourceType.TOPIC, topic, ["max.message.bytes"])])
    answer = await client.send(client.get_random_node(), request)
    [(*_, entries)] = answer.resources
    for name, value, *_ in entries:
        if name == "max.message.bytes" and value:
            return int(value)
    return None
