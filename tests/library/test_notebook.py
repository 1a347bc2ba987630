"""What `longplay` exports for notebooks, against the command, known truths and hand-worked values."""

import json
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx

import longplay
from harness.events import impression, offered, stream
from harness.running import longplay as command
from harness.running import write_log

LONG = {"long": {"kind": "threshold"}}
HALVES = pd.Series([0.5, 0.5])
COLUMNS = pytest.mark.parametrize(
    "column", [list, np.array, pl.Series, lambda values: pd.Series(values, index=range(len(values), 0, -1))]
)


@pytest.fixture
def log(tmp_path):
    listen_s = np.random.default_rng(0).exponential(300, 200).round()
    events = [event for n, each in enumerate(listen_s) for event in stream(n, n, each)]
    return write_log(tmp_path / "log.jsonl", events), listen_s


def test_a_backtest_returns_what_the_command_prints(log, tmp_path):
    summary = longplay.backtest(str(log[0]), out=tmp_path / "out")
    assert summary == json.loads(command("backtest", log[0], "--json").stdout)
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["listen_s"]["mean"] == approx(log[1][log[1] > 0].mean())


def test_a_backtest_warns_of_dead_letters_and_raises_for_wrong_settings(tmp_path):
    events = [*stream(1, 0, 40), impression(2, propensity=0, candidates=offered("a"))]
    path = write_log(tmp_path / "log.jsonl", events)
    with pytest.warns(UserWarning, match="log.jsonl, line 3: propensity is 0") as caught:
        assert longplay.backtest(path)["dead_letters"] == 1
    assert caught[0].filename == __file__
    with pytest.raises(longplay.LongplayError, match='Did you mean "window"'):
        longplay.backtest(path, config={"join": {"windw": "1h"}})
    with pytest.raises(longplay.LongplayError, match="which columns hold what"):
        longplay.backtest(pl.DataFrame({"user": [1]}))
    with pytest.raises(longplay.LongplayError, match=r"missing\.csv"):
        longplay.backtest(tmp_path / "missing.csv")


@pytest.mark.parametrize("kind", ["threshold", "mean", "additive", "cumulative", "quantile", "time"])
def test_a_reward_is_the_one_that_the_pipeline_gives(kind, log, tmp_path):
    config = {"moments": {"half_life": "36500d"}, "rewards": {"r": {"kind": kind}}}
    longplay.backtest(log[0], config=config, out=tmp_path / "out")
    written = pl.read_ndjson(tmp_path / "out/rewards.jsonl")["rewards"].struct["r"]
    assert longplay.reward(kind, log[1]) == approx(written.to_numpy(), abs=1e-6)


@COLUMNS
def test_the_same_half_hour_is_long_for_workouts_and_short_for_sleep(column):
    listen_s, playlist = column([600, 5400] * 100 + [1800, 1800]), column([0, 1] * 101)
    assert longplay.reward("mean", listen_s, item_cluster=playlist, low=0.25)[-2:].tolist() == [1, 0.25]
    assert longplay.reward("mean", listen_s, user_cluster=playlist)[-2:].tolist() == [1, 0]
    assert longplay.reward("mean", listen_s)[-2:].tolist() == [0, 0]


@COLUMNS
def test_coclustering_finds_planted_groups_under_the_callers_own_ids(column):
    random = np.random.default_rng(0)
    users = random.integers(60, size=3000)
    items = 3 * random.integers(10, size=3000) + np.where(random.random(3000) < 0.9, users, users + 1) % 3
    names, listen_s = [f"i{item}" for item in items] + ["never played"], [60] * 3000 + [0]
    found = longplay.cocluster(
        column([*users.tolist(), 0]), column(names), column(listen_s), user_clusters=3, item_clusters=3
    )
    assert len({(user % 3, cluster) for user, cluster in found.users.items()}) == 3 == len(set(found.users.values()))
    assert len({(int(item[1:]) % 3, cluster) for item, cluster in found.items.items()}) == 3


def test_an_estimate_finds_a_known_value_and_lift():
    random = np.random.default_rng(0)
    good = random.random(20_000) < 0.25
    earned = random.random(20_000) < np.where(good, 0.6, 0.2)
    found = longplay.estimate(earned, propensity=np.where(good, 0.25, 0.75), chance=np.where(good, 0.9, 0.1))
    assert found["snips"] == approx(0.56, abs=0.015)
    assert found["lower"] < 0.56 < found["upper"]
    assert 0 < found["lift_lower"] < 0.26 < found["lift_upper"]
    assert (found["verdict"], found["reason"]) == ("better", None)


def test_no_rows_give_no_numbers():
    assert longplay.estimate([], propensity=[], chance=[])["reason"] == "There are no rows."
    assert len(longplay.reward("mean", [])) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: longplay.reward("men", [1]), 'Did you mean "mean"'),
        (lambda: longplay.reward("mean", [1, None]), "listen_s, row 1, is nan"),
        (lambda: longplay.reward("mean", pd.to_datetime([1])), "listen_s is not one column of plain numbers"),
        (lambda: longplay.reward("mean", [1], item_cluster=["jazz"]), "item_cluster holds more than numbers"),
        (lambda: longplay.reward("mean", [1], user_cluster=[0.5]), "user_cluster, row 0, is 0.5"),
        (lambda: longplay.reward("mean", [1], user_cluster=[0, 1]), "differ in length"),
        (lambda: longplay.reward("threshold", [1], second=3), 'Did you mean "seconds"'),
        (lambda: longplay.cocluster([1, None], [1, 2], [1, 1]), "users, row 1, is None"),
        (lambda: longplay.cocluster([1], [1], [0]), "nothing to group"),
        (lambda: longplay.cocluster([1], [1], [1], item_clusters=65), "item_clusters is 65"),
        (lambda: longplay.cocluster([1], [1], [1], seed=-1), "seed is -1"),
        (lambda: longplay.reward("mean", pd.to_timedelta([1, None], "s")), "listen_s, row 1, is nan"),
        (lambda: longplay.estimate(1, propensity=0.5, chance=1), "metric is no column"),
        (lambda: longplay.estimate([1], propensity=2, chance=1), "propensity, row 0, is 2"),
        (lambda: longplay.estimate([1, 0], propensity=HALVES, chance=HALVES[::-1]), "propensity and chance have diff"),
        (lambda: longplay.reward("mean", HALVES, item_cluster=HALVES[::-1]), "listen_s and item_cluster have diff"),
        (lambda: longplay.cocluster(HALVES, [1, 2], HALVES[::-1]), "users and listen_s have different indexes"),
        (lambda: longplay.estimate([45], propensity=[1], chance=[1]), "metric, row 0, is 45"),
        (lambda: longplay.estimate([1], propensity=[0], chance=[1]), "propensity, row 0, is 0"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(longplay.LongplayError, match=message):
        call()


def test_settings_in_a_dict_may_hold_paths(tmp_path):
    (tmp_path / "plays.csv").write_text("item,time,ms\na,2026-03-01,1")
    (tmp_path / "items.csv").write_text("item,genre\na,jazz")
    config = {"log": {"ms_played": "ms", "items": tmp_path / "items.csv"}}
    assert longplay.backtest(tmp_path / "plays.csv", config=config)["streams"] == 1


@COLUMNS
def test_listening_times_may_be_timedeltas(column):
    times = column([timedelta(seconds=29.999), timedelta(seconds=30), timedelta(days=1), timedelta(0)])
    assert longplay.reward("threshold", times).tolist() == [0, 1, 1, 0]


def test_one_number_stands_for_every_row():
    found = longplay.estimate([1, 0, 0, 0], propensity=0.5, chance=1)
    assert (found["snips"], found["ips"]) == (0.25, 0.5)


def test_a_backtest_takes_a_list_of_logs_and_its_warnings_have_no_prefix(tmp_path):
    logs = [write_log(tmp_path / f"{n}.jsonl", [impression(n)]) for n in range(2)]
    with pytest.warns(UserWarning, match="^Nothing in this log was played"):
        assert longplay.backtest(logs)["impressions"] == 2


def test_settings_may_hold_numpys_numbers(log):
    assert longplay.reward("threshold", [10, 50], seconds=np.median([20, 40])).tolist() == [0, 1]
    config = {
        "rewards": {"long": {"kind": "threshold", "seconds": np.int64(99)}},
        "policies": {"p": {"reward": "long"}},
    }
    assert longplay.backtest(log[0], config=config)["means"]["long"]["mean"] == approx(np.mean(log[1] >= 99))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda log: longplay.cocluster(pd.DataFrame({"u": [1, 2]}), [1, 2], [5, 5]), "users is no column"),
        (lambda log: longplay.estimate([1], propensity=1, chance=1, alpha="0.05"), "alpha is '0.05'"),
        (lambda log: longplay.reward("mean", [1], user_clusters=[0]), 'Did you mean "user_cluster"'),
        (lambda log: longplay.backtest(log, out=True), "out is True. It must be a path"),
        (lambda log: longplay.backtest(log, config="absent.toml"), "absent.toml: The file cannot be read"),
        (
            lambda log: longplay.backtest(log, config={"goal": {"metric": "m", "guardrails": {"g": "5%"}}}),
            "Each of its",
        ),
        (
            lambda log: longplay.backtest(log, config={"rewards": LONG, "policies": {"p": {"features": "names"}}}),
            'Did you mean "named"',
        ),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(log, call, words):
    with pytest.raises(longplay.LongplayError, match=words):
        call(log[0])
