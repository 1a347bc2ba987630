"""The alerts on the input, on a live feed that is scripted minute by minute."""

import json
import random

import pytest

from harness.cluster import without_repeats
from harness.events import HOUR, at, encoded, end, impression, offered, stream
from harness.running import plan_of, run
from longplay.schemas.packed import Source
from longplay.schemas.records import Form, Record, form_of
from longplay.stages.intake.stage import IntakeStage, Probe
from tests.support.joined import Joined
from tests.support.simulation import Simulation

SETTINGS = 'join = {window = "10m", grace = "2m"}\nrewards.stream_30s = {kind = "threshold"}\n'


class Live:
    """The reward stage on the wall clock. Events reach Kafka a minute at a time, and it restarts at each."""

    def __init__(self, settings=SETTINGS):
        self.plan, self._offsets, self._packs = plan_of(settings), [0, 0], 0
        self.stage, self._intake = Joined(self.plan, shards=3), IntakeStage(self.plan.settings.join, None)
        self.now_s, self.alerts, self.rewarded, self.examples = 0, [], 0, []

    def minutes(self, count, events_of):
        for _ in range(count):
            events, self.now_s = events_of(self.now_s), self.now_s + 60
            for input, form in enumerate([Form.IMPRESSION, Form.STREAM_END]):
                self._feed(input, [event for event in events if form_of(event) is form])
            self.stage.restart()
        return self

    def _feed(self, input, events):
        start, now_ms = self._offsets[input], at(self.now_s)
        records = [Record(n, now_ms, encoded(event), None) for n, event in enumerate(events, start)]
        stop = self._offsets[input] = start + len(records)
        source = Source(input, str(input), str(input), 0)
        for pack in self._intake.pack(source, start, stop, records, Probe(now_ms, (1, 1), stop)):
            for output in self.stage.step(self._packs, pack):
                self.alerts += output.alerts
                self.rewarded += len(output.rewarded.outcomes.listen_s) if output.rewarded else 0
                self.examples += [output.examples] if output.examples else []
            self._packs += 1

    @property
    def kinds(self):
        return [alert.kind for alert in self.alerts]

    @property
    def standing(self):
        return self.stage.reward.report().monitor[0].standing


def traffic(now_s, every=2, size=60):
    """An impression each second, and one in `every` is played."""
    seconds = [now_s + 60 * n / size for n in range(size)]
    played = [end(str(second), second, 40) for second in seconds[::every]] if every else []
    return [impression(str(second), second) for second in seconds] + played


def silence(now_s):
    return traffic(now_s, every=None)


FAULTS = {
    "late_events": (lambda id, now_s: impression(id, now_s - 300), "raise [join] grace"),
    "unmatched_stream_ends": (lambda id, now_s: end(id, now_s, 1), "every impression is sent"),
    "dead_letters": (lambda id, now_s: impression(id, now_s, propensity=0), '"invalid_field"'),
}


def faulty(kind, size):
    return lambda now_s: traffic(now_s) + [FAULTS[kind][0](f"bad-{now_s}-{n}", now_s) for n in range(size)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_one_alert_while_it_lasts_and_another_when_it_comes_back(kind):
    live = Live().minutes(20, traffic)
    assert (live.kinds, live.standing) == ([], [])
    live.minutes(30, faulty(kind, 3))
    assert (live.kinds, live.standing) == ([kind], [kind])
    assert FAULTS[kind][1] in live.alerts[0].message
    while live.standing and live.now_s < 6 * HOUR:
        live.minutes(10, traffic)
    assert (live.kinds, live.standing) == ([kind], [])
    assert live.minutes(30, faulty(kind, 3)).kinds == [kind, kind]
    assert live.alerts[0].id != live.alerts[1].id


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_in_under_1_percent_of_events_is_no_alert(kind):
    live = Live().minutes(30, lambda now_s: faulty(kind, 1)(now_s) + traffic(now_s + 0.001, size=400))
    counts = live.stage.reward.progress().counts
    assert counts.late + counts.dead_letters >= 15
    assert live.kinds == []


def test_the_share_in_an_alert_is_the_true_one():
    [alert] = Live().minutes(1, faulty("dead_letters", 10)).alerts  # beside 60 impressions and 30 stream ends
    assert alert.message.startswith("10.0% of recent events")


@pytest.mark.slow
def test_thin_traffic_that_is_all_unusable_is_an_alert():
    live = Live().minutes(220, lambda now_s: [] if now_s % 1200 else [impression(now_s, now_s, propensity=0)])
    assert live.kinds == ["dead_letters"]


@pytest.mark.slow
def test_in_a_stall_rewards_go_out_and_nothing_is_learned_until_streams_return():
    live = Live().minutes(10, traffic).minutes(30, silence)
    assert live.kinds == live.standing == ["stream_ends_stalled"]
    assert live.alerts[0].severity == "critical"
    live.minutes(20, traffic).minutes(13, lambda now_s: [])
    assert (live.kinds, live.standing) == (["stream_ends_stalled"], [])

    # The run of zeros is from second 599 to 2399. With one stream in 2, 100 were due after some 200 of them.
    learned_s = {(time - at(0)) // 1000 for examples in live.examples for time in examples.time_ms.tolist()}
    assert set(range(3600)) - learned_s == set(range(799, 2400))
    assert (live.rewarded, live.stage.reward.progress().counts.skipped) == (3600, 1601)
    assert [each.first for each in live.examples[1:]] == [each.first + len(each) for each in live.examples[:-1]]


@pytest.mark.slow
def test_a_feed_that_only_trickles_raises_one_alert():
    live = Live().minutes(10, traffic).minutes(60, lambda now_s: traffic(now_s, None if now_s % 600 else 60))
    assert live.kinds == ["stream_ends_stalled"]


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.02, 0.5])
def test_probability_a_quiet_night_and_a_crawler_are_no_stall(rate):
    draw = random.Random(0)

    def events(probability):
        def of(now_s):
            shown = traffic(now_s, None, size=400)
            return shown + [end(each["id"], now_s, 40) for each in shown if draw.random() < probability]

        return of

    live = Live().minutes(15, events(rate)).minutes(15, events(rate / 4))
    live.minutes(15, lambda now_s: traffic(now_s) + [impression(n, now_s + 0.5) for n in range(9000 * (now_s == 1860))])
    assert live.rewarded > 21_000
    assert "stream_ends_stalled" not in live.kinds


def test_signals_with_no_playing_time_are_no_stall():
    def clicks(now_s):
        return [
            each | {"ms_played": 0, "signals": {"click": 1}} if "ms_played" in each else each for each in traffic(now_s)
        ]

    assert Live().minutes(10, traffic).minutes(25, clicks).kinds == []


def stalling_log():
    evaluated = {"propensity": 0.5, "candidates": offered("a", "b")}
    events = [event for n in range(40) for event in stream(n, n, 40, **evaluated)]
    events += [impression(n, n, **evaluated) for n in range(40, 200)]
    return events + stream(200, 200, 40, **evaluated)


@pytest.mark.parametrize("clock", ["wall", "replay"])
def test_a_backtest_never_stalls(clock):
    result = run(stalling_log(), f'join = {{clock = "{clock}"}}')
    assert (result.values("alerts"), result.summary["skipped"]) == ([], 0)
    assert result.summary["logged"]["stream_30s"]["n"] == 201


@pytest.mark.slow
@pytest.mark.parametrize(("clock", "skipped"), [("wall", 60), ("replay", 0)])
@pytest.mark.parametrize("seed", range(2))
def test_through_crashes_the_same_outcomes_are_skipped_and_a_repeated_alert_is_the_same(seed, clock, skipped):
    settings = SETTINGS.replace('"2m"', f'"2m", clock = "{clock}"') + 'policies.p = {explore = "uniform"}'
    simulation = Simulation(plan_of(settings + '\nworker = {checkpoint_every = "3s"}'), seed)
    simulation.produce(stalling_log() + [impression(f"bad{n}", n, propensity=0) for n in range(20)])
    summary = simulation.summary()
    assert (summary["skipped"], summary["logged"]["stream_30s"]["n"]) == (skipped, 201 - skipped)
    assert (b"skipped" in dict(simulation.broker.records(simulation.topics.models))) == bool(skipped)
    kinds = [json.loads(value)["kind"] for value in without_repeats(simulation.records("alerts")).values()]
    assert sorted(kinds) == ["dead_letters", "stream_ends_stalled"][: 1 + bool(skipped)]
