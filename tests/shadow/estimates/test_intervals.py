"""The interval: its kernels against plain formulas and real bets, and its promise against a known truth."""

import math

import numpy as np
import pytest
from pytest import approx

from harness.goal_truth import Case, first_shown, looks
from harness.known_truth import EQUAL, UNEQUAL, watch
from harness.single_slots import add_slots
from longplay.schemas.packing import encode
from longplay.schemas.summary import LOGGED
from longplay.shadow.estimates import intervals
from longplay.shadow.estimates.intervals import Bounds
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.judge import Alphas, Judge

NO_BOUND = {"min_propensity": None, "is_known_uniform": False}
FORMS = {"bounded": {}, "no bound": NO_BOUND, "logged": {"baseline": LOGGED} | NO_BOUND}
every_form = pytest.mark.parametrize("keys", FORMS.values(), ids=FORMS)
MAX_WEIGHT = 20


def simulated(size=4000, batch=4000):
    """Two policies on three candidates, an uneven log, and a model that is partly right. Returns each row's terms."""
    random = np.random.default_rng(0)
    a, b, logging = (random.dirichlet([2, 2, 2], size) * 0.85 + 0.05 for _ in range(3))
    chosen = (random.random((size, 1)) > logging.cumsum(axis=1)).sum(axis=1)
    shown, model = (np.arange(size), chosen), (a + random.random((size, 3))) / 2
    r = random.random(size) * (random.random(size) < a[shown])
    evidence = ShadowEvidence.empty(["a", "b"], ["m"])
    for rows in (slice(start, start + batch) for start in range(0, size, batch)):
        add_slots(evidence, [a[rows], b[rows]], chosen[rows], logging[shown][rows], r[rows, None], models=[model[rows]])
    w_a, w_b, distance = a[shown] / logging[shown], b[shown] / logging[shown], np.abs(a - b).sum(axis=1) / 2
    more, less = np.maximum(w_a - w_b, 0) - distance, np.maximum(w_b - w_a, 0) - distance
    robust = [(each * model).sum(axis=1) + w * (r - model[shown]) for each, w in ((a, w_a), (b, w_b))]
    return evidence, np.array([np.ones(size), w_a, w_b, w_a * r, w_b * r, more, less, *robust])


def test_the_kernel_sums_the_products_of_the_nine_terms_either_way_round():
    evidence, terms = simulated()
    for names, order in ("ab", range(9)), ("ba", [0, 2, 1, 4, 3, 6, 5, 8, 7]):
        found = evidence.comparisons.paired(*names, "m", Bounds.of_both(math.inf)).table
        own = terms[order]
        assert np.triu(found[:, :9]) == approx(np.triu(own @ own.T))
        assert found[[0, 7, 8], 9:] == approx(own[[0, 7, 8]] @ (own[[7, 7, 8]] * own[[7, 8, 8]]).T)


def test_no_bit_depends_on_the_batch_size():
    assert encode(simulated(batch=37)[0]) == encode(simulated()[0])


@pytest.mark.parametrize("sign", [1.0, -1.0])
@pytest.mark.parametrize("ratio", [0.5, 0.95, 1.0, 1.6, 2.5])
def test_the_wealth_is_never_more_than_real_bettors_win(ratio, sign):
    evidence, (_, _, w_b, earned_a, earned_b, more, less, robust_a, robust_b) = simulated(1000)
    excess = max(sign * (ratio - 1), 0)
    cancelled = (sign * (earned_a - ratio * earned_b) + (less if sign > 0 else more) + excess * (w_b - 1)) / (
        1 + excess
    )
    bounded = sign * (robust_a - ratio * robust_b) / (MAX_WEIGHT * max(ratio, 1))
    assert min(cancelled.min(), bounded.min()) >= -1, "no bet may lose more than its stake"
    won = [np.prod(1 + np.outer(intervals.STAKES, each), axis=1) for each in (cancelled, bounded)]
    assert (intervals._EVEN.sum(), intervals._FOCUSED.sum()) == approx((1, 1))
    wealth = 0.05 * intervals._EVEN @ won[0] + 0.95 * intervals._FOCUSED @ won[1]
    table = evidence.comparisons.paired("a", "b", "m", Bounds.of_both(MAX_WEIGHT)).table
    claimed = intervals._wealth(table, Bounds.of_both(MAX_WEIGHT), ratio, 0.0, sign)
    assert claimed <= wealth
    assert wealth < 1000 or claimed > wealth ** (1 / 5), "Fan's inequality gives away most on heavy gains"


@pytest.mark.parametrize("sign", [1.0, -1.0])
@pytest.mark.parametrize("ratio", [0.0, 0.5, 0.95, 1.0, 1.6, 30.0])
@pytest.mark.parametrize("bounds", [Bounds(10.0, 1.25, 0.3), Bounds(1.25, 10.0, 0.05), Bounds(20.0, 1.0, 0.01)])
def test_no_term_is_below_its_one_sided_floor(bounds, ratio, sign):
    w_a, w_b, predicted, r = np.meshgrid(*(np.linspace(0, highest, 5) for highest in (*bounds, 1)))
    terms = sign * (predicted + w_a * (r - predicted) - ratio * (predicted + w_b * (r - predicted)))
    floor = intervals._one_sided_floor.py_func(bounds, ratio, sign)
    assert terms.min() >= -floor - 1e-12
    assert ratio != 1 or terms.min() == approx(-floor)


def test_the_smallest_propensity_allowed_leaves_every_number_finite():
    size, evidence = 500, ShadowEvidence.empty(["a", "b"], ["m"])
    policies = [np.full((size, 2), 0.5), np.tile([1.0, 0], (size, 1))]
    add_slots(evidence, policies, np.zeros(size, int), np.full(size, 1e-100), np.arange(size)[:, None] % 2.0)
    for each in Judge(evidence, None, Alphas(0.01, 0.01, 0.01), None).comparisons():
        assert (each.verdict, -1 <= each.lower <= each.lift <= each.upper <= 1) == ("unreliable", True)


def test_a_model_that_predicts_well_narrows_a_lift_and_a_bad_one_does_not_move_it_off_the_truth():
    random, size = np.random.default_rng(0), 20_000
    rates = np.where(random.random((size, 1)) < 0.5, [0.9, 0.95], [0.02, 0.07])
    chosen, policies = random.integers(2, size=size), [np.tile(each, (size, 1)) for each in np.eye(2)]
    metric = 1.0 * (random.random(size) < rates[np.arange(size), chosen])

    def width(models):
        evidence = ShadowEvidence.empty(["a", "b"], ["m"])
        add_slots(evidence, policies, chosen, np.full(size, 0.5), metric[:, None], models=models)
        lift = evidence.comparisons.paired("b", "a", "m", Bounds.of_both(2)).lift(0.05)
        assert lift.lower < 0.05 < lift.upper
        return lift.upper - lift.lower

    assert width([rates]) < 0.6 * width(None) < width([1 - rates])


@pytest.mark.long
def test_in_a_thousand_watched_runs_at_most_5_percent_miss_or_name_a_winner_among_equals():
    worlds = list(EQUAL.values())
    runs = [watch(worlds[seed % len(worlds)], 5000, looks=12, seed=seed) for seed in range(1000)]
    value_missed, lift_missed, wrong_verdict, plain_missed = np.mean([run[:4] for run in runs], axis=0)
    assert max(value_missed, lift_missed, wrong_verdict) <= 0.05
    assert plain_missed > 0.3  # so these runs can tell a good interval from a bad one


@pytest.mark.parametrize("name", UNEQUAL)
def test_a_real_lift_is_found_and_bounded(name):
    runs = [watch(UNEQUAL[name], 40_000, looks=10, seed=seed) for seed in range(10)]
    assert all(run.found_at and not (run.value_missed or run.lift_missed) for run in runs)


def test_rounded_propensities_never_make_a_policy_better_than_itself():
    assert not watch(EQUAL["equal, 1/3 logged as 0.33"], 300_000, looks=20, seed=0).wrong_verdict


def lifts_at_the_end(case, impressions, seed=0):
    *_, judge = looks(case, impressions, max(impressions // 200_000, 1), seed)
    return judge.policy_verdict("policy")


@pytest.mark.slow
@every_form
def test_the_intervals_hold_the_true_relative_lifts_at_every_look(keys):
    case = Case(0.25, -0.03, **keys)
    for seed in range(5):
        for judge in looks(case, 200_000, 10, seed):
            for found, truth in zip(judge.policy_verdict("policy").lifts.values(), case[:2], strict=True):
                assert found.lower < min(truth, found.relative)
                assert found.upper is None or found.upper > max(truth, found.relative)


@pytest.mark.long
@every_form
@pytest.mark.parametrize("lifts", [(0, 0.2), (0.5, -0.051)], ids=["no gain", "a guardrail just broken"])
def test_ship_is_hardly_ever_said_wrongly(lifts, keys):
    assert sum(first_shown(Case(*lifts, **keys), 100_000, 20, seed)[1] < np.inf for seed in range(20)) <= 1


@pytest.mark.long
def test_a_lift_of_a_quarter_on_a_goal_of_2_in_100_is_found_within_180_000_with_no_setting():
    case = Case(0.25, 0.1, min_propensity=None)
    assert np.median([first_shown(case, 250_000, 25, seed)[0] for seed in range(201)]) <= 180_000


@pytest.mark.slow
@every_form
def test_propensities_that_are_logged_too_low_show_no_lift(keys):
    for found in lifts_at_the_end(Case(0, 0, logged_propensity=0.096, **keys), 2_000_000).lifts.values():
        assert found.lower < 0 < found.upper


def test_a_bound_that_is_broken_is_not_used():
    cases = (Case(0.25, 0, min_propensity=each, is_known_uniform=False) for each in (0.1, 0.2, None))
    kept, broken, none = (lifts_at_the_end(case, 100_000) for case in cases)
    assert broken == none
    assert kept.lifts["saved"].lower > none.lifts["saved"].lower + 0.1


@pytest.mark.long
def test_the_traffic_that_a_wait_asks_for_is_about_what_it_takes():
    case, asked, needed = Case(0.5, -0.02), [], []
    for seed in range(9):
        asked.append(200_000 + (lifts_at_the_end(case, 200_000, seed).more_impressions or 0))
        needed.append(first_shown(case, 2_000_000, 100, seed)[1])
    assert np.median(asked) == approx(np.median(needed), rel=0.5)


@pytest.mark.slow
def test_with_no_bound_a_clear_estimate_still_says_how_much_traffic_it_needs():
    found = [lifts_at_the_end(Case(0.25, 0.1, **NO_BOUND), 100_000, seed) for seed in range(20)]
    asked = [each.more_impressions for each in found if each.lifts["saved"].relative > 0.15]
    assert len(asked) > 10
    assert all(1_000_000 < each < 20_000_000 for each in asked)
