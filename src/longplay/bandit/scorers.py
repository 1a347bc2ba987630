"""A model frozen at one moment. It scores candidates, and is plain data."""

import hashlib
import hmac
import math
import pickle
from typing import Any

import numpy as np
from msgspec import Struct
from river import base

from longplay.bandit.crosses import dot, vector
from longplay.bandit.features import FeatureBatch
from longplay.schemas.columns import Array, Floats
from longplay.schemas.errors import FormatError


class LinearScorer(Struct, tag="linear"):
    weights: Floats
    intercept: float
    logistic: bool

    def score(self, batch: FeatureBatch, key: bytes = b"") -> Floats:
        raw = dot(self.weights, batch, len(self.weights).bit_length() - 1) + self.intercept
        return 1 / (1 + np.exp(np.minimum(-raw, 700))) if self.logistic else raw


class PickledScorer(Struct, tag="pickled", dict=True):
    """Any river model. Unpickling runs code, so the bytes are signed."""

    signed: Array
    bits: int

    def score(self, batch: FeatureBatch, key: bytes) -> Floats:
        if "model" not in self.__dict__:
            self.__dict__["model"] = unpickle_signed(self.signed, key)
        model = self.__dict__["model"]
        return np.array(
            [
                _predict(model, river_features(batch, impression, candidate, self.bits))
                for impression in range(len(batch.context))
                for candidate in range(batch.first[impression], batch.first[impression + 1])
            ],
            float,
        )


Scorer = LinearScorer | PickledScorer


def river_features(batch: FeatureBatch, impression: int, candidate: int, bits: int) -> dict[Any, float]:
    slots, values = vector(batch, impression, candidate, bits)
    features = dict(zip(slots.tolist(), values.tolist(), strict=True))
    if len(features) < len(slots):
        features = dict.fromkeys(features, 0.0)
        for slot, value in zip(slots.tolist(), values.tolist(), strict=True):
            features[slot] += value
    return features


def _predict(model: Any, features: dict[Any, float]) -> float:
    if isinstance(model, base.Classifier):
        try:
            return float(model.predict_proba_one(features).get(True, 0.0))
        except NotImplementedError:
            pass
    prediction = model.predict_one(features)
    return math.nan if prediction is None else float(prediction)


def pickle_signed(model: object, key: bytes) -> Array:
    data = pickle.dumps(model, protocol=5)
    return np.frombuffer(hmac.digest(key, data, hashlib.sha256) + data, np.uint8)


def unpickle_signed(signed: Array, key: bytes) -> Any:
    signature, data = signed[:32].tobytes(), signed[32:].tobytes()
    if not hmac.compare_digest(signature, hmac.digest(key, data, hashlib.sha256)):
        raise FormatError(
            "A stored river model was not signed with this worker's key, so it was not loaded. Set [worker]"
            " signing_key to the key of the worker that stored it, or give the policy a new name to start afresh."
        )
    return pickle.loads(data)
