"""`python -m longplay.cli.compiling` runs every kernel, and so fills their cache, as the image's build does."""

from typing import Any

import numpy as np

from longplay.bandit.hashed import HashedRegressor
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.features.hashing import hash_candidate, shown_only
from longplay.features.scan import candidate_words
from longplay.features.vectors import vector_keys
from longplay.schemas.lists import WordLists
from longplay.schemas.packed import Outcomes
from longplay.schemas.packing import decode, encode
from longplay.schemas.records import Form
from longplay.schemas.times import DAY_MS
from longplay.serving.choosing import load_kernels
from longplay.serving.live_store import load_store_kernels
from longplay.serving.pages import load_page_kernels
from longplay.simulation.followed_pipeline import FollowedPipeline
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import Traffic
from longplay.stages.processor import Output
from longplay.stages.reward.stall import StallDetector
from longplay.streams.sending.partitioner import partitions_of

_SETTINGS: dict[str, Any] = {
    "goal": {"metric": "saved", "baseline": "greedy"},
    "serve": {"challengers": {"tuned": 0.3}},
    "groupings": {"taste": {}},
    "rewards": {
        "engaged": {"kind": "mean", "grouping": "taste"},
        "saved": {"kind": "signal", "signal": "saved"},
        "likely_saved": {"kind": "calibrated", "target": "saved", "grouping": "taste"},
    },
    "policies": {
        "greedy": {"reward": "engaged"},
        "tuned": {"blend": "auto"},
        "softmax": {"reward": "engaged", "explore": "softmax"},
        "thompson": {"reward": "engaged", "explore": "thompson", "model": "probit"},
        "river": {"reward": "engaged", "model": "river.linear_model.LinearRegression"},
        "trees": {"reward": "engaged", "model": "xgboost", "params": {"rounds": 1}},
    },
}


def compile_all() -> None:
    for _ in Loop(Plan(read_settings(_SETTINGS)), Traffic("bait", 0), "greedy").run(2000, 3 * DAY_MS):
        pass
    # The rest are those that a simulation has no use for.
    load_kernels()
    load_store_kernels()
    load_page_kernels()
    _run_a_page()
    candidate_words(["a"])
    vector_keys("", 1)
    HashedRegressor(bits=4).predict_one({})
    partitions_of([b""], 1)
    features = WordLists.of([hash_candidate("", {}) * 100] * 100)
    decode(encode(features), WordLists)
    shown_only(features, np.zeros(len(features), np.int64))
    StallDetector().observe(Outcomes.none(), 1000, Output())


def _run_a_page() -> None:
    page = b"""{"id": 1, "time": 0, "user": 1, "shelves": [
        {"name": "a", "items": [1], "propensities": [0.5], "candidates": [1, 2]}]}"""
    FollowedPipeline(Plan(read_settings(_SETTINGS))).feed([(Form.IMPRESSION, page)], DAY_MS)


if __name__ == "__main__":
    compile_all()
