"""Challengers from the server's draw to the verdict, against a known truth."""

import json
import random
from functools import cache

import numpy as np
import pytest
from pytest import approx

from harness import challenger_pages, new_items
from harness.challenger_truth import SAVES, STREAMS, Case, first_verdict, looks
from harness.events import DAY, at, encoded, end, impression
from harness.running import json_lines, longplay, plan_of, run
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.snapshot import Snapshot
from longplay.features.store.store import FeatureStore
from longplay.schemas.goal import PolicyVerdict, RelativeLift, TriedBlend, Tuning
from longplay.schemas.packing import decode, encode
from longplay.serving.challengers import Share
from longplay.serving.decide import Decision, decide
from longplay.serving.pages import Known, decide_page
from longplay.shadow.verdicts.rules import hold_until_tuned
from longplay.simulation.home.loop import PageLoop
from longplay.simulation.home.traffic import HomeTraffic
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import Traffic
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.validation.page_requests import validate_page_request
from longplay.validation.requests import validate_request
from tests.support.examples import feed
from tests.support.home_pages import examples_of

pytestmark = pytest.mark.slow

SETTINGS = """
goal = {metric = "streamed", baseline = "ranker"}
history.plays = 0
shadow.segments = ["kind"]
rewards.streamed.kind = "threshold"
policies.ranker = {scores = "old", epsilon = 0}
policies.better = {scores = "new", epsilon = 0.1}
policies.worse = {scores = "bad", epsilon = 0}
"""
RATES = {"a": 0.3, "b": 0.25, "c": 0.6, "d": 0.5, "e": 0.05, "f": 0.0}
CANDIDATES = [
    {"id": id, "scores": {"old": {"a": 2, "b": 1}.get(id, 0), "new": rate, "bad": -rate}} for id, rate in RATES.items()
]


def snapshot(name, score, epsilon=0.0):
    return Snapshot(name, Rule(EpsilonGreedy(epsilon), scores=score))


RANKER = snapshot("ranker", "old")
BETTER = Share(snapshot("better", "new", 0.1), 0.2)
WORSE = Share(snapshot("worse", "bad"), 0.1)
BETTER_TRULY = 0.9 * 0.6 + 0.1 * np.mean(list(RATES.values()))


def served(count, challengers=lambda user: [BETTER], live=lambda user: RANKER, form="slot", start_s=0, every_s=30):
    """Returns the events of so many decisions. A slate and a page have two cards."""
    draw = random.Random(start_s)
    events = []
    for n in range(count):
        seconds = start_s + every_s * n
        user = draw.randrange(500)
        request = {"id": str(seconds), "user": user, "context": {"kind": "xy"[user % 2]}}
        if form == "page":
            shelves = [{"name": name, "slots": 1, "candidates": CANDIDATES} for name in ("top", "next")]
            known = Known(at(seconds), live(user), b"", FeatureStore(), challengers=challengers(user))
            answer, record = decide_page(validate_page_request(encoded(request | {"shelves": shelves})), known)
            events.append(record)
            cards = [(card.impression, card.item) for shelf in answer.shelves for card in shelf.items]
        else:
            request |= {"candidates": CANDIDATES, "slots": 2 if form == "slate" else 1}
            decision = Decision(validate_request(encoded(request)), at(seconds))
            decide([decision], live(user), b"", None, challengers(user))
            events += decision.impressions
            cards = [(each.id, each.item) for each in decision.served]
        events += [end(id, seconds + 1, 60) for id, item in cards if draw.random() < RATES[item]]
    return events


@cache
def both():
    return run(served(4000, lambda user: [BETTER, WORSE]), SETTINGS)


def kinds(found):
    return [alert["kind"] for alert in found.values("alerts")]


def test_each_challenger_gets_its_true_lift_beside_a_ranker_that_never_explores():
    summary = both().summary
    better, worse = summary["goal"]["policies"].values()
    assert (summary["goal"]["recommended"], worse["verdict"], summary["goal"]["note"]) == ("better", "reject", None)
    lift = better["lifts"]["streamed"]
    assert lift["lower"] < BETTER_TRULY / 0.3 - 1 < lift["upper"] < lift["lower"] + 0.9
    values = {name: each["streamed"]["snips"] for name, each in summary["policies"].items()}
    assert values == approx({"ranker": 0.3, "better": BETTER_TRULY, "worse": 0}, abs=0.04)
    assert {check["state"] for check in summary["checks"].values()} == {"passed"}
    assert summary["segments"]["kind"]["x"]["better"]["streamed"]["lift"] == approx(BETTER_TRULY - 0.3, abs=0.07)


def test_a_verdict_has_the_share_and_what_exploring_costs():
    better, worse = both().summary["goal"]["policies"].values()
    assert worse["challenger"] == {"share": 0.1, "exploration_cost": {"streamed": 0}}
    assert better["challenger"]["share"] == 0.2
    assert better["challenger"]["exploration_cost"]["streamed"] == approx(1 - BETTER_TRULY / 0.6, abs=0.025)


def test_a_rejected_challenger_raises_one_alert_that_ends_when_it_is_taken_out():
    [alert] = both().values("alerts")
    assert alert["kind"] == "challenger_rejected"
    assert "The challenger worse is rejected: against ranker it gives −100% streamed" in alert["message"]
    learner = LearnProcessor(plan_of(SETTINGS.replace('["kind"]', "[]")), "learn", b"")
    feed(learner, with_rewards(served(3000, lambda user: [BETTER, WORSE])))
    assert learner.standing().active == ["challenger_rejected"]
    feed(learner, with_rewards(served(600, start_s=90_000), first=3000))
    assert learner.standing().active == []


def with_rewards(events, first=0):
    streamed = {each["impression"] for each in events if isinstance(each, dict)}
    records = [json.loads(each) for each in events if isinstance(each, bytes)]
    found = examples_of(records)
    ids = [id for each in records for id in ([each["id"]] if "item" in each else [f"{each['id']}-{n}" for n in (1, 2)])]
    found.first = first
    found.listen_s = 60.0 * np.isin(ids, list(streamed))
    found.user_hashes = np.arange(len(ids)) // 2
    found.rewards = {"streamed": found.listen_s / 60}
    return found


@pytest.mark.parametrize("form", ["slate", "page"])
def test_a_decision_of_several_cards_is_judged_whole(form):
    summary = run(served(2500, form=form), SETTINGS).summary
    verdict = summary["goal"]["policies"]["better"]
    assert (verdict["verdict"], verdict["n"]) == ("ship", 2500)
    totals = {name: each["streamed"]["snips"] for name, each in summary["slates"]["policies"].items()}
    assert (totals["ranker"], totals["better"]) == (approx(0.55, abs=0.05), approx(1.06, abs=0.1))


def test_a_server_with_another_snapshot_is_judged_by_what_it_really_served():
    stale = Share(snapshot("better", "bad"), 0.2)
    found = run(served(4000, lambda user: [stale if user % 4 == 0 else BETTER]), SETTINGS.rpartition("policies.w")[0])
    estimate = found.summary["policies"]["better"]["streamed"]
    assert (estimate["snips"], estimate["reason"]) == (approx(0.75 * BETTER_TRULY, abs=0.04), None)
    assert kinds(found) == []


def test_a_rollout_of_a_challenger_fails_no_check():
    events = served(4000, live=lambda user: BETTER.snapshot if user % 3 == 0 else RANKER, form="page")
    found = run(events, SETTINGS.rpartition("policies.w")[0])
    verdict = found.summary["goal"]["policies"]["better"]
    assert (verdict["verdict"], verdict["n"]) == ("ship", approx(4000 * 2 / 3, rel=0.05))
    assert {check["state"] for check in found.summary["checks"].values()} == {"passed"}
    assert kinds(found) == []


def test_a_policy_that_the_log_never_shows_is_told_to_become_a_challenger_and_then_starts_afresh():
    settings = SETTINGS.rpartition("policies.w")[0]
    before = served(3000, lambda user: [])
    message = run(before, settings).summary["goal"]["message"]
    assert "make it a challenger: [serve] challengers = { better = 0.1 }" in message
    message = run(before, settings + "serve.challengers.better = 0.2").summary["goal"]["message"]
    assert "No impression has better as a challenger yet" in message
    goal = run(before + served(2500, start_s=90_000), settings).summary["goal"]
    assert (goal["recommended"], goal["policies"]["better"]["n"]) == ("better", 2500)
    assert "challenger" not in goal["message"]


def test_a_week_after_its_last_mixture_a_policy_is_judged_in_shadow_again():
    events = served(2500) + served(900, lambda user: [], start_s=DAY, every_s=800)
    verdict = run(events, SETTINGS).summary["goal"]["policies"]["better"]
    assert (verdict["verdict"], verdict["challenger"], verdict["n"]) == ("wait", None, 3400)


def test_all_decisions_count_whatever_the_sample():
    verdict = run(served(2500), SETTINGS + "shadow.sample = 0.01").summary["goal"]["policies"]["better"]
    assert (verdict["verdict"], verdict["n"]) == ("ship", 2500)


TUNED = (
    SETTINGS.replace('"streamed", baseline', '"liked", guardrails.streamed = 0.3, baseline').replace(
        'scores = "new", epsilon = 0.1', 'blend = "auto", params.bits = 8'
    )
    + 'rewards.liked = {kind = "signal", signal = "liked"}\njoin.window = "1m"\nlearn.snapshot_every = "2h"'
)


@pytest.mark.parametrize("form", ["slot", "page"])
def test_no_result_depends_on_the_batch_size_or_on_a_restart(form):
    found = with_rewards(served(300, lambda user: [], form=form) + served(1200, form=form, start_s=9000))
    found.rewards["liked"] = np.roll(found.rewards["streamed"], 1)
    whole = LearnProcessor(plan_of(TUNED), "learn", b"")
    feed(whole, found)
    assert whole.state.evaluate.tuners["better"].own_traffic.predicted.array.any()
    broken = LearnProcessor(plan_of(TUNED), "learn", b"")
    for start in range(0, len(found), 701):
        feed(broken, found, 37, start, min(start + 701, len(found)))
        broken = LearnProcessor(plan_of(TUNED), "learn", b"", decode(encode(broken.save()), LearnProcessorState))
    assert broken.summary() == whole.summary()
    assert broken.report() == whole.report()


LIVE = {"policy": "ranker", "share": 0.9, "probability": 1}
NEW = {"policy": "better", "share": 0.1, "probability": 0}


@pytest.mark.parametrize("shape", [{}, {"item": None, "shelves": [{"name": "top", "items": ["a"]}]}])
@pytest.mark.parametrize(
    ("mixture", "words"),
    [
        ([LIVE, NEW | {"share": 0.2}], "add up to 1.1"),
        ([LIVE | {"probability": 0}, NEW], "no policy that could have made the decision"),
        ([LIVE, NEW | {"policy": "ranker"}], "twice"),
        ([LIVE, NEW | {"probability": 2}], "cannot be read"),
        ([LIVE, {"policy": "better", "share": 0.1}], "cannot be read"),
    ],
)
def test_a_mixture_that_cannot_be_true_is_a_dead_letter(mixture, words, shape):
    events = [impression("own", mixture=["rock", "pop"]), impression("bad", mixture=mixture) | shape]
    found = run(events, SETTINGS)
    [letter] = found.values("dead_letters")
    assert (letter["field"], words in letter["message"], found.summary["impressions"]) == ("mixture", True, 1)


@pytest.mark.parametrize("world", ["bait", "home"])
def test_the_simulator_serves_challengers_and_a_backtest_judges_its_log(world, tmp_path):
    settings = tmp_path / "longplay.toml"
    settings.write_text(
        'serve = {live = "even", challengers.learner = 0.3}\nrewards.streamed.kind = "threshold"\n'
        'policies = {even.explore = "uniform", learner.reward = "streamed"}\ngoal.metric = "streamed"'
    )
    log = tmp_path / "log.jsonl"
    longplay("simulate", "--world", world, "--impressions", 6000, "--days", 2, "--config", settings, "--out", log)
    mixed = [each for each in json_lines(log) if "mixture" in each]
    assert np.mean([each["policy"] == "learner" for each in mixed]) == approx(0.3, abs=0.1)
    summary = json.loads(longplay("backtest", log, "--config", settings, "--json").stdout)
    verdict = summary["goal"]["policies"]["learner"]
    assert verdict["challenger"]["share"] == 0.3
    assert 0.9 * len(mixed) < verdict["n"] <= len(mixed)


@pytest.mark.long
@pytest.mark.parametrize(
    "case", [Case(SAVES, saved=0.5, streamed=-0.02), Case(STREAMS, streamed=0.1, slots=8), Case(SAVES, slots=8)]
)
def test_the_intervals_hold_the_true_lifts_at_every_look(case):
    truth = {"saved": case.saved, "streamed": case.streamed}
    missed = 0
    for seed in range(20):
        lifts = [judge.policy_verdict("challenger").lifts for judge in looks(case, 20_000, 10, seed)]
        missed += any(not each.lower <= truth[m] <= (each.upper or 99) for by in lifts for m, each in by.items())
    assert missed <= 2


@pytest.mark.long
def test_a_lift_of_a_quarter_on_a_rare_goal_ships_within_250_000_impressions():
    assert np.median([first_verdict(Case(SAVES, saved=0.25), 300_000, 30, seed) for seed in range(21)]) <= 250_000


@pytest.mark.long
def test_a_challenger_finds_good_new_items_that_the_ranker_never_shows():
    in_shadow, challenger = (new_items.run(share, per_hour=150, days=4, seed=0) for share in (0, 0.3))
    by_chance = 5 / 20 * 5 / 20
    assert in_shadow.good_new < 2 * by_chance < 5 * by_chance < challenger.good_new
    assert challenger.lift > 0 >= in_shadow.lift
    assert "make it a challenger" in in_shadow.summary.goal.message
    assert challenger.summary.policies["learner"]["streamed"].reason is None, "its estimate can be relied on"


@pytest.mark.long
def test_auto_on_pages_moves_in_steps_and_ships_truly_within_the_guardrail():
    settings = challenger_pages.SETTINGS.replace("tuned = 0.1", "tuned = 0.5").replace("30s = 0.1", "30s = 0.2")
    found = challenger_pages.run(pages=8000, days=10, seed=0, settings=settings)
    assert found.verdict.verdict == "ship"
    assert found.last_day[0] > found.lifts_then[0] > 0
    assert found.last_day[1] > -0.2


@pytest.mark.parametrize(
    ("tried", "streams", "verdict"), [(0.3, -0.01, "wait"), (-0.1, -0.01, "reject"), (0.3, -0.3, "reject")]
)
def test_auto_is_not_rejected_for_its_first_weights_while_others_would_meet_the_goal(tried, streams, verdict):
    lifts = {"saved": RelativeLift(-0.1, -0.15, -0.05), "streamed": RelativeLift(streams, streams - 0.1, streams + 0.1)}
    tuning = Tuning("It keeps its first weights.", [TriedBlend({"saved": 1}, {"saved": tried, "streamed": -0.02})])
    found = PolicyVerdict(verdict="reject", blend={}, lifts=lifts, n=5000, tuning=tuning)
    hold_until_tuned(SAVES, found)
    assert (found.verdict, found.held) == (verdict, verdict == "wait")


def test_a_simulation_that_serves_ahead_of_its_watermark_has_no_late_events():
    plan = plan_of('rewards.streamed.kind = "threshold"\npolicies.even.explore = "uniform"')
    for loop in Loop(plan, Traffic("bait", 0), "even"), PageLoop(plan, HomeTraffic(0), "even"):
        alerts = [alert.kind for step in loop.run(2400, 86_400_000) for each in step.outputs for alert in each.alerts]
        summary = loop.pipeline.summary()
        assert (summary.impressions, summary.late, "late_events" in alerts) == (2400, 0, False)
