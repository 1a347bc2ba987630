"""The estimators against Vowpal Wabbit's, against their textbook formulas, and in the cases that break them."""

import numpy as np
import pytest
from estimators.bandits import ips as peer_ips
from estimators.bandits import snips as peer_snips
from pytest import approx

from harness.single_slots import add_slots
from longplay.shadow.estimates.estimators import ESTIMATORS, control_variate, direct, doubly_robust, ips, snips
from longplay.shadow.estimates.sums import Sums
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.judge import Alphas, Judge

MEANS, LOGGING, POLICY = np.array([[0.1, 0.4, 0.7], [0.7, 0.25, 0.05], [0.1, 0.3, 0.6]])
TRUTH = POLICY @ MEANS


def log(size, seed=0):
    random = np.random.default_rng(seed)
    chosen = random.choice(3, size, p=LOGGING)
    return chosen, (random.random(size) < MEANS[chosen]).astype(float)


def evaluated(chosen, metric, propensity=None, model=MEANS):
    evidence = ShadowEvidence.empty(["p"], ["m"])
    propensity = LOGGING[chosen] if propensity is None else propensity
    policy, model = (np.tile(each, (len(chosen), 1)) for each in (POLICY, model))
    add_slots(evidence, [policy], chosen, propensity, metric[:, None], models=[model])
    return evidence


def sums_of(*arguments, **options):
    return evaluated(*arguments, **options).values.of("p", "m")


def result(*arguments):
    judge = Judge(evaluated(*arguments), None, Alphas(0.05, 0.05, 0.05), None)
    return judge.estimates["p"]["m"], judge.comparisons()[0]


@pytest.mark.parametrize("estimator", ESTIMATORS.values())
class TestEveryEstimator:
    def test_with_no_evidence_there_is_no_number(self, estimator):
        assert estimator(Sums(*np.zeros(len(Sums._fields)))) is None

    def test_it_finds_the_true_value(self, estimator):
        assert estimator(sums_of(*log(200_000))) == approx(TRUTH, abs=0.015)  # three standard errors of IPS

    def test_the_sums_of_two_logs_add_up(self, estimator):
        chosen, metric = log(1000)
        merged = np.add(sums_of(chosen[:300], metric[:300]), sums_of(chosen[300:], metric[300:]))
        assert estimator(Sums(*merged)) == approx(estimator(sums_of(chosen, metric)), rel=1e-12)


@pytest.mark.parametrize(("ours", "theirs"), [(ips, peer_ips), (snips, peer_snips)])
def test_ips_and_snips_are_vowpal_wabbits(ours, theirs):
    (chosen, metric), peer = log(5000), theirs.Estimator()
    metric *= np.random.default_rng(1).random(5000)
    for item, reward in zip(chosen, metric, strict=True):
        peer.add_example(LOGGING[item], reward, POLICY[item])
    assert ours(sums_of(chosen, metric)) == approx(peer.get(), rel=1e-12)


def test_the_control_variate_is_the_regression_of_wr_on_w_read_at_1():
    chosen, metric = log(500)
    weights = (POLICY / LOGGING)[chosen]
    assert control_variate(sums_of(chosen, metric)) == approx(np.polyval(np.polyfit(weights, weights * metric, 1), 1))


def test_the_standard_error_is_the_spread_of_snips_over_many_logs():
    runs = [sums_of(*log(3000, seed)) for seed in range(400)]
    assert np.mean([sums.se for sums in runs]) == approx(np.std(list(map(snips, runs))), rel=0.1)


def test_doubly_robust_survives_a_wrong_model_or_wrong_propensities():
    chosen, metric = log(200_000)
    wrong_model = sums_of(chosen, metric, model=np.full(3, 0.2))
    assert (direct(wrong_model), doubly_robust(wrong_model)) == (approx(0.2), approx(TRUTH, abs=0.015))
    wrong_propensities = sums_of(chosen, metric, np.full(len(chosen), 1 / 3))
    assert snips(wrong_propensities) < TRUTH - 0.1
    assert doubly_robust(wrong_propensities) == approx(TRUTH, abs=0.015)


@pytest.mark.parametrize("constant", [0.0, 0.1, 0.7, 1.0])
def test_snips_of_a_constant_metric_is_that_constant_with_no_standard_error(constant):
    estimate, comparison = result(log(20_000)[0], np.full(20_000, constant))
    assert (estimate.snips, estimate.se, estimate.control_variate) == (approx(constant), 0, approx(constant))
    assert (comparison.lift, comparison.verdict) == (approx(0), "undecided")


def test_a_ranker_that_logs_a_propensity_of_1_is_unreliable_and_says_why():
    estimate, comparison = result(*log(20_000), np.ones(20_000))
    assert (estimate.ess > 10_000, estimate.mean_weight) == (True, approx(LOGGING @ POLICY, abs=0.005))
    assert comparison.verdict == "unreliable"
    assert estimate.reason.startswith("The mean weight is 0.17")


def test_propensities_that_are_too_low_are_unreliable():
    chosen, metric = log(20_000)
    estimate, comparison = result(chosen, metric, LOGGING[chosen] / 2)
    assert (comparison.verdict, "propensities are too low" in estimate.reason) == ("unreliable", True)


def test_one_weight_of_20000_among_10000_warns_of_the_effective_sample_size_and_names_no_winner():
    chosen, metric = log(10_000)
    assert result(chosen, metric)[1].verdict == "better"
    propensity = LOGGING[chosen]
    propensity[77], metric[77] = POLICY[chosen[77]] / 20_000, 1
    estimate, comparison = result(chosen, metric, propensity)
    assert estimate.reason.startswith("The effective sample size is 2,")
    assert (comparison.verdict, "low propensities" in estimate.reason) == ("unreliable", True)
