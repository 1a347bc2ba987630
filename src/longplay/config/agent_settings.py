"""The settings that a running agent publishes for commands and servers, whose own settings may be others."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Self

import msgspec
from msgspec import Struct

from longplay.bandit.exploration import Rule
from longplay.bandit.policy import PolicyDefinition
from longplay.config.plan import Plan
from longplay.schemas.errors import SettingsError

_INPUT_TOPICS = "impressions", "stream_ends", "items", "users"
_OUTPUT_TOPICS = "rewards", "monitor", "alerts", "dead_letters", "moments"


class AgentSettings(Struct):
    """One agent's published settings. The record holds no secret, and no reader imports anything that it names."""

    agent: str
    values: dict[str, str]
    """Each setting that decides this agent's results, as text, by a name such as "[goal] metric"."""
    window_ms: int
    grace_ms: int
    is_on_wall_clock: bool
    policies: dict[str, Rule]
    """The policies that this agent evaluates and trains."""
    live: str | None
    first_share: float
    """The share of users at which a ramp starts."""
    has_goal: bool
    has_signing_key: bool
    """Whether a key is set. If not, the worker makes one up, which then lies in its state folder alone."""
    challengers: dict[str, float] = {}

    @classmethod
    def of(cls, plan: Plan, agent: str) -> Self:
        settings = plan.settings
        return cls(
            agent=agent,
            values=dict(_values(plan, agent)),
            window_ms=int(settings.join.window),
            grace_ms=int(settings.join.grace),
            is_on_wall_clock=settings.join.clock == "wall",
            policies={name: plan.policies[name].rule for name in plan.learners.get(agent, ())},
            live=plan.live if plan.policies else None,
            first_share=settings.rollout.shares[0],
            has_goal=settings.goal is not None,
            has_signing_key=settings.worker.signing_key is not None,
            challengers=settings.serve.challengers,
        )

    def require_same(self, plan: Plan, starts: Iterable[str] = ("",), may_add: bool = False) -> None:
        """Refuses a command's settings if they differ in any of those whose name begins with one of `starts`.

        With `may_add`, the command may have settings that the agent lacks.
        """
        own = dict(_values(plan, self.agent, also=self.policies))
        starts = tuple(starts)
        names = self.values if may_add else self.values | own
        for name in names:
            if name.startswith(starts) and self.values.get(name) != own.get(name):
                raise SettingsError(
                    f"The workers have {_shown(name, self.values)} for the agent {self.agent}, and these settings have"
                    f" {_shown(name, own)}, so nothing was changed. Name the workers' settings with --config. If they"
                    " are to change, run the workers with the new ones first."
                )


def _shown(name: str, values: dict[str, str]) -> str:
    return f"{name} = {values[name]}" if name in values else f"no {name}"


def _values(plan: Plan, agent: str, also: Iterable[str] = ()) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each setting that decides the agent's results.

    `also` names policies to include, whichever group `plan` puts them in.
    """
    settings = plan.settings
    topics = _INPUT_TOPICS if agent == "intake" else _OUTPUT_TOPICS
    sections: dict[str, Any] = {
        "join": settings.join,
        "topics": {key: settings.topics.public(key) for key in topics},
    }
    # The members of a list are keys of their own, so that one can be added.
    segments = {"segments": dict.fromkeys(plan.segments, True)}
    if agent == "reward":
        sections |= {"moments": settings.moments, "shadow": segments}
    elif agent != "intake":
        shadow = msgspec.structs.asdict(settings.shadow) | segments | {"metrics": dict.fromkeys(plan.metrics, True)}
        del shadow["sample"]  # intake has applied it
        sections |= {
            "goal": settings.goal,
            "moments": settings.moments,
            "shadow": shadow,
            "learn": settings.learn,
            "rollout": settings.rollout,
        }
    for name in (*plan.learners.get(agent, ()), *also):
        if name in plan.policies:
            sections[f"policies.{name}"] = _policy_keys(plan.policies[name])
    for section, table in sections.items():
        yield from _leaves(f"[{section}] ", msgspec.to_builtins(table, enc_hook=str) or {})


def _policy_keys(policy: PolicyDefinition) -> dict[str, Any]:
    keys = msgspec.structs.asdict(policy)
    del keys["rule"]
    explore = msgspec.structs.asdict(policy.rule.explore) | {"explore": policy.rule.explore.__struct_config__.tag}
    if policy.tuned:
        keys["among"] = dict.fromkeys(keys.pop("blend"), True)
    if policy.history:  # so that the default compares equal with an agent that knows no such setting
        del keys["history"]
    rule = policy.rule
    return explore | {"floor": rule.floor, "scores": rule.scores, "base_score": rule.base_score} | keys


def _leaves(prefix: str, table: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the dotted name and the JSON of each value in a nested table, except None."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(f"{prefix}{key}.", value)
        elif value is not None:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)
