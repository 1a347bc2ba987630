"""The checks of a verdict on a real broker: the same answer as a backtest, and every way of being told."""

import json
import time

import numpy as np
import pytest

from harness.events import end, impression, write_log
from harness.running import run_files

pytestmark = pytest.mark.kafka
SETTINGS = """
join = {window = "1h", clock = "replay"}
goal = {metric = "streamed", baseline = "old"}
rewards.streamed.kind = "threshold"
policies = {old.scores = "old", new.scores = "new"}
"""
SCORES = {"a": {"old": 2, "new": 0}, "b": {"old": 1, "new": 1}, "c": {"old": 0, "new": 2}}


def cached_shelves(count=3000):
    """Each user's shelf of two is drawn once, and logged at every view. A crawler has a fifth of the views."""
    random = np.random.default_rng(0)
    drawn = [random.permutation(list(SCORES)).tolist() for _ in range(61)]
    for n in range(count):
        user = 60 if n % 5 == 0 else int(random.integers(60))
        for slot in range(2):
            left = [{"id": item, "scores": SCORES[item]} for item in sorted(drawn[user][slot:])]
            fields = {"decision": n, "position": slot, "propensity": 1 / len(left), "candidates": left}
            yield impression(f"{n}-{slot}", 60 * n + slot, user=user, item=drawn[user][slot], **fields)
            if user < 60 and random.random() < 0.4:
                yield end(f"{n}-{slot}", 60 * n + 30, 60)


@pytest.mark.long
def test_workers_hold_the_verdict_back_as_a_backtest_does_through_a_restart_and_say_why(namespace, tmp_path):
    events = sorted(cached_shelves(), key=lambda event: event["time"])
    logs = [write_log(tmp_path / "early.jsonl", events[:4001]), write_log(tmp_path / "late.jsonl", events[4001:])]
    space = namespace(SETTINGS).create()
    expected = run_files(logs, space.plan)
    space.do("publish", logs[0], "--more")
    first = space.worker()
    space.wait(lambda: space.status().get("impressions"), "the first impressions")
    assert first.end() == 0
    space.do("publish", logs[1])
    worker = space.worker()
    space.wait(lambda: space.status() == expected.summary, f"the summary {expected.summary}")

    assert "a cached shelf" in expected.summary["goal"]["message"]
    kinds = {"repeated_draws", "dominant_account"}
    alerts = [
        [each for each in found if each["kind"] in kinds]
        for found in (space.values("alerts"), expected.values("alerts"))
    ]
    assert {each["kind"] for each in alerts[0]} == kinds
    assert sorted(map(json.dumps, alerts[0])) == sorted(map(json.dumps, alerts[1]))
    space.wait(lambda: all(f"\n{kind}: " in worker.get("/readyz")[1] for kind in kinds), "both in /readyz")
    status = space.do("status")
    assert "Each draw is fresh: failed." in " ".join(status.stdout.split())
    assert "the alert repeated_draws stands" in status.stderr


def test_a_path_that_stops_matching_raises_an_alert_and_one_user_is_said_to_be_too_few_to_check(namespace):
    paths = '[intake.impressions]\nid = "id"\ntime = "time"\nuser = "user"\nitem = "item"\npropensity = "chance"'
    space = namespace(f'join = {{window = "8s", grace = "1s"}}\n{paths}\ncandidates = "candidates"').create()
    worker = space.worker().wait_until_ready()
    now = {"time": int(time.time() * 1000), "candidates": ["a", "b"]}
    space.send("impressions", [json.dumps(impression(n, chance=0.5) | now).encode() for n in range(1200)])
    space.wait(lambda: "\nnot_run: " in worker.get("/readyz")[1], "the checks that have not run")
    now["time"] = int(time.time() * 1000)
    space.send("impressions", [json.dumps(impression(n, odds=0.5) | now).encode() for n in range(1200, 2400)])
    space.wait(lambda: "\nunread_path: " in worker.get("/readyz")[1], "the warning")
    [alert] = (each for each in space.values("alerts") if each["kind"] == "unread_path")
    assert alert["message"].startswith('None of the last 1,000 records of [intake.impressions] has "chance".')
