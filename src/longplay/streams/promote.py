"""`promote` and `rollback`: a stack of promotions in the `models` topic, which every server follows."""

import time
from secrets import token_hex
from typing import NamedTuple

from kafka import KafkaProducer, TopicPartition
from msgspec import Struct

from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError, SettingsError, suggest
from longplay.schemas.rollout import Rollout, share_text
from longplay.state.model_registry import ModelRegistry, pin_records, promotions_record
from longplay.state.promotions import Promotion, RolloutInForce, Served, Split, rolled_back, without_rollout
from longplay.state.storage import Pair
from longplay.streams.connection import connected, oldest_first, reading_client, require_topics
from longplay.streams.status import read_running
from longplay.streams.topics import Topics


class Live(Struct):
    """What servers now serve, outside any rollout. With no `policy`, that is each one's own `[serve] live`."""

    policy: str | None
    snapshot: str | None
    """The snapshot that is pinned, if any."""
    snapshots: list[str]
    """The policy's snapshots that can be pinned."""
    rollout: Rollout | None = None


class Promoted(NamedTuple):
    live: Live
    snapshots: list[str]
    """Those of the policy that was named."""


def check_promotion(plan: Plan, policy: str, ramp: bool) -> None:
    if policy not in plan.policies:
        raise SettingsError(f'There is no policy "{policy}". {suggest(policy, plan.policies)}')
    if ramp and plan.settings.goal is None:
        raise SettingsError(
            "--ramp needs a [goal]: without one, nothing says when to roll back, or when the last step is safe. Add"
            " [goal] here and in the workers' settings, or set the share yourself with --share."
        )


def promote(plan: Plan, policy: str, snapshot: str | None, share: float | None = None, ramp: bool = False) -> Promoted:
    """With a `share` below 1 or with `ramp`, it starts a rollout, or changes the one that is under way."""
    check_promotion(plan, policy, ramp)
    registry = read_registry(plan, policy)
    entries, rollout = {entry.id: entry for entry in registry.snapshots(policy)}, registry.rollout
    earlier = without_rollout(registry.promotions, rollout)
    promotion = Promotion(earlier[-1].number + 1 if earlier else 1, policy, plan.policies[policy].rule, snapshot)
    if ramp or (share or 1) < 1:
        promotion.split = _split(plan, promotion, earlier, rollout, share, ramp)
    promotions = earlier if earlier and earlier[-1].name == promotion.name else [*earlier, promotion]
    if promotions != registry.promotions:  # a repeated command must not use up a rollback, or restart a ramp
        is_pinned = snapshot is None or promotions[-1] is not promotion or registry.pinned(promotion)
        if not is_pinned and snapshot not in entries:
            kept = f"Those kept are: {', '.join(entries)}." if entries else "It has none yet."
            raise LongplayError(f'{policy} has no snapshot "{snapshot}". {kept}')
        if ramp or (plan.policies[policy].blend and not entries):
            _check_workers(plan, policy, ramp)
        pins = [] if is_pinned else pin_records(promotion, entries[snapshot or ""])
        if pins and rollout:  # which may have pinned its own snapshot in the same place
            pins.insert(0, promotions_record(earlier))
        _write(plan, registry, pins, promotions)
    return Promoted(_live(plan, registry, policy), list(entries))


def rollback(plan: Plan) -> Live:
    registry = read_registry(plan)
    _write(plan, registry, [], rolled_back(registry.promotions, registry.rollout))
    return _live(plan, registry)


def _split(
    plan: Plan,
    promotion: Promotion,
    earlier: list[Promotion],
    rollout: RolloutInForce | None,
    share: float | None,
    ramp: bool,
) -> Split:
    """A rollout that is under way keeps its salt, its control and, unless another is given, its share."""
    first = plan.settings.rollout.shares[0]
    if rollout and rollout.assignment:
        if rollout.treatment.name != promotion.name:
            raise LongplayError(
                f"{rollout.treatment.policy} is being rolled out, to {share_text(rollout.share)} of users. End that"
                " with `longplay rollback` first. To change its share, name the same policy and --snapshot."
            )
        if ramp == rollout.split.ramp and share in (None, rollout.share, rollout.split.share):
            return rollout.split
        return Split(token_hex(8), rollout.split.salt, rollout.split.control, share or max(rollout.share, first), ramp)
    control = earlier[-1].served if earlier else Served.unpromoted(plan, plan.live)
    if control.name == promotion.name:
        raise LongplayError(
            f"Every user gets {promotion.policy} already, so it would be its own control. Name another policy, or"
            " check [serve] live."
        )
    return Split(token_hex(8), token_hex(8), control, share or first, ramp)


def _live(plan: Plan, registry: ModelRegistry, complete: str | None = None) -> Live:
    """The registry has all the snapshots of the policy `complete`."""
    rollout = registry.rollout.report(None) if registry.rollout else None
    if (served := registry.served) is None:
        return Live(None, None, [], rollout)
    entries = (registry if served.policy == complete else read_registry(plan, served.policy)).snapshots(served.policy)
    return Live(*served.name, [entry.id for entry in entries], rollout)


def _check_workers(plan: Plan, policy: str, ramp: bool) -> None:
    workers = read_running(plan)
    running = [name for names in workers.policies.values() for name in names]
    if running and policy not in running:
        cause = (
            "so nothing would judge its ramp" if ramp else "and it has no snapshot, so servers would choose at random"
        )
        raise LongplayError(
            f"No worker runs {policy}, {cause}. The workers run {', '.join(running)}. Start one that has {policy} in"
            " its settings, or check --config."
        )
    if ramp and running and policy not in workers.with_goal:
        raise LongplayError("The workers' settings have no [goal], and they judge the ramp. Restart them with these.")


def read_registry(plan: Plan, policy: str | None = None) -> ModelRegistry:
    """It has all the snapshots of `policy`, and of the others only those that are still to be served."""
    topic = Topics(plan).models
    registry = ModelRegistry(topic)
    require_topics(plan.settings.kafka, topic)
    with reading_client(plan.settings.kafka) as consumer:
        for records in oldest_first(consumer, TopicPartition(topic, 0)):
            for record in records:
                registry.add(record.offset, record.key, record.value)
            registry.forget(int(time.time() * 1000), but=policy)
    return registry


def _write(plan: Plan, registry: ModelRegistry, pins: list[Pair], promotions: list[Promotion]) -> None:
    """Sends the records one by one: `pins` before the promotion that needs them, and old steps' deletions after it."""
    registry.promotions = promotions
    id = registry.rollout and registry.rollout.split.id
    deletions = [(key, None) for key, step in registry.steps.items() if step.id != id]
    with connected(KafkaProducer, plan.settings.kafka, acks="all") as producer:
        for key, value in *pins, promotions_record(promotions), *deletions:
            producer.send(Topics(plan).models, value, key, partition=0).get()
