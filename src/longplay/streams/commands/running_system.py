"""A command learns of the running system from the `models` topic, so that it need not trust its own settings."""

import time

from kafka import TopicPartition

from longplay.config.plan import Plan
from longplay.state.model_registry import ModelRegistry
from longplay.streams.connecting.connection import oldest_first, reading_client, require_topics
from longplay.streams.namespace.topics import Topics


def read_registry(plan: Plan, policy: str | None = None) -> ModelRegistry:
    """Reads the registry, with all the snapshots of `policy`, and of the others those that are still to be served."""
    topic = Topics(plan).models
    registry = ModelRegistry(topic)
    require_topics(plan.settings.kafka, topic)
    with reading_client(plan.settings.kafka) as consumer:
        for records in oldest_first(consumer, TopicPartition(topic, 0)):
            for record in records:
                registry.add(record.offset, record.key, record.value)
            registry.drop_replaced(int(time.time() * 1000), but=policy)
    return registry


def require_same_input(plan: Plan) -> None:
    """Raises unless intake has the same topics and clock. Events that were sent anyway would be lost in silence."""
    if intake := read_registry(plan).agents.get("intake"):
        intake.require_same(plan, ["[topics]", "[join] window", "[join] clock"])
