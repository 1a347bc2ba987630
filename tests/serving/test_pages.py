"""A page keeps its rules, and its logged probability is the true one."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from msgspec import structs
from pytest import approx
from scipy.stats import chisquare

from harness.events import end, impression
from harness.running import run
from longplay.bandit.exploration import EXPLORATIONS, EpsilonGreedy, Proportional, Rule, Softmax, SquareCB, Uniform
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.features.offers import Offers
from longplay.features.store.store import FeatureStore
from longplay.schemas.impressions import WantedColumns
from longplay.serving import page_draws, pages
from longplay.validation.rejected import Rejected
from longplay.validation.requests import validate_request
from tests.support.home_pages import all_pages, by_score, decided, examples_of, items_of, propensities_of, shelf

UNIFORM = Snapshot("uniform", Rule())
GREEDY = Snapshot("ranker", Rule(EpsilonGreedy(0), scores="s"))


def card(id, score, artist=None, tags=()):
    return {"id": id, "features": {"artist": artist, "tags": list(tags)}, "scores": {"s": score}}


A, B, C = card("a", 0.9, "x", "pq"), card("b", 0.7, "x", "q"), card("c", 0.7, "y", "p")
D, E = card("d", 0.4, "y"), card("e", 0.2)
RULED = {
    "no rule": [shelf("one", 2, [A, B, C]), shelf("two", 1, [A, C, D])],
    "pin": [shelf("one", 2, [A, B, C, D], pin={"d": 1}), shelf("two", 2, [A, B, D, E], pin={"b": 2})],
    "max_per": [shelf("one", 3, [A, B, C, D], max_per={"artist": 1}), shelf("two", 1, [B, D, E])],
    "a list": [shelf("one", 3, [A, B, C, E], max_per={"tags": 1})],
    "all at once": [
        shelf("one", 1, [C, D, E]),
        shelf("none", 2, []),
        shelf("two", 4, [A, B, C, D, E], pin={"a": 4}, max_per={"artist": 1}),
    ],
}
BY_SCORE = Uniform(), EpsilonGreedy(0.6), EpsilonGreedy(0.6, top=2), SquareCB(5), Softmax(0.3), Proportional()
LEARNED = [f'explore = "{name}"' for name in EXPLORATIONS if name != "uniform"] + [
    "floor = 0.05",
    'model = "xgboost"\nsnapshot_every = "1h"',
    'model = "river.linear_model.LogisticRegression"\nfeatures = "named"',
    'model = "river.bandit.BayesUCB"',
]


def learned(keys):
    draw = random.Random(0)
    events = []
    for n in range(200):
        item = draw.choice([A, B, C, D, E])
        events.append(impression(n, 60 * n, item=item["id"], propensity=0.2, candidates=[A, B, C, D, E]))
        if draw.random() < item["scores"]["s"]:
            events.append(end(n, 60 * n, 40))
    found = run(events, f'rewards.r.kind = "threshold"\n[policies.p]\nreward = "r"\n{keys}')
    return max(found.snapshots.values(), key=lambda snapshot: snapshot.cut_ms)


def assert_rates_are_as_logged(records):
    """Each page has one logged probability, those add up to 1, and pages come at those rates."""
    logged = {}
    for record in records:
        probability = math.prod(propensities_of(record))
        assert logged.setdefault(items_of(record), probability) == probability
    counts = Counter(map(items_of, records))
    common = [page for page in logged if logged[page] * len(records) >= 5]
    observed = [counts[page] for page in common]
    expected = [logged[page] * len(records) for page in common]
    rest = len(records) - sum(expected)
    if rest > 1e-6:
        observed.append(len(records) - sum(observed))
        expected.append(rest)
    assert sum(logged.values()) <= 1 + 1e-9
    assert len(expected) == 1 or chisquare(observed, expected).pvalue > 1e-4
    return logged


def shadow_propensities(snapshot, records):
    offers = Offers(examples_of(records, WantedColumns(named=snapshot.needs_names)))
    assert offers.offered.is_allowed.all()
    return snapshot.probabilities(Predictions.of_offers(offers, b"key"))[offers.offered.shown]


@pytest.mark.slow
@pytest.mark.parametrize("explore", BY_SCORE, ids=repr)
@pytest.mark.parametrize("rules", RULED)
def test_logged_probabilities_are_the_rates_of_whole_pages_and_those_of_a_plain_twin(rules, explore):
    snapshot = Snapshot("p", Rule(explore, scores="s"))
    records = [decided(snapshot, RULED[rules], id=n)[1] for n in range(1000)]
    truth = all_pages(RULED[rules], by_score(explore))
    logged = assert_rates_are_as_logged(records)
    assert logged == approx({page: truth[page] for page in logged})
    assert shadow_propensities(snapshot, records) == approx([p for each in records for p in propensities_of(each)])


@pytest.mark.long
@pytest.mark.parametrize("keys", LEARNED)
def test_every_way_to_explore_and_every_model_logs_the_rates_and_agrees_with_shadow(keys):
    snapshot = learned(keys)
    assert snapshot.number
    for shelves in RULED.values():
        records = [decided(snapshot, shelves, id=n)[1] for n in range(300)]
        if "bandit" not in keys:  # a bandit's own picks are seeded by each page's id
            assert_rates_are_as_logged(records)
        assert {items_of(each) for each in records} <= all_pages(shelves, by_score(Uniform())).keys()
        assert shadow_propensities(snapshot, records) == approx([p for each in records for p in propensities_of(each)])


def test_a_bandit_ranks_a_whole_shelf():
    snapshot = structs.replace(learned('model = "river.bandit.UCB"\nparams.delta = 0'), rule=Rule(EpsilonGreedy(0)))
    _, record = decided(snapshot, [shelf("one", 4, [E, D, C, A])])
    assert items_of(record) == (("a", "c", "d", "e"),)


def drawn_shelves(draw):
    pool = [
        card(f"i{n}", draw.choice([0.1, 0.5, draw.random()]), draw.choice("xyz"), draw.sample("pqr", n % 3))
        for n in range(12)
    ]
    shelves = []
    for n in range(draw.randint(1, 4)):
        candidates = draw.sample(pool[:8], draw.randint(1, 6))
        slots = draw.randint(1, 5)
        own = shelf(f"s{n}", slots, candidates, max_per=draw.choice([{}, {"artist": 1}, {"artist": 2, "tags": 1}]))
        if draw.random() < 0.5:
            own["candidates"].append(pool[8 + n])
            own["pin"] = {pool[8 + n]["id"]: draw.randint(1, min(slots, len(candidates)))}
        shelves.append(own)
    return shelves


@pytest.mark.slow
def test_the_quick_path_gives_the_general_ones_pages_bit_for_bit(monkeypatch):
    draw = random.Random(0)
    cases = [(drawn_shelves(draw), Rule(EpsilonGreedy(draw.random()), draw.choice([0, 0.1]), "s")) for _ in range(300)]
    quick = [decided(Snapshot("p", rule), shelves, id=n) for n, (shelves, rule) in enumerate(cases)]
    monkeypatch.setattr(pages, "fill", page_draws.fill_by_any_rule)
    assert [decided(Snapshot("p", rule), shelves, id=n) for n, (shelves, rule) in enumerate(cases)] == quick
    for (_, record), (_, rule) in zip(quick, cases, strict=True):
        assert shadow_propensities(Snapshot("p", rule), [record]) == approx(propensities_of(record))


@pytest.mark.slow
def test_the_slots_of_a_shelf_share_epsilon():
    snapshot = Snapshot("p", Rule(EpsilonGreedy(0.1), scores="s"))
    shelves = [shelf("one", 8, [card(f"i{n}", -n) for n in range(30)])]
    records = [decided(snapshot, shelves, id=n)[1] for n in range(2000)]
    best = (tuple(f"i{n}" for n in range(8)),)
    # (1 − 0.0125 × 29/30) × (1 − 0.0125 × 28/29) × … × (1 − 0.0125 × 22/23)
    assert np.mean([items_of(each) == best for each in records]) == approx(0.9078, abs=0.02)
    assert propensities_of(next(each for each in records if items_of(each) == best))[0] == approx(0.9875 + 0.0125 / 30)


def test_a_page_is_answered_and_logged_as_the_manual_shows():
    shelves = [shelf("top", 3, [A, B, C, D], pin={"d": 2}, max_per={"artist": 1}), shelf("more", 2, [A, E])]
    answer, record = decided(GREEDY, shelves, id="9f2c", context={"hour": "20"})
    assert [[(each["impression"], each["item"]) for each in own["items"]] for own in answer["shelves"]] == [
        [("9f2c-1", "a"), ("9f2c-2", "d")],
        [("9f2c-3", "e")],
    ]
    assert record == {
        "id": "9f2c",
        "time": "2026-03-01T00:00:00Z",
        "user": "u",
        "policy": "ranker",
        "snapshot": None,
        "context": {"hour": "20"},
        "shelves": [
            shelves[0] | {"items": ["a", "d"], "propensities": [1, 1]},
            shelves[1] | {"items": ["e"], "propensities": [1]},
        ],
    }


def test_a_pinned_card_moves_up_when_its_shelf_runs_out():
    _, record = decided(GREEDY, [shelf("one", 4, [A, B, C, D], pin={"d": 4}, max_per={"artist": 1})])
    assert items_of(record) == (("a", "d"),)


def test_ids_may_be_numbers_and_a_retry_gets_the_same_page():
    shelves = [shelf("one", 3, [7, "8", {"id": 9}], pin={"7": 2})]
    assert decided(UNIFORM, shelves) == decided(UNIFORM, shelves)
    assert decided(UNIFORM, shelves)[1]["shelves"][0]["items"][1] == "7"


def test_the_largest_page_is_served_and_read():
    shelves = [shelf(f"s{n}", 10, (f"spotify:playlist:{n:011}{k:011}" for k in range(250))) for n in range(40)]
    _, record = decided(UNIFORM, shelves, id="p" * 200, user="ü" * 100)
    assert run([record]).summary["impressions"] == 400


MANY = [f"i{n}" for n in range(2000)]


@pytest.mark.parametrize(
    ("shelves", "fields", "words"),
    [
        ([shelf("top", 2, "ab", pin={"z": 1})], {}, 'In shelf "top", pin gives "z" slot 1, and it is not among the'),
        ([shelf("top", 2, "abc", pin={"a": 3})], {}, 'pin gives "a" slot 3, and slots is 2'),
        ([shelf("top", 5, "ab", pin={"a": 3})], {}, "slot 3, and there are 2 candidates"),
        ([shelf("top", 2, "ab", pin={"a": 1, "b": 1})], {}, 'pin gives "b" slot 1, and gives "a" the same'),
        ([shelf("x", 1, "a", pin={"a": 1}), shelf("y", 1, "a", pin={"a": 1})], {}, 'and shelf "x" pins it too'),
        (
            [shelf("top", 3, [A, B, C], pin={"a": 1, "b": 3}, max_per={"tags": 2, "artist": 1})],
            {},
            'max_per allows 1 of the same "artist", and pin has more among ["a", "b"]',
        ),
        ([shelf("top", 1, [A], max_per={"artsit": 1})], {}, 'max_per names "artsit", which no candidate has'),
        ([shelf("top", 1, "a", max_per={"artist": 1})], {}, "nor any item of the catalogue. Send that feature"),
        ([shelf("top", 1, [A], max_per={"hour": 1})], {"context": {"hour": "20"}}, "which only the context has"),
        ([shelf("top", 1, [{"id": 1, "features": {"by": [1, 2]}}], max_per={"by": 1})], {}, "and so a vector"),
        ([shelf("top", 1, "a", pin={"a": 0})], {}, 'shelves[0].pin is {"a": 0}. It must be an object that gives'),
        ([shelf("top", 1, "a", pin=["a"])], {}, 'shelves[0].pin is ["a"]'),
        ([shelf("top", 1, "a", max_per={"artist": 0})], {}, "shelves[0].max_per is"),
        ([shelf("top", 1, "a", max_per={"": 1})], {}, "shelves[0].max_per is"),
        ([shelf("top", 1, "a"), shelf("x", 51, "b")], {}, "shelves[1].slots is 51"),
        ([{"name": "top", "candidates": ["a"]}], {}, "shelves[0].slots is missing"),
        (["top"], {}, 'shelves[0] is "top". It must be an object'),
        ([shelf("top", 1, "a", exclude=["b"])], {}, '"exclude", which is not a field there. Leave those items out'),
        ([shelf("top", 1, "a", maxPer={"artist": 1})], {}, "Write max_per."),
        ([shelf("top", 1, "a")], {"pin": {"a": 1}}, 'The request has "pin", which is not a field there. Put it in a'),
        ([shelf("top", 1, "a")], {"device": "tv"}, "The fields are user, explain, log, id, context, shelves."),
        ([shelf("top", 1, "aa")], {}, 'In shelf "top", candidates has "a" twice'),
        ([shelf("top", 1, "a") | {"candidates": None}], {}, 'In shelf "top", candidates is null'),
        ([shelf("top", 1, "a") | {"candidates": "a"}], {}, 'In shelf "top", candidates holds "a"'),
        ([shelf("top", 1, "a")], {"context": {"shelf": "x"}}, 'context has "shelf"'),
        ([shelf("top", 1, "a")], {"context": [1]}, "context holds [1]"),
        ([shelf("top", 1, "a")], {"context": {"a": {"b": 1}}}, 'context holds {"a": {"b": 1}}'),
        ([shelf("top", 1, "a")], {"user": "u" * 201}, "On a page it may have at most 200 bytes"),
        ([shelf("top", 1, [])], {}, "No shelf has candidates"),
        ([], {}, "It must be a list of 1 to 40 objects"),
        ([shelf("s", 1, "a")] * 41, {}, "It must be a list of 1 to 40 objects"),
        ([shelf("s", 50, "a")] * 9, {}, "The shelves have 450 slots, and a page may have 400"),
        ([shelf("s", 1, MANY)] * 6, {}, "12,000 candidates, and a page may have 10,000"),
        ([shelf("s", 50, (f"{n:01000}" for n in range(50)))] * 6, {}, "the page's record could have over"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused_with_its_cause(shelves, fields, words):
    with pytest.raises(Rejected) as refused:
        decided(UNIFORM, shelves, **fields)
    assert words in str(refused.value)


def test_a_limit_may_name_a_category_of_the_catalogue_that_no_candidate_has():
    store = FeatureStore(categories=("artist",))
    assert items_of(decided(UNIFORM, [shelf("top", 1, "a", max_per={"artist": 1})], store=store)[1]) == (("a",),)


@pytest.mark.parametrize("name", ["pin", "max_per", "shelves", "exclude", "explain"])
def test_a_single_decision_refuses_a_pages_fields_and_points_to_its_route(name):
    with pytest.raises(Rejected, match=f"A single decision has no {name}.*/v1/page") as refused:
        validate_request(b'{"user": "u", "candidates": ["a"], "%b": {}}' % name.encode())
    assert refused.value.field == name
