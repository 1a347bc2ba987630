"""`longplay forget` asks `reward` to forget users, by a record among its input, and removes them from `users`."""

import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
from kafka import TopicPartition
from msgspec import Struct

from longplay.config.agent_settings import AgentSettings
from longplay.config.plan import Plan
from longplay.schemas.columns import id_hashes
from longplay.schemas.errors import LongplayError
from longplay.schemas.packed import ForgetRequest, ShardOutcomes
from longplay.schemas.packing import pack
from longplay.schemas.records import Form
from longplay.schemas.times import rfc3339
from longplay.streams.commands.publish import highest_marker
from longplay.streams.commands.running_system import read_registry
from longplay.streams.commands.status import read_shards
from longplay.streams.connecting.connection import newest_first, oldest_first, reading_client, run_blocking
from longplay.streams.namespace.topic_checks import TopicReport, inspect_topics, metadata_of, raise_errors
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.outbox import OutgoingRecord, form_headers
from longplay.streams.sending.producer import command_producer, write_in_order

_USERS_PER_RECORD = 100_000


class Forgotten(Struct):
    users: int
    expired_by: str | None
    """When the last record that names them will be gone, by the topics' settings. None if some topic has no limit."""
    unlimited_topics: list[str]
    reaches_new_namespaces: bool
    """Whether a namespace that comes to read the same impressions will forget them too."""


def forget_requests(users: Collection[str], time_ms: int, is_time_of_arrival: bool) -> list[ForgetRequest]:
    hashes = np.unique(id_hashes(users)[:, 0])
    parts = (hashes[start : start + _USERS_PER_RECORD] for start in range(0, len(hashes), _USERS_PER_RECORD))
    return [ForgetRequest(part, time_ms, is_time_of_arrival) for part in parts]


def forget(plan: Plan, users: Collection[str]) -> Forgotten:
    topics = Topics(plan)
    agents = read_registry(plan).agents
    for agent in agents.keys() & {"intake", "reward"}:
        agents[agent].require_same(plan, ["[topics]"])
    reward = agents.get("reward") or AgentSettings.of(plan, "reward")
    reports = inspect_topics(topics)
    raise_errors(reports)
    with reading_client(plan.settings.kafka) as consumer:
        _require_first_outcome(consumer, topics)
        now_ms = _now_ms(consumer, topics)
    if reward.is_on_wall_clock:
        time_ms = now_ms + reward.grace_ms
    else:
        time_ms = _replayed_until_ms(plan, reports, reward.window_ms)

    records = []
    for request in forget_requests(users, time_ms, reward.is_on_wall_clock):
        if topics.forgotten in reports:
            records.append((topics.forgotten, OutgoingRecord(key=None, value=pack(request))))
        asking = ShardOutcomes.asking(request.under(reward.window_ms))
        records.append((topics.outcomes(0), OutgoingRecord(key=None, value=pack(asking))))
    write_in_order(plan.settings.kafka, records)
    _write_tombstones(plan, topics.users, reports[topics.users].partitions, users)
    return _report(topics, reports, len(users), now_ms, reward.window_ms)


def _write_tombstones(plan: Plan, topic: str, partitions: int, users: Collection[str]) -> None:
    """Writes a tombstone for each user, which makes compaction delete the user's records."""
    keys = {user.encode() for user in users}
    by_partition = {0: keys} if partitions == 1 else _keys_by_partition(plan, topic, partitions, keys)
    headers = form_headers(Form.USER)

    async def write() -> None:
        async with command_producer(plan.settings.kafka) as producer:
            for partition, own_keys in by_partition.items():
                tombstones = [OutgoingRecord(key=key, value=None, headers=headers) for key in sorted(own_keys)]
                await producer.append(topic, partition, tombstones)

    try:
        run_blocking(write())
    except LongplayError as error:
        raise LongplayError(
            f"The workers will forget the users, but {topic} may still have their records. {error} Then run"
            " `longplay forget` again."
        ) from None


def _keys_by_partition(plan: Plan, topic: str, partitions: int, keys: set[bytes]) -> dict[int, set[bytes]]:
    """Reads the topic to find where each key is, since compaction is by partition, and partitioners differ."""
    found: dict[int, set[bytes]] = defaultdict(set)
    with reading_client(plan.settings.kafka) as consumer:
        for partition in range(partitions):
            for records in oldest_first(consumer, TopicPartition(topic, partition)):
                found[partition] |= keys.intersection(record.key for record in records)
    return found


def _require_first_outcome(consumer: Any, topics: Topics) -> None:
    """Raises if shard 0 has written nothing yet.

    `reward` takes a record there as the sign that the shard no longer needs release 0.1's checkpoint.
    """
    first_shard = TopicPartition(topics.outcomes(0), 0)
    if not consumer.end_offsets([first_shard])[first_shard]:
        raise LongplayError(
            f"The join has yet to run in the namespace {topics.namespace}, so nobody was forgotten. Check the"
            " namespace, or start `longplay worker` and try again."
        )


def _now_ms(consumer: Any, topics: Topics) -> int:
    """Returns the later of this machine's time and the broker's, since events arrive by the broker's clock."""
    stamps_ms = [record.timestamp for record in newest_first(consumer, TopicPartition(topics.events, 0), 1)]
    return max([int(time.time() * 1000), *stamps_ms])


def _report(topics: Topics, reports: dict[str, TopicReport], users: int, now_ms: int, window_ms: int) -> Forgotten:
    """Works out when the last record that names the users will be gone."""
    naming = topics.naming_users(metadata_of(topics, reports).shards)
    keeps_ms = {name: reports[name].keeps_ms for name in naming if name in reports}
    unlimited = [name for name, limit in keeps_ms.items() if limit is None]
    # An impression that is open now is written once more when it closes, and checkpoints may name it for a while.
    written_for_ms = dict.fromkeys(keeps_ms, 3 * window_ms) | {topics.forgotten: 0}
    last_ms = now_ms + max(written_for_ms[name] + (limit or 0) for name, limit in keeps_ms.items())
    return Forgotten(
        users=users,
        expired_by=None if unlimited else rfc3339(last_ms // 1000 * 1000),
        unlimited_topics=unlimited,
        reaches_new_namespaces=topics.forgotten in reports,
    )


def _replayed_until_ms(plan: Plan, reports: dict[str, TopicReport], window_ms: int) -> int:
    inputs = [TopicPartition(name, n) for name in Topics(plan).inputs for n in range(reports[name].partitions)]
    until_ms = highest_marker(plan.settings, inputs).watermark_ms
    # Once a log has ended, the watermark may never move again, and the request would be kept for good.
    if all(shard.watermark_ms == until_ms and not shard.open_impressions for shard in read_shards(plan, window_ms)):
        return until_ms - window_ms - 1
    return until_ms
