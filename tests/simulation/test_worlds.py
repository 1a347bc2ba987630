"""The simulated worlds, and the closed loop in them."""

import json
import re

import numpy as np
import pytest
from pytest import approx

from harness.running import json_lines, longplay, plan_of, run_files
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import Traffic

DAY_MS = 86_400_000


def uniform_sample(world, size=300_000):
    traffic = Traffic(world, seed=1)
    visits = traffic.visits(traffic.times_ms(size, 28 * DAY_MS), np.linspace(0, 1, size))
    listen_s, satisfied = traffic.listen(visits, np.zeros(size, int))
    return traffic.world, visits, listen_s, satisfied


@pytest.mark.slow
def test_music_has_the_papers_listening_times_and_its_truth_is_what_it_draws():
    world, visits, listen_s, satisfied = uniform_sample("music")
    streamed, truth = listen_s > 0, world.truth(visits)
    assert listen_s[streamed].mean() / 60 == approx(23.75, rel=0.02)
    assert listen_s[streamed & (visits.candidates[:, 0] % 6 == 0)].mean() / 60 == approx(43.28, rel=0.05)
    assert listen_s[streamed & (visits.users % 6 == 2)].mean() / 60 == approx(23.75 * 4 / 3, rel=0.05)
    assert np.mean(listen_s >= 30) == approx(truth.probability_of_at_least(30)[:, 0].mean(), abs=0.003)
    assert satisfied.mean() == approx((truth.tap * truth.satisfy)[:, 0].mean(), abs=0.002)
    assert truth.tap.max() < 1
    assert visits.candidates[:1000].max() < 91 < 145 < visits.candidates[-1000:].max()


@pytest.mark.slow
def test_in_flat_no_kind_of_listener_or_playlist_listens_longer():
    _, visits, listen_s, _ = uniform_sample("flat")
    for kinds in visits.users % 6, visits.candidates[:, 0] % 6:
        means = [listen_s[(listen_s > 0) & (kinds == kind)].mean() / 60 for kind in range(6)]
        assert means == approx([23.75] * 6, rel=0.06)


@pytest.mark.slow
def test_in_drift_sleepers_give_up_sleep_playlists_half_way():
    _, visits, listen_s, _ = uniform_sample("drift")
    pair = (visits.users % 6 == 0) & (visits.candidates[:, 0] % 6 == 0)
    assert (
        np.mean(listen_s[pair & (visits.age < 0.5)] > 0)
        > 0.35
        > 0.1
        > np.mean(listen_s[pair & (visits.age >= 0.5)] > 0)
    )


WAYS = {
    "uniform": 'explore = "uniform"',
    "greedy": "",
    "top": "top = 3\nepsilon = 0.3",
    "squarecb": 'explore = "squarecb"\ngamma = 100',
    "softmax": 'explore = "softmax"',
    "proportional": 'explore = "proportional"',
    "exp3": 'explore = "exp3"',
    "index": 'explore = "index"',
    "new_first": 'explore = "new_first"',
    "thompson": 'explore = "thompson"',
    "streams": 'learn_from = "streams"',
    "trees": 'model = "xgboost"\nparams.rounds = 10',
}


def plan_with(*names, more=""):
    policies = "".join(f'[policies.{name}]\nreward = "r"\n{WAYS[name]}\n{more}\n' for name in names)
    common = 'learn.snapshot_every = "12h"\nshadow.reward_models = false\nrewards.r.kind = "threshold"\n'
    return plan_of(common + policies)


def play(plan, live, impressions, world="music"):
    """The summary, and what the choices were truly worth."""
    traffic = Traffic(world, seed=0)
    loop, worth = Loop(plan, traffic, live), 0
    for step in loop.run(impressions, 6 * DAY_MS):
        worth += (
            traffic.world.truth(step.visits).probability_of_at_least(30)[np.arange(len(step.chosen)), step.chosen].sum()
        )
    return loop.pipeline.summary(), worth / impressions


@pytest.mark.long
@pytest.mark.parametrize("name", WAYS)
def test_the_live_policys_own_shadow_weights_are_1(name):
    summary, _ = play(plan_with(name, more="floor = 0.01"), name, 1500)
    own = summary.policies[name]["r"]
    assert (own.n, own.mean_weight, own.ess) == (1500, approx(1, abs=1e-12), approx(1500, abs=1e-6))


@pytest.mark.long
def test_each_policys_shadow_estimate_agrees_with_what_it_earns_when_it_is_served():
    # A policy learns from what was shown, so in shadow it is not quite the one that it becomes when served. That is
    # why the comparison is with the interval, and with a margin of its own for the estimate.
    shadow, uniform = play(plan_with(*WAYS), "uniform", 20_000)
    for name in WAYS:
        earned = uniform if name == "uniform" else play(plan_with(name), name, 20_000)[1]
        estimate = shadow.policies[name]["r"]
        assert estimate.lower < earned < estimate.upper, name
        assert estimate.snips == approx(earned, abs=0.03), name
        assert name == "uniform" or earned > uniform, name


@pytest.mark.long
def test_grouped_rewards_show_no_gain_where_no_groups_differ():
    settings = """
    shadow = {metrics = ["satisfied"], reward_models = false}
    learn.snapshot_every = "12h"
    groupings.taste = {users = 3, items = 3, starts = 2}
    rewards.satisfied = {kind = "signal", signal = "satisfied"}
    rewards.all = {kind = "mean"}
    rewards.own = {kind = "mean", grouping = "taste"}
    policies = {uniform = {explore = "uniform"}, all = {reward = "all"}, own = {reward = "own"}}
    """
    summary, _ = play(plan_of(settings), "uniform", 40_000, "flat")
    [between] = [each for each in summary.comparisons if {each.policy, each.against} == {"own", "all"}]
    assert between.verdict == "undecided"
    assert abs(between.lift) < 0.01


@pytest.mark.slow
def test_a_simulated_log_repeats_with_its_seed_and_a_backtest_finds_the_policy_that_served_it(tmp_path):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        options = "--impressions", 1000, "--days", 2, "--seed", seed, "--policy", "engaged", "--out", tmp_path / name
        assert longplay("simulate", *options).exit_code == 0
    assert json_lines(tmp_path / "a") == json_lines(tmp_path / "b") != json_lines(tmp_path / "c")
    estimate = run_files([tmp_path / "a"], plan_of()).summary["policies"]["engaged"]["engaged"]
    assert (estimate["n"], estimate["ess"]) == (1000, approx(1000))


@pytest.mark.slow
def test_the_demo_says_that_it_is_simulated_and_ends_with_the_goal_s_answer(tmp_path):
    shown = longplay("demo", "--impressions", 2000, "--days", 3, "--out", tmp_path)
    assert shown.exit_code == 0
    assert "simulated" in shown.stderr
    assert ("the goal" in shown.stdout, "SNIPS" in shown.stdout) == (True, False)
    assert "SNIPS" in longplay("demo", "--impressions", 2000, "--days", 3, "--details").stdout
    assert "Simulated data" in (tmp_path / "report.html").read_text(encoding="utf-8")
    summary = json.loads(longplay("demo", "--impressions", 2000, "--days", 3, "--json").stdout)
    assert (summary["impressions"], len(summary["policies"])) == (2000, 7)


@pytest.mark.parametrize(
    "flags", [("--world", "jazz"), ("--policy", "none"), ("--speed", 2), ("--rate", 5), ("--days", "nan")]
)
def test_wrong_use_of_simulate_exits_with_2_and_writes_nothing(tmp_path, flags):
    assert longplay("simulate", "--out", tmp_path / "log", *flags).exit_code == 2
    assert not (tmp_path / "log").exists()


@pytest.mark.long
def test_the_demo_shows_a_ramp_from_its_first_step_to_its_end():
    result = longplay("demo", "--world", "bait", "--ramp", "baseline", "--impressions", 30_000, "--days", 16, "--json")
    shares = re.findall(r"baseline gets (\d+)% of users", result.stderr)
    assert (shares, json.loads(result.stdout)["rollout"]["state"]) == (["1", "5", "25", "50", "100"], "done")
    assert "its own control" in longplay("demo", "--ramp", "explorer").stderr
