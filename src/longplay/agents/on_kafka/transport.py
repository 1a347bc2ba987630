"""The `Transport` that talks to a real Kafka cluster."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from longplay.agents.on_kafka.aiokafka_internals import log_end_offsets, replica_counts
from longplay.agents.on_kafka.faust_app import FaustApp
from longplay.agents.on_kafka.topic_log import KafkaLog
from longplay.config.settings import KafkaSettings
from longplay.state.storage import Pair, Sent
from longplay.streams.connecting.connection import TopicGone, client_options
from longplay.streams.namespace.topic_ids import topic_ids
from longplay.streams.public import Keyed
from longplay.streams.sending.partitioner import partitions_of

_TIMEOUT_S = 10


class KafkaTransport(KafkaLog):
    def __init__(self, app: FaustApp, settings: KafkaSettings, on_published: Callable[[str, Keyed], None]) -> None:
        super().__init__(settings)
        self._app = app
        self._on_published = on_published
        self._admin = AIOKafkaAdminClient(**client_options(settings))

    async def scatter(self, topic: str, records: Mapping[int, Sequence[Pair]]) -> list[Sent]:
        return await asyncio.gather(*(self.append(topic, part, number) for number, part in records.items()))

    async def publish(self, topic: str, records: Keyed) -> None:
        count = len(await self._producer.partitions_for(topic))
        by_partition: dict[int, Keyed] = defaultdict(list)
        for number, record in zip(partitions_of([key for key, _ in records], count), records, strict=True):
            by_partition[number].append(record)
        await self.scatter(topic, by_partition)
        self._on_published(topic, records)

    async def probe(self, topics: Sequence[str]) -> list[list[int]] | None:
        """Returns the end offset of each partition of each topic, or None if the broker does not answer.

        The end offsets count what cannot be read yet: open transactions, and records that a follower lacks. Each of
        those then holds back its partition's watermark.
        """
        with suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                for topic in topics:
                    await self._producer.partitions_for(topic)  # from now on its metadata is asked for
                if not await self._producer.client.force_metadata_update():
                    return None
                by_topic = [await self._partitions(topic) for topic in topics]
                partitions = list(chain.from_iterable(by_topic))
                readable = await self._offset_reader.end_offsets(partitions)
                written = await log_end_offsets(self._offset_reader, list(readable))
                if await self.confirm_topics(topics):  # last, so that all the above is of those topics
                    return [[max(readable[tp], written[tp]) for tp in of_topic] for of_topic in by_topic]
        return None

    async def _partitions(self, topic: str) -> list[TopicPartition]:
        count = len(await self._producer.partitions_for(topic))
        return [TopicPartition(topic, number) for number in range(count)]

    async def confirm_topics(self, topics: Sequence[str]) -> bool:
        """Returns whether the broker gave each topic's id.

        It raises `TopicGone` for a topic that was made again, after which the worker must start again.
        """
        ids = await topic_ids(self._producer.client, topics)
        for topic, id in ids.items():
            if id != self._app.topic_ids.get(topic, id):
                raise TopicGone(f"{topic} was deleted and made again.")
        return ids.keys() == set(topics)

    def replicas(self, topic: str, partition: int) -> tuple[int, int]:
        return replica_counts(self._producer, topic, partition)

    async def committed(self, topic: str, partition: int) -> int | None:
        return await self._app.committed(topic, partition)

    async def group_offsets(self, group: str, topic: str, partitions: int) -> list[int] | None:
        tps = [TopicPartition(topic, number) for number in range(partitions)]
        with suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S / 5):  # it is only for an alert, and the agent waits meanwhile
                await self._admin.start()  # only the first call connects
                found = await self._admin.list_consumer_group_offsets(group, partitions=tps)
                return [max(found[tp].offset, 0) if tp in found else 0 for tp in tps]
        return None

    async def commit(self, topic: str, partition: int, offset: int) -> None:
        with suppress(KafkaError, TimeoutError):
            await asyncio.wait_for(self._app.commit(topic, partition, offset), _TIMEOUT_S)

    def seek(self, topic: str, partition: int, offset: int) -> None:
        self._app.seek(topic, partition, offset)

    def pause(self, topic: str, partition: int, paused: bool) -> None:
        self._app.pause(topic, partition, paused)

    def seconds(self) -> float:
        return time.monotonic()

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000
