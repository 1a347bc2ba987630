"""`longplay forget`: asks the agent `reward` to forget users, by a record among its input."""

import time
from collections.abc import Collection

import numpy as np
from kafka import KafkaProducer, TopicPartition
from msgspec import Struct

from longplay.config.plan import Plan
from longplay.schemas.columns import id_hashes
from longplay.schemas.errors import LongplayError
from longplay.schemas.packed import Forget, ShardOutcomes
from longplay.schemas.packing import pack
from longplay.schemas.times import rfc3339
from longplay.streams.connection import connected, reading_client
from longplay.streams.publish import highest_marker
from longplay.streams.status import read_shards
from longplay.streams.topic_checks import inspect_topics, metadata_of, raise_errors
from longplay.streams.topics import Topics

_USERS_PER_RECORD = 100_000


class Forgotten(Struct):
    users: int
    expired_by: str | None
    """When the last record that names them will be gone, by the topics' settings. None if some topic has no limit."""
    unlimited_topics: list[str]


def forget_records(users: Collection[str], time_ms: int) -> list[bytes]:
    hashes = np.unique(id_hashes(users)[:, 0])
    parts = (hashes[start : start + _USERS_PER_RECORD] for start in range(0, len(hashes), _USERS_PER_RECORD))
    return [pack(ShardOutcomes.asking(Forget(part, time_ms))) for part in parts]


def forget(plan: Plan, users: Collection[str]) -> Forgotten:
    topics, settings, now_ms = Topics(plan), plan.settings, int(time.time() * 1000)
    raise_errors(reports := inspect_topics(topics))
    first_shard = TopicPartition(topics.outcomes(0), 0)
    with reading_client(settings.kafka) as consumer:
        # `reward` takes a record there as the sign that the shard no longer needs release 0.1's checkpoint.
        if not consumer.end_offsets([first_shard])[first_shard]:
            raise LongplayError(
                f"The join has yet to run in the namespace {topics.namespace}, so nobody was forgotten. Check the"
                " namespace, or start `longplay worker` and try again."
            )
    until_ms = now_ms + settings.join.grace
    if settings.join.clock == "replay":
        inputs = [TopicPartition(name, n) for name in topics.inputs for n in range(reports[name].partitions)]
        until_ms = highest_marker(settings, inputs).watermark_ms
        # Once a log has ended, the watermark may never move again, and the request would be kept for good.
        if all(shard.watermark_ms == until_ms and not shard.open_impressions for shard in read_shards(plan)):
            until_ms -= settings.join.window + 1
    with connected(KafkaProducer, settings.kafka, acks="all") as producer:
        for record in forget_records(users, until_ms):
            producer.send(first_shard.topic, record, partition=0).get()

    keeps_ms = {name: reports[name].keeps_ms for name in topics.naming_users(metadata_of(topics, reports).shards)}
    unlimited = [name for name, limit in keeps_ms.items() if limit is None]
    # An impression that is open now is written once more when it closes, and checkpoints may name it for a while.
    last_ms = now_ms + 3 * settings.join.window + max(limit or 0 for limit in keeps_ms.values())
    return Forgotten(len(users), None if unlimited else rfc3339(last_ms // 1000 * 1000), unlimited)
