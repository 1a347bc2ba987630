import math

import numpy as np
import pytest
from pytest import approx

from harness.running import plan_of
from longplay.rewards.functions import REWARDS, Listening
from longplay.rewards.moments import Moments
from longplay.schemas.columns import objects
from longplay.schemas.errors import LongplayError, SettingsError

OWN = "tests.support.rewards"
NEEDED = {"signal": {"signal": "saved"}, "custom": {"function": f"{OWN}:half_saved"}}


def earned(kind, seconds, mean_s=600.0, std_s=300.0, signals=None, **settings):
    listening = Listening(np.array(seconds, float), objects(signals or [None] * len(seconds)))
    group = Moments(np.full(len(seconds), mean_s), np.full(len(seconds), std_s), 1 - 1 / (1 + listening.seconds))
    return REWARDS[kind](**NEEDED.get(kind, {}) | settings)(listening, group).tolist()


@pytest.mark.parametrize("kind", REWARDS)
@pytest.mark.parametrize("moments", [(600, 300), (60, 0), (1e-6, 1e9), (math.nan, math.nan)])
def test_every_reward_is_0_for_no_stream_never_falls_and_stays_within_1(kind, moments):
    values = earned(kind, [0, 1e-6, 1, 29.9, 30, 60, 600, 3600, 1e9], *moments)
    assert values[0] == 0
    assert values == sorted(values)
    assert values[-1] <= 1


@pytest.mark.parametrize(
    ("kind", "settings", "seconds", "expected"),
    [
        ("threshold", {}, [29.999, 30], [0, 1]),
        ("mean", {"low": 0.1, "high": 0.9}, [0, 599, 600], [0, 0.1, 0.9]),
        ("additive", {"levels": (0.1, 0.4, 0.6, 1)}, [0, 299, 300, 599, 600, 900], [0, 0.1, 0.4, 0.4, 0.6, 1]),
        ("additive", {"levels": (0, 0.5, 1), "step": 2}, [299, 300, 899, 900], [0, 0.5, 0.5, 1]),
        ("additive", {"levels": (0, 1)}, [599, 600], [0, 1]),
        ("cumulative", {"floor": 0.1}, [0, 1, 600 * math.log(2), 1200], [0, 0.1, 0.5, 1 - math.exp(-2)]),
        ("time", {"cap": 200}, [50, 300], [0.25, 1]),
    ],
)
def test_values_worked_by_hand_for_a_mean_of_600_and_a_deviation_of_300(kind, settings, seconds, expected):
    assert earned(kind, seconds, **settings) == approx(expected)


@pytest.mark.parametrize("kind", ["mean", "additive", "cumulative", "quantile"])
def test_before_the_first_stream_the_30_second_rule_applies(kind):
    assert earned(kind, [29, 30], math.nan, math.nan) == [0, 1]


def test_a_signal_is_clipped():
    signals = [None, {"other": 1}, {"saved": -2}, {"saved": 0.5}, {"saved": 7}]
    assert earned("signal", [0] * 5, signals=signals) == [0, 0, 0, 0.5, 1]


def test_the_random_threshold_is_uniform_over_seeds():
    passed = np.mean([earned("random_threshold", [150, 450, 600], seed=seed) for seed in range(2000)], axis=0)
    assert passed == approx([0.25, 0.75, 1], abs=0.03)


def test_the_quantile_reward_is_the_rank_above_its_floor():
    group = Moments(np.ones(3), np.ones(3), np.array([0.3, 0.05, 0.8]))
    listening = Listening(np.array([0.0, 5, 9]), objects([None] * 3))
    assert REWARDS["quantile"](floor=0.1)(listening, group).tolist() == [0, 0.1, 0.8]


def test_a_users_own_reward_gets_the_signals_and_the_moments_and_can_harm_neither():
    listening = Listening(np.array([0.0, 300, 300, 40]), objects([{"saved": 1}, None, {"saved": 1}, None]))
    group = Moments(np.array([600, 600, 600, math.nan]), np.ones(4))
    assert REWARDS["custom"](f"{OWN}:half_saved")(listening, group).tolist() == [0.5, 0.25, 0.75, 1]
    assert REWARDS["custom"](f"{OWN}:vandal")(listening, group).tolist() == [0] * 4
    assert (listening.seconds[1], listening.signals[0], group.mean_s[0]) == (300, {"saved": 1}, 600)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("nowhere:f", "cannot be imported"),
        (f"{OWN}:half_save", 'Did you mean "half_saved"'),
        ("math:pi", "not callable"),
        ("math:sqrt", r"failed with TypeError.*must take \(listening, group\)"),
        (f"{OWN}:one_number", r"shape \(\) for 2 impressions"),
    ],
)
def test_a_function_that_is_no_reward_is_refused_with_the_settings(function, words):
    with pytest.raises(SettingsError, match=rf"\[rewards.own\] .*{words}"):
        plan_of(f'rewards.own = {{kind = "custom", function = "{function}"}}')


def test_a_reward_outside_0_and_1_stops_the_run_and_is_never_clipped():
    with pytest.raises(LongplayError, match="minutes gave 2 for 120 s of listening"):
        earned("custom", [30, 120], function=f"{OWN}:minutes")
