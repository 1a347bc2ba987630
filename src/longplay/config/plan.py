"""The groupings, rewards and policies that the settings declare, built and checked against each other."""

from collections.abc import Callable
from typing import Any

from msgspec import structs
from xxhash import xxh32_intdigest

from longplay.bandit.exploration import Rule
from longplay.bandit.models import BUILT_IN, DEFAULT_MODEL
from longplay.bandit.policy import PolicyDefinition, Schedule, metric_model
from longplay.config.blends import starting_blend
from longplay.config.definitions import REWARD_KINDS, Definitions, Reward, definition_text, policy_text
from longplay.config.groupings import read_grouping
from longplay.config.policies import PolicyKeys, read_policy
from longplay.config.settings import Settings
from longplay.config.tables import read_choice
from longplay.rewards.calibration import CalibratedReward
from longplay.schemas.errors import SettingsError, suggest
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.setting_types import SettingsTable, import_name
from longplay.schemas.summary import LOGGED
from longplay.schemas.times import Duration
from longplay.shadow.estimates import segments

NamedFunction = tuple[str, Callable[[bytes], Any]]

MAX_DEFINITIONS = 100
MAX_ESTIMATES = 1000
MAX_TUNED = 8
MAX_WAITING_SNAPSHOTS = 256


class Plan:
    """The settings with their groupings, rewards and policies built. Making a plan checks them against each other."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        if max(map(len, (settings.groupings, settings.rewards, settings.policies))) > MAX_DEFINITIONS:
            raise SettingsError(f"There are over {MAX_DEFINITIONS} groupings, rewards or policies. Declare fewer.")
        self.decoder = _decoder(settings.intake.decoder) if settings.intake.decoder else None
        self.groupings = {name: read_grouping(name, table) for name, table in settings.groupings.items()}
        self.segments = list(dict.fromkeys(settings.shadow.segments))
        self.rewards = {name: self._reward(name, table) for name, table in settings.rewards.items()}
        if not self.rewards:
            raise SettingsError(
                "No reward is declared, and declaring a grouping or a policy removes the default ones. Add one, such"
                ' as [rewards.stream_30s] with kind = "threshold".'
            )
        self.schedule = _schedule(settings)
        self.learners: dict[str, list[str]] = {"learn": []}
        """The policies of each learning agent."""
        self.calibrated = {name: each for name, each in self.rewards.items() if isinstance(each, CalibratedReward)}
        self._check_targets()
        self.policies = self._policies()
        self.wanted_columns = self._wanted_columns()
        self.metrics = self._metrics()
        self._check_number_of_estimates()
        if settings.serve.live is not None:
            _check_name(settings.serve.live, self.policies, "[serve] live", "policy")
        for name in settings.serve.challengers:
            _check_name(name, self.policies, "[serve] challengers", "policy")

    @property
    def agents(self) -> list[str]:
        return ["intake", "match", "reward", "emit", *self.learners]

    def reward_definitions(self) -> Definitions:
        """Returns the definitions that all rewards rest on: the join's settings, the groupings and the rewards."""
        join = self.settings.join
        return {
            "join": f'window = "{join.window}", clock = "{join.clock}"',
            **{f"groupings.{name}": definition_text(each.method, each.timing) for name, each in self.groupings.items()},
            **{f"rewards.{name}": definition_text(reward) for name, reward in self.rewards.items()},
        }

    def fingerprints(self) -> dict[str, int]:
        """Returns a hash of each grouping's definition, and of each reward's with its grouping's, by section."""
        texts = self.reward_definitions()
        del texts["join"]
        for name, reward in self.rewards.items():
            if reward.grouping:
                texts[f"rewards.{name}"] += texts[f"groupings.{reward.grouping}"]
        for name, calibrated in self.calibrated.items():
            texts[f"rewards.{name}"] += texts[f"rewards.{calibrated.target}"]
        return {place: xxh32_intdigest(text.encode()) for place, text in texts.items()}

    def rewards_used(self, agent: str) -> list[str]:
        """Returns the metrics, and the rewards that the agent's policies learn, each once."""
        rewards = list(self.metrics)
        for name in self.learners[agent]:
            rewards.extend(self.policies[name].blend)
        return list(dict.fromkeys(rewards))

    def metric_models(self, agent: str) -> dict[str, PolicyDefinition]:
        """Returns the models of the metrics, for the doubly robust estimates of evaluation and of tuning.

        Each is trained as a policy with the default model would be, and so shares its model with such a policy.
        """
        policies = [self.policies[name] for name in self.learners[agent]]
        goal = self.settings.goal
        metrics = self.metrics if policies and self.settings.shadow.reward_models else []
        if goal and not metrics and any(policy.tuned for policy in policies):
            metrics = list(goal.limits)
        return {
            metric_model(name): PolicyDefinition(blend={name: 1.0}, model=DEFAULT_MODEL, params={}, rule=Rule())
            for name in metrics
        }

    @property
    def proxies(self) -> list[str]:
        """The calibrated rewards whose target is the goal's metric."""
        goal = self.settings.goal
        return [name for name, reward in self.calibrated.items() if goal and reward.target == goal.metric]

    @property
    def min_propensity(self) -> float | None:
        """The lowest propensity that the logging policy can give, if the settings state or imply it."""
        if self.settings.shadow.min_propensity:
            return self.settings.shadow.min_propensity
        drawn = self.settings.log.candidates
        return 1 / drawn if isinstance(drawn, int) else None

    @property
    def has_users(self) -> bool:
        """Whether impressions name their users. In a table with no column of users, each row counts as a new one."""
        log = self.settings.log
        return log.played is None or log.user is not None

    def learn_definitions(self, agent: str) -> Definitions:
        """Returns the definitions of an agent's policies, and of all that their rewards and metrics depend on."""
        policies = {name: self.policies[name] for name in self.learners[agent]}
        rewards = self.rewards_used(agent)
        groupings = [self.rewards[name].grouping for name in rewards]
        used = {"join", *(f"rewards.{name}" for name in rewards), *(f"groupings.{name}" for name in groupings)}
        definitions = {place: text for place, text in self.reward_definitions().items() if place in used}
        for name, policy in policies.items():
            definitions[f"policies.{name}"] = policy_text(policy)
        return definitions

    @property
    def live(self) -> str:
        """The policy that is served until another is promoted."""
        if not self.policies:
            raise SettingsError('No policy is declared. Add one, such as [policies.first] with explore = "uniform".')
        return self.settings.serve.live or next(iter(self.policies))

    def dropped(self, stored: Definitions, wanted: Definitions) -> list[str]:
        """Returns the sections that have state but are no longer declared. It refuses settings that declare nothing."""
        places = [f"[{place}]" for place in stored if place not in wanted]
        if places and self.settings.has_default_definitions:
            raise SettingsError(
                f"No grouping, reward or policy is declared, so the state of {', '.join(places)} would be lost."
                " Name the settings with --config."
            )
        return places

    def ring(self, policy: str) -> int:
        """Returns how many of its snapshots stay published: those to keep, and those that have yet to take effect."""
        learn = self.settings.learn
        every_ms = self.policies[policy].snapshot_every or self.schedule.every_ms
        return learn.keep_snapshots + learn.delay // every_ms

    def pickles(self, agent: str) -> bool:
        """Returns whether the agent has a stock river model, and so needs a signing key."""
        return any(self.policies[name].model not in (None, *BUILT_IN) for name in self.learners[agent])

    def _wanted_columns(self) -> WantedColumns:
        columns = {segments.segment_column(segment) for segment in self.segments}
        for grouping in self.groupings.values():
            columns.update(grouping.method.columns)
        named = any(policy.features == "named" for policy in self.policies.values())
        return WantedColumns(feature_values=tuple(sorted(columns)), named=named)

    def _metrics(self) -> list[str]:
        """Returns the goal's metric and guardrails, and then those of `[shadow] metrics`: by default all rewards."""
        settings = self.settings
        listed = list(self.rewards if settings.shadow.metrics is None else settings.shadow.metrics)
        for metric in listed:
            _check_name(metric, self.rewards, "[shadow] metrics", "reward")
        of_goal = list(settings.goal.limits) if settings.goal else []
        return list(dict.fromkeys(of_goal + listed))

    def _check_number_of_estimates(self) -> None:
        estimates = len(self.metrics) * len(self.policies)
        if estimates > MAX_ESTIMATES:
            raise SettingsError(f"Policies × metrics is over {MAX_ESTIMATES}. Name fewer in [shadow] metrics.")
        if len(self.segments) * estimates > segments.MAX_TABLES:
            raise SettingsError(
                f"Segments × policies × metrics is over {segments.MAX_TABLES}. Name fewer in [shadow] segments or"
                " metrics."
            )

    def _reward(self, name: str, table: SettingsTable) -> Reward:
        reward: Reward = read_choice(table, "kind", REWARD_KINDS, f"rewards.{name}")
        if reward.grouping is not None:
            _check_name(reward.grouping, self.groupings, f"[rewards.{name}] grouping", "grouping")
        return reward

    def _check_targets(self) -> None:
        """Checks the rewards that a calibrated reward or the goal names.

        A calibrated reward is itself an estimate, so nothing is calibrated to one, and no goal is set on one.
        """
        goal = self.settings.goal
        targets = [(reward.target, f"[rewards.{name}] target") for name, reward in self.calibrated.items()]
        if goal:
            targets.append((goal.metric, "[goal] metric"))
            targets.extend((name, "[goal] guardrails") for name in goal.guardrails)
        for name, place in targets:
            _check_name(name, self.rewards, place, "reward")
            if name in self.calibrated:
                raise SettingsError(
                    f'{place} names "{name}", which is calibrated, and so only an estimate. Name a reward that is'
                    " measured, such as its target."
                )
        for name in self.settings.rollout.guardrails:
            if name in self.rewards:
                raise SettingsError(
                    f'[rollout] guardrails has "{name}", which a rollout measures itself, and [rewards.{name}] has the'
                    " same name. Rename the reward."
                )

    def _policies(self) -> dict[str, PolicyDefinition]:
        """Reads and checks every policy, and gives each tuned one the blend that it starts from."""
        keys: dict[str, PolicyKeys] = {}
        policies: dict[str, PolicyDefinition] = {}
        for name, table in self.settings.policies.items():
            keys[name], policies[name] = self._policy(name, table)
        goal = self.settings.goal
        if goal and goal.baseline != LOGGED:
            _check_baseline(goal.baseline, keys)
        tuned = [name for name, policy in policies.items() if policy.tuned]
        if len(tuned) > MAX_TUNED:
            raise SettingsError(f'Over {MAX_TUNED} policies have blend = "auto". Declare fewer.')
        for name in tuned:
            among = keys[name].among or list(self.rewards)
            blend = starting_blend(among, goal, policies, f"policies.{name}")
            policies[name] = structs.replace(policies[name], blend=blend)
        return policies

    def _policy(self, name: str, table: SettingsTable) -> tuple[PolicyKeys, PolicyDefinition]:
        """Reads and checks one policy, and lists it under its learning agent."""
        place = f"policies.{name}"
        if name == LOGGED:
            raise SettingsError(f'[{place}] has the name of what really happened. Choose another, such as "live".')
        keys, policy = read_policy(table, place)
        if keys.reward is not None:
            _check_name(keys.reward, self.rewards, f"[{place}] reward", "reward")
        if keys.among:
            for reward in keys.among:
                _check_name(reward, self.rewards, f"[{place}] among", "reward")
        elif isinstance(keys.blend, dict):
            for reward in keys.blend:
                _check_name(reward, self.rewards, f"[{place}] blend", "reward")
        _check_waiting(policy.snapshot_every or self.schedule.every_ms, self.schedule.lag_ms, place)
        self.learners.setdefault(f"learn-{keys.group}" if keys.group else "learn", []).append(name)
        return keys, policy


def _check_baseline(baseline: str, policies: dict[str, PolicyKeys]) -> None:
    """Checks that the goal's baseline is declared, and that every policy is in its worker group."""
    _check_name(baseline, policies, "[goal] baseline", "policy")
    for name, keys in policies.items():
        if keys.group != policies[baseline].group:
            raise SettingsError(
                f'[policies.{name}] is not in the group of [goal] baseline, "{baseline}", so the two cannot be'
                " compared. Put them in one group, or remove baseline, which compares with the logged traffic."
            )


def _decoder(name: str) -> NamedFunction:
    function = import_name(name, "[intake] decoder")
    if not callable(function):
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
