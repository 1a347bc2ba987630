"""`promote` and `rollback` change a stack of promotions in the `models` topic, which every server follows."""

import time
from collections.abc import Iterator, Sequence
from secrets import token_hex
from typing import NamedTuple

from msgspec import Struct

from longplay.config.agent_settings import AgentSettings
from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError, MissingTopic, SettingsError, suggest
from longplay.schemas.rollout import Rollout, salt_of, share_text
from longplay.state.model_registry import Entry, ModelRegistry, pin_records, promotions_record
from longplay.state.promotions import Promotion, RolloutInForce, Served, Split, rolled_back, without_rollout
from longplay.state.storage import Pair
from longplay.streams.commands.running_system import read_registry
from longplay.streams.commands.status import agents_at_work, read_beats
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.outbox import OutgoingRecord
from longplay.streams.sending.producer import write_in_order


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
    unpromoted: str | None
    """The `[serve] live` of the workers, if they have said."""
    warnings: list[str] = []
    """The reasons why some servers may be unable to serve what is promoted."""
    is_unguarded: bool = False
    """Whether it is a ramp whose learner has no `[rollout] guardrails`."""


def check_promotion(plan: Plan, policy: str, ramp: bool, workers_policies: Sequence[str] = ()) -> None:
    """Checks a promotion against the command's own settings. `workers_policies` only adds to the suggested names."""
    if policy not in plan.policies:
        raise SettingsError(f'There is no policy "{policy}". {suggest(policy, [*plan.policies, *workers_policies])}')
    if ramp and plan.settings.goal is None:
        raise SettingsError(
            "--ramp needs a [goal]: without one, nothing says when to roll back, or when the last step is safe. Add"
            " [goal] here and in the workers' settings, or set the share yourself with --share."
        )


def promote(plan: Plan, policy: str, snapshot: str | None, share: float | None = None, ramp: bool = False) -> Promoted:
    """Promotes a policy. With a `share` below 1 or with `ramp`, it starts a rollout, or changes the present one."""
    registry = read_registry(plan, policy)
    entries = {entry.id: entry for entry in registry.snapshots(policy)}
    rollout = registry.rollout
    is_rollout = ramp or (share or 1) < 1
    learner = _learner(plan, registry, policy, ramp)
    rule = learner.policies[policy]
    warnings = list(_reasons_not_to_serve(learner, policy, list(entries.values())))
    earlier = without_rollout(registry.promotions, rollout)
    promotion = Promotion(number=earlier[-1].number + 1 if earlier else 1, policy=policy, rule=rule, snapshot=snapshot)
    if is_rollout:
        control = earlier[-1].served if earlier else registry.unpromoted or Served.unpromoted(plan, plan.live)
        promotion.split = _split(promotion, control, rollout, share, ramp, learner.first_share)
    promotions = earlier if earlier and earlier[-1].name == promotion.name else [*earlier, promotion]
    if promotions != registry.promotions:  # a repeated command must not use up a rollback, or restart a ramp
        pins = _pins(registry, promotion, entries) if promotions[-1] is promotion else []
        if ramp or (is_rollout and not (rollout and rollout.assignment)):
            _require_worker(plan, registry, policy, "so nothing would judge its rollout")
        elif rule.needs_snapshots and not entries:
            _require_worker(plan, registry, policy, "and it has no snapshot, so servers could never serve it")
        if pins and rollout:  # which may have pinned its own snapshot in the same place
            pins.insert(0, promotions_record(earlier))
        _write(plan, registry, pins, promotions)
    return Promoted(
        live=_live(plan, registry, policy),
        unpromoted=registry.workers_live,
        warnings=warnings,
        is_unguarded=ramp and not any(name.startswith("[rollout] guardrails.") for name in learner.values),
    )


def rollback(plan: Plan) -> Promoted:
    try:
        registry = read_registry(plan)
    except MissingTopic as error:
        raise LongplayError(
            f"{error} If it was deleted, servers go on with what they had. Making it again ends all promotions."
        ) from None
    _write(plan, registry, [], rolled_back(registry.promotions, registry.rollout, time.time_ns() // 1_000_000))
    return Promoted(live=_live(plan, registry), unpromoted=registry.workers_live)


def _pins(registry: ModelRegistry, promotion: Promotion, entries: dict[str, Entry]) -> list[Pair]:
    """Returns the records that copy the promotion's snapshot, or none if it names none or that is pinned already."""
    if promotion.snapshot is None or registry.pinned(promotion):
        return []
    if promotion.snapshot not in entries:
        kept = f"Those kept are: {', '.join(entries)}." if entries else "It has none yet."
        raise LongplayError(f'{promotion.policy} has no snapshot "{promotion.snapshot}". {kept}')
    return pin_records(promotion, entries[promotion.snapshot])


def _learner(plan: Plan, registry: ModelRegistry, policy: str, ramp: bool) -> AgentSettings:
    """Returns the settings of the agent that runs the policy or, if none does, the command's own."""
    learner = registry.learner_of(policy)
    if learner is None:
        check_promotion(plan, policy, ramp, [name for each in registry.agents.values() for name in each.policies])
        [agent] = [agent for agent, policies in plan.learners.items() if policy in policies]
        return AgentSettings.of(plan, agent)
    if policy in plan.policies and not plan.settings.has_default_definitions:
        learner.require_same(plan, [f"[policies.{policy}]"])
    if ramp and not learner.has_goal:
        raise LongplayError(
            "--ramp needs a [goal], and the workers' settings have none. Restart them with one, or set the share"
            " yourself with --share."
        )
    return learner


def _split(
    promotion: Promotion,
    control: Served,
    rollout: RolloutInForce | None,
    share: float | None,
    ramp: bool,
    first_share: float,
) -> Split:
    """Returns a rollout's split. One that is under way keeps its salt, its control and, by default, its share."""
    if rollout and rollout.assignment:
        if rollout.treatment.name != promotion.name:
            raise LongplayError(
                f"{rollout.treatment.policy} is being rolled out, to {share_text(rollout.share)} of users. End that"
                " with `longplay rollback` first. To change its share, name the same policy and --snapshot."
            )
        if ramp == rollout.split.ramp and share in (None, rollout.share, rollout.split.share):
            return rollout.split
        share = share or max(rollout.share, first_share)
        return Split(id=token_hex(8), salt=rollout.split.salt, control=rollout.split.control, share=share, ramp=ramp)
    if control.name == promotion.name:
        raise LongplayError(
            f"Every user gets {promotion.policy} already, so it would be its own control. Name another policy, or"
            " check the workers' [serve] live."
        )
    salt = salt_of(token_hex(8))
    return Split(id=token_hex(8), salt=salt, control=control, share=share or first_share, ramp=ramp)


def _reasons_not_to_serve(learner: AgentSettings, policy: str, entries: list[Entry]) -> Iterator[str]:
    is_in_effect = any(each.label.effective_ms <= time.time() * 1000 for each in entries)
    if learner.policies[policy].needs_snapshots and not is_in_effect:
        yield f"{policy} has no snapshot in effect yet. Until it has, servers keep what they serve."
    if entries and not learner.has_signing_key and entries[-1].load().is_signed:
        yield (
            f"The workers have no [worker] signing_key, so {policy} is signed with a key that only their state folder"
            " has. A server that lacks it keeps what it serves, and raises policy_not_served."
        )


def _live(plan: Plan, registry: ModelRegistry, complete: str | None = None) -> Live:
    """Returns what servers now serve. The registry must have all the snapshots of the policy `complete`."""
    rollout = registry.rollout.report(None) if registry.rollout else None
    if (served := registry.served) is None:
        return Live(policy=None, snapshot=None, snapshots=[], rollout=rollout)
    if served.policy != complete:
        registry = read_registry(plan, served.policy)
    entries = registry.snapshots(served.policy)
    return Live(
        policy=served.policy, snapshot=served.snapshot, snapshots=[each.id for each in entries], rollout=rollout
    )


def _require_worker(plan: Plan, registry: ModelRegistry, policy: str, or_else: str) -> None:
    """Raises if no worker runs the policy. Nothing is refused before a first worker has started."""
    if not registry.agents:
        return
    learners = [registry.agents[agent] for agent in agents_at_work(read_beats(plan), registry)]
    running = [name for learner in learners for name in learner.policies]
    if running and policy not in running:
        raise LongplayError(
            f"No worker runs {policy}, {or_else}. The workers run {', '.join(running)}. Start one that has {policy} in"
            " its settings, or check --config."
        )


def _write(plan: Plan, registry: ModelRegistry, pins: list[Pair], promotions: list[Promotion]) -> None:
    """Sends the records one by one: `pins` before the promotion that needs them, and old steps' deletions after it."""
    registry.promotions = promotions
    id = registry.rollout.split.id if registry.rollout else None
    deletions = [(key, None) for key, step in registry.steps.items() if step.id != id]
    records = [*pins, promotions_record(promotions), *deletions]
    topic = Topics(plan).models
    write_in_order(plan.settings.kafka, [(topic, OutgoingRecord(key, value)) for key, value in records])
