"""The reward stage gives each impression the catalogue and the history of its time."""

import math

import numpy as np
import pytest
from pytest import approx

from harness.running import plan_of
from longplay.features.hashing import hash_candidate, hash_features
from longplay.features.named import read_named
from longplay.features.store import table
from longplay.features.store.known_vectors import vector_table
from longplay.features.store.pairing import paired
from longplay.features.store.store import FeatureStore
from longplay.schemas.catalogue import NumberedChanges
from longplay.schemas.columns import id_hashes
from longplay.schemas.lists import WordLists
from longplay.schemas.packed import Forget, ShardOutcomes
from longplay.schemas.packing import PACK_BYTES, decode, encode, pack_in_parts
from longplay.stages.reward_processor import RewardProcessorState
from tests.support.known_listeners import (
    DAY_MS,
    HOUR_MS,
    MINUTE_MS,
    START_MS,
    Driver,
    Twin,
    as_rows,
    changes_of,
    drawn_events,
    is_change,
    outcomes_of,
    parts_of,
    shown,
)

BASE = """
[join]
window = "1h"
clock = "replay"
[rewards.stream_30s]
kind = "threshold"
"""
SHORT = BASE + '[history]\nplays = 6\nkeep = "1d"\n'
CLUSTERED = '[groupings.taste]\nusers = 2\nitems = 3\nevery = "6h"\n'
LAG_MS = HOUR_MS + 90_000


@pytest.fixture(autouse=True)
def _small_runs(monkeypatch):
    """A few rows then make many runs and ranges."""
    monkeypatch.setattr(table, "_SMALLEST_RUN", 2)
    monkeypatch.setattr(table, "_RECENT_FOR_EACH_RANGE", 8)
    monkeypatch.setattr(table, "_LARGEST_RANGE", 40)


def impressions_of(events):
    return [event for event in events if not is_change(event)]


def item(id, time_ms=0, **features):
    return {"item": id, "time": time_ms, "features": features}


def hashed_inline(events):
    return [parts_of(words) for words in outcomes_of(events).impressions.candidate_sets.features.as_bytes()]


def test_history_of_two_plays_is_as_worked_by_hand():
    later_ms = START_MS + LAG_MS + 2 * DAY_MS
    events = [
        item("a", genre="jazz"),
        item("b", genre="rock"),
        item("c", genre="jazz"),
        shown(0, START_MS, "u", "a", ["a"], listen_s=600),
        shown(1, START_MS + 2 * DAY_MS, "u", "b", ["b"], listen_s=300),
        shown(2, later_ms - 1, "u", "c", ["c"]),
        shown(3, later_ms, "u", "c", ["b", "c"]),
        shown(4, later_ms, "another", "c", ["c"]),
    ]
    *_, (_, [just_before]), (_, [of_b, of_c]), (_, [of_another]) = Driver(plan_of(BASE)).run(events).features()
    assert just_before["history.genre.share"] == 1
    # The older play has had one half-life, so of late it has as many seconds as the other, and is half a play.
    assert of_c == approx(
        {
            "history.all.time": math.log(16),
            "history.all.share": 1,
            "history.all.recent_time": math.log(11),
            "history.all.recent_share": 1,
            "history.all.plays": math.log(3),
            "history.genre.time": math.log(11),
            "history.genre.share": 1 / 2,
            "history.genre.recent_time": math.log(6),
            "history.genre.recent_share": 1 / 3,
            "history.genre.plays": math.log(2),
        }
    )
    assert (of_b["history.item.time"], of_b["history.item.share"]) == approx((math.log(6), 1 / 2))
    assert of_another == {}


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "step_ms"), [(0, None), (1, 50 * MINUTE_MS), (2, 7 * HOUR_MS)])
def test_features_equal_those_of_a_plain_twin(seed, step_ms):
    plan = plan_of(SHORT)
    events = drawn_events(seed)
    twin = Twin(events, plan, by=["genre", "tags"])
    driver = Driver(plan).run(events, step_ms)
    words, history = zip(*driver.features(), strict=True)
    assert list(words) == hashed_inline([twin.inline(event) for event in impressions_of(events)])
    for event, found in zip(impressions_of(events), history, strict=True):
        assert found == [approx(each, rel=1e-4, abs=1e-6) for each in twin.affinities(event)]
    assert len(driver.processor.feature_store.items.ranges) > 1


@pytest.mark.slow
@pytest.mark.parametrize("limits", ["", "max_users = 7\n[catalogue]\nmax_items = 15\nmax_users = 5\n"])
def test_a_server_finds_what_the_examples_get_a_window_later(limits):
    """The server's copy is as old as it may be, and the writer is stopped and resumed at every step."""
    plan = plan_of(SHORT + limits + CLUSTERED)
    events = drawn_events(3, count=700)
    impressions = impressions_of(events)
    driver = Driver(plan)
    served = []
    for event in impressions:
        if driver.processor.features_until_ms <= event["time"]:
            driver.run_until(events, event["time"] - 90_000 + 1)
            assert driver.processor.features_until_ms == event["time"] + 1
            copy = decode(encode(driver.processor.feature_store), FeatureStore)
            driver.processor = Driver(plan, decode(encode(driver.processor.save()), RewardProcessorState)).processor
        own = outcomes_of([event]).impressions
        found = copy.look_up(own.candidate_sets.features, own.user_hash, own.time_ms)
        served += [(*as_rows(found.features, found.history), found.history.user_cluster[0])]
    whole = Driver(plan).run(events)
    clusters = np.concatenate([examples.candidate_sets.history.user_cluster for examples in whole.examples])
    assert served == list(zip(whole.features(), clusters, strict=True))
    assert set(clusters) == {-1, 0, 1}
    assert any("history.cluster.share" in each for _, history in whole.features() for each in history)
    assert driver.run(events).alerts == whole.alerts
    assert sum(alert.kind == "store_full" for alert in whole.alerts) == (3 if limits else 0)


def test_changing_the_future_changes_no_feature():
    plan = plan_of(SHORT + CLUSTERED)
    events = drawn_events(4, count=800)
    cut_ms = events[len(events) // 2]["time"]
    past = [event for event in events if event["time"] < cut_ms - LAG_MS]
    # What closes within the lag before the cut is not yet known then, so it is part of the future.
    unclosed = [event for event in events if cut_ms - LAG_MS <= event["time"] < cut_ms]
    unclosed = [event if is_change(event) else event | {"listen_s": 1000 - event["listen_s"]} for event in unclosed]
    future = [event for event in drawn_events(5, count=800) if event["time"] >= cut_ms]
    before = len(impressions_of(past + unclosed))
    real = Driver(plan).run(events).features()
    other = Driver(plan).run(past + unclosed + future).features()
    assert real[:before] == other[:before]
    assert real[before:] != other[before:]


def test_past_the_limit_the_least_recent_users_go_and_do_not_get_their_plays_back():
    events = [shown(n, START_MS + n * HOUR_MS, user, "a", ["a"], listen_s=60) for n, user in enumerate("xyxz")]
    events += [shown(10 + n, START_MS + 9 * HOUR_MS, user, "a", ["a"]) for n, user in enumerate("xyz")]
    events += [shown(20, START_MS + 10 * HOUR_MS, "y", "a", ["a"], listen_s=180)]
    events += [shown(21, START_MS + 15 * HOUR_MS, "y", "a", ["a"])]
    driver = Driver(plan_of(BASE + "[history]\nmax_users = 2")).run(events)
    minutes = [round(math.expm1(history[0].get("history.item.time", 0))) for _, history in driver.features()]
    assert minutes[4:] == [2, 0, 1, 0, 3]
    [alert] = driver.alerts
    assert "[history] max_users is 2" in alert.message
    assert driver.processor.standing().active == ["store_full"]
    driver.run_until(events, START_MS + 3 * DAY_MS)
    assert driver.processor.standing().active == []


def test_what_has_expired_or_been_replaced_leaves_the_state_within_a_day():
    events = drawn_events(6, count=300)
    events += [item("i1", events[-1]["time"], note="first"), item("i1", events[-1]["time"], note="second")]
    driver = Driver(plan_of(SHORT + CLUSTERED)).run(events)
    store = driver.processor.feature_store
    assert not store.plays.is_empty
    driver.run_until(events, events[-1]["time"] + 2 * DAY_MS + 3 * HOUR_MS)
    assert all(each.is_empty for each in (store.plays, store.user_clusters, store.item_clusters))
    assert b"second" in encode(store)
    assert b"first" not in encode(store)


def test_changes_that_the_join_sends_again_are_skipped():
    events = [item("a", START_MS, genre="old"), item("a", START_MS, genre="new")]
    events.append(shown(0, START_MS + HOUR_MS, "u", "a", ["a"]))
    driver = Driver(plan_of(BASE)).run_until(events, START_MS + 1)
    driver.step(ShardOutcomes.changing(NumberedChanges(0, changes_of(events[:1]))))
    [(words, _)] = driver.run(events).features()
    assert [words] == hashed_inline([events[-1] | {"candidates": [{"id": "a", "features": {"genre": "new"}}]}])


def test_a_forgotten_user_leaves_nothing_in_the_state():
    events = drawn_events(7, count=400)
    half_ms = events[300]["time"]
    [user] = id_hashes(["u3"])[:, 0]
    events.append({"user": "u3", "time": events[-1]["time"], "features": {"nickname": "quokka"}})
    driver = Driver(plan_of(BASE + CLUSTERED)).run_until(events, half_ms)
    assert user.tobytes() in encode(driver.processor.feature_store)
    driver.step(ShardOutcomes.asking(Forget(np.array([user]), events[-1]["time"])))
    stored = encode(driver.run(events).processor.save().reward.features)
    assert user.tobytes() not in stored
    assert b"quokka" not in stored
    assert id_hashes(["u4"])[0, 0].tobytes() in stored


@pytest.mark.parametrize("inline", ["neither", "user", "item"])
def test_vectors_get_their_dot_product_whichever_side_the_catalogue_has(inline):
    user = {"taste": [0.5, -2.0], "other": [1.0]}
    own = {"taste": [4.0, 0.25], "genre": "jazz"}
    whole = shown(0, START_MS, "u", "a", [{"id": "a", "features": own}, "b"], context=user)
    events = [item("b")]
    events += [] if inline == "user" else [{"user": "u", "time": 0, "features": user}]
    events += [] if inline == "item" else [item("a", **own)]
    sent = (
        whole | ({} if inline == "user" else {"context": {}}) | ({} if inline == "item" else {"candidates": ["a", "b"]})
    )
    [(words, _)] = Driver(plan_of(BASE)).run([*events, sent]).features()
    assert [words] == hashed_inline([whole])


def test_segments_groupings_and_named_features_read_the_catalogue():
    settings = """
    [shadow]
    segments = ["country"]
    [groupings.genres]
    method = "feature"
    item_feature = "genre"
    every = "6h"
    [policies.named]
    reward = "stream_30s"
    model = "river.linear_model.LogisticRegression"
    features = "named"
    """
    plan = plan_of(BASE + settings)
    events = drawn_events(8, count=300)
    twin = Twin(events, plan, by=[])
    by_ids = Driver(plan).run(events).examples
    inline = Driver(plan).run([twin.inline(event) for event in impressions_of(events)]).examples

    def columns(batches):
        named = [read_named(cell) for each in batches for cell in each.named]
        segments = [label for each in batches for label in each.segments["country"]]
        cells = np.concatenate([each.cells["genres"] for each in batches]).tolist()
        return [(each.shared(), list(map(each.own, each.candidates))) for each in named], segments, cells

    assert columns(by_ids) == columns(inline)
    assert set(columns(by_ids)[1]) == {"A", "B", "C", "(none)"}


def test_an_impression_that_the_catalogue_makes_too_large_trains_by_its_shown_item():
    ids = [f"i{n}" for n in range(200)]
    draw = np.random.default_rng(0)
    events = [item(id, taste=draw.random(1000).tolist()) for id in ids]
    events += [shown(0, START_MS, "u", "i7", ids), shown(1, START_MS, "u", "i7", ids[:39])]
    driver = Driver(plan_of(BASE)).run(events)
    [examples] = driver.examples
    assert examples.evaluable.tolist() == [False, True]
    (too_large, _), (fitting, _) = driver.features()
    assert too_large == [[], fitting[1 + 7]]
    assert [alert.kind for alert in driver.alerts] == ["too_many_features"]
    assert all(len(record) < PACK_BYTES for record in pack_in_parts(examples))


@pytest.mark.parametrize(
    ("shares", "alerts"), [([0.1] * 6, 0), ([0.1, 0.1, 0.1, 0.3, 0.3, 0.3], 1), ([0.9] * 3, 1), ([0, 0.2, 0, 0.2], 2)]
)
def test_a_rising_share_of_unknown_ids_raises_an_alert(shares, alerts):
    events = [item(f"i{n}", genre="jazz") for n in range(10)]
    for n in range(1000 * len(shares)):
        unknown = round(10 * shares[n // 1000])
        ids = [f"new{place}" if place < unknown else f"i{place}" for place in range(10)]
        events.append(shown(n, START_MS + 1000 * n, "u", ids[0], ids))
    driver = Driver(plan_of(BASE)).run(events, step_ms=25 * MINUTE_MS)
    assert [alert.kind for alert in driver.alerts] == ["unknown_items"] * alerts
    assert driver.processor.standing().active == ["unknown_items"] * bool(alerts)


@pytest.mark.parametrize(("by", "kinds"), [("genre", []), ("gnere", ["missing_category"])])
def test_a_category_that_no_item_has_raises_an_alert(by, kinds):
    events = [item("a", genre="jazz"), *(shown(n, START_MS + n, "u", "a", ["a"]) for n in range(1000))]
    assert [alert.kind for alert in Driver(plan_of(BASE + f'[history]\nby = ["{by}"]')).run(events).alerts] == kinds


def test_with_no_catalogue_ids_are_not_unknown_and_with_no_plays_nothing_is_kept():
    events = [shown(n, START_MS + 10_000 * n, "u", "a", ["a", "b"], listen_s=60) for n in range(1000)]
    driver = Driver(plan_of(BASE + "[history]\nplays = 0")).run(events)
    assert not driver.alerts
    assert all(examples.candidate_sets.history is None for examples in driver.examples)
    assert driver.processor.feature_store.plays.is_empty


@pytest.mark.parametrize("own", [[5.0, 6.0], [5.0, 6.0, 7.0, 8.0], "calm", 3])
def test_an_events_feature_replaces_the_whole_of_the_catalogues_vector(own):
    others = {"genre": "jazz", "a": [1.0, 2.0], "z": [3.0]}
    sent = shown(0, START_MS, "u", "a", [{"id": "a", "features": {"taste": own}}])
    whole = shown(0, START_MS, "u", "a", [{"id": "a", "features": others | {"taste": own}}])
    [(words, _)] = Driver(plan_of(BASE)).run([item("a", taste=[1.0, 2.0, 3.0], **others), sent]).features()
    assert [words] == hashed_inline([whole])


@pytest.mark.parametrize(("names", "alerts"), [(256, []), (257, ["store_full"])])
def test_one_name_of_a_vector_too_many_raises_an_alert(names, alerts):
    events = [item(f"i{n}", **{f"v{n}": [1.0, 2.0]}) for n in range(names)]
    context = {"v255": [3.0, 4.0]}
    events += [shown(n, START_MS + n * HOUR_MS, "u", "i255", ["i255"], context=context) for n in range(3)]
    whole = shown(0, START_MS, "u", "i255", [{"id": "i255", "features": {"v255": [1.0, 2.0]}}], context=context)
    driver = Driver(plan_of(BASE)).run(events, HOUR_MS)
    assert [driver.features()[0][0]] == hashed_inline([whole])
    assert [alert.kind for alert in driver.alerts] == alerts


def test_a_candidate_gets_one_product_even_if_its_other_features_have_the_vectors_key():
    vector = hash_features({"taste": [2.0]})
    features = WordLists.of([vector + hash_candidate("a", {}) + 3 * vector])
    found = paired(features, 1, vector_table(("taste",)))
    assert found.words.view(np.float32)[3::2].tolist() == [4, 2, 2, 2]


def test_history_after_its_settings_are_raised_does_not_depend_on_the_batches():
    events = drawn_events(1, count=600, users=30)
    changed_ms = events[-100]["time"]
    found = []
    for watermarks in [], range(START_MS, changed_ms, 2 * HOUR_MS):
        driver = Driver(plan_of(SHORT))
        for watermark_ms in [*watermarks, changed_ms]:
            driver.run_until(events, watermark_ms)
        driver.processor = Driver(plan_of(BASE + "[history]\nplays = 30"), driver.processor.save()).processor
        found.append(driver.run(events).features())
    assert found[0] == found[1]


def test_a_shorter_delay_changes_no_feature_that_servers_were_told_is_complete():
    events = drawn_events(3, count=400)
    changed_ms = impressions_of(events)[250]["time"]
    driver = Driver(plan_of(SHORT + '[learn]\ndelay = "3h"')).run_until(events, changed_ms)
    copy = decode(encode(driver.processor.feature_store), FeatureStore)
    served = [event for event in impressions_of(events) if event["time"] < driver.processor.features_until_ms]
    own = outcomes_of(served).impressions
    found = copy.look_up(own.candidate_sets.features_by_impression(), own.user_hash, own.time_ms)
    driver.processor = Driver(plan_of(SHORT), driver.processor.save()).processor
    learned = driver.run(events).features()
    assert len(served) > 300
    assert as_rows(found.features, found.history)[250:] == learned[250 : len(served)]
