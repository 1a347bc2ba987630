"""How many shards a namespace was made with. Stored state depends on it, and anyone may add partitions to a topic."""

from typing import Any

from longplay.streams.connection import missing_topics
from longplay.streams.topics import Topics


def count_shards(admin: Any, topics: Topics) -> int:
    """Each shard has a topic of outcomes. The checkpoint log of `match` is made after those, so then all are there."""
    events_name, log_name = topics.events, topics.checkpoint_log("match")
    sizes = {each["name"]: len(each["partitions"]) for each in admin.describe_topics([events_name, log_name])}
    if not sizes[log_name]:
        return sizes[events_name] or topics.plan.settings.topics.shards
    outcomes = [topics.outcomes(shard) for shard in range(sizes[log_name])]
    missing = missing_topics(admin, outcomes)
    return max((shard + 1 for shard, name in enumerate(outcomes) if name not in missing), default=sizes[log_name])
