"""This module lists the rewards that a study compares, and writes the settings that would run its winners."""

import json
import re
from collections.abc import Container, Iterable
from copy import copy

from msgspec import structs

from longplay.bandit.exploration import Index, Rule
from longplay.bandit.models import build_estimator, is_bandit
from longplay.bandit.policy import PolicyDefinition
from longplay.bandit.snapshot import Blend
from longplay.config.plan import Plan
from longplay.config.settings import ServeSettings, ShadowSettings
from longplay.config.tables import Override
from longplay.groups.methods import InformationTheoretic
from longplay.rewards.exposure import ShownReward
from longplay.rewards.functions import RandomThresholdReward, ThresholdReward
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.study import BASELINE

_GROUPINGS = {"user": "by user cluster", "item": "by item cluster", "cocluster": "by co-cluster"}
# The names of the user's own definitions start with these here. No name in the settings has a dot.
_OWN_REWARD = "rewards."
_OWN_GROUPING = "groupings."
ITEM_COUNTS = "study.popularity"
"""The policy that a study adds, which counts what each item earns on the first metric."""


class Design:
    """The design has the paper's fourteen rewards, and each other that the settings declare."""

    def __init__(self, declared: Plan) -> None:
        self.declared = declared
        settings = declared.settings
        own_groupings = {_OWN_GROUPING + name: table for name, table in settings.groupings.items()}
        groupings = _paper_groupings(declared) | own_groupings
        paper_rewards, self.labels = _paper_rewards()
        rewards = paper_rewards | _own_rewards(declared)
        self.plan = bare_plan(declared, groupings, rewards)
        self.plan.wanted_columns = declared.wanted_columns

        # One model for each meaning, under the first name that has it.
        first: dict[object, str] = {}
        same = {name: first.setdefault(self._meaning(name), name) for name in rewards}
        self.labels |= {name: f"[{name}]" for name in first.values() if name not in self.labels}
        self.models = {name: same[_OWN_REWARD + name] for name in declared.rewards}
        """The model of each declared reward."""
        for name, model in self.models.items():
            if model != _OWN_REWARD + name and not settings.has_default_definitions:
                self.labels[model] += f" [{name}]"
        self.metrics = {name: self.models[name] for name in declared.metrics}
        """The reward behind each metric. The stream rate is always one."""
        if ThresholdReward() not in [declared.rewards[name] for name in declared.metrics]:
            self.metrics[_unused("stream_30s", declared.rewards)] = BASELINE
        rewarded = {metric: self.plan.rewards[name] for metric, name in self.metrics.items()}
        self.exposures = {metric: each for metric, each in rewarded.items() if isinstance(each, ShownReward)}
        """The metrics that measure what was shown, and not what the user did."""
        self.policies = {name: policy for name, policy in declared.policies.items() if _gives_scores(name, policy)}
        """The declared policies that can rank a list."""

    def service_plans(self) -> tuple[Plan, Plan]:
        """Returns the plan that makes the declared rewards, and the one that trains the policies and popularity."""
        settings = self.declared.settings
        added: dict[str, SettingsTable] = {name: {"kind": "threshold"} for name in self.metrics}
        rewarding = bare_plan(self.declared, settings.groupings, added | settings.rewards)
        rewarding.wanted_columns = self.declared.wanted_columns
        learning = copy(rewarding)
        counts = PolicyDefinition(blend={next(iter(self.metrics)): 1.0}, model=None, params={}, rule=Rule(Index()))
        learning.policies = self.policies | {ITEM_COUNTS: counts}
        learning.learners = {"learn": list(learning.policies)}
        return rewarding, learning

    def grouping_labels(self) -> dict[str, str]:
        """Returns a label for each distinct grouping."""
        first = {each.method: name for name, each in reversed(self.plan.groupings.items())}
        names = [name for name in self.plan.groupings if name in first.values()]
        return {name: _GROUPINGS.get(name, f"[{name}]") for name in names}

    def settings_for(self, winners: Iterable[str]) -> str:
        """Returns the sections to add to the settings, under names that are free there."""
        settings = self.declared.settings
        ours = self.plan.settings
        declared = {"groupings": settings.groupings, "rewards": settings.rewards, "policies": settings.policies}
        # Declaring anything removes the defaults, so they are written out where the user has declared nothing.
        defaults = settings.has_default_definitions
        added = {section: dict(tables) if defaults else {} for section, tables in declared.items()}

        def add(section: str, name: str, table: SettingsTable) -> str:
            """Returns the name of this definition, which it adds unless there is one like it."""
            for known, other in (declared[section] | added[section]).items():
                if other == table:
                    return known
            name = _unused(name, declared[section] | added[section])
            added[section][name] = table
            return name

        for name in dict.fromkeys([BASELINE, *winners]):
            reward = name.removeprefix(_OWN_REWARD)
            table = ours.rewards[name]
            if reward == name:  # it is one of the paper's
                if grouping := table.get("grouping"):
                    table = table | {"grouping": add("groupings", grouping, ours.groupings[grouping])}
                reward = self._declared_as(name) or add("rewards", name, table)
            add("policies", reward, {"reward": reward})
        sections = []
        for section, tables in added.items():
            sections += [_section(section, name, table) for name, table in tables.items()]
        return "\n".join(sections)

    def settings_for_blend(self, policy: str, blend: Blend) -> str:
        """Returns the section of a policy with these weights, to run beside a tuned one."""
        table = self.declared.settings.policies[policy]
        kept = {key: value for key, value in table.items() if key != "among"}
        return _section("policies", _unused(f"{policy}_fixed", self.declared.policies), kept | {"blend": blend})

    def _declared_as(self, name: str) -> str | None:
        """Returns the user's name for a reward, if the settings declare one that means the same."""
        meaning = self._meaning(name)
        return next((own for own in self.declared.rewards if self._meaning(_OWN_REWARD + own) == meaning), None)

    def _meaning(self, name: str) -> object:
        """Returns a value that two rewards share if they differ only in their names, and their groupings' names."""
        reward = self.plan.rewards[name]
        if reward.grouping is None:
            return reward
        return structs.replace(reward, grouping=None), self.plan.groupings[reward.grouping].method  # type: ignore[type-var]


def _gives_scores(name: str, policy: PolicyDefinition) -> bool:
    """Returns whether a policy scores each item by itself. One that counts by item, or a bandit, only picks."""
    if policy.model is None:
        return not policy.blend
    return not is_bandit(build_estimator(policy.model, policy.params, f"[policies.{name}]"))


def bare_plan(declared: Plan, groupings: dict[str, SettingsTable], rewards: dict[str, SettingsTable]) -> Plan:
    """Returns the plan of the same settings with these definitions alone, and nothing to learn."""
    idle = {"policies": {}, "shadow": ShadowSettings(metrics=()), "serve": ServeSettings(), "goal": None}
    return Plan(structs.replace(declared.settings, groupings=groupings, rewards=rewards, **idle))


def _paper_rewards() -> tuple[dict[str, SettingsTable], dict[str, str]]:
    """Returns the paper's rewards as the settings would declare them, and their labels."""
    rewards: dict[str, SettingsTable] = {
        BASELINE: {"kind": "threshold"},
        "random_threshold": {"kind": "random_threshold"},
    }
    labels = {BASELINE: "30 s", "random_threshold": f"random, {RandomThresholdReward().seconds:.0f} s"}
    for kind in "mean", "additive", "cumulative":
        rewards[f"{kind}_global"] = {"kind": kind}
        labels[f"{kind}_global"] = f"{kind}, global"
        for grouping, words in _GROUPINGS.items():
            rewards[f"{kind}_{grouping}"] = {"kind": kind, "grouping": grouping}
            labels[f"{kind}_{grouping}"] = f"{kind} {words}"
    return rewards, labels


def _own_rewards(declared: Plan) -> dict[str, SettingsTable]:
    """Returns the declared rewards, with a prefix on their names and on the names that they refer to."""
    rewards = {}
    for name, reward in declared.rewards.items():
        table = dict(declared.settings.rewards[name])
        if reward.grouping:
            table["grouping"] = _OWN_GROUPING + reward.grouping
        if name in declared.calibrated:
            table["target"] = _OWN_REWARD + declared.calibrated[name].target
        rewards[_OWN_REWARD + name] = table
    return rewards


def _paper_groupings(declared: Plan) -> dict[str, SettingsTable]:
    """Returns the paper's three groupings.

    Their counts and other keys come from the first `itcc` grouping that has two sides, if there is one.
    """
    both: SettingsTable = {"method": "itcc"}
    for name, (method, _) in declared.groupings.items():
        if isinstance(method, InformationTheoretic) and min(method.shape) > 1:
            both = declared.settings.groupings[name]
            break
    return {"user": both | {"items": 1}, "item": both | {"users": 1}, "cocluster": both}


def _unused(name: str, taken: Container[str]) -> str:
    """Returns the name, with as many underscores added as make it free."""
    while name in taken:
        name += "_"
    return name


def _section(section: str, name: str, table: SettingsTable) -> str:
    lines = [f"[{section}.{_toml_key(name)}]\n"]
    lines += [f"{setting} = {_toml_value(value)}\n" for setting, value in table.items()]
    return "".join(lines)


def _toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml_value(name)


def _toml_value(value: object) -> str:
    if isinstance(value, dict):
        members = ", ".join(f"{_toml_key(name)} = {_toml_value(member)}" for name, member in value.items())
        return f"{{ {members} }}"
    return json.dumps(value.value() if isinstance(value, Override) else value, ensure_ascii=False)
