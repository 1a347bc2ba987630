"""What every model promises of history, a base score, the position, a slate and a change. Each truth is planted."""

import json

import numpy as np
import pytest
from msgspec import structs
from pytest import approx
from scipy.special import expit

from harness.events import at, encoded, impression
from harness.running import plan_of, run
from longplay.bandit.learner import Learner, LearnerState
from longplay.bandit.policy import Schedule
from longplay.bandit.reward_model import WARM_UP, FrozenModel, Predictions
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate
from longplay.features.named import NamedImpression
from longplay.features.offers import Offers
from longplay.schemas.columns import objects
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import Candidate
from longplay.schemas.history import History
from longplay.schemas.impressions import ScoreLists, WantedColumns
from longplay.schemas.packing import decode, encode
from longplay.serving.decide import Decision, decide
from longplay.stages.reward.decisions import with_slate_sizes
from longplay.validation.requests import validate_request
from tests.support.rows import as_examples, batch_of

KEY = b"key"
HOUR_MS = 3_600_000
LOGISTIC = (
    'model = "river.linear_model.LogisticRegression"\nparams.optimizer = {class = "river.optim.AdaGrad", lr = 0.5}'
)
BUILT_IN = {
    "hashed": "",
    "probit": 'model = "probit"',
    "thompson": 'explore = "thompson"',
    "xgboost": 'model = "xgboost"\nparams = {rounds = 20, max_depth = 3}',
}
MODELS = BUILT_IN | {
    "river": LOGISTIC,
    "pickled": 'model = "river.linear_model.BayesianLinearRegression"\nparams.beta = 5',
    "named": f'{LOGISTIC}\nfeatures = "named"',
}
every_model = pytest.mark.parametrize("model", MODELS)
NAMES = ["history.genre.share", "history.item.plays"]


class Learning:
    """One policy, whose snapshots take effect as soon as they are cut."""

    def __init__(self, keys):
        definition = plan_of(f'rewards.r.kind = "threshold"\n[policies.p]\nreward = "r"\n{keys}').policies["p"]
        self.definitions = {"p": structs.replace(definition, snapshot_every=None)}
        self.learner = Learner(self.definitions, Schedule(every_ms=1, lag_ms=0), KEY, LearnerState())
        self.time = 0

    def learn(self, shown, rewards):
        batch, named = shown
        self.learner.learn(
            batch, {"r": rewards.astype(float)}, rewards > 0, self.time, np.ones(len(rewards)), None, named
        )
        return self

    def restart(self):
        state = decode(encode(self.learner.save()), LearnerState)
        self.learner = Learner(self.definitions, Schedule(every_ms=1, lag_ms=0), KEY, state)

    def snapshot(self):
        self.time += 1
        self.learner.advance(self.time)
        return self.learner.policies["p"].serving

    def scores(self, asked):
        batch, named = asked
        return self.snapshot().choices(Predictions(batch, KEY, named)).scores


def made(items, position=None, values=None, names=NAMES, cluster=None, scores=None, time_ms=None):
    """Returns the hashed and the named features of impressions. `items` has a row of candidates for each."""
    items = np.reshape(items, (len(items), -1))
    batch = FeatureBatch.of([b"".join(hash_candidate(str(item), {}) for item in row) for row in items.tolist()])
    batch = batch._replace(position=position, time_ms=time_ms)
    if values is not None:
        cluster = np.full(len(items), -1) if cluster is None else np.array(cluster)
        history = History(names=names, values=np.array(values, np.float32), first=batch.first, user_cluster=cluster)
        batch = batch._replace(history=history)
    if scores is not None:
        rows = np.reshape(scores, items.shape).tolist()
        batch = batch._replace(scores=ScoreLists.of([[{"s": score} for score in row] for row in rows]))
    slots = [None] * len(items) if position is None else position.tolist()
    named = [
        NamedImpression.of("i", slot, {}, [Candidate(str(item)) for item in row]).packed()
        for slot, row in zip(slots, items.tolist(), strict=True)
    ]
    return batch, objects(named)


@every_model
@pytest.mark.parametrize("uses_history", [True, False])
def test_it_learns_from_history_unless_the_policy_says_not_to(model, uses_history):
    draw = np.random.default_rng(0)
    values = draw.random((1500, 2))
    policy = Learning(f"{MODELS[model]}\nhistory = {json.dumps(uses_history)}")
    policy.learn(made(draw.integers(0, 3, 1500), values=values), draw.random(1500) < 0.8 * values[:, 0])
    low, high = policy.scores(made([[0, 0]], values=[[0.1, 0.5], [0.9, 0.5]]))
    assert high > low + 0.2 if uses_history else high == low
    # A server may know of a category that the learner does not, and may have the columns in another order.
    other = made([[0, 0]], values=[[7, 0.5, 0.1], [3, 0.5, 0.9]], names=["history.new.time", *NAMES[::-1]])
    assert policy.scores(other).tolist() == [low, high]


@pytest.mark.parametrize("model", [name for name in MODELS if name != "named"])  # which has no crosses
def test_the_users_cluster_is_crossed_with_the_item(model):
    draw = np.random.default_rng(0)
    items, cluster = draw.integers(0, 2, (2, 1000))
    policy = Learning(MODELS[model])
    policy.learn(
        made(items, values=np.zeros((1000, 2)), cluster=cluster), draw.random(1000) < 0.1 + 0.7 * (items == cluster)
    )
    scores = policy.scores(made([[0, 1], [0, 1]], values=np.zeros((4, 2)), cluster=[0, 1]))
    assert scores.reshape(2, 2).argmax(axis=1).tolist() == [0, 1]


def biased_log(first_position):
    """The worse item is mostly on top, where it is streamed more than the better one is below."""
    draw = np.random.default_rng(0)
    items = draw.integers(0, 2, 3000)
    slot = np.where(draw.random(3000) < 0.85, items, 1 - items)
    rewards = draw.random(3000) < expit(0.5 + items - 2.5 * slot)
    assert rewards[items == 0].mean() > rewards[items == 1].mean() + 0.1
    return made(items, position=first_position + slot), rewards


@every_model
def test_an_item_gets_no_credit_for_its_position_whether_a_log_counts_from_0_or_from_1(model):
    from_0, from_1 = (Learning(MODELS[model]).learn(*biased_log(first)) for first in (0, 1))
    scores = from_1.scores(made([[0, 1]], position=np.array([1])))
    assert scores[1] > scores[0]
    assert from_1.scores(made([[0, 1]], position=np.array([2]))).tolist() == scores.tolist()
    assert from_0.scores(made([[0, 1]], position=np.array([1]))) == approx(scores)
    if model != "thompson":  # whose scores are probits
        assert scores == approx(expit([0.5, 1.5]), abs=0.1)


SCALES = {"log odds": lambda z: z, "tiny": lambda z: 1e-9 * z, "far from 0": lambda z: 1e6 + z, "counts": np.exp}


@pytest.mark.parametrize(
    ("model", "scale"), [*((m, "log odds") for m in MODELS), *(("hashed", s) for s in list(SCALES)[1:])]
)
def test_it_ranks_by_a_base_score_until_it_has_learned_and_then_adds_what_the_score_misses(model, scale):
    draw = np.random.default_rng(0)
    items = draw.integers(0, 2, 3000)
    known = draw.normal(0, 1.5, 3000)
    rewards = draw.random(3000) < expit(known + 2 * items - 1)
    scores = SCALES[scale](known)
    policy = Learning(f'{MODELS[model]}\nbase_score = "s"')
    asked = made([[0, 1], [0, 1], [0, 0]], scores=SCALES[scale](np.array([0.2, -0.2, 2.5, -2.5, -0.8, 0.8])))

    def picks():
        probabilities = policy.snapshot().probabilities(Predictions(asked[0], KEY, asked[1]))
        return probabilities.reshape(3, 2).argmax(axis=1).tolist()

    assert picks() == [0, 0, 1]
    early = slice(WARM_UP - 1)
    policy.learn(made(items[early], scores=scores[early]), rewards[early])
    assert picks() == [0, 0, 1]
    later = slice(WARM_UP - 1, None)
    policy.learn(made(items[later], scores=scores[later]), rewards[later])
    assert picks() == [1, 0, 1]
    without_scores = policy.scores(made([[0, 1]]))
    assert without_scores[1] > without_scores[0]


def test_base_scores_far_beyond_those_that_it_has_seen_keep_their_order():
    draw = np.random.default_rng(0)
    known = draw.normal(size=2000)
    policy = Learning('base_score = "s"').learn(made([0] * 2000, scores=known), draw.random(2000) < expit(known))
    assert (np.diff(policy.scores(made([[0] * 6], scores=[-1e6, -50, -10, 10, 50, 1e6]))) > 0).all()


def scored_log(name, count):
    candidates = [{"id": "a", "scores": {name: 2}}, {"id": "b", "scores": {name: 1}}]
    candidates = [
        [each | {"scores": {name: each["scores"][name] + n % 7}} for each in candidates] for n in range(count)
    ]
    return [impression(f"i{n}", 60 * n, item="a", propensity=0.5, candidates=candidates[n]) for n in range(count)]


@pytest.mark.slow
def test_the_base_score_of_the_shown_item_is_learned_outside_the_sample_too():
    settings = 'rewards.r.kind = "threshold"\npolicies.p = {reward = "r", base_score = "s"}\nshadow.sample = '
    learned = []
    for share in 1, 0.2:
        snapshots = run(scored_log("s", 1100), f"{settings}{share}").snapshots.values()
        learned.append(encode(max(snapshots, key=lambda each: each.number).models["r"]))
    assert learned[0] == learned[1]
    assert decode(learned[0], FrozenModel).inputs.score_scaler.table[0, 2] == approx(5, abs=0.1)  # the mean of 2 to 8


@pytest.mark.parametrize(("name", "alerts"), [("s", []), ("other", ["missing_scores"])])
def test_a_base_score_that_never_comes_raises_an_alert(name, alerts):
    result = run(scored_log(name, 50), 'rewards.r.kind = "threshold"\npolicies.p = {reward = "r", base_score = "s"}')
    assert [each["kind"] for each in result.values("alerts")] == alerts


@pytest.mark.parametrize(
    "keys",
    [
        'scores = "s"',
        'explore = "uniform"',
        'reward = "r"\nexplore = "exp3"',
        'reward = "r"\nmodel = "river.bandit.BayesUCB"',
    ],
)
def test_a_base_score_is_refused_where_no_model_could_add_to_it(keys):
    with pytest.raises(SettingsError, match="base_score"):
        plan_of(f'rewards.r.kind = "threshold"\n[policies.p]\nbase_score = "s"\n{keys}')


def rich_log(count=1200):
    """A log with all inputs, over some hours. One feature of history is first above 0 half-way through."""
    draw = np.random.default_rng(0)
    values = draw.random((count, 2))
    values[: count // 2, 0] = 0
    columns = {
        "items": draw.integers(0, 5, count),
        "position": draw.integers(1, 4, count),
        "values": values,
        "cluster": draw.integers(-1, 2, count),
        "scores": np.where(draw.random(count) < 0.1, np.nan, draw.lognormal(size=count)),
        "time_ms": np.arange(count) * HOUR_MS // 100,
    }
    return columns, draw.random(count) < 0.3 * values.sum(axis=1) + 0.05 * columns["items"]


@every_model
def test_neither_the_size_of_a_batch_nor_a_restart_changes_what_is_learned(model):
    columns, rewards = rich_log()
    whole = Learning(f'{MODELS[model]}\nbase_score = "s"').learn(made(**columns), rewards)
    parts = Learning(f'{MODELS[model]}\nbase_score = "s"')
    for rows in np.array_split(np.arange(len(rewards)), 7):
        part = {name: column[rows] for name, column in columns.items()}
        if rows[0] == 0:  # before the catalogue had the first category
            part |= {"values": part["values"][:, 1:], "names": NAMES[1:]}
        parts.learn(made(**part), rewards[rows])
        if rows[0] < 300:
            parts.restart()
    asked = made(**{name: column[-50:] for name, column in columns.items()})
    assert parts.scores(asked).tolist() == whole.scores(asked).tolist()


@pytest.mark.slow
@every_model
@pytest.mark.parametrize("together", [1, 10])
def test_a_slate_is_scored_once_and_each_slot_gets_the_probability_that_shadow_gives_it(model, together, monkeypatch):
    columns, rewards = rich_log()
    snapshot = Learning(f'{MODELS[model]}\nbase_score = "s"\nfloor = 0.03').learn(made(**columns), rewards).snapshot()
    draw = np.random.default_rng(1)
    decisions = []
    for n in range(10):
        candidates = [{"id": item, "scores": {"s": draw.lognormal()} if item else {}} for item in range(6)]
        request = validate_request(encoded({"id": n, "user": "u", "candidates": candidates, "slots": 1 + n % 6}))
        values = draw.random((6, 2), np.float32)
        history = History(names=NAMES, values=values, first=np.array([0, 6]), user_cluster=np.array([n % 3 - 1]))
        decisions.append(Decision(request, at(0), history=history))
    prepared = FrozenModel.prepared
    scored = []
    monkeypatch.setattr(FrozenModel, "prepared", lambda *given: scored.append(len(given[1].start)) or prepared(*given))
    for start in range(0, 10, together):
        decide(decisions[start : start + together], snapshot, KEY)
    is_quick = together == 1 and model in ("hashed", "river")
    assert sum(scored) == (0 if is_quick else 60)

    histories = []
    for decision in decisions:
        for shown in map(json.loads, decision.impressions):
            values = decision.history.values[[each["id"] for each in shown["candidates"]]]
            histories.append(structs.replace(decision.history, values=values, first=np.array([0, len(values)])))
    logged = batch_of([shown for each in decisions for shown in each.impressions], at(0), WantedColumns(named=True))
    logged.candidate_sets.history = History.concat(histories)
    offers = Offers(as_examples(with_slate_sizes(logged)))
    batch = offers.batch
    in_shadow = snapshot.probabilities(Predictions.of_offers(offers, KEY))[offers.offered.shown]
    has_choice = np.diff(batch.first) > 1
    assert in_shadow[has_choice].tolist() == logged.propensity[has_choice].tolist()


@pytest.mark.parametrize("features", ["hashed", "named"])
def test_a_river_model_that_draws_gives_a_candidate_one_score_whichever_others_are_left(features):
    policy = Learning(f'model = "tests.support.river_models:DrawingFromRandom"\nfeatures = "{features}"')
    policy.learn(made([0, 1]), np.array([0, 1]))
    assert policy.scores(made([[0, 1, 2]]))[1:].tolist() == policy.scores(made([[1, 2]])).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("model", BUILT_IN)
def test_it_follows_when_the_best_and_the_worst_item_swap(model):
    """It serves 4,000 impressions a day and learns from those alone, six hours late. The swap comes after ten days."""
    draw = np.random.default_rng(0)
    rates = np.array([0.5, 0.35, 0.3, 0.25, 0.1])
    words = [hash_candidate(str(item), {}) for item in range(5)]
    policy = Learning(BUILT_IN[model])
    earned = []
    for step in range(80):
        if step == 40:
            rates[[0, 4]] = rates[[4, 0]]
        probabilities = policy.snapshot().probabilities(Predictions(FeatureBatch.of([b"".join(words)]), KEY))
        earned.append(probabilities @ rates)
        items = draw.choice(5, 1000, p=probabilities / probabilities.sum())
        shown = FeatureBatch.of([words[item] for item in items])._replace(time_ms=np.full(1000, 6 * HOUR_MS * step))
        policy.learn((shown, None), draw.random(1000) < rates[items])
    by_day = np.reshape(earned, (20, 4)).mean(axis=1)
    assert by_day[9] > 0.45
    assert by_day[13:].min() > rates.mean()  # from the fourth day on it beats uniform
    assert by_day[-1] > 0.45


def test_the_default_model_learns_from_raw_counts_as_it_does_from_their_logarithms():
    draw = np.random.default_rng(0)
    counts = np.floor(draw.lognormal(3, 2, 6000))
    truth = expit(0.7 * (np.log1p(counts) - 4))
    rewards = draw.random(6000) < truth
    errors = []
    for sent in counts, np.log1p(counts):
        batch = FeatureBatch.of([hash_candidate("a", {"plays": each}) for each in sent.tolist()])
        predicted = Learning("").learn((batch, None), rewards).scores((batch, None))
        errors.append(np.abs(predicted - truth).mean())
    assert errors[0] < errors[1] + 0.01 < 0.04
