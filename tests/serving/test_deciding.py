"""Decisions, with no server: draws, slates, retries and bad requests."""

import json
import math
import random
from collections import Counter

import pytest
from msgspec import Struct, structs
from msgspec.json import Decoder
from pytest import approx
from scipy.stats import chisquare

from harness.events import at, encoded, offered
from longplay.bandit.exploration import EpsilonGreedy, Proportional, Rule
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.features.batch import FeatureBatch
from longplay.schemas import events
from longplay.serving.decide import Decision, decide
from longplay.validation.rejected import Rejected
from longplay.validation.requests import validate_request
from tests.support.rows import batch_of, row_of

SCORED = [{"id": item, "scores": {"s": score}} for item, score in zip("abcd", (1, 2, 3, 4), strict=True)]
PROPORTIONAL = Snapshot("p", Rule(Proportional(), scores="s"))


class Drawn(Struct, frozen=True):
    item: str
    propensity: float


def answers(snapshot, *requests):
    decisions = [
        Decision(validate_request(encoded({"user": 7, "candidates": SCORED} | each)), at(0)) for each in requests
    ]
    decide(decisions, snapshot, b"")
    return [list(map(json.loads, decision.impressions)) for decision in decisions]


@pytest.mark.slow
@pytest.mark.parametrize(
    "snapshot", [Snapshot("p", Rule()), PROPORTIONAL, Snapshot("p", Rule(EpsilonGreedy(0.3, top=3), 0.02, "s"))]
)
def test_served_frequencies_match_the_logged_propensities_slot_by_slot(snapshot):
    request, read = (
        validate_request(encoded({"user": 7, "candidates": SCORED, "slots": 3})),
        Decoder(Drawn).decode,
    )
    decisions = [Decision(structs.replace(request, id=str(n))) for n in range(20_000)]
    decide(decisions, snapshot, b"")
    counts = Counter(tuple(map(read, decision.impressions)) for decision in decisions)
    expected = [20_000 * math.prod(slot.propensity for slot in slate) for slate in counts]
    assert sum(expected) == approx(20_000, rel=2e-3)
    assert chisquare(list(counts.values()), expected, sum_check=False).pvalue > 0.001


def test_each_slot_is_a_whole_impression_whose_candidates_are_those_still_left():
    [slate] = answers(PROPORTIONAL, {"id": "d", "slots": 4, "context": {"hour": "20"}})
    left = list(SCORED)
    for position, shown in enumerate(slate, 1):
        [chosen] = [candidate for candidate in left if candidate["id"] == shown["item"]]
        assert shown == {
            "id": f"d-{position}",
            "time": "2026-03-01T00:00:00Z",
            "user": "7",
            "item": chosen["id"],
            "propensity": approx(chosen["scores"]["s"] / sum(each["scores"]["s"] for each in left)),
            "position": position,
            "policy": "p",
            "snapshot": None,
            "decision": "d",
            "context": {"hour": "20"},
            "candidates": left,
        }
        assert row_of(encoded(shown), at(0)).propensity == shown["propensity"]
        left = [candidate for candidate in left if candidate is not chosen]


def test_a_retry_gets_the_same_answer_whatever_it_is_batched_with():
    requests = [{"id": n, "slots": 1 + n % 3} for n in range(30)]
    assert answers(PROPORTIONAL, *requests) == [answers(PROPORTIONAL, request)[0] for request in requests]


def test_the_largest_request_gives_impressions_that_intake_takes():
    wide = "\x01" * 1000
    request = {"id": wide, "user": wide, "candidates": offered(wide), "context": {"pad": ""}}
    request["context"]["pad"] = "x" * (events.MAX_REQUEST_BYTES - len(encoded(request)))
    decision = Decision(validate_request(encoded(request)), at(0))
    decide([decision], Snapshot("p" * 64, Rule()), b"")
    assert row_of(decision.impressions[0], at(0)).id == wide + "-1"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"user": None}, "user"),
        ({"candidates": []}, "candidates"),
        ({"candidates": [["a"], ["b"]]}, "candidates"),
        ({"candidates": offered(7, "7")}, "candidates"),
        ({"candidates": offered(*range(2001))}, "candidates"),
        ({"candidates": [{"id": "a", "scores": {"s": "high"}}]}, "candidates"),
        ({"context": {"nested": {"a": 1}}}, "context"),
        ({"slots": 0}, "slots"),
        ({"slots": 5}, "slots"),
        ({"slots": float("nan")}, "slots"),
        ({"log": "false"}, "log"),
        ({"slot": 2}, "slots"),
        ({"trace": 1, "contxt": {"hour": "night"}}, "context"),
        ({"Log": False}, "log"),
        ({"id": "x" * 1001}, "id"),
    ],
)
def test_a_bad_request_is_refused_with_its_field(change, field):
    with pytest.raises(Rejected, match=field) as refused:
        answers(PROPORTIONAL, change)
    assert refused.value.field == field


def test_other_unknown_fields_are_ignored():
    extra = {"trace": 1, "logger": "x", "slot": "home", "slots": 1, "content": "music"}
    assert validate_request(encoded({"user": "u", "candidates": SCORED} | extra)).slots == 1


@pytest.mark.slow
def test_a_mangled_request_is_refused_or_gives_impressions_that_intake_takes():
    draw, outcomes = random.Random(0), Counter()
    odd = [None, True, 0, -1, 1e308, math.nan, math.inf, 10**400, "", "\ud800", "\0", [], {}, [None], {"s": -1e308}]
    for _ in range(3000):
        candidates = [{"id": item, "features": {"f": 1}, "scores": {"s": 1}} for item in "abc"]
        request = {"id": "d", "user": 7, "slots": 2, "log": True, "context": {"c": "x"}, "candidates": candidates}
        part = draw.choice(
            [request, request["context"], *candidates, candidates[0]["features"], candidates[0]["scores"]]
        )
        part[draw.choice(list(part))] = draw.choice(odd)
        data, place = bytearray(encoded(request)), draw.randrange(400)
        data[place : place + 1] = draw.choice([b"", b" ", b'"', b"\\", b"e9", b"]", b"\xc3", b"\0"])
        try:
            decision = Decision(validate_request(bytes(data)), at(0))
        except Rejected as rejected:
            outcomes[rejected.cause] += 1
            continue
        decision.request.id = decision.request.id or "given by the server"
        decide([decision], PROPORTIONAL, b"")
        outcomes["answered"] += 1
        for shown in decision.impressions:
            assert row_of(shown, at(0)).propensity == json.loads(shown)["propensity"] > 0, data
    assert min(outcomes[kind] for kind in ("answered", "invalid_json", "invalid_field")) > 50


@pytest.mark.parametrize("each_slot", [False, True])
def test_every_slot_is_scored_on_the_features_and_scores_that_intake_reads_from_its_impression(each_slot, monkeypatch):
    draw, choices, scored = random.Random(0), Snapshot.choices, []

    def recorded(snapshot, predictions):
        scored.append(predictions.batch)
        return choices(snapshot, predictions)

    def features():
        values = [1.5, 1e300, "x", "é\n", True, None, ["a", "b", "c"], ["a", "a"]]
        return {name: draw.choice(values) for name in draw.sample("fghij", draw.randrange(4))}

    def request(id):
        scores = [{}, {"scores": {"s": 2}}, {"scores": {"s": 1, "t": None}}]
        items = [{"id": item, "features": features()} | draw.choice(scores) for item in ("a", 7, "é", 'q"', "b")]
        return {"id": id, "context": features(), "candidates": items, "slots": draw.randint(1, 5)}

    monkeypatch.setattr(Snapshot, "choices", recorded)
    monkeypatch.setattr(Snapshot, "scores_each_slot", property(lambda _: each_slot))
    slates = answers(PROPORTIONAL, *map(request, range(200)))
    assert len(scored) == (5 if each_slot else 1)
    for slot in range(5):
        logged = batch_of([encoded(slate[slot]) for slate in slates if slot < len(slate)], at(0))
        expected = FeatureBatch.of_rows(logged)
        if each_slot or slot == 0:
            assert [each.tolist() for each in scored[slot][:7]] == [each.tolist() for each in expected[:7]]
        found = PROPORTIONAL.probabilities(Predictions(expected, b""))
        assert logged.propensity.tolist() == found[expected.first[:-1] + logged.chosen].tolist()
