"""The intervals of relative lifts: against the bets that they bound, and against a known truth."""

import numpy as np
import pytest
from pytest import approx

from harness.goal_truth import Case, first_shown, looks, verdict
from longplay.schemas.summary import LOGGED
from longplay.shadow.relative import TERMS, PairedEvidence, add_paired

FORMS = {"bounded": {}, "no bound": {"min_propensity": None}, "logged": {"baseline": LOGGED, "min_propensity": None}}
every_form = pytest.mark.parametrize("keys", FORMS.values(), ids=FORMS)


def paired(size=4000):
    """Two policies on three candidates, with a log that is not uniform."""
    random = np.random.default_rng(0)
    a, b, logging = (random.dirichlet([2, 2, 2], size) * 0.85 + 0.05 for _ in range(3))
    chosen = np.arange(size), (random.random((size, 1)) > logging.cumsum(axis=1)).sum(axis=1)
    earned = random.random(size) * (random.random(size) < a[chosen])
    terms = a[chosen] / logging[chosen], b[chosen] / logging[chosen], np.abs(a - b).sum(axis=1) / 2, earned
    sums = np.zeros((1, 1, TERMS, TERMS))
    add_paired(sums, np.zeros(size, np.int64), *terms[:3], earned[None])
    return sums[0, 0], *terms


def test_the_kernel_sums_the_products_of_the_seven_terms():
    sums, a, b, distance, earned = paired()
    more, less = np.maximum(a - b, 0) - distance, np.maximum(b - a, 0) - distance
    terms = np.array([np.ones_like(a), a, b, a * earned, b * earned, more, less])
    assert sums == approx(np.triu(terms @ terms.T))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("ratio", [0.5, 0.95, 1, 1.6, 2.5])
def test_the_evidence_is_never_more_than_a_real_bettor_wins(ratio, sign):
    sums, a, b, distance, earned = paired()
    excess = max(sign * (ratio - 1), 0)
    cancelled = sign * (a - ratio * b) * earned + np.maximum(sign * (b - a), 0) - distance + excess * (b - 1)
    assert cancelled.min() >= -1 - excess, "no bet may lose more than its stake"
    won = max(np.log1p(0.9 * 0.5**j * cancelled / (1 + excess)).sum() for j in range(16))
    claimed = PairedEvidence(sums, 0.05, None, False).progress(np.array([ratio]), sign)[0] * np.log(32 / 0.05)
    assert claimed <= won + 1e-9
    assert won < 10 or claimed > won / 3


@every_form
def test_the_intervals_hold_the_true_lifts_at_every_look(keys):
    case = Case(0.25, -0.03, **keys)
    for seed in range(5):
        for lifts in looks(case, 200_000, 10, seed):
            for found, truth in zip(verdict(case, lifts).lifts.values(), case[:2], strict=True):
                assert found.lower < min(truth, found.relative)
                assert found.upper is None or found.upper > max(truth, found.relative)


@every_form
@pytest.mark.parametrize("lifts", [(0, 0.2), (0.5, -0.051)], ids=["no gain", "a guardrail just broken"])
def test_ship_is_hardly_ever_said_wrongly(lifts, keys):
    assert sum(first_shown(Case(*lifts, **keys), 100_000, 20, seed)[1] < np.inf for seed in range(20)) <= 1


def test_a_lift_of_a_quarter_on_a_goal_of_2_in_100_is_found_within_300_000():
    assert np.median([first_shown(Case(0.25, 0.1), 400_000, 40, seed)[0] for seed in range(11)]) <= 300_000


@every_form
def test_propensities_that_are_logged_too_low_show_no_lift(keys):
    case = Case(0, 0, logged_propensity=0.096, **keys)
    *_, lifts = looks(case, 2_000_000, 10, 0)
    for found in verdict(case, lifts).lifts.values():
        assert found.lower < 0 < found.upper


def test_a_bound_that_is_broken_is_not_used():
    *_, lifts = looks(Case(0.25, 0), 100_000, 1, 0)
    kept, broken, none = (verdict(Case(0.25, 0, min_propensity=each), lifts) for each in (0.1, 0.2, None))
    assert broken == none
    assert kept.lifts["saved"].lower > none.lifts["saved"].lower + 0.1


def test_the_traffic_that_a_wait_asks_for_is_about_what_it_takes():
    case, asked, needed = Case(0.5, -0.02), [], []
    for seed in range(9):
        *_, lifts = looks(case, 200_000, 1, seed)
        asked.append(200_000 + (verdict(case, lifts).more_impressions or 0))
        needed.append(first_shown(case, 2_000_000, 100, seed)[1])
    assert np.median(asked) == approx(np.median(needed), rel=0.5)


def test_with_no_bound_a_clear_estimate_still_says_how_much_traffic_it_needs():
    case = Case(0.25, 0.1, min_propensity=None)
    found = [verdict(case, *looks(case, 100_000, 1, seed)) for seed in range(20)]
    asked = [each.more_impressions for each in found if each.lifts["saved"].relative > 0.15]
    assert len(asked) > 10
    assert all(1_000_000 < each < 20_000_000 for each in asked)
