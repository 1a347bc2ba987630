"""This module lists the rewards that a study compares."""

from collections.abc import Container
from copy import copy

from msgspec import structs

from longplay.bandit.exploration import Index, Rule
from longplay.bandit.models import build_estimator, is_bandit
from longplay.bandit.policy import PolicyDefinition
from longplay.config.plan import Plan
from longplay.config.settings import ServeSettings, ShadowSettings
from longplay.groups.methods import InformationTheoretic
from longplay.rewards.exposure import ShownReward
from longplay.rewards.functions import RandomThresholdReward, ThresholdReward
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.study import BASELINE

_GROUPINGS = {"user": "by user cluster", "item": "by item cluster", "cocluster": "by co-cluster"}
# The names of the user's own definitions start with these here. No name in the settings has a dot.
OWN_REWARD = "rewards."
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
        same = {name: first.setdefault(self.meaning(name), name) for name in rewards}
        self.labels |= {name: f"[{name}]" for name in first.values() if name not in self.labels}
        self.models = {name: same[OWN_REWARD + name] for name in declared.rewards}
        """The model of each declared reward."""
        for name, model in self.models.items():
            if model != OWN_REWARD + name and not settings.has_default_definitions:
                self.labels[model] += f" [{name}]"
        self.metrics = {name: self.models[name] for name in declared.metrics}
        """The reward behind each metric. The stream rate is always one."""
        if ThresholdReward() not in [declared.rewards[name] for name in declared.metrics]:
            self.metrics[unused_name("stream_30s", declared.rewards)] = BASELINE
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

    def meaning(self, name: str) -> object:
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
            table["target"] = OWN_REWARD + declared.calibrated[name].target
        rewards[OWN_REWARD + name] = table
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


def unused_name(name: str, taken: Container[str]) -> str:
    """Returns the name, with as many underscores added as make it free."""
    while name in taken:
        name += "_"
    return name
