"""The goal, its tuned policies and the segments in a learning agent, against a known truth."""

import msgspec
import numpy as np
import pytest
from pytest import approx

from harness import broken_logs as logs
from harness.events import offered, stream
from harness.goal_worlds import tune
from harness.running import plan_of, run
from longplay.answer.leader_sentence import leader_sentence
from longplay.answer.numbers import interval, lift_interval
from longplay.features.hashing import hash_candidate, hash_features
from longplay.schemas.columns import objects
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.labels import shortened
from longplay.schemas.packing import decode, encode
from longplay.shadow.verdicts.merging import merge_summaries
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from tests.support.examples import examples, feed

BASE = """
join.window = "1m"
learn.snapshot_every = "30m"
shadow = {min_propensity = 0.33, segments = ["kind"]}
rewards = {m.kind = "threshold", saved = {kind = "signal", signal = "saved"}}
policies.base = {reward = "m", epsilon = 0, params.bits = 8}
policies.rare = {reward = "saved", epsilon = 0, params.bits = 8}
"""
GOAL = 'goal = {metric = "saved", guardrails.m = 0.15, baseline = "base"}\n'
TUNED = 'policies.tuned = {blend = "auto", epsilon = 0, params.bits = 8}\n'
STREAMED = np.array([[0.7, 0.6, 0.1], [0.7, 0.1, 0.1]])
SAVED = np.array([[0.05, 0.2, 0], [0.05, 0.2, 0]])
"""By kind of user and item. Saves are cheap for the first kind alone, where they give +150% for −7% in all."""


def made(size=40_000, per_hour=500):
    found, random = examples(size, per_hour), np.random.default_rng(1)
    kinds, items = np.arange(size) % 2, b"".join(hash_candidate(item, {}) for item in "xyz")
    features = [hash_features({"kind": kind}) + items for kind in "ab"]
    found.candidate_sets, found.cells = CandidateSets.of(features)[kinds], {}
    found.rewards = {
        n: 1.0 * (random.random(size) < t[kinds, found.chosen]) for n, t in {"m": STREAMED, "saved": SAVED}.items()
    }
    found.segments = {"kind": objects(["ab"[kind] for kind in kinds])}
    return found


def stage(settings=BASE + GOAL + TUNED, after=None, agent="learn"):
    return LearnProcessor(plan_of(settings), agent, b"", after and decode(encode(after.save()), LearnProcessorState))


def summary_of(found, settings=BASE + GOAL + TUNED, agent="learn"):
    feed(learner := stage(settings, agent=agent), found)
    return learner.summary()


@pytest.fixture(scope="module")
def summary():
    return summary_of(made())


@pytest.mark.slow
def test_the_tuned_policy_takes_the_cheap_saves_alone_and_ships(summary):
    goal, (rare, tuned) = summary.goal, summary.goal.policies.values()
    assert (goal.recommended, rare.verdict, tuned.verdict, tuned.n) == ("tuned", "reject", "ship", 40_000)
    assert [each.relative for each in rare.lifts.values()] == [approx(3, abs=0.5), approx(-0.5, abs=0.03)]
    assert tuned.lifts["saved"].upper > 1.5 > 0 > -1 / 14 > tuned.lifts["m"].lower > -0.15
    assert tuned.lifts["saved"].relative > 1.3
    assert tuned.blend["m"] == 1
    assert 0.1 / 0.15 < tuned.blend["saved"] < 0.6 / 0.15
    assert tuned.tuning.tried[0].lifts == {"saved": 0, "m": 0}
    assert tuned.tuning.tried[-1].lifts == {"saved": approx(3, abs=0.5), "m": approx(-0.5, abs=0.03)}


def test_segments_show_who_gains_and_who_pays(summary):
    truth = {"a": {"saved": 0.15, "m": -0.1}, "b": {"saved": 0.15, "m": -0.6}}
    for kind, lifts in truth.items():
        for metric, lift in lifts.items():
            found = summary.segments["kind"][kind]["rare"][metric]
            assert (found.n, found.lift) == (20_000, approx(lift, abs=0.02))
            assert found.lower < lift < found.upper < found.lower + 0.15
    assert summary.segments["kind"]["b"]["tuned"]["m"].lift > -0.1, "it spares those for whom saves are dear"


def test_with_no_goal_the_winners_sentence_names_what_it_loses():
    summary = summary_of(made(10_000), BASE)
    assert summary.goal is None
    first = leader_sentence(summary, "saved").split(". ")[0]
    assert first.startswith("rare leads on saved")
    assert "; it surely loses on m (−5" in first
    assert first.endswith("against base)")


@pytest.mark.long
def test_no_result_depends_on_the_batch_size_or_on_a_restart(small_models):
    found, whole, broken, snapshots = made(6000, per_hour=25), stage(), stage(), []
    expected = [each for output in feed(whole, found) for each in output.snapshots]
    for start in range(0, 6000, 1500):
        outputs = feed(broken := stage(after=broken), found, 7, start, start + 1500)
        snapshots += [each for output in outputs for each in output.snapshots]
    assert broken.summary() == whole.summary()
    assert encode(snapshots) == encode(expected)
    tuned = [snapshot for snapshot, _ in expected if snapshot.policy == "tuned"]
    assert (list(tuned[0].models), list(tuned[-1].models)) == (["m"], ["m", "saved"]), "servers get what they need"


def test_weights_rest_on_earlier_traffic_alone():
    usual, changed = made(4000), made(4000)
    changed.rewards["m"][3000:] = 0
    cuts = [
        [each.weights for output in feed(stage(), found) for each, _ in output.snapshots if each.policy == "tuned"]
        for found in (usual, changed)
    ]
    assert cuts[0][:12] == cuts[1][:12]  # 3,000 impressions are 12 periods
    assert cuts[0][12:] != cuts[1][12:]


@pytest.mark.long
def test_the_recent_lift_follows_a_change_that_the_average_hides(small_models):
    found = made(20_000, per_hour=30)
    found.rewards["m"][14_000:] = 1
    lift = summary_of(found, BASE + GOAL).goal.policies["rare"].lifts["m"]
    assert (lift.relative, lift.recent) == (approx(-0.31, abs=0.04), approx(0, abs=1e-9))


def test_another_goal_keeps_the_evidence_of_fixed_policies_and_another_baseline_too():
    feed(first := stage(), made(4000))
    before = first.summary().goal.policies
    looser = stage((BASE + GOAL + TUNED).replace("0.15", "0.6"), first).summary().goal
    assert (before["rare"].verdict, looser.policies["rare"].verdict, looser.policies["rare"].n) == (
        "reject",
        "ship",
        4000,
    )
    assert (looser.policies["tuned"].blend, looser.policies["tuned"].n) == (before["tuned"].blend, 0)
    fresh = stage(BASE + GOAL.replace(', baseline = "base"', "") + TUNED, first).summary().goal
    assert (fresh.baseline, fresh.policies["rare"].n, fresh.policies["tuned"].n) == ("logged", 4000, 0)


@pytest.mark.slow
def test_worker_groups_give_the_same_goal_and_segments_against_the_logged_traffic():
    found, settings = made(4000), BASE + 'goal = {metric = "saved", guardrails.m = 0.1}\n' + TUNED
    apart = settings.replace('"auto",', '"auto", group = "g",')
    merged = merge_summaries([summary_of(found, apart, agent) for agent in ("learn", "learn-g")])
    together = summary_of(found, settings)
    assert (merged.goal, merged.segments) == (together.goal, together.segments)
    assert together.goal.recommended == "tuned"


def test_with_no_propensities_it_stays_at_the_baseline_and_says_so():
    found = made(3000)
    found.propensity[:] = 0
    outputs = feed(learner := stage(), found, 700)
    tuned = learner.summary().goal.policies["tuned"]
    assert (tuned.verdict, tuned.blend) == ("wait", {"m": 1})
    assert "propensities" in tuned.tuning.note
    assert {tuple(each.weights) for output in outputs for each, _ in output.snapshots if each.policy == "tuned"} == {
        ("m",)
    }
    assert [alert.kind for output in outputs for alert in output.alerts] == ["missing_propensities"]
    assert learner.summary().standing == ["missing_propensities"]


@pytest.mark.slow
def test_a_goal_or_a_segment_that_is_never_seen_raises_one_alert_that_ends_when_it_comes():
    found = made(7000)
    found.rewards["saved"][:6000], found.segments["kind"][:6000] = 0, "(none)"
    learner = stage()
    alerts = [alert for output in feed(learner, found, 333, stop=6000) for alert in output.alerts]
    assert [alert.kind for alert in alerts] == ["missing_segment", "missing_goal"]
    assert alerts == [alert for output in feed(stage(), found, stop=6000) for alert in output.alerts]
    assert "has earned no saved in 6,000 impressions" in learner.summary().goal.message
    assert learner.summary().standing == ["missing_goal", "missing_segment"]
    feed(learner, found, start=6000)
    assert learner.summary().standing == []


@pytest.mark.parametrize(("bound", "words"), [("", "much sooner"), ("min_propensity = 0.5, ", "0.333 is below")])
def test_a_wait_says_when_a_bound_on_the_propensities_would_help(bound, words):
    settings, uneven = BASE.replace("min_propensity = 0.33, ", bound) + GOAL + TUNED, made(1200)
    assert summary_of(uneven, settings).goal.note is None, "a uniform log has a bound of its own"
    uneven.propensity[0] = 0.4
    assert words in summary_of(uneven, settings).goal.note


def test_values_past_the_twentieth_are_pooled_and_any_kind_of_value_has_a_name():
    values = [None, 3, 2.5, True, ["b", "a"], "x" * 100, *(f"v{n}" for n in range(30))]
    fields = {"propensity": 0.5, "candidates": offered("a", "b")}
    events = [e for n, v in enumerate(values) for e in stream(n, n, 60, context={"user.tier": v}, **fields)]
    found = run(events, 'shadow.segments = ["user.tier"]').summary["segments"]["user.tier"]
    counts = {value: each["baseline"]["stream_30s"]["n"] for value, each in found.items()}
    own = ["3", "2.5", "true", "a, b", shortened("x" * 100, 64), *(f"v{n}" for n in range(15))]
    assert counts == dict.fromkeys([*own, "(none)"], 1) | {"(other)": 15}


@pytest.mark.long
@pytest.mark.parametrize(("policies", "segments"), [(100, 0), (16, 1)])
def test_at_the_limits_with_the_longest_names_a_summary_fits_a_kafka_record(policies, segments):
    names, found = [f"{number:_>64}" for number in range(100)], examples(3000)
    guardrails = ", ".join(f"{name} = 0.05" for name in names[1:9])
    settings = (
        f'goal = {{metric = "{names[0]}", guardrails = {{{guardrails}}}}}\nshadow.segments = {names[:segments]}\n'
    )
    settings += 'join.window = "1m"\n' + "".join(f'rewards.{name}.kind = "threshold"\n' for name in names[:9])
    settings += "".join(f'policies.{name} = {{blend = "auto", among = {names[:8]}}}\n' for name in names[:4])
    settings += "".join(f'policies.{name}.explore = "uniform"\n' for name in names[4:policies])
    found.rewards = dict.fromkeys(names[:9], found.rewards["m"] / 3)
    found.segments = {names[0]: objects([names[n % 30] for n in range(3000)])}
    found.decision, found.position = np.arange(3000) // 2 + 1, np.arange(3000) % 2
    assert len(msgspec.json.encode(summary_of(found, settings))) < 990_000


@pytest.mark.long
def test_in_the_world_bait_it_earns_most_of_the_best_blends_gain_within_the_guardrail_and_ships():
    found = tune("bait", 500_000, 28, seed=0)
    assert found.whole.gain > 0.65 * found.whole.best_gain > 0.3
    assert found.whole.loss < found.newest.loss < 0.05, "it takes more as the evidence grows"
    assert found.shipped_after <= 500_000
    assert found.goal.recommended == "tuned"


@pytest.mark.long
def test_in_the_world_flat_nothing_ships():
    assert tune("flat", 100_000, 28, seed=0).shipped_after == np.inf


@pytest.mark.parametrize(
    "settings", [BASE + GOAL, BASE.replace("policies.base", "policies.z") + GOAL.replace('base"', 'z"')]
)
@pytest.mark.parametrize("size", [150, 600, 6000])
def test_the_goal_the_leaderboard_and_a_segment_of_everyone_give_a_comparison_one_interval(settings, size):
    found = made(size)
    found.segments["kind"][:] = "all"
    summary = summary_of(found, settings)
    for metric, lift in summary.goal.policies["rare"].lifts.items():
        board = summary.comparison("rare", summary.goal.baseline, metric)
        segment = summary.segments["kind"]["all"]["rare"][metric]
        assert (segment.lift, segment.lower, segment.upper) == approx((board.lift, board.lower, board.upper))
        assert interval(lift) == lift_interval(board.lower, board.upper, board.reference)


def test_more_impressions_are_those_of_the_log_however_few_of_them_are_evaluated():
    whole = logs.plain(np.random.default_rng(0), 2000, [0.3, 0.34], days=1)
    a_fifth = whole.where(np.arange(2000).repeat(5))
    a_fifth = a_fifth._replace(propensity=a_fifth.propensity * (np.arange(10_000) % 5 == 0))
    asked = [logs.at_the_end(log).verdict.more_impressions for log in (whole, a_fifth)]
    assert asked[1] == approx(5 * asked[0], rel=0.1)
