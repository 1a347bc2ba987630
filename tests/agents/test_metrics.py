"""A real worker on the wall clock: what comes out, and its /metrics."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from harness.cluster import samples
from harness.events import offered
from tests.support.tools import promtool, tool

pytestmark = pytest.mark.kafka

SETTINGS = """
intake = {start = "latest"}
join = {window = "3s", grace = "3s"}
rewards.stream = {kind = "threshold", seconds = 1}
policies.even = {explore = "uniform"}
"""


def test_events_sent_now_come_out_in_silence_and_the_metrics_say_what_happened(namespace):
    space = namespace(SETTINGS).create()
    space.send("impressions", [b"from before the start"], partition=2)
    worker = space.worker()
    space.wait(lambda: space.status().get("time"), "the clock, which needs every partition")
    skipped = samples(worker)["longplay_records_fetched_total", "intake", "impressions"]
    now_ms = int(time.time() * 1000)
    shown = {"time": now_ms, "user": "u", "item": "a", "propensity": 0.5, "candidates": offered("a", "b")}
    space.send("impressions", [shown | {"id": n} for n in (1, 2, 3, 4, 4)] + [shown] * 12, partition=2)
    space.send("stream-ends", [{"id": 1, "impression": 1, "time": now_ms, "ms_played": 2000}])
    space.wait(lambda: samples(worker).get(("longplay_open_impressions",)) == 5, "open impressions")
    space.wait(lambda: ("longplay_policy_value", "stream", "even") in samples(worker), "an estimate")

    space.wait_for_rewards()
    assert {each["impression"]: each["listen_s"] for each in space.values("rewards")} == {
        "1": 2,
        "2": 0,
        "3": 0,
        "4": 0,
    }
    places = {(each["topic"], each["partition"], each["offset"], each["file"]) for each in space.values("dead-letters")}
    assert places == {(space.topic("impressions"), 2, offset, None) for offset in range(6, 18)}

    assert "Alert dead_letters (warning): " in worker.log
    found = samples(worker)
    expected = {
        ("longplay_records_fetched_total", "intake", "impressions"): skipped + 17,
        ("longplay_records_fetched_total", "intake", "stream-ends"): 1,
        ("longplay_lag_records", "intake", "impressions"): 0,
        ("longplay_open_impressions",): 0,
        ("longplay_closed_impressions_total",): 4,
        ("longplay_streams_total",): 1,
        ("longplay_duplicate_events_total",): 1,
        ("longplay_dead_letters_total", "missing_field"): 12,
        ("longplay_dead_letters_total", "unmatched"): 0,
        ("longplay_alerts_total", "dead_letters"): 1,
        ("longplay_alert_standing", "dead_letters"): 1,
        ("longplay_alert_standing", "stream_ends_stalled"): 0,
        ("longplay_policy_value", "stream", "even"): 0.25,
        ("longplay_policy_effective_samples", "stream", "even"): 4,
        ("longplay_logged_value", "learn", "stream"): 0.25,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert 3 <= found["longplay_clock_age_seconds", "match"] <= found["longplay_clock_age_seconds", "learn"] + 1 < 60
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    assert {name for name, *_ in found if name.startswith("longplay")} <= set(re.findall(r"longplay_\w+", manual))
    promtool("check", "metrics", text=worker.get("/metrics")[1])

    [command] = re.findall(r"^\$ kcat (.*)", manual, re.MULTILINE)
    arguments = command.replace("localhost:9092", space.address).replace("longplay.", f"{space.name}.").split()
    letters = subprocess.run([tool("kcat"), *arguments], capture_output=True, check=True, timeout=60).stdout
    assert [json.loads(line)["field"] for line in letters.splitlines()] == ["id"] * 5
