"""Follows the `models` topic, and works out which policies a deciding process serves just now."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import structs

from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.schemas.errors import FormatError
from longplay.schemas.rollout import Assignment, share_text
from longplay.serving.challengers import Share
from longplay.serving.choosing import try_out
from longplay.serving.policy_follower import PolicyFollower
from longplay.serving.rollouts import Arms
from longplay.state.model_registry import Entry, ModelRegistry
from longplay.state.promotions import RolloutInForce, Served, without_rollout

log = logging.getLogger(__name__)


class _FollowedShare(NamedTuple):
    follower: PolicyFollower
    share: float


class _InUse(NamedTuple):
    """The policies that users get. There is a treatment and an assignment only during a rollout."""

    control: PolicyFollower
    treatment: PolicyFollower | None = None
    assignment: Assignment | None = None
    challengers: tuple[_FollowedShare, ...] = ()
    """All that are declared. Each is served only while it can be."""

    @property
    def followers(self) -> list[PolicyFollower]:
        arms = [self.control, self.treatment] if self.treatment else [self.control]
        return list(dict.fromkeys([*arms, *(each.follower for each in self.challengers)]))


class LivePolicy:
    """The policy in force, the challengers and, during a rollout, the policy on trial.

    A policy that cannot be served would choose at random, so the last one that can is served in its place.
    One thread calls `take`, and any may read: what they share is replaced whole.
    """

    def __init__(self, plan: Plan, topic: str, key: Callable[[], bytes]) -> None:
        self._plan = plan
        self._registry = ModelRegistry(topic)
        self._read_key = key
        self._default = Served.unpromoted(plan, plan.live)
        self._followers = [PolicyFollower(plan, self._default)]
        """The followers of the policies that are served, and of those that should be."""
        self._in_use = _InUse(control=self._followers[0])
        self.rollout: RolloutInForce | None = None
        self.key = b""
        self.problems: dict[str, str] = {}
        """By policy, why it is not served as it should be, and what is served in its place."""
        self.is_at_random_by_fault = False
        """Whether snapshots cannot be loaded, and there is nothing else to serve."""

    def arms(self, time_ms: int) -> Arms:
        control, treatment, assignment, _ = self._in_use
        return Arms(control.at(time_ms), treatment.at(time_ms) if treatment else None, assignment)

    def served_alone(self, time_ms: int) -> Snapshot | None:
        """Returns the snapshot that makes every decision, or None beside a rollout or a challenger."""
        control, treatment, _, challengers = self._in_use
        return None if treatment or challengers else control.at(time_ms)

    def challengers(self, time_ms: int) -> list[Share]:
        """Returns the challengers that can be served. The others' shares go back to the live policy."""
        declared = self._in_use.challengers
        return [Share(follower.at(time_ms), share) for follower, share in declared if follower.can_serve(time_ms)]

    def at(self, time_ms: int) -> Snapshot:
        """Returns the snapshot that the users outside any rollout get."""
        return self._in_use.control.at(time_ms)

    @property
    def pinned(self) -> str | None:
        """The id of the snapshot that those users get, if a promotion has pinned one."""
        return self._in_use.control.served.snapshot

    def take(self, records: Sequence[Any], caught_up: bool, now_ms: int) -> None:
        """Takes records of the topic. What is served changes only once the reader has caught up."""
        for record in records:
            try:
                self._registry.add(record.offset, record.key, record.value)
            except FormatError as error:
                log.error("%s", error)
        self._registry.drop_replaced(now_ms)
        if caught_up:
            self._arrange(now_ms)

    def drop_promotions(self) -> bool:
        """Drops the promotions of a topic that was deleted and made again. Returns whether any was in force."""
        had_any = bool(self._registry.arms)
        self._registry.drop_promotions()
        return had_any

    def expect_snapshot(self, logged_ms: int) -> None:
        for follower in self._in_use.followers:
            follower.expect_snapshot(logged_ms)

    def stale(self, now_ms: int) -> list[str]:
        """Returns the policies whose newest snapshot came after it should have taken effect, or is overdue."""
        skipped_until_ms = self._registry.skipped_until_ms
        late = [each.served.policy for each in self._in_use.followers if each.is_stale(now_ms, skipped_until_ms)]
        return [policy for policy in late if policy not in self.problems]

    def _arrange(self, now_ms: int) -> None:
        """Chooses the control and the treatment from what the registry now holds."""
        rollout = self._registry.rollout
        tried = self._follow_until_one_can_serve(now_ms)
        preferred = tried[0]
        control = tried[-1] if tried[-1].can_serve(now_ms) else preferred
        wanted = [preferred]
        in_use = _InUse(control=control)
        if rollout and rollout.assignment and rollout.treatment.name != control.served.name:
            treatment = self._follow(rollout.treatment, now_ms)
            wanted.append(treatment)
            # Before any first snapshot both are uniform, and nobody is the worse for the rollout.
            if treatment.can_serve(now_ms) or not (control.can_serve(now_ms) or self._fault(treatment)):
                assignment = structs.replace(rollout.assignment, control=control.served.policy)
                in_use = _InUse(control=control, treatment=treatment, assignment=assignment)
        self._followers = [*tried, *wanted[1:], *self._followers]  # a challenger may be one of those
        in_use = in_use._replace(challengers=tuple(self._follow_challengers(now_ms)))
        if in_use != self._in_use:
            _log_change(in_use)
        self._followers = [*tried, *wanted[1:], *in_use.followers]
        self._in_use = in_use
        self.rollout = rollout
        self.problems = dict([*self._challengers_problems(now_ms), *self._problems(wanted, now_ms)])
        self.is_at_random_by_fault = control.load_error is not None and not control.can_serve(now_ms)

    def _follow_until_one_can_serve(self, now_ms: int) -> list[PolicyFollower]:
        """Returns a follower for each policy in order of preference, up to the first that can be served."""
        tried: list[PolicyFollower] = []
        for served in self._in_order_of_preference():
            if all(each.served.name != served.name for each in tried):
                follower = self._follow(served, now_ms)
                tried.append(follower)
                if follower.can_serve(now_ms):
                    break
        return tried

    def _in_order_of_preference(self) -> Iterator[Served]:
        """Yields the possible controls: what is promoted, what each rollback would give, and `[serve] live`."""
        registry = self._registry
        for promotion in reversed(without_rollout(registry.promotions, registry.rollout)):
            yield promotion.served
        rollout = registry.rollout
        if rollout and rollout.assignment and rollout.treatment.name == self._default.name:
            yield rollout.split.control  # or this server would give the treatment to everyone
        workers_live = registry.unpromoted
        if workers_live and self._has_no_settings:
            yield workers_live
        yield self._default
        if workers_live and not registry.learner_of(self._default.policy):
            yield workers_live

    @property
    def _has_no_settings(self) -> bool:
        settings = self._plan.settings
        return settings.has_default_definitions and settings.serve.live is None and not settings.serve.challengers

    def _follow_challengers(self, now_ms: int) -> Iterator[_FollowedShare]:
        """Yields the challengers of the settings or, if it has none at all, those of the workers."""
        registry = self._registry
        if not self._has_no_settings:
            for name, share in self._plan.settings.serve.challengers.items():
                yield _FollowedShare(self._follow(Served.unpromoted(self._plan, name), now_ms), share)
        elif "learn" in registry.agents:
            for name, share in registry.agents["learn"].challengers.items():
                if served := registry.as_learned(name):
                    yield _FollowedShare(self._follow(served, now_ms), share)

    def _follow(self, served: Served, now_ms: int) -> PolicyFollower:
        """Returns a policy's follower, brought up to date. An existing one is kept, with what it has loaded."""
        learner = self._registry.learner_of(served.policy)
        if learner and (served.is_promoted or served.rule.needs_snapshots):
            # What the workers run under this name counts: it may have no snapshots, or a new exploration.
            served = structs.replace(served, rule=learner.policies[served.policy])
        known = (each for each in self._followers if each.served == served)
        follower = next(known, None) or PolicyFollower(self._plan, served)
        follower.arrange(self._registry, self._load, now_ms)
        return follower

    def _problems(self, wanted: list[PolicyFollower], now_ms: int) -> Iterator[tuple[str, str]]:
        """Yields each wanted policy that is not served as it should be, with the reason."""
        in_use = self._in_use
        for follower in wanted:
            fault = self._fault(follower)
            if follower not in in_use.followers:
                cause = fault or "It has no snapshot in effect yet, and is served once it has."
                yield (
                    follower.served.policy,
                    f"{_name(follower)} is not served, and {_name(in_use.control)} is. {cause}",
                )
            elif fault and follower.can_serve(now_ms):
                yield follower.served.policy, f"{_name(follower)} is served from an older snapshot. {fault}"
            elif fault:
                yield follower.served.policy, f"{_name(follower)} chooses at random. {fault}"

    def _challengers_problems(self, now_ms: int) -> Iterator[tuple[str, str]]:
        """Yields each challenger with a fault. To wait for a first snapshot is none."""
        for follower, _ in self._in_use.challengers:
            if fault := self._fault(follower):
                served = "is served from an older snapshot" if follower.can_serve(now_ms) else "gives its share back"
                yield follower.served.policy, f"The challenger {_name(follower)} {served}. {fault}"

    def _fault(self, follower: PolicyFollower) -> str | None:
        """Returns why waiting would not bring the policy's newest snapshot, or None if it would."""
        if follower.load_error or follower.has_snapshots or not follower.served.rule.needs_snapshots:
            return follower.load_error
        if follower.served.snapshot:
            return "The pinned snapshot is missing from Kafka. Promote the policy again."
        if "learn" in self._registry.agents and not self._registry.learner_of(follower.served.policy):
            return "It has no snapshot, and no worker runs it. Give this process the workers' settings."
        return None

    def _load(self, entry: Entry) -> Snapshot:
        snapshot = entry.load()
        self.key = self._read_key()
        try_out(snapshot, self.key)
        return snapshot


def _log_change(in_use: _InUse) -> None:
    trial = ""
    if in_use.treatment and in_use.assignment:
        trial = f", and {_name(in_use.treatment)} to {share_text(in_use.assignment.share)} of users"
    log.info("Serving %s%s.", _name(in_use.control), trial)
    for follower, share in in_use.challengers:
        if follower.served.policy == in_use.control.served.policy and not trial:
            continue  # a policy does not challenge itself
        log.info("The challenger %s gets %s of requests while it can be served.", _name(follower), share_text(share))


def _name(follower: PolicyFollower) -> str:
    policy, pin = follower.served.name
    return f"{policy} (snapshot {pin})" if pin else policy
