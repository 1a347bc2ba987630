"""Tries a river model on made-up impressions, so that one which cannot work is refused with the settings."""

import random
import warnings
from typing import Any

import numpy as np

from longplay.bandit.models import FeatureForm, build_model
from longplay.bandit.river_steps import is_feature_name
from longplay.bandit.scorers import NamedScorer
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.features.named import NamedImpression
from longplay.schemas.columns import Floats, objects
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import Candidate, Features
from longplay.schemas.setting_types import SettingsTable

_KEY = b"for the trial alone"
_LEARNED = 220
"""The trial learns from so many impressions, which is past the 200 after which river's trees first split."""


def try_model(name: str, params: SettingsTable, features: FeatureForm, place: str) -> None:
    """Raises a `SettingsError` unless the model can learn, be pickled, and score without changing."""
    model = build_model(name, params, features, _KEY, place)
    draw = random.Random(0)
    step = "be pickled"
    shown = [_impression(draw, n, 3) for n in range(_LEARNED)]
    try:
        with warnings.catch_warnings(action="ignore"):
            model.save()
            step = "learn"
            examples = _named(shown) if features == "named" else _hashed(shown, candidates=1)
            model.learn(examples, np.resize([0.0, 1.0], _LEARNED))
            step = "be pickled"
            model.save()
            step = "score"
            asked = [_impression(draw, n, 50) for n in range(3)]
            forwards = _scores(model.freeze(), asked)
            backwards = _scores(model.freeze(), asked[::-1])[::-1]
    except Exception as error:
        if step != "be pickled" and features == "named" and _lacks_own_feature(error):
            return
        cause = _likely_cause(step, features)
        raise SettingsError(
            f'{place} model "{name}" was tried, and failed to {step}: {repr(error)[:200]}. {cause}. Choose another'
            " model or other params."
        ) from None
    if not np.array_equal(forwards, backwards, equal_nan=True):
        raise SettingsError(
            f'{place} model "{name}" changes as it scores, so a server and the shadow would disagree. Choose another.'
        )


def _likely_cause(step: str, features: FeatureForm) -> str:
    if step == "be pickled":
        return "A pickle cannot hold a lambda or a local function"
    if features == "named":
        return (
            'Its features have names such as "user.age" and "item.genre", and may be absent, text or negative.'
            " For a part that takes only numbers, put compose.SelectType or preprocessing.OneHotEncoder before it"
        )
    return 'Its features are sparse, hashed and may be negative, unless you set features = "named"'


def _lacks_own_feature(error: Exception) -> bool:
    """Returns whether the model failed only for want of one of the user's own features, which no trial can make up."""
    name = str(error.args[0]) if isinstance(error, KeyError) and error.args else ""
    return is_feature_name(name) and not name.startswith(("user.trial", "item.trial"))


def _impression(draw: random.Random, number: int, kinds: int) -> NamedImpression:
    """Makes up an impression with three candidates. Its categorical feature has `kinds` possible values."""

    def features() -> Features:
        return {"trial": f"v{draw.randrange(kinds)}", "trial_number": draw.uniform(-3, 3)}

    candidates = [Candidate(f"i{id}", features()) for id in draw.sample(range(2 * kinds), 3)]
    return NamedImpression(seed=number, position=1 + number % 2, context=features(), candidates=candidates)


def _named(impressions: list[NamedImpression]) -> Any:
    return objects([each.packed() for each in impressions])


def _hashed(impressions: list[NamedImpression], candidates: int = 3) -> FeatureBatch:
    def hashed(each: NamedImpression) -> bytes:
        listed = (hash_candidate(str(one.id), one.features or {}) for one in each.candidates[:candidates])
        return hash_features(each.context) + b"".join(listed)

    return FeatureBatch.of(list(map(hashed, impressions)))


def _scores(scorer: Any, asked: list[NamedImpression]) -> Floats:
    """Returns a row of scores for each impression."""
    if isinstance(scorer, NamedScorer):
        scores = scorer.score(_hashed(asked), _KEY, _named(asked))
    else:
        scores = scorer.score(_hashed(asked), _KEY)
    return np.reshape(scores, (len(asked), -1))
