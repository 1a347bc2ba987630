"""The join, on cases worked by hand. test_join_oracle.py holds it to a plain twin on random ones."""

import pytest

from harness.events import HOUR, end, impression, offered, stream
from harness.running import run
from longplay.stages.match_processor import MatchProcessor

HOURLY = 'join = {window = "1h"}\n'


def causes(result):
    return [letter["cause"] for letter in result.values("dead_letters")]


def test_a_stream_end_that_comes_before_its_impression_still_counts():
    assert run([end("a", -5, 45), impression("a")]).listen_s == run(stream("a", 0, 45)).listen_s == {"a": 45}


def test_pieces_add_up_to_at_most_the_window_and_the_largest_signal_counts():
    pieces = [end("a", 60 * n, 60, id=n, signals={"saved": n % 2 / 2}) for n in (1, 2)]
    settings = HOURLY + 'rewards.saved = {kind = "signal", signal = "saved"}'
    result = run([impression("a"), *pieces, *stream("b", 0, 2 * HOUR)], settings)
    assert result.listen_s == {"a": 120, "b": HOUR}
    assert [reward["rewards"]["saved"] for reward in result.values("rewards")] == [0.5, 0]


@pytest.mark.slow
def test_one_impression_may_have_any_number_of_signal_names():
    """Were they copied for each stream end, this would run for over an hour, and meet the suite's limit on hangs."""
    ends = [end("a", 1, 0.001, id=n, signals={f"{n}-{k}": 1 for k in range(8)}) for n in range(200_000)]
    ends[7]["signals"]["saved"], ends[-1]["signals"]["saved"] = 0.75, 0.5
    [reward] = run([impression("a"), *ends], 'rewards.m = {kind = "signal", signal = "saved"}').values("rewards")
    assert (reward["listen_s"], reward["rewards"]) == (200, {"m": 0.75})


def test_the_edges_of_the_window_are_inside_it():
    times = {"early": -HOUR - 0.001, "first": -HOUR, "last": HOUR, "late": HOUR + 0.001}
    result = run([event for id, time in times.items() for event in (impression(id), end(id, time, 1))], HOURLY)
    assert result.listen_s == {"early": 0, "first": 1, "last": 1, "late": 0}
    assert causes(result) == ["unmatched", "past_window"]


def test_one_impression_and_then_silence_earns_0():
    [reward] = run([impression("a")]).values("rewards")
    assert (reward["listen_s"], set(reward["rewards"].values())) == (0, {0})


def test_of_two_with_one_id_the_least_counts_whichever_came_first():
    events = [impression("a", 5, item="y"), impression("a", 5, item="x"), end("a", 9, 70), end("a", 8, 80)]
    for order in events, events[::-1]:
        result = run(order)
        assert [(each["item"], each["listen_s"]) for each in result.values("rewards")] == [("x", 80)]
        assert result.summary["duplicates"] == 2


@pytest.mark.slow
def test_every_record_delivered_twice_changes_no_sum_and_no_weight():
    evaluated = {"propensity": 0.25, "candidates": offered("a", "b")}
    events = [event for n in range(30) for event in stream(n, n * HOUR, 3 * n + 1, **evaluated)]
    once, twice = run(events), run(events * 2)
    assert (twice.records["rewards"], twice.models) == (once.records["rewards"], once.models)
    assert twice.summary == once.summary | {"duplicates": 60}


def test_the_state_drains_to_nothing(monkeypatch):
    stages, start = [], MatchProcessor.__init__
    monkeypatch.setattr(
        MatchProcessor, "__init__", lambda self, *given: (stages.append((self, given)), start(self, *given))[1]
    )
    result = run([*stream("a", 0, 45), end("nobody", 0, 1), impression("last", 100 * HOUR)], HOURLY, batch_records=1)
    [(stage, (_, buffer))] = stages
    join = stage.state.join
    assert causes(result) == ["unmatched"]
    assert [len(each) for each in (buffer, join.open, join.waiting, join.overdue, join.ends, join.claimed)] == [0] * 6
    assert len(join.shown) == 1  # the last id, which is remembered for two windows


@pytest.mark.parametrize(("missed_s", "alerts"), [(9, 0), (11, 1)])
def test_over_1_percent_of_playing_time_past_the_window_is_an_alert_that_names_it(missed_s, alerts):
    result = run([*stream("a", 0, 1000), end("a", 1.5 * HOUR, missed_s, id="more")], HOURLY)
    assert ["[join] window" in alert["message"] for alert in result.values("alerts")] == [True] * alerts


@pytest.mark.parametrize(
    ("played_s", "words"),
    [
        (HOUR + 36, None),
        (HOUR + 400, ["At least 10.0% of", '"a" reports 4,000 s. Raise [join] window']),
        (1_772_323_200, ["At least 50.0% of", '"a" reports 1,772,323,200 s. Check the unit']),
    ],
)
def test_time_that_is_cut_to_the_window_counts_toward_that_alert(played_s, words):
    alerts = run([impression("0"), *stream("a", 0, played_s)], HOURLY).values("alerts")
    assert [all(each in alert["message"] for each in words) for alert in alerts] == [True] * bool(words)


def test_one_wild_listening_time_does_not_outweigh_all_the_others():
    others = [event for n in range(120) for event in stream(n, 0, HOUR)]
    assert run([*others, *stream("wild", 0, 1_772_323_200)], HOURLY).values("alerts") == []
