"""Asks any river model for a reward, whether it is a regressor, a classifier or a pipeline."""

import math
from typing import Any

from river import base


def final_step(model: Any) -> Any:
    """Returns the estimator in which a pipeline ends, or the model itself if it is no pipeline.

    Ask this, and not the pipeline, whether it is a classifier. Since river 0.28 a pipeline is of no such class.
    """
    while hasattr(model, "_last_step"):
        model = model._last_step
    return model


def predict_reward(model: Any, features: dict[Any, float]) -> float:
    """Returns a river model's prediction: for a classifier the probability of True, if it gives probabilities."""
    if isinstance(final_step(model), base.Classifier):
        try:
            return float(model.predict_proba_one(features).get(True, 0.0))
        except NotImplementedError:
            pass
    prediction = model.predict_one(features)
    return math.nan if prediction is None else float(prediction)
