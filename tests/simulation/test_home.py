"""The world `home`, its log, and what policies earn in it."""

import json
from collections import Counter

import msgspec
import numpy as np
import pytest
from msgspec import structs
from pytest import approx

from harness.running import json_lines, longplay, plan_of, run_files
from longplay.bandit.exploration import EpsilonGreedy
from longplay.schemas.times import LAST_MS
from longplay.serving.pages import decide_page
from longplay.simulation.followed_pipeline import FollowedPipeline
from longplay.simulation.home.traffic import HomeTraffic, ShownPages
from longplay.simulation.home.trial import ORACLE, POPULARITY, RANDOM, RANKER, Earnings, Trial
from longplay.simulation.home.world import FIRST_PLAYLISTS, PLAYLISTS, Home, on_page
from longplay.simulation.traffic import Playing
from longplay.validation.page_requests import validate_page_request
from tests.support.home_pages import all_pages, by_score

DAY_MS = 86_400_000
EXPOSURE = 'rewards.small = {kind = "shown", feature = "artist_size", value = "small"}\n'


@pytest.fixture(scope="module")
def pages():
    """A log of 8,000 pages, whole."""
    return ShownPages.concat(list(HomeTraffic(100).run(192_000, 14 * DAY_MS)))


@pytest.mark.slow
def test_each_shelf_has_30_candidates_whose_order_tells_nothing(pages):
    visits = pages.offers.visits
    assert {len(set(shelf)) for page in visits.candidates.tolist() for shelf in page} == {30}
    assert visits.stream.mean((0, 1)) == approx(visits.stream.mean(), rel=0.06)


@pytest.mark.slow
def test_the_rankers_page_is_the_one_that_trying_every_card_gives_and_each_rule_matters():
    traffic = HomeTraffic(100)
    [pages, *_] = traffic.run(24 * 200, 1000)
    kept = Counter()
    for record in map(json.loads, traffic.records(pages)):
        shelves = record["shelves"]
        for candidate in (each for shelf in shelves for each in shelf["candidates"]):
            candidate["features"] = {"artist": traffic.world.artist[int(candidate["id"][1:])]}
        shown = tuple(tuple(shelf["items"]) for shelf in shelves)
        greedy = by_score(EpsilonGreedy(0), "production")
        assert all_pages(shelves, greedy) == {shown: 1}
        kept["pin"] += "pin" in shelves[0]
        kept["max_per"] += shown not in all_pages([shelf | {"max_per": {}} for shelf in shelves], greedy)
        kept["once"] += shown[1:] not in all_pages(shelves[1:], greedy)
    assert kept["pin"] == approx(40, abs=15)
    assert min(kept["max_per"], kept["once"]) > 20


def test_the_truth_is_what_it_draws_and_later_slots_and_shelves_are_looked_at_less(pages):
    visits = pages.offers.visits
    streamed = pages.listening.listen_s >= 30
    is_seen = pages.listening.is_seen
    assert streamed.sum((1, 2)).mean() == approx(visits.expected_streams(pages.places).mean(), rel=0.02)
    assert on_page(visits.is_small, pages.places)[is_seen].mean() == approx(
        visits.expected_exposure(pages.places).mean(), rel=0.02
    )
    assert is_seen.mean(0) == approx([1, 0.7, 0.49], abs=0.02)
    assert not pages.listening.listen_s[~is_seen].any()
    looked_at = streamed[is_seen].sum(0) / on_page(visits.stream, pages.places)[is_seen].sum(0)
    assert looked_at == approx([1, 0.62, 0.46, 0.38, 0.32, 0.29, 0.26, 0.23], abs=0.04)


def test_a_few_playlists_get_most_streams_and_new_ones_come_out_over_time(pages):
    streams = np.sort(np.bincount(pages.playlists[pages.listening.listen_s >= 30], minlength=PLAYLISTS))
    assert streams[-PLAYLISTS // 10 :].sum() > 0.8 * streams.sum()
    candidates = pages.offers.visits.candidates
    assert len(np.unique(candidates)) > 0.95 * PLAYLISTS
    assert candidates[:100].max() < FIRST_PLAYLISTS + 5 < PLAYLISTS - 10 < candidates[-100:].max()


def test_users_differ_in_taste_even_within_a_genre():
    world = Home(100)
    pop = world.fit[:, world.genre == 0]
    assert len(set(pop.argmax(1).tolist())) > 20


def test_a_stream_brings_its_playlist_back_and_raises_its_odds():
    world, time_ms = Home(100), np.zeros(1, np.int64)
    before = world.visits(np.random.default_rng(0), time_ms, age=0)
    places = before.best_pages(before.stream)
    tap = np.zeros((1, 3, 30))
    tap[0, 0, places[0, 0, 0]] = 1
    sure = structs.replace(before, tap=tap, stays=np.ones((1, 3, 30)))
    assert world.listen(np.random.default_rng(1), sure, places).listen_s[0, 0, 0] >= 30
    playlist = on_page(before.candidates, places)[0, 0, 0]
    later = world.visits(np.random.default_rng(0), time_ms, age=1)
    assert later.users == before.users
    [tap] = later.tap[0, 0, later.candidates[0, 0] == playlist]
    assert tap > 1.1 * on_page(before.tap, places)[0, 0, 0]


@pytest.mark.slow
def test_its_log_has_pages_of_ids_and_the_catalogue_comes_before_what_it_describes(tmp_path):
    for name in "ab":
        longplay("simulate", "--world", "home", "--impressions", 2001, "--days", 3, "--out", tmp_path / name)
    events = json_lines(tmp_path / "a")
    assert events == json_lines(tmp_path / "b")
    known_from = {event.get("item") or event["user"]: event["time"] for event in events if "features" in event}
    pages = [event for event in events if "shelves" in event]
    assert len(pages) == 84
    for page in pages:
        assert set(page) == {"id", "time", "user", "shelves"}
        assert [shelf["name"] for shelf in page["shelves"]] == ["for-you", "trending", "discover"]
        assert not any("propensities" in shelf for shelf in page["shelves"])
        candidates = [each for shelf in page["shelves"] for each in shelf["candidates"]]
        assert {key for candidate in candidates for key in candidate} == {"id", "scores"}
        assert max(known_from[id] for id in [page["user"], *(each["id"] for each in candidates)]) <= page["time"]
    found = run_files([tmp_path / "a"], plan_of(EXPOSURE))
    summary = found.summary
    ends = sum("ms_played" in event for event in events)
    assert (summary["impressions"], summary["streams"], summary["dead_letters"]) == (84 * 24, ends, 0)
    rewards = found.values("rewards")
    unseen = {id for event in events for id in event.get("unseen", [])}
    assert set() < unseen == {each["impression"] for each in rewards if not each.get("seen", True)}
    sizes = {event["item"]: event["features"]["artist_size"] for event in events if "item" in event}
    exposed = {each["impression"] for each in rewards if sizes[each["item"]] == "small"} - unseen
    assert set() < exposed == {each["impression"] for each in rewards if each["rewards"]["small"]}


def test_the_demo_refuses_a_ramp_since_the_ranker_serves_every_visit():
    result = longplay("demo", "--ramp", "default", "--world", "home")
    assert result.exit_code == 2
    assert "ranker" in result.stderr


@pytest.mark.slow
def test_a_policy_that_ranks_by_the_logged_score_earns_just_what_the_ranker_does(tmp_path):
    """The two take different paths: one through the pipeline's catalogue and a server's rules, and one in the world."""
    (tmp_path / "same.toml").write_text('rewards.r.kind = "threshold"\npolicies.same.scores = "production"')
    flags = "--world", "home", "--impressions", 4000, "--days", 2, "--config", tmp_path / "same.toml", "--json"
    streams = json.loads(longplay("demo", *flags).stdout)["true_streams"]
    assert streams["same"] == approx(streams[RANKER], rel=1e-12)
    assert streams[RANDOM] < streams[POPULARITY] < streams[RANKER] < streams[ORACLE]


@pytest.mark.slow
def test_a_trial_feeds_the_same_log_under_a_short_window():
    def events(period_ms):
        return [event for _, events in HomeTraffic(100).log(2400, DAY_MS // 8, period_ms) for event in events]

    assert events(60_000) == events(DAY_MS)


@pytest.mark.slow
def test_a_policy_that_explores_in_every_slot_earns_what_a_random_page_does():
    plan = plan_of('rewards.r.kind = "threshold"\npolicies.p = {scores = "production", floor = 1}')
    earnings = Earnings()
    for step in Trial(plan, HomeTraffic(100), also_exploring=True).run(24_000, DAY_MS // 4):
        for ranking in step.rankings:
            earnings.add(ranking)
    streams = earnings.streams_a_page()
    assert streams["p"] == approx(streams[RANKER], rel=1e-12)
    assert streams["p, exploring"] == approx(streams[RANDOM], rel=0.05)


@pytest.mark.slow
def test_a_policy_can_serve_its_pages_in_process_and_shadow_evaluation_finds_their_probabilities():
    plan = plan_of('rewards.r.kind = "threshold"\npolicies.p = {reward = "r", epsilon = 0.5}')
    traffic = HomeTraffic(100)
    followed = FollowedPipeline(plan)
    feed = followed.feed
    playing = Playing()
    snapshots = set()
    for offers in traffic.arrivals(24 * 300, DAY_MS):
        times_ms = offers.visits.time_ms.tolist()
        feed(traffic.catalogue(times_ms[0], offers.age[0]) + playing.ends_before(times_ms[-1]), times_ms[-1])
        requests = map(validate_page_request, traffic.requests(offers))
        decided = [decide_page(each, followed.known_at("p", at)) for each, at in zip(requests, times_ms, strict=True)]
        pages = traffic.show(offers, traffic.places(offers, [each.answer for each in decided]))
        feed(traffic.events(pages, [each.record for each in decided], playing), times_ms[-1])
        snapshots |= {each.answer.snapshot for each in decided}
    feed(playing.ends_before(LAST_MS), times_ms[-1] + DAY_MS)
    summary = msgspec.to_builtins(followed.pipeline.summary())
    assert len(snapshots) > 10
    assert (summary["slates"]["n"], summary["slates"]["incomplete"], summary["dead_letters"]) == (300, 0, 0)
    assert summary["policies"]["p"]["r"]["ess"] == approx(summary["policies"]["p"]["r"]["n"])


@pytest.mark.long
def test_in_the_demo_the_default_policy_on_ids_clearly_beats_popularity(tmp_path):
    flags = "--world", "home", "--impressions", 80_000, "--days", 6, "--seed", 100, "--out", tmp_path
    shown = longplay("demo", *flags)
    assert "simulated truth" in shown.stdout
    assert "Simulated data" in (tmp_path / "report.html").read_text(encoding="utf-8")
    rows = [line.rsplit(maxsplit=3) for line in shown.stdout.splitlines() if line.endswith("%")]
    shares = {name: float(share.removesuffix("%")) for name, _, share, _ in rows}
    assert shares["default"] > shares[POPULARITY] + 5
    assert shares["default"] > shares["no_history"] + 5
    assert shares["on_ranker"] > shares["default"]
