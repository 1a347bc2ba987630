"""A few seconds of the fuzzer. `make fuzz` runs it for an hour."""

import re

import pytest

from tests.fuzz.targets import TARGETS, fuzz

SEEDS = {"pipeline": 3, "page_pipeline": 3, "guesses": 5, "durations": 2}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_fuzzing_finds_nothing(target):
    for seed in range(SEEDS.get(target, 10)):
        assert fuzz(target, seed) > 0


@pytest.mark.parametrize("target", ["validation", "requests", "pipeline", "json_events"])
def test_what_only_the_net_of_validation_catches_is_a_finding_and_names_its_seed(target, monkeypatch):
    monkeypatch.setattr("longplay.validation.candidate_sets.plainly_escaped", lambda _: 1 / 0)
    with pytest.raises((ZeroDivisionError, AssertionError), match="division by zero") as found:
        sum(fuzz(target, seed) for seed in range(10))
    assert re.search(rf"{target} --seed \d ", found.value.__notes__[0])
