"""`[shadow] sample` changes what is evaluated, and nothing that is learned."""

import random

import numpy as np
import pytest
from pytest import approx

from harness.events import at, encoded, impression, offered, stream, write_log
from harness.running import longplay, run
from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.features.hashing import hash_candidate, hash_features, shown_only
from longplay.schemas.lists import WordLists
from longplay.serving.decide import Decision, decide
from longplay.stages.intake.sampling import sampled
from longplay.validation.requests import validate_request
from tests.support.planted import PlantedWorld
from tests.support.rows import batch_of
from tests.support.settings import EVERYTHING

EVALUATED = {"propensity": 0.25, "candidates": offered("a", "b", "c", "d")}


def rows_of(events):
    return batch_of([encoded(event) for event in events], 2**42)


def kept(rows, share):
    found = sampled(rows, share)
    return set(found.id[found.dropped_candidates == 0])


@pytest.mark.parametrize("chosen", range(3))
@pytest.mark.parametrize("context", [{}, {"hour": "20", "age": 3}])
def test_the_context_and_the_shown_candidate_are_what_is_left(context, chosen):
    candidates = [hash_candidate("a", {"n": 1}), hash_candidate("b", {}), hash_candidate("c", {"tags": ["x", "y"]})]
    found = shown_only(
        WordLists.of([hash_features(context) + b"".join(candidates)] * 2), np.array([chosen, 2 - chosen])
    )
    assert found.features.as_bytes() == [hash_features(context) + candidates[n] for n in (chosen, 2 - chosen)]
    assert found.candidates.tolist() == [3, 3]


def test_the_share_is_kept_and_a_larger_sample_holds_a_smaller_one():
    rows = rows_of(impression(n, **EVALUATED) for n in range(10_000))
    assert (len(kept(rows, 0.02)), len(kept(rows, 0.5))) == (approx(200, abs=45), approx(5000, abs=160))
    assert kept(rows, 0.02) < kept(rows, 0.5) < kept(rows, 1) == set(rows.id)


def test_the_slots_of_a_decision_are_in_the_sample_together():
    rows = rows_of(
        impression(f"{n}-{k}", decision=str(n), position=k, **EVALUATED) for n in range(1000) for k in (1, 2)
    )
    first, second = ({id[:-2] for id in kept(rows, 0.3) if id.endswith(slot)} for slot in "12")
    assert (first, len(first)) == (second, approx(300, abs=45))


def test_the_sample_is_independent_of_the_draw_by_which_a_server_chose():
    request = {"user": "u", "candidates": offered("a", "b", "c", "d")}
    decisions = [Decision(validate_request(encoded(request | {"id": n})), at(0)) for n in range(4000)]
    decide(decisions, Snapshot("even", Rule()), b"")
    for decision in 0, None:  # with the server's own field, and as a producer that leaves it out
        rows = batch_of([each.impressions[0] for each in decisions], at(0))
        if decision is not None:
            rows.decision[:] = decision
        inside = kept(rows, 0.25)
        assert np.bincount(rows.chosen[[id in inside for id in rows.id]]) == approx([250] * 4, abs=50)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [0.5, 0.02, 1e-9])
def test_rewards_models_and_counts_are_the_same_at_any_sample(sample):
    events = list(PlantedWorld(impressions=3000, days=2).events())
    settings = EVERYTHING + '[policies.by_item]\nreward = "engaged"\nexplore = "exp3"\n'
    whole, part = run(events, settings), run(events, f"{settings}[shadow]\nsample = {sample}")
    assert (part.records["rewards"], part.models) == (whole.records["rewards"], whole.models)
    for name in "impressions", "streams", "listen_s", "served":
        assert part.summary[name] == whole.summary[name]
    estimate = part.summary["policies"]["baseline"]["stream_30s"]
    assert estimate["n"] == approx(3000 * sample, abs=3 * (3000 * sample) ** 0.5)
    assert part.summary["judged_share"] == estimate["n"] / 3000
    assert estimate["n"] or "[shadow] sample" in estimate["reason"]


@pytest.mark.slow
def test_an_estimate_is_that_of_a_log_in_which_only_the_sample_has_propensities():
    events, settings = list(PlantedWorld(impressions=3000, days=2).events()), EVERYTHING + "[shadow]\n"
    settings += "reward_models = false\n"
    inside = kept(rows_of(event for event in events if "user" in event), 0.3)
    by_hand = [event if str(event["id"]) in inside else event | {"propensity": None} for event in events]
    found, expected = run(events, settings + "sample = 0.3").summary, run(by_hand, settings).summary
    # Explaining takes candidates and no propensity, so it has more examples in the log that was made by hand.
    assert found.pop("relies_on")["baseline"]["decisions"] <= expected.pop("relies_on")["baseline"]["decisions"]
    assert found == expected


def test_of_two_copies_that_differ_the_same_one_is_learned_from_at_any_sample():
    draw, events = random.Random(0), []
    for n in range(200):
        for _ in range(2):
            candidates = [{"id": id, "features": {"n": draw.random()}} for id in "ba"]
            events += stream(n, 100 * n, 20 + n % 2 * 20, propensity=0.5, candidates=candidates)
    assert run(events, EVERYTHING).models == run(events, EVERYTHING + "[shadow]\nsample = 0.1").models


def test_scores_that_the_sample_dropped_are_not_called_missing():
    scored = [{"id": id, "scores": {"ranker": 1}} for id in "ab"]
    events = [impression(n, n, propensity=0.5, candidates=scored) for n in range(200)]
    settings = 'shadow.sample = 0.1\nrewards.r.kind = "threshold"\npolicies.own.scores = "ranker"'
    assert run(events, settings).values("alerts") == []


def test_a_replay_refuses_a_sample(tmp_path):
    log = write_log(tmp_path / "log.jsonl", [impression(1, **EVALUATED)])
    result = longplay("backtest", log, "--replay", variables={"LONGPLAY_SHADOW__SAMPLE": "0.5"})
    assert (result.exit_code, "Remove [shadow] sample" in result.stderr) == (2, True)
