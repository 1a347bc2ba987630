"""One open page of a real server, through the failures of the worker and of a broker of its own."""

import itertools
import json
import re
import signal
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from harness.broker import Broker
from harness.cluster import Namespace, eventually
from harness.events import offered

pytestmark = pytest.mark.kafka

SETTINGS = """
join = {window = "1s", grace = "1s"}
learn = {snapshot_every = "2s", delay = "5s"}
rewards.played = {kind = "threshold"}
policies.first = {reward = "played"}
policies.second = {explore = "uniform"}
"""
NEW_INSTALL = re.compile("No results yet|no alerts|No check is failing")


def decide(space, server, count, played):
    body = json.dumps({"user": "u", "candidates": offered("a", "b")})
    shown = [json.loads(server.get("/v1/decide", body)[1])["impressions"][0] for _ in range(count)]
    if played:
        ends = [{"id": "e", "impression": each["id"], "time": each["time"], "ms_played": 500} for each in shown]
        space.send("stream-ends", ends)
    return shown[-1]


@pytest.mark.long
def test_the_page_says_what_is_down_and_is_green_only_when_all_was_just_checked(java, visit, tmp_path):
    (tmp_path / "broker").mkdir()
    with Broker(tmp_path / "broker") as broker, Namespace(broker.address, tmp_path, SETTINGS, {}) as space:
        server = space.server()
        reason = eventually(lambda: (answer := server.get("/readyz")) and "topics create" in answer[1] and answer, "it")
        page = visit(f"{server.url}/")
        header, warnings, green = page.locator("header"), page.locator("#warnings"), page.locator(".badge.well")
        expect(warnings).to_contain_text(reason[1].strip().replace("`", ""))
        assert not NEW_INSTALL.search(page.inner_text("body"))

        space.create()
        expect(warnings).to_contain_text("No worker has reported. Start")
        worker = space.worker()
        expect(green).to_have_text("No check is failing", timeout=180_000)
        expect(header).to_contain_text("Live · serving first")
        eventually(lambda: decide(space, server, 20, played=True)["snapshot"], "a snapshot")

        # A stall: for many periods of snapshots, impressions come and nothing is learned.
        space.wait(lambda: decide(space, server, 50, played=False) and space.status()["skipped"], "a stall")
        stalled_ms = int(time.time() * 1000)
        while time.time() * 1000 < stalled_ms + 12_000:
            decide(space, server, 5, played=False)
            time.sleep(0.2)
        assert server.metric("longplay_snapshot_stale") == 0
        expect(warnings).to_contain_text(re.compile(r"Stream ends stalled\. It has lasted since 20\S+ \S+ UTC, when"))
        alerts = [alert for alert in space.values("alerts") if alert["kind"] == "stream_ends_stalled"]
        assert alerts[-1]["message"] in space.do("status", "--json").stderr
        assert "Stale snapshot" not in page.inner_text("#health")
        eventually(lambda: decide(space, server, 40, played=True) and green.count(), "the stall to end")

        worker.end(signal.SIGKILL)
        expect(warnings).to_contain_text("No worker has reported since 20")
        assert (green.count(), "Not live" in header.inner_text()) == (0, True)
        silence = re.search(r"No worker has reported since \S+", warnings.inner_text())[0]
        assert all(silence in space.do("status", *flags).stderr for flags in ([], ["--json"]))

        space.do("promote", "second")
        expect(header).to_contain_text("serving second")
        space.do("rollback")
        expect(header).to_contain_text("serving first")
        snapshot = decide(space, server, 1, played=False)["snapshot"]
        space.do("promote", "first", "--snapshot", snapshot)
        expect(header).to_contain_text(f"serving first, pinned to snapshot {snapshot}")

        broker.kill()
        expect(warnings).to_contain_text(f"Kafka at {broker.address}")
        assert "No worker" not in warnings.inner_text()
        assert "Not live" in header.inner_text()
        late = space.server()
        reason = eventually(lambda: (answer := late.get("/readyz")) and "Kafka at" in answer[1] and answer, "it")
        page = visit(f"{late.url}/")
        expect(page.locator("#warnings")).to_contain_text(reason[1].strip())
        assert not NEW_INSTALL.search(page.inner_text("body"))

        # The first server cannot tell a worker that reconnects from one that is gone, so for a while it blames none.
        broker.start()
        expect(warnings).to_contain_text("Kafka answers again", timeout=120_000)
        assert (green.count(), "Start longplay worker" in warnings.inner_text()) == (0, False)
        expect(warnings).to_contain_text("Start longplay worker", timeout=120_000)


HARMFUL = """
join = {window = "20s", grace = "1s"}
learn = {snapshot_every = "2s", delay = "5s"}
goal = {metric = "played", baseline = "good"}
serve = {live = "good", challengers = {alike = 0.05}}
rewards.played = {kind = "threshold", seconds = 0.1}
policies.good = {scores = "good", epsilon = 0}
policies.alike = {scores = "good", epsilon = 0}
policies.useless = {scores = "useless", epsilon = 0}
rollout.hold = "10s"
"""


@pytest.mark.long
def test_the_page_tells_of_first_results_a_harmful_rollout_its_end_and_traffic_that_stops(namespace, visit):
    space = namespace(HARMFUL).create()
    space.worker().wait_until_ready()
    server = space.server().wait_until_ready()
    page = visit(f"{server.url}/")
    warnings = page.locator("#warnings")
    expect(page.locator("header")).to_contain_text("serving good · challenger alike (5%)")
    space.do("promote", "useless", "--share", 0.5)
    expect(page.locator("header")).to_contain_text("to 50%, useless")

    candidates = [{"id": "a", "scores": {"good": 1, "useless": 0}}, {"id": "b", "scores": {"good": 0, "useless": 1}}]
    users = itertools.count()
    times = []

    def traffic():
        bodies = [json.dumps({"user": next(users), "candidates": candidates}) for _ in range(100)]
        shown = [json.loads(server.get("/v1/decide", body)[1])["impressions"][0] for body in bodies]
        times.append(shown[-1]["time"])
        played = [each for each in shown if each["item"] == "a"]
        space.send(
            "stream-ends", [{"id": 1, "impression": e["id"], "time": e["time"], "ms_played": 500} for e in played]
        )
        return True

    traffic()
    expect(warnings).to_contain_text("The first results are due by 20")
    space.wait(lambda: traffic() and "harms" in warnings.inner_text(), "the notice")
    assert "useless is surely worse than good" in page.inner_text("#warnings .critical")
    assert page.title().startswith("⚠ A rollout harms the goal")
    assert (page.inner_text("#rollout .head .badge"), page.locator(".badge.well").count()) == ("harmful", 0)

    before = datetime.now(UTC)
    space.do("rollback")
    minutes = "|".join(f"{each:%Y-%m-%d %H:%M}" for each in (before, datetime.now(UTC)))
    expect(page.locator("#rollout")).to_contain_text(re.compile(f"rolled back at ({minutes}) UTC"))
    expect(warnings).not_to_contain_text("harms")

    last = f"{datetime.fromisoformat(times[-1]):%Y-%m-%d %H:%M} UTC"
    expect(warnings).to_contain_text(f"No impression since {last}", timeout=240_000)
    assert f"impressions up to {last}" in page.inner_text("header")
