"""The closed loop, over HTTP and a real broker. These tests leave no trace, so they share one running system."""

import base64
import json
import re
from collections import Counter

import pytest
from playwright.sync_api import expect
from pytest import approx

from harness.cluster import ROOT, Namespace
from harness.events import encoded, offered
from harness.running import run
from longplay import Decider, InvalidEvent
from longplay.schemas.events import MAX_REQUEST_BYTES
from tests.support.browser import chromium, opened
from tests.support.closed_loop import (
    BEARER,
    CANDIDATES,
    ROUND,
    SETTINGS,
    STOCK,
    TOKEN,
    WITH_ONE_KEY,
    System,
    decide,
)
from tests.support.tools import promtool

pytestmark = pytest.mark.kafka


@pytest.fixture(scope="module")
def system(broker, tmp_path_factory):
    with Namespace(broker.address, tmp_path_factory.mktemp("serving"), WITH_ONE_KEY + STOCK, {}).create() as space:
        yield System(space)


def test_it_is_uniform_with_no_snapshot_and_then_serves_what_was_learned(system):
    rounds = sorted(system.impressions, key=lambda shown: shown["time"][:19])
    assert {(shown["policy"], shown["snapshot"]) for shown in rounds[:ROUND]} == {("first", None)}
    assert {shown["propensity"] for shown in rounds[:ROUND]} == {0.1}
    assert {(shown["policy"], shown["snapshot"]) for shown in rounds[ROUND:]} == {("first", system.snapshots[0])}
    probabilities = Counter(round(shown["propensity"], 9) for shown in rounds[ROUND:])
    assert probabilities.keys() == {0.02, 0.82}
    assert probabilities[0.82] / ROUND == approx(0.82, abs=0.1)
    assert system.snapshots[1] > system.snapshots[0]


def test_the_live_policys_own_shadow_weights_are_1_and_the_rewards_are_those_of_a_backtest(system):
    own = system.summary["policies"]["first"]["long"]
    assert (own["n"], own["mean_weight"], own["ess"]) == (2 * ROUND, approx(1, abs=1e-12), approx(2 * ROUND))
    expected = run([*system.impressions, *system.stream_ends], SETTINGS + STOCK)
    assert system.rewards == dict(expected.records["rewards"])
    assert system.summary["streams"] > 50
    assert system.summary["policies"] == expected.summary["policies"]


def test_the_history_topic_holds_every_finished_period(system):
    def periods(topic):
        return {value for _, value in system.space.read(topic) if b'"final":true' in value}

    assert periods("internal.history") == periods("monitor") != set()


def test_a_server_s_metrics_pass_promtool_and_are_in_the_manual(system):
    text = system.open.get("/metrics")[1]
    promtool("check", "metrics", text=text)
    names = {name for name in re.findall(r"# TYPE (longplay_\w+)", text) if not name.endswith("_created")}
    manual = (ROOT / "docs/monitoring.md").read_text().partition("| server's metric |")[2]
    assert names == set(re.findall(r"longplay_\w+", manual))
    assert system.open.metric("longplay_decision_duration_seconds_count") >= 2 * ROUND


def test_the_dashboard_shows_the_running_system_and_can_be_turned_off(system):
    off = system.space.server(LONGPLAY_SERVE__DASHBOARD="false")
    with chromium() as browser, opened(browser, system.open.url.rstrip("/") + "/") as page:
        expect(page.locator(".counts b").first).to_have_text(str(2 * ROUND))
        expect(page.locator(".ranks tbody th")).to_have_count(len(system.summary["policies"]) + 1)
        expect(page.locator("#header")).to_contain_text("serving first")
        expect(page.locator("#history-chart .scatterlayer .point").first).to_be_attached()
    off.wait_until_ready()
    assert (off.get("/")[0], off.get("/dashboard/view.json")[0], off.end()) == (404, 404, 0)


def test_a_decider_in_this_process_decides_as_the_servers_do(system):
    space = system.space
    with Decider(space.config, bootstrap_servers=space.address, namespace=space.name) as decider:
        for id in range(50):
            [ours] = decider.decide(user="u", candidates=CANDIDATES, id=id, log=False)
            [theirs] = decide(system.open, id=id, log=False)["impressions"]
            assert ours | {"time": None} == theirs | {"time": None}
        assert ours["snapshot"] is not None
        with pytest.raises(InvalidEvent, match="slots") as refused:
            decider.decide(user="u", candidates=CANDIDATES, slots=3)
        assert refused.value.field == "slots"


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        (b"", 400, None),
        (b"user=u7", 400, None),
        (b"[]", 400, None),
        (b"\xff\xfe", 400, None),
        (b"[" * 100_000, 413, None),
        (b" " * (MAX_REQUEST_BYTES + 1), 413, None),
        (b" " * (MAX_REQUEST_BYTES + 100), 413, None),
        ({"candidates": offered("a")}, 400, "user"),
        ({"user": "u"}, 400, "candidates"),
        ({"user": "u", "candidates": offered("a"), "slots": 2}, 400, "slots"),
        ({"user": "u", "candidates": offered("a"), "context": [1]}, 400, "context"),
        ({"user": "u", "candidates": offered("a"), "context": {"tags": list(map(str, range(2000)))}}, 413, "context"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_a_4xx_that_names_the_field(system, body, status, field):
    before = system.open.metric("longplay_refused_requests_total")
    got, answer = system.open.get("/v1/decide", encoded(body))
    assert (got, json.loads(answer)["field"]) == (status, field)
    assert (field or "") in json.loads(answer)["message"]
    assert system.open.metric("longplay_refused_requests_total") == before + 1


@pytest.mark.parametrize(
    ("server", "headers", "status"),
    [
        ("open", {}, 200),
        ("open", {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ("open", {"Host": "[::1]:1"}, 200),
        ("open", {"Host": "elsewhere.invalid"}, 403),
        ("open", {"Host": "localhost.elsewhere.invalid"}, 403),
        ("open", {"Host": "[oops"}, 403),
        ("open", {"Origin": "http://elsewhere.invalid"}, 403),
        ("open", {"Origin": "null"}, 403),
        ("locked", BEARER, 200),
        ("locked", BEARER | {"Host": "longplay.invalid"}, 200),
        ("locked", {"Authorization": "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()}, 200),
        ("locked", {}, 401),
        ("locked", {"Authorization": f"Bearer {TOKEN}x"}, 401),
        ("locked", {"Authorization": "Bearer \xe9"}, 401),
        ("locked", {"Authorization": "Basic !"}, 401),
        ("locked", BEARER | {"Origin": "http://elsewhere.invalid"}, 403),
    ],
)
def test_all_but_the_probes_is_behind_the_token_the_host_and_the_origin(system, server, headers, status):
    server, request = getattr(system, server), encoded({"user": "u", "candidates": CANDIDATES, "log": False})
    assert server.get("/v1/decide", request, headers)[0] == status
    for path in ["/metrics", "/openapi.json", *["/"] * (status != 200)]:
        assert server.get(path, None, headers)[0] == status
    assert server.get("/livez", None, headers) == server.get("/readyz", None, headers) == (200, "ok\n")
    assert TOKEN not in server.log


def test_serve_says_why_it_cannot_listen(system):
    beyond, taken = (
        system.space.attempt("serve", *flag) for flag in (("--host", "a.invalid"), ("--port", system.open.port))
    )
    assert (beyond.exit_code, "Set [serve] token" in beyond.stderr) == (2, True)
    assert (taken.exit_code, "Change --port" in taken.stderr) == (1, True)


def test_simulate_says_why_it_got_no_decision(system):
    result = system.space.attempt("simulate", "--server", system.locked.url, "--impressions", 5)
    assert (result.exit_code, "status 401" in result.stderr, "[serve] token" in result.stderr) == (1, True, True)
