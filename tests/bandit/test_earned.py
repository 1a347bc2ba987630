"""The benchmark of earned reward: its loop is the product's, and both sides learn in it."""

import numpy as np
import pytest
from pytest import approx

from harness.contenders import DAYS, STREAM_S, Ours, Wabbit, plan_of, play
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import Traffic


@pytest.mark.slow
def test_the_benchmark_credits_our_policy_with_what_it_earns_in_the_whole_pipeline():
    traffic, earned = Traffic("music", 0), []
    for visits, chosen, *_ in Loop(plan_of(""), traffic, "p").run(10_000, DAYS * 86_400_000):
        earned.extend(traffic.world.truth(visits).probability_of_at_least(STREAM_S)[np.arange(len(chosen)), chosen])
    assert play(Ours, "", "music", 0, 10_000).policy == approx(np.mean(earned), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("side", "settings"), [(Ours, ""), (Wabbit, "--squarecb")])
def test_each_side_learns(side, settings):
    earned = play(side, settings, "music", 0, 5000)
    assert 1.3 * earned.uniform < earned.policy < earned.oracle
