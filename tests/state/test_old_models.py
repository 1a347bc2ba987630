"""Snapshots and models that formats 1 and 2 stored. The expected numbers are those of the code that wrote them."""

import numpy as np
import pytest
from msgspec import structs
from pytest import approx

from harness.events import at, encoded
from longplay.bandit.exploration import EpsilonGreedy
from longplay.bandit.reward_model import Predictions, RewardModel
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.serving.decide import Decision, decide
from longplay.state.model_registry import ModelRegistry
from longplay.validation.requests import validate_request
from tests.support.rows import batch_of
from tests.support.stored import FOLDER, restore

KEY = b"key"
CONTEXT = {"listener": "runner"}
GENRES = {"0": "ambient", "3": "news", "4": "ambient", "5": "pop"}
CANDIDATES = [{"id": id, "features": {"genre": genre}} for id, genre in GENRES.items()]
SCORES = [
    *(0.220878186649223, 0.112762756155009, 0.134331315099203, 0.27813441292701),
    *(0.220878186649223, 0.134331315099203, 0.27813441292701),
    *(0.220878186649223, 0.134331315099203),
]
SERVED = {
    (1, "built_in"): (["3", "5", "0"], [0.025, 0.933333333333333, 0.95]),
    (1, "stock"): (["3", "0", "5"], [0.974515922265511, 0.993212614209843, 0.996210429841252]),
    (2, "built_in"): (["3", "5", "0"], [0.025, 0.933333333333333, 0.95]),
    (2, "stock"): (["3", "0", "5"], [0.974515922265511, 0.993212614209843, 0.996210429841252]),
    (2, "named"): (["3", "5", "0"], [0.025, 0.933333333333333, 0.95]),
    (2, "bandit"): (["3", "5", "0"], [0.025, 0.933333333333333, 0.95]),
}
LEARNED = {
    "built_in": [0.22087819, 0.11276276, 0.13433132, 0.27813441],
    "stock": [1.15929053, 1.20594147, 0.68690738, 0.94878955],
}


def last_snapshot(simulation, policy):
    registry = ModelRegistry("models")
    for entry in simulation.broker.topics[simulation.topics.models][0].entries.values():
        registry.add(entry.offset, entry.key, entry.value)
    return registry.snapshots(policy)[-1].load()


def slate(snapshot):
    """Each slot of those releases had all of ε. To explore as they did, the changelog multiplies it by the slots."""
    if isinstance(snapshot.rule.explore, EpsilonGreedy):
        snapshot.rule = structs.replace(snapshot.rule, explore=EpsilonGreedy(3 * snapshot.rule.explore.epsilon))
    request = {"id": "d", "user": "u", "context": CONTEXT, "candidates": CANDIDATES, "slots": 3}
    decision = Decision(validate_request(encoded(request)), at(0))
    decide([decision], snapshot, KEY)
    return decision


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_snapshot_scores_each_slot_as_it_did(version):
    snapshot = last_snapshot(restore(FOLDER / f"format-{version}.zst")[0], "built_in")
    logged = FeatureBatch.of_rows(batch_of(slate(snapshot).impressions, at(0)))
    assert snapshot.scores(Predictions(logged, KEY)).tolist() == approx(SCORES, rel=1e-12)


@pytest.mark.parametrize(("version", "policy"), SERVED)
def test_a_stored_snapshot_serves_the_slate_that_it_did(version, policy):
    decision = slate(last_snapshot(restore(FOLDER / f"format-{version}.zst")[0], policy))
    items, propensities = SERVED[version, policy]
    assert [each.item for each in decision.served] == items
    assert [each.propensity for each in decision.served] == approx(propensities, rel=1e-12)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("policy", ["built_in", "stock"])
def test_a_stored_model_keeps_what_it_has_learned(version, policy):
    """Its first new snapshot scores any slot as the model of the earlier release scored the first."""
    simulation, _ = restore(FOLDER / f"format-{version}.zst")
    simulation.calm = True
    simulation.work(300)
    state = simulation.owners["learn"].agent.processor.state.learn
    [definition] = simulation.plan.policies[policy].models
    frozen = RewardModel(definition, policy, KEY, state.models[state.policies[policy].models["engaged"]]).freeze()
    features = hash_features(CONTEXT) + b"".join(hash_candidate(id, {"genre": genre}) for id, genre in GENRES.items())
    third_slot = FeatureBatch.of([features])._replace(position=np.array([3]))
    assert Predictions(third_slot, KEY).of(frozen) == approx(LEARNED[policy], abs=1e-6)
