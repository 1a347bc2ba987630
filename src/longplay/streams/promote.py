"""`promote` and `rollback`: a stack of promotions in the `models` topic, which every server follows."""

import time

from kafka import KafkaProducer, TopicPartition
from msgspec import Struct

from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError, SettingsError, suggest
from longplay.state.model_registry import ModelRegistry, Promotion, pin_records, promotions_record
from longplay.state.storage import Pair
from longplay.streams.connection import connected, oldest_first, reading_client, require_topics
from longplay.streams.status import read_running
from longplay.streams.topics import Topics


class Live(Struct):
    """What servers now serve. With no `policy`, that is each one's own `[serve] live`."""

    policy: str | None
    snapshot: str | None
    """The snapshot that is pinned, if any."""
    snapshots: list[str]
    """The policy's snapshots that can be pinned."""


def promote(plan: Plan, policy: str, snapshot: str | None) -> Live:
    if policy not in plan.policies:
        raise SettingsError(f'There is no policy "{policy}". {suggest(policy, plan.policies)}')
    registry = _read(plan, policy)
    promotions, entries = registry.promotions, {entry.id: entry for entry in registry.snapshots(policy)}
    if promotions and (promotions[-1].policy, promotions[-1].snapshot) == (policy, snapshot):
        return Live(policy, snapshot, list(entries))  # a repeated command must not use up a rollback
    promotion = Promotion(promotions[-1].number + 1 if promotions else 1, policy, plan.policies[policy].rule, snapshot)
    if snapshot is not None and snapshot not in entries:
        kept = f"Those kept are: {', '.join(entries)}." if entries else "It has none yet."
        raise LongplayError(f'{policy} has no snapshot "{snapshot}". {kept}')
    if plan.policies[policy].blend and not entries:
        _check_that_it_learns(plan, policy)
    pins = [] if snapshot is None else pin_records(promotion, entries[snapshot])
    _write(plan, [*pins, promotions_record([*promotions, promotion])])
    return Live(policy, snapshot, list(entries))


def rollback(plan: Plan) -> Live:
    registry = _read(plan, None)
    if not registry.promotions:
        raise LongplayError("Nothing is promoted, so there is nothing to undo. Servers serve their [serve] live.")
    promotions = registry.promotions[:-1]
    _write(plan, [promotions_record(promotions)])
    return _live(plan, promotions)


def read_live(plan: Plan) -> Live:
    return _live(plan, _read(plan, None).promotions)


def _live(plan: Plan, promotions: list[Promotion]) -> Live:
    if not promotions:
        return Live(None, None, [])
    policy = promotions[-1].policy
    return Live(policy, promotions[-1].snapshot, [entry.id for entry in _read(plan, policy).snapshots(policy)])


def _check_that_it_learns(plan: Plan, policy: str) -> None:
    running = [name for names in read_running(plan).policies.values() for name in names]
    if running and policy not in running:
        raise LongplayError(
            f"{policy} has no snapshot, and no worker runs it, so servers would choose at random. The workers run"
            f" {', '.join(running)}. Start one that has {policy} in its settings, or check --config."
        )


def _read(plan: Plan, policy: str | None) -> ModelRegistry:
    topic = Topics(plan).models
    registry = ModelRegistry(topic)
    require_topics(plan.settings.kafka, topic)
    with reading_client(plan.settings.kafka) as consumer:
        for records in oldest_first(consumer, TopicPartition(topic, 0)):
            for record in records:
                registry.add(record.offset, record.key, record.value)
            registry.forget(int(time.time() * 1000), but=policy)
    return registry


def _write(plan: Plan, records: list[Pair]) -> None:
    """Sends the records one by one, so that a promotion is never there before the snapshot that it pins."""
    with connected(KafkaProducer, plan.settings.kafka, acks="all", allow_auto_create_topics=False) as producer:
        for key, value in records:
            producer.send(Topics(plan).models, value, key, partition=0).get()
