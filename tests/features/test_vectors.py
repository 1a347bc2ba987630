"""Lists of numbers as features."""

import json

import numpy as np
import pytest

import longplay
from harness.embedding_world import true_values
from harness.events import at, encoded, impression, stream, write_log
from harness.running import run
from longplay.bandit.exploration import Rule, Softmax
from longplay.bandit.reward_model import FrozenModel, Predictions
from longplay.bandit.scorers import LinearScorer
from longplay.bandit.snapshot import Snapshot
from longplay.features.batch import FeatureBatch
from longplay.features.scaler import Scaler
from longplay.monitor.history_features import HistoryFeatures
from longplay.schemas.errors import LongplayError
from longplay.schemas.impressions import WantedColumns
from longplay.serving.decide import Decision, decide
from longplay.validation.rejected import Rejected
from longplay.validation.requests import validate_request
from tests.support.logs import PLAIN, read_log
from tests.support.rows import batch_of, row_of


def hashed(context, features):
    event = impression("i", context=context, candidates=[{"id": "a", "features": features}])
    batch = FeatureBatch.of_rows(batch_of([encoded(event)], at(0)))
    return list(zip(batch.keys.tolist(), batch.values.tolist(), strict=True))


def values(context, features):
    return [value for _, value in hashed(context, features)]


def test_each_dimension_is_a_number_and_a_pair_gives_its_dot_product_in_place_of_the_contexts():
    assert values({"mood": [5, 6]}, {"taste": [3, 4.5]}) == [5, 6, 1, 3, 4.5]
    assert values({"taste": [1, -2]}, {"taste": [3, 4.5]}) == [1, 3 - 9, 3, 4.5]
    assert values({"taste": [1e300]}, {"taste": [-1e300], "none": []}) == pytest.approx([1, -3e38, -3e38])


def test_keys_are_distinct_and_do_not_depend_on_the_order_of_writing():
    wide = {"x": [0.5] * 1024, "y": [0.5] * 1024, "genre": "jazz"}
    assert len({key for key, _ in hashed({"x": [1] * 1024}, wide)}) == 1 + 2 * 1024 + 2
    assert hashed({}, wide) == hashed({}, dict(reversed(wide.items())))
    assert [key for key, _ in hashed({"x": [1]}, {"x": [1]})[1:]] == [
        3865464689,
        2295803785,
    ]  # they are part of the stored format


@pytest.mark.parametrize(
    ("context", "features", "words"),
    [
        ({"x": [0] * 1025}, {}, 'context has 1,025 numbers in "x". Send at most 1,024'),
        ({}, {"x": [1, "a"]}, 'both text and numbers in "x"'),
        ({"x": [1, float("nan")]}, {}, "lists of strings or numbers"),
        ({"x": [1, 2]}, {"x": [1]}, '"x" has 2 numbers in the context and 1 in candidate "a"'),
        ({n: [0] * 1024 for n in "ab"}, {n: [0] * 1024 for n in "cd"}, "2,097,152 crosses"),
        ({}, {str(n): [0] * 1024 for n in range(40)}, "over 40000 features in all"),
    ],
)
def test_a_vector_that_cannot_be_used_is_refused(context, features, words):
    with pytest.raises(Rejected, match=words):
        hashed(context, features)


def test_a_later_slot_is_scored_as_in_shadow_once_no_candidate_is_left_that_pairs():
    draw, rule = np.random.default_rng(0), Rule(Softmax(1.0))
    listed = [{"id": "a", "features": {"x": [1, 2]}}, {"id": "b"}, {"id": "c"}]
    scaler, asked = Scaler.empty(), {"user": "u", "slots": 2, "context": {"x": [3, 1]}, "candidates": listed}
    for pair in draw.normal(size=(20, 2)).tolist():
        event = encoded(impression("i", context={"x": pair}))
        scaler.learn_and_scale(FeatureBatch.of([row_of(event, at(0)).features]))
    model = FrozenModel(scaler, LinearScorer(draw.normal(size=256), 0.0, False))
    snapshot = Snapshot("p", rule, 1, 0, 0, {"r": model}, {"r": 1})
    decisions = [Decision(validate_request(encoded(asked | {"id": n})), at(0)) for n in range(40)]
    decide(decisions, snapshot, b"")
    assert "a" in [json.loads(each.impressions[0])["item"] for each in decisions]
    for shown in (row_of(each.impressions[1], at(0)) for each in decisions):
        assert (
            snapshot.probabilities(Predictions(FeatureBatch.of([shown.features]), b""))[shown.chosen]
            == shown.propensity
        )


def test_a_grouping_or_a_segment_takes_a_vector_for_absent():
    settings = (
        'shadow.segments = ["x"]\ngroupings.g = {method = "feature", user_feature = "x"}\nrewards.r.kind = "mean"'
    )
    assert run([impression("i", context={"x": [1, 2]})], settings).listen_s == {"i": 0}


def test_a_tables_vectors_pair_by_their_columns_name(tmp_path):
    (tmp_path / "users.csv").write_text('user,taste,age\nu,"[1, 2.5]",30\n')
    (tmp_path / "items.csv").write_text("item,taste\na,[ 3.  -4e-1]\nb,\n")
    settings = f"{PLAIN}vectors = ['taste']\nusers = '{tmp_path}/users.csv'\nitems = '{tmp_path}/items.csv'"
    content = f"user,item,time,ms\nu,a,{at(0)},1\nu,b,{at(1)},1"
    log = read_log(tmp_path, content, settings)
    assert [each["features"] for each in log.users] == [{"taste": [1, 2.5], "user.age": 30}]
    assert [each["features"] for each in log.items] == [{"taste": [3, -0.4]}, {}]
    (tmp_path / "items.csv").write_text("item,taste\na,[3. ... 4.]\n")
    with pytest.raises(LongplayError, match=r'taste is "\[3. ... 4.\]", and \[log\] vectors names it'):
        read_log(tmp_path, content, settings)


@pytest.mark.slow
def test_the_default_model_gains_from_embeddings_in_simulation():
    found = true_values(16, 5000, seed=0)
    assert found["with"] - found["without"] > (found["best"] - found["without"]) / 3


def test_a_study_names_the_dot_product(tmp_path):
    draw, events = np.random.default_rng(0), []
    for n, (user, item) in enumerate(draw.normal(size=(600, 2, 2)).round(2)):
        listed = [{"id": f"i{n % 7}", "features": {"x": item.tolist()}}]
        shown = {"user": n % 20, "item": listed[0]["id"], "context": {"x": user.tolist()}, "candidates": listed}
        events += stream(f"e{n}", 600 * n, 90 if user @ item > 0 else 5, **shown)
    found = longplay.study(write_log(tmp_path / "log.jsonl", events), out=tmp_path)
    assert "context.x · item.x" in json.dumps(found, ensure_ascii=False)
    assert "No model sees the user" not in " ".join(found["notes"])


def test_a_history_with_vectors_is_like_live_traffic_with_them():
    event = impression("i", context={"x": [1, 2]}, candidates=[{"id": "a", "features": {"x": [3, 4]}}])
    history = HistoryFeatures.of(batch_of([encoded(event)] * 4, at(0), WantedColumns(feature_names=True)), at(9))
    live = FeatureBatch.of([row_of(encoded(event), at(0)).features])
    assert history._counts(live)[0].tolist() == history.usual.tolist() == [1, 1, 3, 0]
