"""The world `home`, its log, and what policies earn in it."""

import json
from collections import Counter

import numpy as np
import pytest
from msgspec import structs
from pytest import approx

from harness.running import json_lines, longplay, plan_of, run_files
from longplay.simulation.home.traffic import HomeTraffic
from longplay.simulation.home.trial import ORACLE, POPULARITY, RANDOM, RANKER
from longplay.simulation.home.world import FIRST_PLAYLISTS, PLAYLISTS, Home, HomeVisits, best_first

DAY_MS = 86_400_000


@pytest.fixture(scope="module")
def shelves():
    """Each column of a log of 10,000 shelves, whole."""
    batches = list(HomeTraffic(100).run(80_000, 14 * DAY_MS))
    names = "scores", "places", "listen_s", "shown"
    columns = {name: np.concatenate([getattr(each, name) for each in batches]) for name in names}
    return columns | {"visits": HomeVisits.concat([each.visits for each in batches])}


def test_the_ranker_shows_its_best_8_of_30_and_the_order_of_the_candidates_tells_nothing(shelves):
    visits = shelves["visits"]
    assert {len(set(row)) for row in visits.candidates.tolist()} == {30}
    shown_scores = np.take_along_axis(shelves["scores"], shelves["places"], 1)
    assert (shown_scores == -np.sort(-shelves["scores"])[:, :8]).all()
    assert visits.stream.mean(0) == approx(visits.stream.mean(), rel=0.06)


def test_the_truth_is_what_it_draws_and_later_slots_are_looked_at_less(shelves):
    streamed = shelves["listen_s"] >= 30
    assert streamed.sum(1).mean() == approx(shelves["visits"].expected_streams(shelves["places"]).mean(), rel=0.02)
    if_looked_at = np.take_along_axis(shelves["visits"].stream, shelves["places"], 1)
    assert streamed.sum(0) / if_looked_at.sum(0) == approx([1, 0.62, 0.46, 0.38, 0.32, 0.29, 0.26, 0.23], abs=0.04)


def test_a_few_playlists_get_most_streams_and_new_ones_come_out_over_time(shelves):
    streams = np.sort(np.bincount(shelves["shown"][shelves["listen_s"] >= 30], minlength=PLAYLISTS))
    assert streams[-PLAYLISTS // 10 :].sum() > 0.8 * streams.sum()
    candidates = shelves["visits"].candidates
    assert len(np.unique(candidates)) > 0.95 * PLAYLISTS
    assert candidates[:100].max() < FIRST_PLAYLISTS + 5 < PLAYLISTS - 10 < candidates[-100:].max()


def test_users_differ_in_taste_even_within_a_genre():
    world = Home(100)
    pop = world.fit[:, world.genre == 0]
    assert len(set(pop.argmax(1).tolist())) > 20


def test_a_stream_brings_its_playlist_back_and_raises_its_odds():
    world, time_ms = Home(100), np.zeros(1, np.int64)
    before = world.visits(np.random.default_rng(0), time_ms, age=0)
    sure = structs.replace(before, tap=np.ones((1, 30)), stays=np.ones((1, 30)))
    shelf = best_first(before.stream)
    assert world.listen(np.random.default_rng(1), sure, shelf)[0, 0] >= 30
    playlist = before.candidates[0, shelf[0, 0]]
    later = world.visits(np.random.default_rng(0), time_ms, age=1)
    assert later.users == before.users
    [tap] = later.tap[later.candidates == playlist]
    assert tap > 1.1 * before.tap[0, shelf[0, 0]]


def test_its_log_has_only_ids_and_the_catalogue_comes_before_what_it_describes(tmp_path):
    for name in "ab":
        longplay("simulate", "--world", "home", "--impressions", 2001, "--days", 3, "--out", tmp_path / name)
    events = json_lines(tmp_path / "a")
    assert events == json_lines(tmp_path / "b")
    known_from = {event.get("item") or event["user"]: event["time"] for event in events if "features" in event}
    shown = [event for event in events if "candidates" in event]
    assert set(Counter(event["decision"] for event in shown).values()) == {8}
    for event in shown:
        assert not {"context", "propensity"} & set(event)
        assert {key for candidate in event["candidates"] for key in candidate} == {"id", "scores"}
        assert max(known_from[id] for id in [event["user"], *(c["id"] for c in event["candidates"])]) <= event["time"]
    summary = run_files([tmp_path / "a"], plan_of()).summary
    ends = sum("ms_played" in event for event in events)
    assert (summary["impressions"], summary["streams"], summary["dead_letters"]) == (2008, ends, 0)


@pytest.mark.parametrize("words", [("demo", "--ramp", "default"), ("simulate", "--policy", "engaged", "--out", "log")])
def test_what_needs_a_served_policy_is_refused(words):
    result = longplay(*words, "--world", "home")
    assert result.exit_code == 2
    assert "ranker" in result.stderr


def test_a_policy_that_ranks_by_the_logged_score_earns_just_what_the_ranker_does(tmp_path):
    """The two take different paths: one through the whole pipeline, and one straight from the world."""
    (tmp_path / "same.toml").write_text('rewards.r.kind = "threshold"\npolicies.same.scores = "production"')
    flags = "--world", "home", "--impressions", 4000, "--days", 2, "--config", tmp_path / "same.toml", "--json"
    streams = json.loads(longplay("demo", *flags).stdout)["true_streams"]
    assert streams["same"] == approx(streams[RANKER], rel=1e-12)
    assert streams[RANDOM] < streams[POPULARITY] < streams[RANKER] < streams[ORACLE]


@pytest.mark.slow
def test_in_the_demo_the_default_policy_on_ids_clearly_beats_popularity(tmp_path):
    flags = "--world", "home", "--impressions", 80_000, "--days", 6, "--seed", 100, "--out", tmp_path
    shown = longplay("demo", *flags)
    assert "simulated truth" in shown.stdout
    assert "Simulated data" in (tmp_path / "report.html").read_text(encoding="utf-8")
    rows = [line.rsplit(maxsplit=2) for line in shown.stdout.splitlines() if line.endswith("%")]
    shares = {name: float(share.removesuffix("%")) for name, _, share in rows}
    assert shares["default"] > shares[POPULARITY] + 5
    assert shares["default"] > shares["no_history"] + 5
    assert shares["on_ranker"] > shares["default"]
