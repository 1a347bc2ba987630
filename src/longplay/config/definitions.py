"""Definitions as text. State is stored with the text that it was computed from, so that a change is noticed."""

import json
import re
from typing import Any

from msgspec import structs

from longplay.bandit.exploration import EXPLORATIONS
from longplay.bandit.policy import PolicyDefinition
from longplay.config.policies import AUTO, PolicyKeys
from longplay.groups.methods import METHODS
from longplay.rewards.calibration import CalibratedReward
from longplay.rewards.exposure import ShownReward
from longplay.rewards.functions import REWARDS, RewardFunction
from longplay.schemas.errors import SettingsError
from longplay.schemas.times import Duration

Definitions = dict[str, str]
"""The text of each definition that some state was computed from, by the name of its section."""

Reward = RewardFunction | CalibratedReward | ShownReward
REWARD_KINDS: dict[str, type[Reward]] = REWARDS | {"calibrated": CalibratedReward, "shown": ShownReward}
"""A calibrated reward has a state of its own, and so is no plain function."""

_NAMES_OF_KINDS = {kind: name for name, kind in (*METHODS.items(), *REWARD_KINDS.items(), *EXPLORATIONS.items())}
_EXPLORATION_KEYS = sorted({"floor", *(key for kind in EXPLORATIONS.values() for key in kind.__struct_fields__)})
_EXPLORATION_SETTING = re.compile(rf", ({'|'.join(_EXPLORATION_KEYS)}) = [^,]+")


def check_definitions(stored: Definitions, wanted: Definitions) -> None:
    """Refuses to go on with state that was computed from another definition of the same name."""
    for place, text in wanted.items():
        if stored.get(place, text) != text:
            cure = "use a new [topics] namespace" if place == "join" else "give the new definition a new name"
            raise SettingsError(
                f"[{place}] has changed. The stored state was computed with {stored[place]}, and the settings now say"
                f" {text}. Change it back, or {cure}, which starts afresh."
            )


def changed_explorations(stored: Definitions, wanted: Definitions) -> list[str]:
    """Returns the policies whose definitions differ in their exploration alone. Those keep what they have learned."""
    return [
        place.removeprefix("policies.")
        for place, text in wanted.items()
        if place.startswith("policies.")
        and stored.get(place, text) != text
        and _what_is_learned(stored[place]) == _what_is_learned(text)
    ]


def _what_is_learned(text: str) -> str:
    """Returns a policy's definition without what affects only its exploration.

    The strategies that rank by scores alone learn the same. Each other one has a model or counts of its own.

    >>> _what_is_learned('softmax, reward = "r", floor = 0.01, temperature = 0.2')
    'by scores, reward = "r"'
    """
    strategy, comma, rest = _EXPLORATION_SETTING.sub("", text).partition(",")
    by_scores = strategy in EXPLORATIONS and EXPLORATIONS[strategy].needs == {"scores"}
    return ("by scores" if by_scores else strategy) + comma + rest


def policy_text(policy: PolicyDefinition) -> str:
    """Returns a policy's definition. A tuned policy may gain and lose rewards under one name, so those are left out."""
    rule = policy.rule
    keys = PolicyKeys(
        model=policy.model,
        params=policy.params,
        floor=rule.floor,
        scores=rule.scores,
        learn_from=policy.learn_from,
        features="named" if policy.features == "named" else None,
        history=policy.history,
        base_score=rule.base_score,
    )
    if policy.tuned:
        keys.blend = AUTO
    elif len(policy.blend) > 1:
        keys.blend = policy.blend
    else:
        keys.reward = next(iter(policy.blend), None)
    return definition_text(keys, rule.explore)


def definition_text(*parts: Any) -> str:
    """Returns a definition without its defaults, so that a release may add a setting and still open old state."""
    words = [_NAMES_OF_KINDS[type(part)] for part in parts if type(part) in _NAMES_OF_KINDS]
    for part in parts:
        for field in structs.fields(part):
            value = getattr(part, field.name)
            if value != field.default and value != {}:
                shown = str(value) if isinstance(value, Duration) else value
                words.append(f"{field.name} = {json.dumps(shown, sort_keys=True, default=str)}")
    return ", ".join(words)
