"""A challenger gets its share of the requests, whole, and the log has the mixture's true probabilities."""

import json
import math
from collections import Counter

import msgspec
import numpy as np
import pytest
from pytest import approx
from scipy.stats import binomtest, chisquare

from harness.events import at, encoded
from harness.running import plan_of
from longplay.bandit.exploration import EpsilonGreedy, Proportional, Rule, Softmax, Uniform
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.config.agent_settings import AgentSettings
from longplay.config.loading import load_settings
from longplay.features.offers import Offers
from longplay.features.store.store import FeatureStore
from longplay.schemas.errors import SettingsError
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.mixture import Mixture, importance_weights
from longplay.serving.challengers import Share, drawn_policy, shares_of
from longplay.serving.decide import Decision, decide
from longplay.serving.draws import uniform_draws
from longplay.serving.live_policy import LivePolicy
from longplay.serving.pages import Known, decide_page
from longplay.state.model_registry import promotions_record, settings_record
from longplay.validation.page_requests import validate_page_request
from longplay.validation.requests import validate_request
from tests.serving.test_live_policy import MINUTE, PLAN, promoted, records, take, with_another_key
from tests.serving.test_pages import (
    GREEDY,
    LEARNED,
    RULED,
    A,
    B,
    C,
    D,
    assert_rates_are_as_logged,
    learned,
    shadow_propensities,
)
from tests.support.home_pages import all_pages, by_score, examples_of, items_of, propensities_of, shelf

EXPLORES = {"ranker": EpsilonGreedy(0), "soft": Softmax(0.3), "eager": EpsilonGreedy(0.6)}
SHARES = {"ranker": 0.5, "soft": 0.2, "eager": 0.3}
CHALLENGERS = [Share(Snapshot(name, Rule(EXPLORES[name], scores="s")), SHARES[name]) for name in ("soft", "eager")]


def page(shelves, id, live=GREEDY, challengers=CHALLENGERS):
    request = validate_page_request(encoded({"id": str(id), "user": "u", "shelves": shelves}))
    return json.loads(decide_page(request, Known(at(0), live, b"key", FeatureStore(), challengers=challengers)).record)


def slates(ids, live=GREEDY, challengers=CHALLENGERS, slots=3):
    sent = {"user": "u", "candidates": [A, B, C, D], "slots": slots}
    decisions = [Decision(validate_request(encoded(sent | {"id": str(id)})), at(0)) for id in ids]
    decide(decisions, live, b"key", None, challengers)
    return [list(map(json.loads, each.impressions)) for each in decisions]


def own_probabilities(record):
    return {each["policy"]: each["probability"] for each in record["mixture"]}


@pytest.mark.slow
@pytest.mark.parametrize("rules", RULED)
def test_pages_come_at_the_mixtures_rates_and_log_each_policys_own_probability(rules):
    logged_pages = [page(RULED[rules], n) for n in range(1000)]
    truth = {name: all_pages(RULED[rules], by_score(explore)) for name, explore in EXPLORES.items()}
    logged = assert_rates_are_as_logged(logged_pages)
    assert logged == approx({shown: sum(SHARES[name] * truth[name][shown] for name in SHARES) for shown in logged})
    for record in logged_pages:
        assert own_probabilities(record) == approx({name: truth[name][items_of(record)] for name in SHARES})
        assert {each["policy"]: each["share"] for each in record["mixture"]} == SHARES
        assert record["mixture"][0]["policy"] == "ranker"
    served = Counter(record["policy"] for record in logged_pages)
    assert chisquare([served[name] for name in SHARES], [1000 * each for each in SHARES.values()]).pvalue > 1e-3


def test_a_slate_logs_what_a_page_of_one_shelf_does():
    for id, slate in enumerate(slates(range(200))):
        record = page([shelf("one", 3, [A, B, C, D])], id)
        assert [slot["item"] for slot in slate] == record["shelves"][0]["items"]
        assert [slot["propensity"] for slot in slate] == approx(propensities_of(record))
        assert all((slot["policy"], slot["mixture"]) == (record["policy"], record["mixture"]) for slot in slate)


@pytest.mark.parametrize("keys", ["", *LEARNED])
def test_any_model_gives_its_own_probability_of_what_another_policy_showed(keys):
    snapshot = learned(keys)
    mixed = {"live": Snapshot("even", Rule(Uniform())), "challengers": [Share(snapshot, 0.25)]}
    for n in range(20):
        record = page(RULED["all at once"], n, **mixed)
        assert own_probabilities(record)["p"] == approx(math.prod(shadow_propensities(snapshot, [record])))
    together = slates(range(20), **mixed)
    assert together == [slates([n], **mixed)[0] for n in range(20)], "one decision takes the quick path"
    for slate in together:
        examples = examples_of(slate, WantedColumns(named=snapshot.needs_names))
        examples.slots = np.full(3, 3)
        offers = Offers(examples)
        in_shadow = snapshot.probabilities(Predictions.of_offers(offers, b"key"))[offers.offered.shown]
        assert own_probabilities(slate[0])["p"] == approx(in_shadow.prod())


def test_a_challenger_serves_just_what_it_would_if_it_were_live():
    for id, [shown] in enumerate(slates(range(100), slots=1)):
        snapshot = next((each.snapshot for each in CHALLENGERS if each.snapshot.policy == shown["policy"]), GREEDY)
        [[alone]] = slates([id], snapshot, (), slots=1)
        assert (alone["item"], "mixture" in alone) == (shown["item"], False)
        assert own_probabilities(shown)[shown["policy"]] == approx(alone["propensity"])


def test_a_page_too_unlikely_for_a_float_still_has_its_weights():
    shelves = [shelf(f"s{n}", 50, [f"{n}-{item}" for item in range(400)]) for n in range(8)]
    others = [Share(Snapshot("even", Rule(Proportional(), scores="none")), 0.1)]
    mixture = msgspec.convert(page(shelves, 0, Snapshot("live", Rule()), others)["mixture"], Mixture)
    assert importance_weights(mixture) == approx({"live": 1, "even": 1})


def test_the_policy_is_drawn_independently_of_the_first_card():
    shares = shares_of(GREEDY, [Share(Snapshot("new", Rule()), 0.1)])
    ids = [str(n) for n in range(50_000) if drawn_policy(shares, str(n))]
    assert binomtest(len(ids), 50_000, 0.1).pvalue > 1e-3
    assert binomtest(sum(draw < 0.5 for draw in uniform_draws([f"{id}-1" for id in ids])), len(ids)).pvalue > 1e-3


def test_a_challenger_that_is_live_in_an_arm_is_not_mixed_with_itself():
    soft = CHALLENGERS[0].snapshot
    assert [(each.snapshot.policy, each.share) for each in shares_of(soft, CHALLENGERS)] == [
        ("soft", 0.7),
        ("eager", 0.3),
    ]
    assert "mixture" not in page(RULED["pin"], 0, soft, CHALLENGERS[:1])


@pytest.mark.parametrize(
    ("challengers", "words"),
    [
        ("engaged = 0.3, above_mean = 0.25", "0.55 in all, and the limit is 0.5"),
        ("engaged = 5", "Write 5% as 0.05"),
        ("engaged = 0", "engaged = 0. Give its share"),
        ("engaged = -0.1", "Give its share"),
        ("engaged = nan", "challengers"),
        ('engaged = "5%"', "challengers"),
        ("engagd = 0.1", 'names "engagd", and no such policy is declared.*engaged'),
    ],
)
def test_shares_that_cannot_be_served_are_refused(challengers, words):
    with pytest.raises(SettingsError, match=words):
        plan_of(f"serve.challengers = {{{challengers}}}")


def test_a_variable_sets_one_challengers_share():
    assert load_settings(None, {"LONGPLAY_SERVE__CHALLENGERS__ENGAGED": "0.1"}, {}).serve.challengers == {
        "engaged": 0.1
    }


WITH_CHALLENGERS = PLAN + "\n[serve]\nchallengers = {engaged = 0.1, above_mean = 0.4}"


def challengers(serving, minutes):
    return {each.snapshot.policy: each.share for each in serving.challengers(minutes * MINUTE)}


def test_a_challenger_gives_its_share_back_until_its_snapshot_is_in_effect():
    serving = LivePolicy(plan_of(WITH_CHALLENGERS), "models", lambda: b"key")
    take(serving, records("baseline", 1) + records("engaged", 2), 2)
    assert (challengers(serving, 2), challengers(serving, 3), serving.problems) == ({}, {"engaged": 0.1}, {})
    take(serving, with_another_key("above_mean", 1), 5)
    assert challengers(serving, 5) == {"engaged": 0.1}
    assert "The challenger above_mean gives its share back" in serving.problems["above_mean"]
    take(serving, records("above_mean", 2), 5)
    assert (challengers(serving, 5), serving.problems) == ({"engaged": 0.1, "above_mean": 0.4}, {})


def test_the_log_does_not_call_a_promoted_policy_a_challenger(caplog):
    caplog.set_level("INFO", "longplay")
    promotion = promotions_record([promoted(1, "engaged")])
    take(LivePolicy(plan_of(WITH_CHALLENGERS), "models", lambda: b"key"), [*records("engaged", 1), promotion], 5)
    assert caplog.messages[-2:] == [
        "Serving engaged.",
        "The challenger above_mean gets 40% of requests while it can be served.",
    ]


def test_challengers_stay_through_a_rollout_and_a_server_with_no_settings_has_the_workers():
    published = settings_record(AgentSettings.of(plan_of(WITH_CHALLENGERS), "learn"))
    snapshots = records("baseline", 1) + records("engaged", 1)
    rollout = promotions_record([promoted(1, "engaged", share=0.5)])
    serving = take(LivePolicy(plan_of(PLAN), "models", lambda: b"key"), [published, *snapshots, rollout], 5)
    assert serving.arms(5 * MINUTE).treatment.policy == "engaged"
    assert challengers(serving, 5) == {"engaged": 0.1}
    own = LivePolicy(plan_of(PLAN + '\n[serve]\nlive = "baseline"'), "models", lambda: b"key")
    assert challengers(take(own, [published, *snapshots], 5), 5) == {}
