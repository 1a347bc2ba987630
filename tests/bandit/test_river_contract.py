"""Every regressor, classifier and bandit that river ships either works, or is refused with the settings."""

import inspect
import math
import pkgutil
import random
from fnmatch import fnmatch
from importlib import import_module

import numpy as np
import pytest
import river
from river import bandit, base, compose, linear_model

from harness.events import encoded, impression
from harness.running import plan_of
from longplay.bandit.reward_model import ModelState, Predictions, RewardModel
from longplay.features.batch import FeatureBatch
from longplay.schemas.errors import SettingsError
from longplay.schemas.packing import decode, encode
from tests.support.named import examples_of

KEY, LEARNED = b"k" * 16, 260
"""Past the 200 examples after which river's trees first split."""


def _shipped():
    names = (each.name for each in pkgutil.iter_modules(river.__path__) if each.ispkg and each.name[0] != "_")
    for package in sorted(set(names) - {"base", "checks", "compat"}):
        for name, kind in sorted(vars(import_module(f"river.{package}")).items()):
            usable = inspect.isclass(kind) and not inspect.isabstract(kind) and kind is not compose.Pipeline
            if usable and type.__subclasscheck__(base.Base, kind) and set(kind.__mro__) & _KINDS:
                yield f"{package}.{name}", kind


_KINDS = {base.Regressor, base.Classifier, bandit.base.Policy}
SHIPPED = dict(_shipped())
REFUSED = {
    "hashed": "bandit.* facto.FFM* facto.FwFM*",
    "named": "",
    "both": "tree.ISOUPTreeRegressor misc.ZstdClassifier",
}
if river.__version__.startswith("0.27."):
    REFUSED["hashed"] += " tree.SGT*"
    REFUSED["both"] += " active.*"
NEEDED = {
    "regressor": lambda: linear_model.PARegressor(),
    "classifier": lambda: linear_model.LogisticRegression(),
    "desired_dist": lambda: {False: 0.5, True: 0.5},
    "budget": lambda: 1000,
    "func": lambda: math.log1p,
    "inverse_func": lambda: math.expm1,
}
"""For the wrappers for which river's own tests have no parameters."""


def as_river_tests_it(name):
    kind = SHIPPED[name]
    known, params = inspect.signature(kind).parameters, next(iter(kind._unit_test_params()))
    params |= {key: make() for key, make in NEEDED.items() if key in known and key not in params}
    return kind(**{"seed": 0} | params if "seed" in known else params)


def events(first, count, kinds):
    draw = random.Random(first)
    for n in range(first, first + count):
        features = ({"genre": f"g{draw.randrange(kinds)}", "age": draw.gauss(30, 20)} for _ in range(3))
        listed = [{"id": f"i{id}", "features": next(features)} for id in draw.sample(range(2 * kinds), 3)]
        context = {"device": f"d{draw.randrange(kinds)}"}
        yield encoded(impression(f"e{n}", item=listed[0]["id"], propensity=1 / 3, context=context, candidates=listed))


def scores(frozen, asked):
    features, named = asked
    return Predictions(FeatureBatch.of(features), KEY, named).of(frozen).reshape(len(features), -1)


@pytest.fixture(scope="module")
def traffic():
    return examples_of(events(0, LEARNED, 3)), examples_of(events(1000, 6, 8))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("features", ["hashed", "named"])
@pytest.mark.parametrize("name", SHIPPED)
def test_it_works_or_is_refused_at_once(name, features, traffic):
    keys = f'model = "{__name__}:as_river_tests_it", params.name = "{name}", features = "{features}"'
    settings = f'rewards.r.kind = "threshold"\npolicies.p = {{reward = "r", {keys}}}'
    if any(fnmatch(name, pattern) for pattern in f"{REFUSED[features]} {REFUSED['both']}".split()):
        with pytest.raises(SettingsError, match=r"was tried, and failed to \w+: \w+Error|has a bandit|Python 3.14"):
            plan_of(settings)
        return
    plan = plan_of(settings)
    (learned, named), asked = traffic
    [definition], rewards = plan.policies["p"].models, np.random.default_rng(0).random(LEARNED).round(1)
    model = RewardModel(definition, "p", KEY, ModelState())
    for rows in slice(100), slice(100, None):
        shown = FeatureBatch.of(learned[rows])
        model.learn(shown.only(np.zeros(len(shown.context), np.int64)), rewards[rows], named[rows])
        model = RewardModel(definition, "p", KEY, decode(encode(model.save()), ModelState))
    frozen = model.freeze()
    copy = decode(encode(frozen), type(frozen))
    first = scores(frozen, asked)
    assert not np.isnan(first).any()
    assert first.tolist() == scores(frozen, asked).tolist()
    assert first[::-1].tolist() == scores(copy, [column[::-1] for column in asked]).tolist()
