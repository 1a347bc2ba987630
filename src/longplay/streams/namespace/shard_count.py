"""This module finds how many shards a namespace was made with.

Stored state depends on that, and anyone may add partitions to a topic.
"""

from typing import Any

from kafka import TopicPartition

from longplay.streams.connecting.connection import missing_topics, reading_client
from longplay.streams.namespace.topics import Topics


def count_shards(admin: Any, topics: Topics) -> int:
    """Counts the shards by their topics of outcomes, which are all there once the checkpoint log of `match` is."""
    events_name = topics.events
    log_name = topics.checkpoint_log("match")
    sizes = {each["name"]: len(each["partitions"]) for each in admin.describe_topics([events_name, log_name])}
    if not sizes[log_name]:
        return sizes[events_name] or topics.plan.settings.topics.shards
    outcomes = [topics.outcomes(shard) for shard in range(sizes[log_name])]
    missing = missing_topics(admin, outcomes)
    shards = max((shard + 1 for shard, name in enumerate(outcomes) if name not in missing), default=1)
    if shards == sizes[log_name]:
        return shards
    # Partitions were added, or the last shards' topics were deleted. Only a real shard has written a checkpoint.
    with reading_client(topics.plan.settings.kafka) as consumer:
        ends = consumer.end_offsets([TopicPartition(log_name, number) for number in range(shards, sizes[log_name])])
    return max([shards, *(partition.partition + 1 for partition, end in ends.items() if end)])
