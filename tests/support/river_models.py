"""River models as a user would write them, and name them in the settings."""

import random

import numpy as np
from river import base, compose, ensemble, feature_extraction, linear_model, preprocessing


class Recorder(base.Regressor):
    rows = []

    def learn_one(self, x, y):
        Recorder.rows.append(x)

    def predict_one(self, x):
        return 0.5


class Tiring(Recorder):
    """It lasts longer than its trial."""

    count = 0

    def learn_one(self, x, y):
        self.count += 1
        assert self.count < 250


class Counting(Tiring):
    def predict_one(self, x):
        self.count += 1
        return self.count


class Drawing(Tiring):
    def __init__(self):
        self._draws = np.random.default_rng(0)

    def predict_one(self, x):
        return self._draws.random()


class DrawingFromRandom(Tiring):
    """It draws from Python's generator, as river's nearest neighbours do. Scoring seeds those."""

    def __init__(self):
        self._draws = random.Random(0)

    def predict_one(self, x):
        return self._draws.random()


def recorded():
    return compose.Discard("user.secret") | Recorder()


def by_genre(name="item.genre"):
    return compose.Select(name) | linear_model.LogisticRegression()


def scaled():
    return preprocessing.StandardScaler() | linear_model.LogisticRegression()


def _is_jazz(x):
    return {"jazz": float(x["item.genre"] == "jazz")}


def by_function():
    return compose.FuncTransformer(_is_jazz) | linear_model.LogisticRegression()


def with_a_lambda():
    return compose.FuncTransformer(lambda x: _is_jazz(x)) | linear_model.LogisticRegression()


def scaled_later():
    return compose.Select("item.genre", "item.ms") | preprocessing.StandardScaler() | linear_model.LogisticRegression()


def bagged():
    return ensemble.BaggingClassifier(scaled(), n_models=2, seed=0)


def crossed():
    return compose.Discard("item.ms") | feature_extraction.PolynomialExtender() | linear_model.LogisticRegression()


def two_selections():
    who = compose.Select("user.device") | preprocessing.OneHotEncoder()
    what = compose.Select("item.genre") | preprocessing.OneHotEncoder()
    return who * what + compose.Select("item.ms") | linear_model.LogisticRegression()
