"""Fuzz targets for events and requests: validation, the compiled scanner, deciding, and the whole pipeline."""

import json
import math
from collections import deque
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cache

import msgspec
import numpy as np

from harness.events import DAY, HOUR, at
from harness.running import plan_of
from longplay.agents.embedded.pipeline import Pipeline
from longplay.bandit.exploration import EpsilonGreedy, Proportional, Rule, Softmax, SquareCB
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.config.settings import JoinSettings
from longplay.features.offers import Offers
from longplay.schemas import events as limits
from longplay.schemas.errors import InvalidEvent
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.packed import Events, JoinCounters, ShardOutcomes, Source
from longplay.schemas.packing import pack, pack_in_parts, unpack
from longplay.schemas.records import Form, Record
from longplay.serving.decide import Decision, decide
from longplay.serving.pages import Known, decide_page
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.streams.public import public_records
from longplay.validation.catalogue import validate_changes
from longplay.validation.events import Validator
from longplay.validation.page_requests import validate_page_request
from longplay.validation.rejected import UNEXPECTED, Rejected
from longplay.validation.requests import validate_request
from tests.fuzz.values import TEXTS, Literal, changed, mangled, number, odd, text, written
from tests.support.hashing import plain
from tests.support.home_pages import NO_STORE
from tests.support.rows import as_examples, batch_of, row_of, rows_of, without_features

NOW_MS, WINDOW_MS = at(30 * DAY), HOUR * 1000
KAFKA_BYTES = 1_000_000
_WANTED = WantedColumns(feature_values=("context.device", "item.genre"), feature_names=True)
_QUICK, _FULL = Validator(WINDOW_MS), Validator(WINDOW_MS, hashing=False)
_RULES = [Rule(), *(Rule(way, 0.01, "s") for way in (Proportional(), Softmax(), SquareCB(), EpsilonGreedy(top=2)))]
_SETTINGS = """
join = {window = "1h", clock = "replay"}
learn.snapshot_every = "2h"
groupings.taste = {users = 2, items = 2, every = "6h", starts = 1}
groupings.levels = {method = "levels", every = "6h"}
groupings.named = {method = "feature", user_feature = "device", item_feature = "genre", every = "6h"}
rewards.stream = {kind = "threshold"}
rewards.saved = {kind = "signal", signal = "saved"}
rewards.engaged = {kind = "additive", grouping = "taste"}
rewards.depth = {kind = "cumulative", grouping = "levels"}
rewards.rank = {kind = "quantile", grouping = "named"}
rewards.exposure = {kind = "shown", feature = "genre", value = "p"}
"""
_POLICIES = [
    'reward = "stream"',
    'reward = "depth", explore = "squarecb"',
    'reward = "engaged", explore = "thompson"',
    'reward = "rank", explore = "exp3"',
    'reward = "saved", explore = "index"',
    'reward = "stream", explore = "new_first"',
    'reward = "depth", model = "river.linear_model.LinearRegression"',
    'reward = "stream", model = "xgboost", snapshot_every = "12h", params.rounds = 2',
    *(f'scores = "s", explore = "{way}"' for way in ("proportional", "softmax", "squarecb", "epsilon_greedy")),
]


def _features(draw):
    usual = {"device": draw.choice("xyz"), "genre": draw.choice("pq"), "age": draw.randrange(90), "tags": ["t", "u"]}
    features = {name: value for name, value in usual.items() if draw.random() < 0.6}
    if draw.random() < 0.2:
        features[draw.choice([*usual, text(draw)])] = draw.choice([number, number, text, lambda _: [text(draw)]])(draw)
    return features


def _candidate_set(draw):
    ids = draw.sample(["a", "b", "c", 7, 12, -3], draw.randrange(1, 5))
    if draw.random() < 0.1:
        ids[0] = text(draw)
    scores = [{"s": number(draw) if draw.random() < 0.1 else draw.random()} for _ in ids]
    candidates = [{"id": id, "features": _features(draw), "scores": scores.pop()} for id in ids]
    for field in draw.sample(["features", "scores"], draw.choice([0, 0, 1, 2])):
        for candidate in candidates:
            del candidate[field]
    candidate_set = {"context": _features(draw), "candidates": candidates}
    return _enlarged(draw, candidate_set) if draw.random() < 0.004 else candidate_set


def _make_some_bare(draw, candidates):
    share = draw.choice([0, 0, 0.5, 1])
    candidates[:] = [each["id"] if draw.random() < share else each for each in candidates]


def _enlarged(draw, candidate_set):
    """To one of the limits, or just past it."""
    context, candidates, more = candidate_set["context"], candidate_set["candidates"], draw.randrange(-6, 2)
    match draw.randrange(7):
        case 0:
            candidates += [{"id": 100 + n} for n in range(limits.MAX_CANDIDATES + more)]
        case 1:
            context |= {f"{n}": n for n in range(limits.MAX_FEATURES + more)}
        case 2:
            context["tags"] = [f"{n}" for n in range(limits.MAX_FEATURES + more)]
        case 3:
            tags = [f"{n}" for n in range(1000 + more)]
            candidates += [{"id": 100 + n, "features": {"": tags}} for n in range(40)]
        case 4:
            candidates[0]["scores"] = {f"{n:x}": draw.choice([1, 1e15]) for n in range(draw.choice([20_000, 50_000]))}
        case 5:
            size = draw.choice([limits.MAX_REQUEST_BYTES, limits.MAX_EVENT_BYTES]) - draw.randrange(-100, 1000)
            context["device"] = draw.choice(["x" * size, "é" * (size // 2), '"' * (size // 2), "\x01" * (size // 6)])
        case 6:  # NaN has the event rewritten, which makes these numbers longer
            context["age"], candidates[0]["other"] = math.nan, [Literal("1e15")] * draw.choice([20_000, 70_000])
    return candidate_set


def impression(draw, id=1, seconds=0):
    candidate_set = _candidate_set(draw)
    event = {
        "id": id,
        "time": at(seconds),
        "user": draw.randrange(5),
        "item": draw.choice(candidate_set["candidates"])["id"],
    }
    _make_some_bare(draw, candidate_set["candidates"])
    rest = {"propensity": draw.choice([0.5, 0.5, 0.25, 1, 1e-100]), "position": 1, "policy": "p0", **candidate_set}
    return event | {field: value for field, value in rest.items() if draw.random() < 0.9}


def stream_end(draw, id=1, seconds=0):
    played = number(draw) if draw.random() < 0.1 else draw.randrange(600_000)
    signals = {"saved": draw.choice([True, 0, 0.5, number(draw)])}
    if draw.random() < 0.01:
        signals |= {f"{n}".ljust(1024, draw.choice("x🎵")): n for n in range(draw.choice([63, 64]))}
    return {"id": draw.randrange(3), "impression": id, "time": at(seconds), "ms_played": played, "signals": signals}


def _requested_shelves(draw):
    shelves = []
    for _ in range(draw.choice([1, 2, 3, 3] * 20 + [limits.MAX_SHELVES, limits.MAX_SHELVES + 1])):
        candidates = _candidate_set(draw)["candidates"]
        shelf = {"name": draw.choice(["top", "more", "new", text(draw)]), "slots": draw.randint(1, 4)}
        if draw.random() < 0.3:
            shelf["pin"] = {str(draw.choice(candidates)["id"]): draw.randint(1, min(shelf["slots"], len(candidates)))}
        if draw.random() < 0.3:
            shelf["max_per"] = {draw.choice(["genre", "genre", "tags", "age", text(draw)]): draw.randint(1, 2)}
        _make_some_bare(draw, candidates)
        shelves.append(shelf | {"candidates": candidates})
    return shelves


def page(draw, id=1, seconds=0):
    """A team's own ranker wrote it, so it may break its own rules."""
    shelves = _requested_shelves(draw)
    for shelf in shelves:
        ids = [each["id"] if isinstance(each, dict) else each for each in shelf["candidates"]]
        items = draw.sample(ids, min(draw.randint(0, shelf["slots"] + 1), shelf["slots"], len(ids)))
        shelf |= {"items": items, "propensities": [draw.choice([0.5, 0.5, 1, 1e-100]) for _ in items]}
        if "pin" in shelf and items:
            shelf["pin"] = {str(items[0]): 1}
            shelf["propensities"][0] = 1
        if draw.random() < 0.1:
            shelf["impressions"] = [draw.randrange(60) for _ in items]
        for field in draw.sample(["slots", "candidates", "propensities"], draw.choice([0, 0, 0, 1, 3])):
            del shelf[field]
    return {"id": id, "time": at(seconds), "user": draw.randrange(5), "context": _features(draw), "shelves": shelves}


def unseen(draw, id=1, seconds=0):
    ids = [draw.choice([id, f"{id}-{card}", f"{id}-{card}"]) for card in range(1, draw.choice([1, 2, 4, 4, 401, 402]))]
    return {"time": at(seconds), "unseen": ids}


def check_message(message):
    assert UNEXPECTED not in message, message
    assert len(message.encode()) < 2000, message[:2000]


def verdict(read, *arguments):
    """What `read` gives, or its `Rejected`. What only the net in `checked` caught is raised again."""
    try:
        return read(*arguments)
    except Rejected as rejected:
        if UNEXPECTED in str(rejected):
            raise rejected.__cause__ from None
        check_message(str(rejected))
        return rejected


def _parsed(value):
    """The event as Python reads it, and whether an object in it has a key twice, which readers take in two ways."""
    repeats = []

    def as_dict(pairs):
        repeats.append(len(dict(pairs)) < len(pairs))
        return dict(pairs)

    def as_int(digits):
        return int(digits) if len(digits) <= 4300 else None

    def as_float(text):
        return float(text) if math.isfinite(float(text)) else None

    text = (value[5:] if value[:1] == b"\0" else value).decode(errors="replace")
    event = json.loads(text, object_pairs_hook=as_dict, parse_int=as_int, parse_float=as_float, parse_constant=as_float)
    return event, any(repeats)


def validation(draw):
    """An event is read or rejected, and the compiled scanner agrees with the full checks and with a plain twin."""
    for _ in range(20):
        yield (value := mangled(draw, stream_end(draw)))
        if not isinstance(row := verdict(_QUICK.stream_end, value, NOW_MS), Rejected):
            event, _ = _parsed(value)
            assert (row.id, row.impression, row.ms_played) == (
                str(event["id"]),
                str(event["impression"]),
                float(event["ms_played"]),
            )
    for _ in range(80):
        yield (value := mangled(draw, impression(draw)))
        quick, full = verdict(_QUICK.impression, value, NOW_MS), verdict(_FULL.impression, value, NOW_MS)
        assert type(quick) is type(full), "The scanner and the full checks disagree."
        if isinstance(quick, Rejected):
            assert (quick.cause, quick.field) == (full.cause, full.field)
            continue
        assert without_features(quick) == without_features(full)
        row = row_of(value, NOW_MS, _WANTED, WINDOW_MS)
        event, has_repeats = _parsed(value)
        listed = event.get("candidates") or [event["item"]]
        event["candidates"] = [each if isinstance(each, dict) else {"id": each} for each in listed]
        assert str(event["candidates"][row.chosen]["id"]) == str(event["item"]) == row.item
        if not has_repeats:
            hashed = row.features if event.get("position") is None else row.features[8:]
            _check_words(hashed, plain(event))


def _check_words(hashed, expected):
    found, wanted = (np.frombuffer(each, "<u4, <f4") for each in (hashed, expected))
    assert found["f0"].tolist() == wanted["f0"].tolist()
    is_number = found["f0"] & 1 > 0
    assert found[~is_number].tobytes() == wanted[~is_number].tobytes()
    # The last bit of a number may differ.
    assert np.allclose(found["f1"][is_number], wanted["f1"][is_number], rtol=2e-7, atol=2e-45)


def catalogue(draw):
    """A batch of items gets what the full checks give each alone, and the words of a plain twin."""
    values = []
    for _ in range(60):
        features = _features(draw) | ({"taste": [number(draw), 1]} if draw.random() < 0.2 else {})
        record = {"item": draw.choice([7, "a", text(draw)]), "time": at(0), "features": features}
        values.append(mangled(draw, record | ({"features": None} if draw.random() < 0.1 else {})))
    changes, rows, rejected = validate_changes(
        _QUICK, values, np.zeros(len(values), bool), np.full(len(values), NOW_MS)
    )
    place_of = {row: place for place, row in enumerate(rows.tolist())}
    for row, value in enumerate(values):
        yield value
        full = verdict(_FULL.item, value, NOW_MS)
        assert isinstance(full, Rejected) == (row in rejected), "The batch and the full checks disagree."
        if row in rejected:
            continue
        change = changes[place_of[row] : place_of[row] + 1]
        record, has_repeats = _parsed(value)
        assert change.time_ms[0] == full.time_ms
        if not has_repeats:
            assert (change.text[0] == b"") == (record["features"] is None)
            twin = plain({"candidates": [{"id": record["item"], "features": record["features"]}]})
            _check_words(change.key.tobytes() + change.features.words.tobytes(), twin)
            msgspec.json.decode(change.text[0] or b"{}", type=limits.Features)


def requests(draw):
    """A request is rejected, or gets an impression for each slot that intake takes."""
    for _ in range(50):
        candidate_set = _candidate_set(draw)
        request = {
            "id": "d",
            "user": 7,
            "slots": draw.randint(1, min(len(candidate_set["candidates"]), 4)),
            "log": True,
        }
        _make_some_bare(draw, candidate_set["candidates"])
        yield (value := mangled(draw, request | candidate_set))
        if isinstance(request := verdict(validate_request, value), Rejected):
            continue
        request.id = request.id or "given by the server"
        decision = Decision(request, NOW_MS)
        decide([decision], Snapshot("p", draw.choice(_RULES)), b"")
        rows = rows_of(batch_of(decision.impressions, NOW_MS, _WANTED))
        assert len({row.item for row in rows}) == request.slots
        assert [row.propensity for row in rows] == [served.propensity for served in decision.served]
        assert [row.chosen for row in rows] == decision.places


def pages(draw):
    """A page is read or rejected, with or without the compiled scanner, and gives a row for each of its cards."""
    for _ in range(40):
        yield (value := mangled(draw, page(draw)))
        quick, full = verdict(_QUICK.page, value, NOW_MS), verdict(_FULL.page, value, NOW_MS)
        assert type(quick) is type(full), "The scanner and the full checks disagree."
        event, has_repeats = ({}, True) if isinstance(quick, Rejected) else _parsed(value)
        if has_repeats or "item" in event:
            continue
        cards = [
            (str(item), slot) for shelf in event["shelves"] for slot, item in enumerate(shelf.get("items") or [], 1)
        ]
        assert [(row.item, row.position) for row in rows_of(batch_of([value], NOW_MS, _WANTED, WINDOW_MS))] == cards
    for _ in range(10):
        yield (value := mangled(draw, unseen(draw)))
        if not isinstance(rows := verdict(_QUICK.unseen, value, NOW_MS), Rejected):
            assert [row.impression for row in rows] == list(map(str, _parsed(value)[0]["unseen"]))


def page_requests(draw):
    """A request for a page is rejected, or gets a record that intake takes, with the probabilities that were served."""
    for _ in range(40):
        request = {"id": "d", "user": 7, "context": _features(draw), "shelves": _requested_shelves(draw), "log": True}
        yield (value := mangled(draw, request))
        if isinstance(request := verdict(validate_page_request, value), Rejected):
            continue
        request.id = request.id or "given by the server"
        snapshot = Snapshot("p", draw.choice(_RULES))
        known = Known(time_ms=NOW_MS, snapshot=snapshot, key=b"", store=NO_STORE)
        if isinstance(decided := verdict(decide_page, request, known), Rejected):
            continue
        cards = [card for shelf in decided.answer.shelves for card in shelf.items]
        if not cards:
            continue
        batch = batch_of([decided.record], NOW_MS, _WANTED)
        assert [(row.id, row.item) for row in rows_of(batch)] == [(card.impression, card.item) for card in cards]
        assert len({card.item for card in cards}) == len(cards)
        offers = Offers(as_examples(batch))
        in_shadow = snapshot.probabilities(Predictions.of_offers(offers, b""))[offers.offered.shown]
        assert np.allclose(in_shadow, [card.propensity for card in cards], rtol=1e-9, atol=1e-100)


def _object(draw):
    zone = timezone(draw.choice([1, -1]) * timedelta(seconds=draw.choice([0, 1, 3600, 86_399.999])))
    loop = []
    loop.append(loop)
    return draw.choice(
        [
            *(moment.replace(tzinfo=zone) for moment in (datetime.min, datetime.max, datetime.fromtimestamp(0, UTC))),
            *(datetime.max, date.max, timedelta.max, 10**400, -(10**4300), 10**5000, Fraction(1, 3), 1j, b"\xff"),
            *map(Decimal, ["NaN", "sNaN", "-Infinity", "1E+999999", "0E-7", "9" * 5000]),
            *(np.float16("inf"), np.longdouble("1e4000"), np.uint64(2**64 - 1), np.datetime64("NaT"), np.str_("é")),
            *(np.datetime64("20000-01-01"), np.ones((2, 2)), np.array(["a"]), np.ma.masked, {1: 2}, {(1,): 2}),
            *({None: 1}, {10**5000: 1}, {"a"}, range(3), range(2**64), deque("ab"), loop, object, dict, np.ndarray),
            draw.choice(TEXTS),
        ]
    )


def python_objects(draw):
    """What a program hands to `Client` or `Decider` is taken, or is an `InvalidEvent`."""
    for _ in range(50):
        features, scores = {"f": 1}, {"s": 1}
        candidate = {"id": "a", "features": features, "scores": scores}
        shown = {"user": 1, "context": features, "candidates": [candidate]}
        shelf = {"name": "top", "slots": 1, "candidates": [candidate], "pin": {"a": 1}, "max_per": {"f": 1}}
        on_page = {"id": 1, "user": 1, "context": features, "shelves": [shelf]}
        event, read = draw.choice(
            [
                (shown | {"id": 1, "item": "a", "time": NOW_MS, "propensity": 1, "position": 1}, _FULL.impression),
                ({"id": 1, "impression": 1, "time": NOW_MS, "ms_played": 1, "signals": scores}, _FULL.stream_end),
                (shown | {"id": 1, "slots": 1, "log": True}, lambda value, _: validate_request(value)),
                (on_page, lambda value, _: validate_page_request(value)),
                (on_page | {"time": NOW_MS, "shelves": [shelf | {"items": ["a"]}]}, _FULL.page),
                ({"time": NOW_MS, "unseen": [1]}, _FULL.unseen),
            ]
        )
        part = draw.choice([event, event, features, scores, candidate, *event.get("shelves", [])])
        part[key := draw.choice(list(part))] = _object(draw)
        yield key, type(part[key])
        try:
            verdict(read, limits.as_json(event), NOW_MS)
        except InvalidEvent as error:
            check_message(str(error))


def _dead_letter(draw):
    letter = {"cause": "bad_row", "field": None, "message": "Mend it.", "value_base64": "YQ==", "file": "f", "line": 1}
    if draw.random() < 0.1:
        letter[draw.choice(["message", "value_base64", "field", "file"])] = "AAAA" * draw.randrange(230_000, 320_000)
    return letter | {"topic": "t", "partition": 0, "offset": 0}


def _records(draw, with_pages):
    """A day or two of traffic in order of time, much of it mangled, with any header."""
    seconds = 0
    for id in range(60):
        seconds += draw.choice([0, 1, 600, HOUR, 2 * HOUR])
        trees = [(Form.IMPRESSION, impression(draw, id, seconds))]
        trees += [(Form.STREAM_END, stream_end(draw, id, seconds + 60)) for _ in range(draw.randrange(3))]
        if with_pages and draw.random() < 0.7:
            trees = [(Form.IMPRESSION, page(draw, id, seconds))]
            trees += [
                (Form.STREAM_END, stream_end(draw, f"{id}-{card}", seconds + 60)) for card in range(draw.randrange(4))
            ]
        if with_pages and draw.random() < 0.5:
            beside = stream_end(draw, id, seconds) if draw.random() < 0.3 else {}
            trees.append((Form.STREAM_END, beside | unseen(draw, id, seconds + 60)))
        trees += [(Form.DEAD_LETTER, _dead_letter(draw))] * (draw.random() < 0.1)
        for form, tree in trees:
            value = mangled(draw, tree) if draw.random() < 0.5 else written(draw, tree)
            if draw.random() < 0.03:
                form, value = draw.choice([None, *Form]), draw.choice([value, None, b"", written(draw, odd(draw))])
            yield form, value
        if draw.random() < 0.2:
            marker = {"clock_ms": at(seconds), "log": "", "sent": id}
            yield Form.MARKER, written(draw, changed(draw, marker) if draw.random() < 0.2 else marker)
    yield Form.MARKER, written(draw, {"clock_ms": NOW_MS + 3 * WINDOW_MS})


@cache
def _plan(first, second):
    return plan_of(_SETTINGS + "".join(f"policies.p{n} = {{{_POLICIES[n]}}}\n" for n in {first, second}))


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def check_output(output):
    """All that a stage gives can be written to Kafka, and the public records are JSON."""
    for letter in output.dead_letters:
        assert UNEXPECTED not in letter.message, letter.message
    for topic, keyed in public_records(output):
        for key, value in keyed:
            assert len(key) + len(value) < KAFKA_BYTES, f"A record for {topic} is too large."
            json.loads(value, parse_constant=_refuse)
    if output.rewarded:
        assert all(np.all((rewards >= 0) & (rewards <= 1)) for rewards in output.rewarded.rewards.values())
        for batch in output.rewarded.public(), ShardOutcomes(output.rewarded.outcomes, 0, JoinCounters()):
            assert max(map(len, pack_in_parts(batch))) < KAFKA_BYTES
    if output.examples is not None:
        assert max(map(len, pack_in_parts(output.examples))) < KAFKA_BYTES


def pipeline(draw):
    """No record stops a stage, and each is used or counted."""
    yield from _through_stages(draw, with_pages=False)


def page_pipeline(draw):
    """The same holds among pages, each of whose cards is used or counted."""
    yield from _through_stages(draw, with_pages=True)


def _through_stages(draw, with_pages):
    records = [Record(offset, NOW_MS, value, form) for offset, (form, value) in enumerate(_records(draw, with_pages))]
    yield from (f"the pipeline's record {record.offset}" for record in records)
    source, probe, offsets = Source(0, "t", "t", 0), Probe(NOW_MS, (1,), 0), []
    of_unseen = []
    for events in IntakeStage(JoinSettings(), None, _WANTED).pack(source, 0, len(records), records, probe):
        packed = pack(events)
        assert len(packed) < KAFKA_BYTES
        events = unpack(packed, Events, "A pack")
        is_unseen = np.zeros(len(events.ends), bool) if events.ends.is_unseen is None else events.ends.is_unseen
        of_unseen += events.end_arrivals.offset[is_unseen].tolist()
        offsets += [*events.impression_arrivals.offset, *events.end_arrivals.offset[~is_unseen], *events.filtered]
        offsets += [letter.offset for letter in events.dead_letters]
    markers = {record.offset for record in records if record.form is Form.MARKER}
    accounted = [*offsets, *markers.difference(offsets)]
    # A page has a row for each card, and a stream end may list unseen cards too.
    assert sorted({*accounted, *of_unseen} if with_pages else accounted) == list(range(len(records)))

    stages, size = Pipeline(_plan(*draw.sample(range(len(_POLICIES)), 2))), draw.choice([20, 1000])
    for start in range(0, len(records), size):
        batch = records[start : start + size]
        for output in stages.feed(start, start + len(batch), batch):
            check_output(output)
    for output in stages.report():
        check_output(output)
    for learner in stages.learners.values():
        pack(learner.save())
    summary = json.loads(msgspec.json.encode(stages.summary()))
    counts = (summary[name] for name in ("impressions", "stream_ends", "duplicates", "filtered", "dead_letters"))
    assert 0 <= sum(counts) - len(offsets) <= len(of_unseen), "An unseen card is counted only if no page has it."
