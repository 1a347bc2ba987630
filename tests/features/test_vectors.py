"""Lists of numbers as features."""

import json
import random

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
from longplay.validation.candidate_sets import CandidateSetReader
from longplay.validation.candidates import plain_candidates
from longplay.validation.rejected import Rejected
from longplay.validation.requests import validate_request
from tests.support.drawn_events import ESCAPED, NOW_MS, NUMBERS, TEXTS, drawn, written
from tests.support.hashing import plain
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


def drawn_with_vectors(draw, lengths):
    """Some sets get some of the vectors that `lengths` names. One in a few has numbers that are out of range."""
    event = drawn(draw, TEXTS)
    numbers = NUMBERS[: draw.choice([9, 9, 9, -2])]

    def with_some(features):
        vectors = {
            name: [draw.choice([draw.gauss(), draw.choice(numbers)]) for _ in range(length)]
            for name, length in draw.sample(sorted(lengths.items()), draw.randrange(len(lengths) + 1))
        }
        return (features or {}) | vectors

    event["context"] = with_some(event["context"])
    for candidate in event["candidates"]:
        candidate["features"] = with_some(candidate["features"])
    return event


def test_any_writing_of_some_vectors_gives_the_twins_features_alone_and_in_a_batch():
    draw = random.Random(0)
    events = [drawn_with_vectors(draw, {"taste": 5, "a": 1, "B": 2, ESCAPED[0]: 3}) for _ in range(400)]
    texts = [written(draw, event) for event in events]
    sets = batch_of(texts, NOW_MS).candidate_sets
    for number, (event, text) in enumerate(zip(events, texts, strict=True)):
        expected = FeatureBatch.of([plain(event)])
        in_batch = sets.features[sets.number[number : number + 1]].words.tobytes()
        assert validate_request(text).candidate_set.features == in_batch
        found = FeatureBatch.of([in_batch])
        assert found.keys.tolist() == expected.keys.tolist()
        assert found.values.tolist() == expected.values.tolist()


def test_the_scanner_takes_valid_vectors_and_counts_and_pairs_them_as_the_full_checks_do():
    draw = random.Random(1)
    reader = CandidateSetReader()
    scanned = 0
    refused = 0
    for _ in range(500):
        event = drawn_with_vectors(draw, {"taste": 2, "mood": 3})
        if draw.random() < 0.3:
            wrong = draw.choice([[1], [1, "]"], [1, None], [1, [2]], [1, True], [1, {}], [0] * 1025])
            event["candidates"][-1]["features"]["taste"] = wrong
        context = written(draw, event["context"])
        candidates = written(draw, event["candidates"])
        if any(word in context + candidates for word in (b"NaN", b"Infinity")):
            continue
        [found] = reader.read_many([context], [candidates])
        try:
            checked = plain_candidates(context, candidates)
        except Rejected:
            refused += 1
            assert found is None
        else:
            scanned += found is not None
            assert found is None or (found.size, found.pairs_some) == (checked.size, checked.pairs_some)
    assert scanned > 150
    assert refused > 50


def test_of_two_vectors_with_one_name_the_last_counts():
    event = encoded(impression("i", context={"x": [1, 2], "y": [3, 4]})).replace(b'"y"', b'"x"')
    assert row_of(event, at(0)).features == row_of(encoded(impression("i", context={"x": [3, 4]})), at(0)).features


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


@pytest.mark.slow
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
