"""What a policy earns on a simulated log with faults in its one useful feature, beside the same log without them."""

import numpy as np
import pytest
from pytest import approx

from harness.events import end, impression, offered
from harness.running import run

pytestmark = pytest.mark.slow
IMPRESSIONS = 12_000
SETTINGS = """
join = {window = "2m", grace = "0s"}
learn = {delay = "1m", snapshot_every = "5m"}
rewards.played.kind = "threshold"
policies.learner.reward = "played"
"""
BEST = 0.95 * 0.8 + 0.05 * 0.2
"""What ε-greedy earns once it knows the rule. Chance earns 0.5."""


def names(row):
    return {f"junk-{row}-{n}": n for n in range(1000)}


FAULTS = {
    "first value": lambda row, age: {"age": 2147483647 if row == 0 else age},
    "three early values": lambda row, age: {"age": {1: -3e38, 2: 1e20, 7: 3e38}.get(row, age)},
    "after a constant run": lambda row, age: {"age": 0 if row < 200 else 2147483647 if row == 200 else age},
    "sentinel": lambda row, age: {"age": 2147483647 if row % 100 == 0 else age},
    "early names": lambda row, age: names(row) if row < 8 else {"age": age},
    "names throughout": lambda row, age: names(row) if row < 8 or row % 100 == 0 else {"age": age},
}


def earned(context):
    """Listeners over 40 play "a" with probability 0.8 and "b" with 0.2, and the younger the other way round."""
    random, events = np.random.default_rng(0), []
    for row in range(IMPRESSIONS):
        age, item = random.uniform(20, 60), "ab"[random.integers(2)]
        candidate_set = {"item": item, "propensity": 0.5, "candidates": offered("a", "b"), "context": context(row, age)}
        events.append(impression(row, 3 * row, **candidate_set))
        if random.random() < (0.8 if (age > 40) == (item == "a") else 0.2):
            events.append(end(row, 3 * row + 60, 60))
    return run(events, SETTINGS).summary["policies"]["learner"]["played"]["snips"]


@pytest.fixture(scope="module")
def clean():
    return earned(lambda row, age: {"age": age})


def test_the_clean_log_earns_nearly_the_best(clean):
    assert clean == approx(BEST, abs=0.025)


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_dirty_log_earns_about_as_much(clean, fault):
    assert earned(FAULTS[fault]) == approx(clean, abs=0.02)


def test_the_policy_learns_again_after_a_change_of_unit(clean):
    """The scale takes up to 5,000 of the 12,000 impressions to follow, and in those it can only guess."""
    assert earned(lambda row, age: {"age": age * 1e6 if row < 1000 else age}) > clean - 5 / 12 * (BEST - 0.5)
