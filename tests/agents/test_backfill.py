"""History as a namespace's first state: the real agents, on a broker in memory. The logs are simulated."""

import json
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

from harness.events import write_log
from harness.first_day import first_day
from harness.running import models_of, plan_of, run
from longplay.agents.embedded.backfill import install, learn_history
from longplay.files import open_log
from longplay.schemas.errors import LongplayError
from longplay.schemas.packing import encode
from longplay.serving.live_policy import LivePolicy
from longplay.streams.namespace.topics import TopicMetadata
from tests.support.memory import MemoryTransport, complete
from tests.support.planted import START_MS, PlantedWorld
from tests.support.simulation import Simulation
from tests.support.stored import feed

HOUR_MS = 3_600_000
SETTINGS = """
join = {window = "1h", clock = "replay"}
learn = {snapshot_every = "1h"}
goal = {metric = "engaged", guardrails = {long = 0.2}}
groupings.taste = {users = 2, items = 2, every = "9h", starts = 1}
rewards.long = {kind = "threshold"}
rewards.engaged = {kind = "mean", grouping = "taste"}
policies.plain = {reward = "engaged", params = {bits = 8}}
policies.stock = {reward = "long", model = "river.linear_model.PARegressor", group = "other"}
policies.tuned = {blend = "auto", params = {bits = 8}}
"""
EVENTS = sorted(PlantedWorld(1200, users=12, items=8, candidates=3, days=4).events(), key=lambda event: event["time"])
CUT_MS, END_MS = START_MS + 48 * HOUR_MS, START_MS + 100 * HOUR_MS
SHOWN_MS = {event["id"]: event["time"] for event in EVENTS if "item" in event}
HISTORY = [event for event in EVENTS if SHOWN_MS[event.get("impression", event["id"])] < CUT_MS]
LIVE = [event for event in EVENTS if SHOWN_MS[event.get("impression", event["id"])] >= CUT_MS]
LIVE_COUNT = sum(time_ms >= CUT_MS for time_ms in SHOWN_MS.values())


def learned(tmp_path, events=HISTORY, now_ms=END_MS, settings=SETTINGS):
    with open_log([write_log(tmp_path / "history.jsonl", events)], plan_of(settings), now_ms) as log:
        return learn_history(log, plan_of(settings), b"key")


def installing(simulation, history):
    outcomes = map(simulation.topics.outcomes, range(simulation.shards))
    metadata = TopicMetadata(simulation.shards, defaultdict(str, {topic: topic for topic in outcomes}), {})
    return install(MemoryTransport(simulation.broker), simulation.plan, metadata, history.state)


def started(history, settings=SETTINGS):
    simulation = Simulation(plan_of(settings), 0)
    complete(installing(simulation, history))
    return simulation


def weights(simulation):
    states = [simulation.owners[agent].agent.processor.save() for agent in simulation.plan.learners]
    return models_of(states), encode(states[0].learn.models)


@pytest.mark.long
@pytest.mark.parametrize("shards", [1, 3])
def test_live_rewards_are_those_of_one_unbroken_run_and_counts_start_with_live_traffic(tmp_path, shards):
    simulation = started(learned(tmp_path), f"topics.shards = {shards}\n{SETTINGS}")
    simulation.produce(LIVE)
    whole, summary = run(EVENTS, SETTINGS), simulation.summary()
    expected = {key: value for key, value in whole.records["rewards"] if SHOWN_MS[key.decode()] >= CUT_MS}
    assert dict(simulation.records("rewards")) == expected
    assert summary["impressions"] == summary["policies"]["plain"]["engaged"]["n"] == LIVE_COUNT
    model = simulation.owners["learn"].agent.processor.save().learn.models[0]
    assert encode(model) in whole.models["plain"], "its weights have learned from every impression once"


@pytest.mark.slow
def test_live_events_from_before_the_historys_end_teach_nothing_twice(tmp_path):
    alone, overlapping = started(learned(tmp_path)), started(learned(tmp_path))
    feed(alone, LIVE, END_MS)
    feed(overlapping, EVENTS, END_MS)
    assert weights(overlapping) == weights(alone)
    assert overlapping.records("rewards") == alone.records("rewards")
    assert overlapping.summary()["duplicates"] == len(SHOWN_MS) - LIVE_COUNT


@pytest.mark.slow
def test_a_server_has_the_trained_policy_at_once_and_shadow_evaluates_the_same(tmp_path):
    simulation = started(history := learned(tmp_path))
    assert history.state.learners["learn"].evaluate.tuners["tuned"].sums.array.any()
    serving = LivePolicy(simulation.plan, "models", lambda: b"key")
    records = simulation.broker.records(simulation.topics.models)
    serving.take([SimpleNamespace(offset=0, key=key, value=value) for key, value in records], True, CUT_MS)
    assert (serving.at(CUT_MS).number, list(serving.at(CUT_MS).models)) == (1, ["engaged"])
    assert encode(serving.at(CUT_MS)) == encode(history.state.learners["learn"].learn.policies["plain"].serving)
    assert [snapshot.policy for snapshot, _ in history.state.snapshots] == ["plain", "tuned", "stock"]


@pytest.mark.long
def test_cut_off_between_any_two_writes_it_can_be_run_again(tmp_path):
    history, other, clean = learned(tmp_path), learned(tmp_path, EVENTS), started(learned(tmp_path))
    feed(clean, LIVE[:60], LIVE[60]["time"])
    for pauses in range(1, 1000, 5):
        simulation = Simulation(plan_of(SETTINGS), 0)
        attempt = installing(simulation, other)
        try:
            for _ in range(pauses):
                attempt.send(None)
        except StopIteration:
            break
        attempt.close()
        complete(installing(simulation, history))
        feed(simulation, LIVE[:60], LIVE[60]["time"])
        assert weights(simulation) == weights(clean)
        models = (dict(each.broker.records(each.topics.models)) for each in (simulation, clean))
        assert next(models) == next(models)
    assert pauses > 20


@pytest.mark.slow
def test_the_last_window_is_left_out_only_while_it_is_unfinished(tmp_path):
    so_far = [event for event in EVENTS if event["time"] < CUT_MS]
    summary = learned(tmp_path, so_far, now_ms=CUT_MS).summary
    assert summary.impressions == sum(time_ms < CUT_MS - HOUR_MS for time_ms in SHOWN_MS.values())
    assert summary.open_impressions > 0
    assert learned(tmp_path, so_far, now_ms=CUT_MS + HOUR_MS + 1).summary.open_impressions == 0
    with pytest.raises(LongplayError, match="within the last window of 1h"):
        learned(tmp_path, EVENTS[:1], now_ms=EVENTS[0]["time"])


def with_context(events, context):
    return [event | {"context": context(n, event)} if "item" in event else event for n, event in enumerate(events)]


def as_in_history(n, _):
    return {"user.plan": "ab"[n % 2], "age": n % 50, "session": f"s{n}"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("context", "words"),
    [
        (lambda n, event: as_in_history(n + 5000, event), None),
        (lambda n, _: {"plan": "ab"[n % 2], "age": n, "session": f"t{n}"}, 'lack "user.plan", which'),
        (lambda n, _: {"user.plan": "a", "age": str(n), "session": f"t{n}"}, 'lack "age", which'),
        (lambda n, event: as_in_history(n + 5000, event) | {"device": "tv", "hour": 3}, "about 2 features more"),
    ],
)
def test_live_features_that_differ_from_the_historys_raise_one_alert_that_names_them(tmp_path, context, words):
    simulation = started(learned(tmp_path, with_context(HISTORY, as_in_history)))
    feed(simulation, [event | {"position": 1} for event in with_context(LIVE, context)], END_MS)
    alerts = [json.loads(value) for key, value in dict(simulation.records("alerts")).items() if b"features" in key]
    assert [words in alert["message"] for alert in alerts] == ([True] if words else [])
    assert ("features_differ" in simulation.owners["learn"].agent.processor.summary().standing) == bool(words)


@pytest.mark.slow
def test_a_feature_with_thousands_of_values_is_missed_too(tmp_path):
    cities = random.Random(0)
    history = with_context(HISTORY, lambda *_: {"user.city": f"c{cities.randrange(1500)}"})
    for name, expected in ("user.city", []), ("city", ["features_differ"]):
        simulation = started(learned(tmp_path, history))
        feed(simulation, with_context(LIVE, lambda *_, name=name: {name: f"c{cities.randrange(1500)}"}), END_MS)
        assert simulation.owners["learn"].agent.processor.summary().standing == expected


def test_a_table_is_history_too_and_a_column_of_its_users_is_named_as_live_events_must_name_it(tmp_path):
    rows = [f"u{n % 2},i{n % 3},{START_MS + n * 60_000},{40 * (n % 3)}" for n in range(300)]
    (tmp_path / "plays.csv").write_text("\n".join(["user,item,time,seconds", *rows]))
    (tmp_path / "users.csv").write_text("user,country,taste\nu0,se,1 2\nu1,br,3 4")
    (tmp_path / "items.csv").write_text("item,tags,taste\ni0,a|b,1 0\ni1,b,0 1\ni2,c,1 1")
    columns = 'user = "user", seconds_played = "seconds", lists = ["tags"], vectors = ["taste"]'
    plan = plan_of(f"log = {{{columns}, users = '{tmp_path}/users.csv', items = '{tmp_path}/items.csv'}}\n{SETTINGS}")
    with open_log([tmp_path / "plays.csv"], plan, END_MS) as log:
        history = learn_history(log, plan, b"key")
    assert (history.summary.impressions, history.features.listed) == (300, '"tags", "taste", "user.country"')


def with_a_catalogue(events):
    """Returns the events with bare ids and no context, after a record of each item and user."""
    shown = [event for event in events if "item" in event]
    catalogue = [
        {side: id, "time": 0, "features": {name: f"{name}{n % 3}"}}
        for side, name in (("item", "genre"), ("user", "country"))
        for n, id in enumerate(sorted({event[side] for event in shown}))
    ]
    return catalogue, [as_bare_ids(event) if "item" in event else event for event in events]


def as_bare_ids(event):
    return event | {"context": {}, "candidates": [candidate["id"] for candidate in event["candidates"]]}


@pytest.mark.slow
def test_live_bare_ids_get_the_catalogue_and_the_plays_of_the_history_and_raise_no_alert(tmp_path):
    catalogue, past = with_a_catalogue(HISTORY)
    _, live = with_a_catalogue(LIVE)
    history = learned(tmp_path, [*catalogue, *past])
    assert history.features.listed == '"country", "genre"'
    simulation = started(history)
    simulation.produce(live)
    assert not [key for key, _ in simulation.records("alerts") if b"features" in key or b"unknown" in key]
    model = simulation.owners["learn"].agent.processor.save().learn.models[0]
    assert encode(model) in run([*catalogue, *past, *live], SETTINGS).models["plain"]


@pytest.mark.slow
def test_live_items_that_the_catalogue_lacks_are_missed_as_features(tmp_path):
    catalogue, past = with_a_catalogue(HISTORY)
    simulation = started(learned(tmp_path, [*catalogue, *past]))
    strangers = {"item": "new", "candidates": ["new"], "propensity": 1, "context": {}}
    feed(simulation, [event | strangers if "item" in event else event for event in LIVE], END_MS)
    [alert] = [json.loads(value) for key, value in dict(simulation.records("alerts")).items() if b"features_d" in key]
    assert 'lack "genre"' in alert["message"]


@pytest.mark.long
def test_with_history_the_first_day_earns_more_than_a_cold_start():
    at_random, cold, with_history = first_day(seed=0, daily=2000, history_days=10)
    assert with_history > 1.1 * cold > at_random
