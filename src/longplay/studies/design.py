"""The rewards that a study compares, as the settings would declare them, and those settings for its winners."""

import json
import re
from collections.abc import Container, Iterable

from msgspec import structs

from longplay.bandit.snapshot import Blend
from longplay.config.plan import Plan
from longplay.config.settings import ServeSettings, ShadowSettings
from longplay.config.tables import Override
from longplay.groups.methods import InformationTheoretic
from longplay.rewards.functions import RandomThresholdReward, ThresholdReward
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.study import BASELINE

_GROUPINGS = {"user": "by user cluster", "item": "by item cluster", "cocluster": "by co-cluster"}
_YOURS = "rewards.", "groupings."
"""What the names of the user's own definitions start with here. No name in the settings has a dot."""


class Design:
    """The paper's fourteen rewards, and each other that the settings declare."""

    def __init__(self, declared: Plan) -> None:
        self.declared = declared
        settings = declared.settings
        groupings = _paper_groupings(declared) | {_YOURS[1] + name: table for name, table in settings.groupings.items()}
        rewards: dict[str, SettingsTable] = {
            BASELINE: {"kind": "threshold"},
            "random_threshold": {"kind": "random_threshold"},
        }
        self.labels = {
            BASELINE: "30 s (baseline)",
            "random_threshold": f"random, {RandomThresholdReward().seconds:.0f} s",
        }
        for kind in "mean", "additive", "cumulative":
            rewards[f"{kind}_global"] = {"kind": kind}
            self.labels[f"{kind}_global"] = f"{kind}, global"
            for grouping, words in _GROUPINGS.items():
                rewards[f"{kind}_{grouping}"] = {"kind": kind, "grouping": grouping}
                self.labels[f"{kind}_{grouping}"] = f"{kind} {words}"
        for name, reward in declared.rewards.items():
            grouping_key = {"grouping": _YOURS[1] + reward.grouping} if reward.grouping else {}
            target_key = {"target": _YOURS[0] + declared.calibrated[name].target} if name in declared.calibrated else {}
            rewards[_YOURS[0] + name] = settings.rewards[name] | grouping_key | target_key
        self.plan = bare_plan(declared, groupings, rewards)
        self.plan.wanted_columns = WantedColumns(feature_values=declared.wanted_columns.feature_values)

        # One model for each meaning, under the first name that has it.
        first: dict[object, str] = {}
        same = {name: first.setdefault(self._meaning(name), name) for name in rewards}
        self.labels |= {name: f"[{name}]" for name in first.values() if name not in self.labels}
        self.models = {name: same[_YOURS[0] + name] for name in declared.rewards}
        """The model of each declared reward."""
        for name, model in self.models.items():
            if model != _YOURS[0] + name and not settings.has_default_definitions:
                self.labels[model] += f" [{name}]"
        self.metrics = {name: self.models[name] for name in declared.metrics}
        """The reward behind each metric. The stream rate is always one."""
        if ThresholdReward() not in [declared.rewards[name] for name in declared.metrics]:
            self.metrics[_unused("stream_30s", self.metrics)] = BASELINE

    def grouping_labels(self) -> dict[str, str]:
        """Returns a label for each distinct grouping."""
        first = {each.method: name for name, each in reversed(self.plan.groupings.items())}
        names = [name for name in self.plan.groupings if name in first.values()]
        return {name: _GROUPINGS.get(name, f"[{name}]") for name in names}

    def settings_for(self, winners: Iterable[str]) -> str:
        """Sections to add to the settings, under names that are free there."""
        settings = self.declared.settings
        ours = self.plan.settings
        declared = {"groupings": settings.groupings, "rewards": settings.rewards, "policies": settings.policies}
        # Declaring anything removes the defaults, so they are written out where the user has declared nothing.
        defaults = settings.has_default_definitions
        added = {section: dict(tables) if defaults else {} for section, tables in declared.items()}

        def add(section: str, name: str, table: SettingsTable) -> str:
            for known, other in (declared[section] | added[section]).items():
                if other == table:
                    return known
            name = _unused(name, declared[section] | added[section])
            added[section][name] = table
            return name

        for name in dict.fromkeys([BASELINE, *winners]):
            reward = name.removeprefix(_YOURS[0])
            table = ours.rewards[name]
            if reward == name:
                if grouping := table.get("grouping"):
                    table = table | {"grouping": add("groupings", grouping, ours.groupings[grouping])}
                reward = self._declared_as(name) or add("rewards", name, table)
            add("policies", reward, {"reward": reward})
        return "\n".join(_section(section, *each) for section, tables in added.items() for each in tables.items())

    def settings_for_blend(self, policy: str, blend: Blend) -> str:
        """A policy with these weights, to run beside a tuned one."""
        table = self.declared.settings.policies[policy]
        kept = {key: value for key, value in table.items() if key != "among"}
        return _section("policies", _unused(f"{policy}_fixed", self.declared.policies), kept | {"blend": blend})

    def _declared_as(self, name: str) -> str | None:
        meaning = self._meaning(name)
        return next((own for own in self.declared.rewards if self._meaning(_YOURS[0] + own) == meaning), None)

    def _meaning(self, name: str) -> object:
        reward = self.plan.rewards[name]
        if reward.grouping is None:
            return reward
        return structs.replace(reward, grouping=None), self.plan.groupings[reward.grouping].method  # type: ignore[type-var]


def bare_plan(declared: Plan, groupings: dict[str, SettingsTable], rewards: dict[str, SettingsTable]) -> Plan:
    """The same settings with these definitions alone, and nothing to learn."""
    idle = {"policies": {}, "shadow": ShadowSettings(metrics=()), "serve": ServeSettings(), "goal": None}
    return Plan(structs.replace(declared.settings, groupings=groupings, rewards=rewards, **idle))


def _paper_groupings(declared: Plan) -> dict[str, SettingsTable]:
    """The counts and other keys come from the first `itcc` grouping that has two sides, if there is one."""
    both: SettingsTable = {"method": "itcc"}
    for name, (method, _) in declared.groupings.items():
        if isinstance(method, InformationTheoretic) and min(method.shape) > 1:
            both = declared.settings.groupings[name]
            break
    return {"user": both | {"items": 1}, "item": both | {"users": 1}, "cocluster": both}


def _unused(name: str, taken: Container[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _section(section: str, name: str, table: SettingsTable) -> str:
    def text(value: object) -> str:
        if isinstance(value, dict):
            return "{ " + ", ".join(f"{key(name)} = {text(member)}" for name, member in value.items()) + " }"
        return json.dumps(value.value() if isinstance(value, Override) else value, ensure_ascii=False)

    def key(name: str) -> str:
        return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else text(name)

    return "".join(
        [f"[{section}.{key(name)}]\n", *(f"{setting} = {text(value)}\n" for setting, value in table.items())]
    )
