"""The groupings, rewards and policies that the settings declare, built and checked against each other."""

import json
from collections.abc import Callable
from typing import Any

from msgspec import structs
from xxhash import xxh32_intdigest

from longplay.bandit.exploration import EXPLORATIONS
from longplay.bandit.models import BUILT_IN
from longplay.bandit.policy import PolicyDefinition, Schedule
from longplay.config.groupings import read_grouping
from longplay.config.policies import PolicyKeys, read_policy
from longplay.config.settings import DEFAULT_DEFINITIONS, Settings
from longplay.config.tables import read_choice
from longplay.groups.methods import METHODS
from longplay.rewards.functions import REWARDS, RewardFunction
from longplay.schemas.errors import SettingsError, suggest
from longplay.schemas.setting_types import SettingsTable, import_name
from longplay.schemas.summary import LOGGED
from longplay.schemas.times import Duration

NamedFunction = tuple[str, Callable[[bytes], Any]]
Definitions = dict[str, str]
"""What some state was computed from, as text, by the name of its section."""

MAX_DEFINITIONS = 100
MAX_ESTIMATES = 1000
MAX_WAITING_SNAPSHOTS = 256


class Plan:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        if max(map(len, (settings.groupings, settings.rewards, settings.policies))) > MAX_DEFINITIONS:
            raise SettingsError(f"There are over {MAX_DEFINITIONS} groupings, rewards or policies. Declare fewer.")
        self.decoder = _decoder(settings.intake.decoder) if settings.intake.decoder else None
        self.groupings = {name: read_grouping(name, table) for name, table in settings.groupings.items()}
        self.raw_features = sorted(
            {raw_feature for grouping in self.groupings.values() for raw_feature in grouping.method.raw_features}
        )
        self.rewards = {name: self._reward(name, table) for name, table in settings.rewards.items()}
        if not self.rewards:
            raise SettingsError(
                "No reward is declared, and declaring a grouping or a policy removes the default ones. Add one, such"
                ' as [rewards.stream_30s] with kind = "threshold".'
            )
        self.schedule = _schedule(settings)
        self.learners: dict[str, list[str]] = {"learn": []}
        """The policies of each learning agent."""
        self.policies = {name: self._policy(name, table) for name, table in settings.policies.items()}
        self.metrics = list(dict.fromkeys(self.rewards if settings.shadow.metrics is None else settings.shadow.metrics))
        for metric in self.metrics:
            _check_name(metric, self.rewards, "[shadow] metrics", "reward")
        if len(self.metrics) * len(self.policies) > MAX_ESTIMATES:
            raise SettingsError(f"Policies × metrics is over {MAX_ESTIMATES}. Name fewer in [shadow] metrics.")
        if settings.serve.live is not None:
            _check_name(settings.serve.live, self.policies, "[serve] live", "policy")

    def join_definitions(self) -> Definitions:
        join = self.settings.join
        return {
            "join": f'window = "{join.window}", clock = "{join.clock}"',
            **{f"groupings.{name}": _text(*definition) for name, definition in self.groupings.items()},
            **{f"rewards.{name}": _text(reward) for name, reward in self.rewards.items()},
        }

    def fingerprints(self) -> dict[str, int]:
        """A hash of each grouping's definition, and of each reward's with its grouping's, by section."""
        texts = self.join_definitions()
        del texts["join"]
        for name, reward in self.rewards.items():
            texts[f"rewards.{name}"] += texts[f"groupings.{reward.grouping}"] if reward.grouping else ""
        return {place: xxh32_intdigest(text.encode()) for place, text in texts.items()}

    def rewards_used(self, agent: str) -> list[str]:
        """The metrics, and the rewards that the agent's policies learn."""
        learned = (self.policies[name].reward for name in self.learners[agent])
        return list(dict.fromkeys([*self.metrics, *filter(None, learned)]))

    def learn_definitions(self, agent: str) -> Definitions:
        """Returns the definitions of an agent's policies, and of all that their rewards and metrics depend on."""
        policies = {name: self.policies[name] for name in self.learners[agent]}
        rewards = self.rewards_used(agent)
        groupings = [self.rewards[name].grouping for name in rewards]
        used = {"join", *(f"rewards.{name}" for name in rewards), *(f"groupings.{name}" for name in groupings)}
        return {place: text for place, text in self.join_definitions().items() if place in used} | {
            f"policies.{name}": _policy_text(policy) for name, policy in policies.items()
        }

    @property
    def live(self) -> str:
        """The policy that is served until another is promoted."""
        if not self.policies:
            raise SettingsError('No policy is declared. Add one, such as [policies.first] with explore = "uniform".')
        return self.settings.serve.live or next(iter(self.policies))

    def dropped(self, stored: Definitions, wanted: Definitions) -> list[str]:
        """Returns the sections that have state but are no longer declared. It refuses settings that declare nothing."""
        places = [f"[{place}]" for place in stored if place not in wanted]
        if places and self.settings.rewards is DEFAULT_DEFINITIONS["rewards"]:
            raise SettingsError(
                f"No grouping, reward or policy is declared, so the state of {', '.join(places)} would be lost."
                " Name the settings with --config."
            )
        return places

    def ring(self, policy: str) -> int:
        """How many of its snapshots stay published: those to keep, and those that have yet to take effect."""
        learn, every_ms = self.settings.learn, self.policies[policy].snapshot_every or self.schedule.every_ms
        return learn.keep_snapshots + learn.delay // every_ms

    def pickles(self, agent: str) -> bool:
        """Whether the agent has a stock river model, and so needs a signing key."""
        return any(self.policies[name].model not in (None, *BUILT_IN) for name in self.learners[agent])

    def _reward(self, name: str, table: SettingsTable) -> RewardFunction:
        reward: RewardFunction = read_choice(table, "kind", REWARDS, f"rewards.{name}")
        if reward.grouping is not None:
            _check_name(reward.grouping, self.groupings, f"[rewards.{name}] grouping", "grouping")
        return reward

    def _policy(self, name: str, table: SettingsTable) -> PolicyDefinition:
        place = f"policies.{name}"
        if name == LOGGED:
            raise SettingsError(f'[{place}] has the name of what really happened. Choose another, such as "live".')
        keys, policy = read_policy(table, place)
        if keys.reward is not None:
            _check_name(keys.reward, self.rewards, f"[{place}] reward", "reward")
        _check_waiting(policy.snapshot_every or self.schedule.every_ms, self.schedule.lag_ms, place)
        self.learners.setdefault(f"learn-{keys.group}" if keys.group else "learn", []).append(name)
        return policy


def check_definitions(stored: Definitions, wanted: Definitions) -> None:
    """Refuse to go on with state that was computed from another definition of the same name."""
    for place, text in wanted.items():
        if stored.get(place, text) != text:
            way_out = "use a new [topics] namespace" if place == "join" else "give the new definition a new name"
            raise SettingsError(
                f"[{place}] has changed. The stored state was computed with {stored[place]}, and the settings now say"
                f" {text}. Change it back, or {way_out}, which starts afresh."
            )


def _decoder(name: str) -> NamedFunction:
    if not callable(function := import_name(name, "[intake] decoder")):
        raise SettingsError(f'[intake] decoder is "{name}", which is not a function. Name one that takes bytes.')
    return name, function


def _check_name(name: str, declared: dict[str, Any], place: str, what: str) -> None:
    if name not in declared:
        raise SettingsError(f'{place} names "{name}", and no such {what} is declared. {suggest(name, declared)}')


def _schedule(settings: Settings) -> Schedule:
    lag_ms = settings.join.window + settings.join.grace + settings.learn.delay
    every_ms = settings.learn.snapshot_every or max(settings.join.window // 8, lag_ms // 100, Duration("1m"))
    _check_waiting(every_ms, lag_ms, "learn")
    return Schedule(every_ms, lag_ms)


def _check_waiting(every_ms: int, lag_ms: int, place: str) -> None:
    if lag_ms > MAX_WAITING_SNAPSHOTS * every_ms:
        raise SettingsError(
            f"[{place}] snapshot_every is {Duration(every_ms)}. A snapshot waits {Duration(lag_ms)} to take effect, so"
            f" over {MAX_WAITING_SNAPSHOTS} would be held at once. Raise snapshot_every."
        )


_KINDS = {kind: name for kinds in (METHODS, REWARDS, EXPLORATIONS) for name, kind in kinds.items()}


def _policy_text(policy: PolicyDefinition) -> str:
    rule = policy.rule
    return _text(
        PolicyKeys(policy.reward, policy.model, policy.params, rule.floor, rule.scores, policy.learn_from), rule.explore
    )


def _text(*parts: Any) -> str:
    """A definition without its defaults, so that a release may add a setting and still open old state."""
    words = [_KINDS[type(part)] for part in parts if type(part) in _KINDS]
    for part in parts:
        for field in structs.fields(part):
            value = getattr(part, field.name)
            if value != field.default and value != {}:
                shown = str(value) if isinstance(value, Duration) else value
                words.append(f"{field.name} = {json.dumps(shown, sort_keys=True, default=str)}")
    return ", ".join(words)
