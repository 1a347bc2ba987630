"""Decides pages with no server, reads their records as the workers do, and has a plain twin of their rules."""

import json
from collections import Counter

import msgspec
import numpy as np

from harness.events import at, encoded
from longplay.bandit.choices import Choices
from longplay.features.store.store import FeatureStore
from longplay.serving.pages import Known, decide_page
from longplay.validation.page_requests import validate_page_request
from tests.support.rows import NOTHING_MORE, as_examples, batch_of

NO_STORE = FeatureStore()


def shelf(name, slots, candidates, **rules):
    return {"name": name, "slots": slots, "candidates": list(candidates)} | rules


def decided(snapshot, shelves, id="page", seconds=0, store=NO_STORE, key=b"key", **fields):
    """Returns the answer and the record, as plain values."""
    request = validate_page_request(encoded({"id": str(id), "user": "u", "shelves": shelves} | fields))
    answer, record = decide_page(request, Known(time_ms=at(seconds), snapshot=snapshot, key=key, store=store))
    return msgspec.to_builtins(answer), json.loads(record)


def items_of(record):
    return tuple(tuple(each["items"]) for each in record["shelves"])


def propensities_of(record):
    return [propensity for each in record["shelves"] for propensity in each["propensities"]]


def examples_of(records, wanted=NOTHING_MORE):
    return as_examples(batch_of(list(map(encoded, records)), at(10**6), wanted))


def logged_page(id, seconds=0, shelves=None, **fields):
    shelves = shelves or [{"name": "top", "items": ["a", "b"]}, {"name": "next", "items": ["c"]}]
    return {"id": id, "time": at(seconds), "user": "u", "shelves": shelves} | fields


def all_pages(shelves, probabilities):
    """Returns the probability of every page that the rules allow, by trying each card in each slot.

    `probabilities(shelf, allowed, slots)` gives those of the allowed candidates, which are objects.
    """
    pinned = {item for each in shelves for item in each.get("pin", {})}
    pages = Counter()

    def fill(done, cards, slot, probability):
        if len(done) == len(shelves):
            pages[tuple(done)] += probability
            return None
        own = shelves[len(done)]
        if slot > own["slots"]:
            return fill([*done, tuple(cards)], [], 1, probability)
        pins = {place: item for item, place in own.get("pin", {}).items()}
        if slot in pins:
            return fill(done, [*cards, pins[slot]], slot + 1, probability)
        used = pinned.union(cards, *done)
        counted = [each for each in own["candidates"] if each["id"] in {*cards, *pins.values()}]
        allowed = [each for each in own["candidates"] if each["id"] not in used and _fits(each, counted, own)]
        if not allowed:
            return fill(done, cards, slot + 1, probability)
        for each, chance in zip(allowed, probabilities(own, allowed, own["slots"] - len(pins)), strict=True):
            if chance:
                fill(done, [*cards, each["id"]], slot + 1, probability * chance)
        return None

    fill([], [], 1, 1.0)
    return pages


def _fits(candidate, counted, own):
    return all(
        sum(value in _values(other, name) for other in counted) < most
        for name, most in own.get("max_per", {}).items()
        for value in _values(candidate, name)
    )


def _values(candidate, name):
    value = candidate.get("features", {}).get(name)
    return value if isinstance(value, list) else [value] * (value is not None)


def by_score(explore, score="s"):
    """Returns the `probabilities` of a strategy that goes by a sent score alone. Its ε is shared here, by hand."""

    def probabilities(_, allowed, slots):
        has_epsilon = "epsilon" in explore.__struct_fields__
        own = msgspec.structs.replace(explore, epsilon=explore.epsilon / slots) if has_epsilon else explore
        return own(Choices(np.array([each["scores"][score] for each in allowed]), np.array([0, len(allowed)])))

    return probabilities
