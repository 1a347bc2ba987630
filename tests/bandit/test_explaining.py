"""Explanations against hand-worked values, Shapley's formula and planted truths."""

import math
from itertools import permutations

import numpy as np
import pytest
from msgspec import structs
from pytest import approx
from scipy.special import expit, logit

from longplay.bandit import named_models
from longplay.bandit.crosses import vector
from longplay.bandit.explaining import MOST_REASONS, explain, mean_effects
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.reward_model import FrozenModel, Predictions
from longplay.bandit.scorers import LinearScorer
from longplay.bandit.snapshot import Snapshot
from longplay.bandit.withholding import HashedWithholding, ScoredShelves
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_plain
from longplay.features.named import NamedImpression
from longplay.features.names import names_by_key
from longplay.features.scaler import Scaler
from longplay.schemas.columns import objects
from longplay.schemas.events import Candidate, plain_json
from longplay.schemas.history import History
from longplay.schemas.impressions import ScoreLists
from longplay.validation.candidates import plain_candidates
from tests.bandit.test_model_contract import KEY, MODELS, Learning
from tests.state.test_old_models import CONTEXT, GENRES, last_snapshot
from tests.support.stored import FOLDER, restore

GREEDY = Rule(EpsilonGreedy())
HISTORY = ["history.artist.share", "history.artist.plays", "history.genre.share"]
BITS = 18


def shelves_of(rows, history=None, scores=None, position=None, cluster=-1):
    """Each row is a context, and the features of each candidate by its id."""
    hashed = []
    named = []
    names = {}
    for context, candidates in rows:
        listed = [Candidate(id, features) for id, features in candidates.items()]
        plain = plain_candidates(
            plain_json(context), plain_json([{"id": c.id, "features": c.features} for c in listed])
        )
        hashed.append(hash_plain(plain.context, plain.candidates))
        named.append(NamedImpression.of("i", position, context, listed).packed())
        for features in context, *candidates.values():
            names |= names_by_key(features)
    batch = FeatureBatch.of(hashed)
    if history is not None:
        values = np.array(history, np.float32)
        clusters = np.full(len(rows), cluster)
        batch = batch._replace(history=History(names=HISTORY, values=values, first=batch.first, user_cluster=clusters))
    if scores is not None:
        batch = batch._replace(scores=ScoreLists.of([[{"s": score} for score in row] for row in scores]))
    if position is not None:
        batch = batch._replace(position=np.full(len(rows), position))
    return ScoredShelves(
        batch=batch, words=np.frombuffer(b"".join(hashed), np.uint64), names=names, named=objects(named)
    )


def explained(snapshot, shelves, cards=None):
    """Also checks what every explanation promises."""
    cards = np.arange(len(shelves.batch.start)) if cards is None else np.array(cards)
    found = explain(snapshot, shelves, cards, KEY)
    ranked_by = snapshot.choices(Predictions(shelves.batch, KEY, shelves.named)).scores[cards]
    assert [each.score for each in found] == ranked_by.tolist()
    for each in found:
        assert sum(each.parts.values()) == approx(each.score, abs=1e-11)
        assert sum(each.reasons.values()) == approx(each.score, abs=1e-11)
        *features, other, baseline = each.reasons
        assert (other, baseline) == ("other", "baseline")
        sizes = [abs(each.reasons[name]) for name in features]
        assert sizes == sorted(sizes, reverse=True)
        assert len(sizes) <= MOST_REASONS
    return found


SHELF = {"hour": "night"}, {"a": {"genre": "ambient"}, "b": {"genre": "rock"}}


def model_by_hand(logistic, ambient=0.0, item_a=0.0, night=0.0, ambient_at_night=0.0):
    """Returns a model as formats 1 and 2 have it, in which these are the only summands."""
    slots, values = vector(shelves_of([SHELF]).batch, 0, 0, BITS)
    weights = np.zeros(2**BITS)
    weights[slots] = np.array([0, item_a, ambient, night, 0, ambient_at_night]) / values
    return FrozenModel(Scaler.empty(), LinearScorer(weights=weights, intercept=0.0, logistic=logistic))


def test_a_linear_model_s_reasons_are_its_summands_less_their_means_and_a_cross_is_shared():
    model = model_by_hand(False, ambient=0.4, item_a=-0.1, night=5, ambient_at_night=0.2)
    a, b = explained(Snapshot("p", GREEDY, models={"r": model}, weights={"r": 1}), shelves_of([SHELF]))
    assert a.parts == approx({"r": 5.5})
    expected = {"item.genre": 0.2 + 0.05, "item": -0.05, "context.hour": 0.05}
    assert a.reasons == approx(expected | {"other": 0, "baseline": 5.25})
    assert b.reasons == approx({name: -value for name, value in expected.items()} | {"other": 0, "baseline": 5.25})


def test_log_odds_are_shared_in_proportion_and_a_blend_weighs_each_model_s_reasons():
    models = {
        "streams": model_by_hand(True, ambient=3, item_a=-1, night=-1),
        "time": model_by_hand(False, item_a=0.4),
        "unweighted": model_by_hand(False, ambient=9),
    }
    snapshot = Snapshot("p", GREEDY, models=models, weights={"streams": 3, "time": 1})
    [a] = explained(snapshot, shelves_of([SHELF]), [0])
    # The log odds are 1 and -1, so the mean candidate has a half. Of the lead of 1, genre has 1.5 and the id -0.5.
    lead = expit(1) - 0.5
    assert a.parts == approx({"streams": 0.75 * expit(1), "time": 0.1})
    assert a.reasons == approx(
        {"item.genre": 0.75 * 1.5 * lead, "item": 0.75 * -0.5 * lead + 0.05, "other": 0, "baseline": 0.375 + 0.05}
    )


def test_effects_that_cancel_are_still_reported():
    snapshot = Snapshot("p", GREEDY, models={"r": model_by_hand(True, ambient=2, item_a=-2)}, weights={"r": 1})
    [a] = explained(snapshot, shelves_of([SHELF]), [0])
    assert a.reasons == approx({"item.genre": 0.25, "item": -0.25, "other": 0, "baseline": 0.5})


def test_an_old_snapshot_s_cross_with_the_position_has_that_name():
    shelves = shelves_of([({}, SHELF[1])], position=3)
    slots, values = vector(shelves.batch.with_positions(), 0, 0, BITS)
    weights = np.zeros(2**BITS)
    weights[slots[-1]] = 1 / values[-1]
    model = FrozenModel(Scaler.empty(), LinearScorer(weights=weights, intercept=0.0, logistic=False))
    [a] = explained(Snapshot("p", GREEDY, models={"r": model}, weights={"r": 1}), shelves, [0])
    assert a.reasons == approx({"item.genre": 0.25, "position": 0.25, "other": 0, "baseline": 0.5})


@pytest.mark.parametrize(
    ("version", "policy"), [(1, "built_in"), (1, "stock"), (2, "built_in"), (2, "stock"), (2, "named"), (2, "bandit")]
)
def test_the_snapshots_that_earlier_releases_stored_are_explained(version, policy):
    snapshot = last_snapshot(restore(FOLDER / f"format-{version}.zst")[0], policy)
    shelves = shelves_of([(CONTEXT, {id: {"genre": genre} for id, genre in GENRES.items()})], position=1)
    for each in explained(snapshot, shelves):
        assert set(each.reasons) > {"other", "baseline"}
        assert set(each.reasons) <= {"item", "item.genre", "context.listener", "position", "other", "baseline"}
        assert each.reasons["other"] == approx(0, abs=1e-9)


def drawn(draw, rows, candidates):
    """Only the artist's history and ambient music matter, and the latter only at night."""
    shelves = []
    for _ in range(rows):
        context = {"hour": str(draw.choice(["day", "night"])), "age": draw.normal()}
        ids = draw.permutation(max(12, candidates))[:candidates]
        own = [{"genre": str(draw.choice(["ambient", "rock", "pop"])), "noise": draw.normal()} for _ in ids]
        shelves.append((context, dict(zip(map(str, ids), own, strict=True))))
    history = draw.random((rows * candidates, len(HISTORY)))
    suits = [c["hour"] == "night" and own["genre"] == "ambient" for c, listed in shelves for own in listed.values()]
    return shelves, history, expit(-3 + 4 * history[:, 0] + 3 * np.array(suits))


def trained(keys, size=3000):
    draw = np.random.default_rng(0)
    rows, history, rates = drawn(draw, size, 1)
    shown = shelves_of(rows, history, position=1, cluster=2)
    return Learning(keys).learn((shown.batch, shown.named), draw.random(size) < rates).snapshot()


@pytest.mark.parametrize("model", MODELS)
def test_every_model_s_reasons_find_what_was_planted(model):
    snapshot = trained(MODELS[model])
    night = {"hour": "night", "age": 0.0}
    listed = {str(n): {"genre": "rock" if n else "ambient", "noise": n / 3 - 1} for n in range(6)}
    history = np.full((6, 3), 0.3)
    history[1, 0] = 1
    ambient, familiar, *_ = explained(snapshot, shelves_of([(night, listed)], history, position=1, cluster=2))
    assert next(iter(familiar.reasons)) == "history.artist"
    assert familiar.reasons["history.artist"] > 0
    # The two sides of a cross share it. A linear model on named features has no crosses.
    planted = {"item.genre"} if model == "named" else {"item.genre", "context.hour"}
    assert set(sorted(list(ambient.reasons)[:-2], key=ambient.reasons.get)[-len(planted) :]) == planted

    rows, history, _ = drawn(np.random.default_rng(1), 3, 8)
    effects = mean_effects(snapshot, shelves_of(rows, history, position=1, cluster=2), np.arange(24), KEY)
    assert max(effects, key=effects.get) == "history.artist"
    assert effects.get("item.noise", 0) < effects["history.artist"] / 4
    assert model in ("xgboost", "named") or "history.user_cluster" in effects
    assert effects.get("other", 0) < effects["history.artist"] / 4


def test_the_default_model_s_reasons_are_the_shapley_values_over_all_orders():
    snapshot = trained("")
    rows, history, _ = drawn(np.random.default_rng(2), 1, 5)
    for features in rows[0][1].values():
        del features["noise"]
    shelves = shelves_of(rows, history, position=1)
    model = snapshot.models["r"]
    withholding = HashedWithholding.of(model, shelves, model.scorer.score)
    names = withholding.names
    assert names == ["context.age", "context.hour", "history.artist", "history.genre", "item", "item.genre"]
    shapley = np.zeros((len(names), 5))
    for order in permutations(range(len(names))):
        log_odds = logit(withholding.scores(np.argsort(order) < np.arange(len(names) + 1)[:, None]))
        shapley[list(order)] += np.diff(log_odds - log_odds.mean(axis=1, keepdims=True), axis=0)
    shapley /= math.factorial(len(names))
    for each, values in zip(explained(snapshot, shelves), shapley.T, strict=True):
        scaled = values / values.sum() * (each.score - each.reasons["baseline"])
        for name in list(each.reasons)[:-2]:
            assert each.reasons[name] == approx(scaled[names.index(name)], abs=1e-7)


def test_a_card_s_explanation_depends_on_its_own_shelf_alone():
    snapshot = trained(MODELS["xgboost"])
    rows, history, _ = drawn(np.random.default_rng(3), 3, 40)
    [alone] = explained(snapshot, shelves_of(rows[1:2], history[40:80]), [7])
    together = explained(snapshot, shelves_of(rows, history), [100, 47, 3])[1]
    assert together.reasons == approx(alone.reasons)


def test_a_policy_that_ranks_by_a_sent_score_has_that_for_its_only_reason():
    shelves = shelves_of([({}, {"a": {}, "b": {}, "c": {}})], scores=[[7.0, None, 1.0]])
    learning = Snapshot.unlearned("p", Rule(EpsilonGreedy(), base_score="s"))
    for snapshot in Snapshot.unlearned("p", Rule(EpsilonGreedy(), scores="s")), learning:
        a, unscored = explain(snapshot, shelves, np.array([0, 1]), KEY)
        assert structs.astuple(a) == (7, {"scores.s": 7}, {"scores.s": 3, "other": 0, "baseline": 4})
        assert structs.astuple(unscored) == (None, {}, {})


def test_a_model_on_a_base_score_names_it():
    draw = np.random.default_rng(0)
    scores = draw.normal(size=(1500, 1))
    shown = shelves_of([({}, {"a": {}})] * 1500, scores=scores.tolist())
    policy = Learning('base_score = "s"').learn((shown.batch, None), draw.random(1500) < expit(2 * scores[:, 0]))
    high, low = explained(policy.snapshot(), shelves_of([({}, {"x": {}, "y": {}})], scores=[[1.0, -1.0]]))
    assert list(high.reasons) == ["base_score", "other", "baseline"]
    assert high.reasons["base_score"] == approx(high.score - expit(logit([high.score, low.score]).mean()))
    assert high.reasons["base_score"] > 0


def test_a_policy_with_no_snapshot_scores_every_card_0():
    [card] = explained(Snapshot.unlearned("p", GREEDY), shelves_of([SHELF]), [1])
    assert structs.astuple(card) == (0, {}, {"other": 0, "baseline": 0})


def test_a_bandit_s_pick_is_put_down_to_the_item():
    shown = shelves_of([({}, {id: {}}) for id in "ab" * 50])
    policy = Learning('model = "river.bandit.UCB"\nparams.delta = 0.1\nfeatures = "named"')
    snapshot = policy.learn((shown.batch, shown.named), np.arange(100) % 2 == 1).snapshot()
    _, b = explained(snapshot, shelves_of([SHELF]))
    assert structs.astuple(b) == (1, {"r": 1}, {"item": 0.5, "other": 0, "baseline": 0.5})


@pytest.mark.parametrize(("explore", "score"), [("exp3", 4.0), ("index", 1 - 0.5 * math.log(8) / 4)])
def test_a_policy_with_no_model_gives_the_number_that_it_keeps_for_the_item(explore, score):
    shown = shelves_of([({}, {id: {}}) for id in "ab" * 4])
    snapshot = Learning(f'explore = "{explore}"').learn((shown.batch, None), np.arange(8) % 2 == 1).snapshot()
    a, b = explain(snapshot, shelves_of([SHELF]), np.arange(2), KEY)
    assert b.parts == approx({"item": score})
    assert b.reasons == approx({"item": (score - a.score) / 2, "other": 0, "baseline": (score + a.score) / 2})


def test_a_vector_is_one_reason_and_its_dot_product_another():
    draw = np.random.default_rng(0)
    users, items = draw.normal(size=(2, 4000, 4))
    rows = [({"taste": u.tolist()}, {"a": {"taste": i.tolist()}}) for u, i in zip(users, items, strict=True)]
    rates = expit((users * items).sum(axis=1) + 0.5 * items[:, 3])
    snapshot = Learning("").learn((shelves_of(rows).batch, None), draw.random(4000) < rates).snapshot()
    listed = {"x": {"taste": [2.0, 0, 0, 1]}, "y": {"taste": [-2.0, 0, 0, -1]}}
    [x] = explained(snapshot, shelves_of([({"taste": [1.0, 0, 0, 0]}, listed)]), [0])
    assert list(x.reasons) == ["context.taste · item.taste", "item.taste", "other", "baseline"]


def test_a_feature_whose_name_is_not_known_is_among_the_other():
    model = model_by_hand(False, ambient=0.4, item_a=-0.1)
    shelves = shelves_of([SHELF])._replace(names={})
    [a] = explained(Snapshot("p", GREEDY, models={"r": model}, weights={"r": 1}), shelves, [0])
    assert a.reasons == approx({"item": -0.05, "other": 0.2, "baseline": 0.15})


@pytest.mark.slow
def test_among_hundreds_of_names_it_finds_the_strong_ones_in_few_scorings(monkeypatch):
    draw = np.random.default_rng(0)

    def wide(values):
        return {f"f{n}": value for n, value in enumerate(values.tolist())}

    values = draw.normal(size=(4000, 300))
    shown = shelves_of([({}, {"a": wide(row)}) for row in values])
    rates = expit(3 * values[:, 17] - 3 * values[:, 211])
    snapshot = Learning("").learn((shown.batch, None), draw.random(4000) < rates).snapshot()
    page = shelves_of([({}, {str(n): wide(draw.normal(size=300)) for n in range(25)}) for _ in range(20)])
    scored = []
    score = LinearScorer.score
    monkeypatch.setattr(LinearScorer, "score", lambda s, batch, key: scored.append(len(batch.start)) or score(s, batch))
    effects = mean_effects(snapshot, page, np.arange(400), KEY)
    assert sum(scored) < 20 * 500
    del effects["other"]
    assert set(sorted(effects, key=effects.get)[-2:]) == {"item.f17", "item.f211"}
    explained(snapshot, page, np.arange(400))


def test_a_river_model_that_fails_without_a_feature_still_adds_up(monkeypatch):
    snapshot = trained(MODELS["named"], size=200)
    rows, history, _ = drawn(np.random.default_rng(1), 1, 4)
    predict = named_models.predict_reward
    monkeypatch.setattr(named_models, "predict_reward", lambda model, row: predict(model, row) + 0 * row["item.noise"])
    found = explained(snapshot, shelves_of(rows, history))
    assert list(found[0].reasons) == ["other", "baseline"]
    assert found[0].reasons["baseline"] == approx(np.mean([each.score for each in found]))
