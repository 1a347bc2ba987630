"""The closed loop, over HTTP and a real broker. Tests that leave no trace share one running system."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from playwright.sync_api import expect
from pytest import approx

from harness.cluster import ROOT, Namespace, without_repeats
from harness.events import encoded, offered
from harness.running import longplay, run
from longplay import Client, Decider, InvalidEvent
from longplay.schemas.events import MAX_REQUEST_BYTES
from tests.support.browser import chromium, opened
from tests.support.tools import promtool, tool

pytestmark = pytest.mark.kafka

SETTINGS = """
join = {window = "2s", grace = "3s"}
learn = {snapshot_every = "1s", delay = "2s"}
shadow = {period = "1s", reward_models = false}
rewards.long = {kind = "mean"}
policies.first = {reward = "long", epsilon = 0.2}
policies.second = {reward = "long", epsilon = 0.6}
policies.stock = {reward = "long", epsilon = 0.4, model = "river.linear_model.LinearRegression"}
policies.ranked = {scores = "mine", epsilon = 0.0}
"""
WITH_ONE_KEY = f'worker.state_dir = "a/state"\n{SETTINGS}'
TOKEN = "only-the-test-knows-this"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
CANDIDATES = [
    {"id": f"{genre}-1", "features": {"genre": genre}, "scores": {"mine": n}}
    for n, genre in enumerate(["sleep", "jazz"])
]
ROUND = 400


def decide(server, **fields):
    status, body = server.get("/v1/decide", encoded({"user": "u", "candidates": CANDIDATES} | fields), BEARER)
    assert status == 200, body
    return json.loads(body)


def serving(server):
    [shown] = decide(server, log=False)["impressions"]
    return shown["policy"], shown["snapshot"]


def logged(space):
    return [json.loads(value) for _, value in space.read("impressions")]


def listened(space, user):
    space.wait_for_rewards()
    return {reward["impression"]: reward["listen_s"] for reward in space.values("rewards") if reward["user"] == user}


class System:
    """A worker and two servers, after two rounds of simulated traffic. Each round is learned before the next."""

    def __init__(self, space):
        self.space, self.worker = space, space.worker()
        self.open, self.locked = space.server(), space.server(LONGPLAY_SERVE__TOKEN=TOKEN)
        for process in space.processes:
            process.wait_until_ready()
        self.snapshots = [self._play(number) for number in (1, 2)]
        self.impressions, self.summary = logged(space), space.status()
        self.stream_ends = [value for _, value in space.read("stream-ends")]
        space.wait_for_rewards()
        self.rewards = without_repeats(space.read("rewards"))

    def _play(self, number):
        """Returns the snapshot that holds all of this round."""
        pace = "--impressions", ROUND, "--rate", ROUND, "--speed", 10_000
        self.space.do("simulate", "--server", self.open.url, *pace)
        self.space.wait_for_status(impressions=number * ROUND, open_impressions=0)
        last_second = max(shown["time"][:19] for shown in logged(self.space))
        self.space.wait(lambda: (serving(self.open)[1] or "")[:19] > last_second, "the snapshot")
        return serving(self.open)[1]

    def wait_until_all_serve(self, *expected):
        servers = [each for each in self.space.processes[1:] if each.expected_to_run]
        self.space.wait(lambda: {serving(server) for server in servers} == {expected}, f"all to serve {expected}")


@pytest.fixture(scope="module")
def system(broker, tmp_path_factory):
    with Namespace(broker.address, tmp_path_factory.mktemp("serving"), WITH_ONE_KEY, {}).create() as space:
        yield System(space)


@pytest.fixture
def own_system(namespace):
    return System(namespace(WITH_ONE_KEY).create())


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
    expected = run([*system.impressions, *system.stream_ends], SETTINGS)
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


def test_promote_and_rollback_reach_every_server_and_survive_a_restart(own_system):
    system = own_system
    space, (older, newest) = system.space, system.snapshots
    assert "nothing to undo" in space.attempt("rollback").stderr
    assert 'Did you mean "second"' in space.attempt("promote", "secnod").stderr
    assert older in space.attempt("promote", "second", "--snapshot", "yesterday").stderr
    assert "which in the workers' settings is first" in space.do("status").stdout
    refused = longplay("promote", "baseline", variables=space.variables)  # of the default settings
    assert (refused.exit_code, "The workers run first, second" in refused.stderr) == (1, True)

    space.do("promote", "stock")
    system.wait_until_all_serve("stock", newest)
    assert "Servers now serve stock." in space.do("status").stdout
    for _ in range(2):  # the repeat must not use up a rollback
        live = json.loads(space.do("promote", "second", "--snapshot", older, "--json").stdout)
    assert (live["policy"], live["snapshot"], live["snapshots"][-1]) == ("second", older, newest)
    system.wait_until_all_serve("second", older)
    space.do("promote", "ranked")
    system.wait_until_all_serve("ranked", None)
    [shown] = decide(system.locked, log=False)["impressions"]
    assert (shown["item"], shown["propensity"]) == ("jazz-1", 1)

    assert json.loads(space.do("rollback", "--json").stdout) == live
    assert system.open.end() == 0
    system.open = space.server().wait_until_ready()
    assert serving(system.open) == ("second", older), "its very first answer"
    for expected in ("stock", newest), ("first", newest):
        space.do("rollback")
        system.wait_until_all_serve(*expected)
    assert [each.log for each in space.processes if "ERROR" in each.log] == []


def test_a_server_without_the_signing_key_keeps_its_policy_and_every_view_says_why(namespace, tmp_path):
    own_system = System(namespace(WITH_ONE_KEY.replace('Regression"', 'Regression", features = "named"')).create())
    space, newest = own_system.space, own_system.snapshots[1]
    keyless = space.server(LONGPLAY_WORKER__STATE_DIR=str(tmp_path / "empty")).wait_until_ready()
    promoted = space.do("promote", "stock")
    assert ("no [worker] signing_key" in promoted.stderr, "now serve" in promoted.stdout) == (True, False)
    [alert] = space.wait(lambda: space.status()["critical_alerts"], "the alert")
    assert alert["message"].startswith("stock is not served, and first is. Its snapshot")
    assert keyless.get("/readyz") == (200, f"ok\npolicy_not_served: {alert['message']}\n")
    assert keyless.metric("longplay_policies_not_served") == 1
    space.wait(lambda: serving(own_system.open) == ("stock", newest), "the server that has the key")
    assert serving(keyless) == ("first", newest)
    space.do("rollback")
    space.wait(lambda: space.status()["critical_alerts"] == [], "the alert to end")

    lost = space.server(LONGPLAY_WORKER__STATE_DIR=str(tmp_path / "empty"), LONGPLAY_SERVE__LIVE="stock")
    status, text = space.wait(lambda: (found := lost.get("/readyz")) and "signing_key" in found[1] and found, "why")
    assert (status, "stock chooses at random" in text) == (503, True)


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


def test_a_policy_added_in_a_new_group_catches_up_as_if_it_had_always_been_there(own_system, tmp_path):
    system, space = own_system, own_system.space
    added = 'policies.twin = {reward = "long", epsilon = 0.6, group = "trial"}'
    with Namespace(space.address, tmp_path / "wider", SETTINGS + added, {}, space.name).create() as wider:
        wider.worker("learn-trial")
        wider.wait(lambda: wider.status()["policies"].get("twin", {}).get("long", {}).get("n") == 2 * ROUND, "twin")
        twin, second = (wider.status()["policies"][name]["long"] for name in ("twin", "second"))
        assert "twin" in space.status()["policies"], "though these settings lack it"
        wider.do("promote", "twin")
        with chromium() as browser, opened(browser, system.open.url.rstrip("/") + "/") as page:
            expect(page.locator("#warnings")).to_contain_text("twin is being served. This server's settings lack it")
        wider.do("rollback")
        system.wait_until_all_serve("first", system.snapshots[1])
    widened = {"lower": None, "upper": None}  # its worker shares the probability of error among one more policy
    assert twin | widened == second | widened


def retry(system):
    return [decide(server, user="again", id="d", slots=2) for server in (system.open, system.locked, system.open)]


def decide_and_report(space):
    where = {"bootstrap_servers": space.address, "namespace": space.name}
    with Decider(space.config, **where) as decider, Client(space.config, **where) as client:
        seen, _ = decider.decide(user=7, candidates=CANDIDATES, id="by hand", slots=2, log=False)
        [automatic] = decider.decide(user=7, candidates=CANDIDATES, id="automatic")
        client.send_impression(**seen)
        for piece, shown in enumerate([seen, seen, automatic]):
            client.send_stream_end(id=piece, impression=shown["id"], ms_played=250, time=shown["time"])
    assert decider.unlogged == 0


def test_retries_count_once_and_a_program_reports_only_what_it_showed(own_system):
    space, answers = own_system.space, retry(own_system)
    decide_and_report(space)

    assert [answer["logged"] for answer in answers] == [True] * 3
    assert len({tuple((shown["id"], shown["item"]) for shown in answer["impressions"]) for answer in answers}) == 1
    space.wait_for_status(impressions=2 * ROUND + 4, duplicates=4, open_impressions=0)
    assert listened(space, "7") == {"by hand-1": 0.5, "automatic-1": 0.25}
    sent = [shown for answer in answers for shown in answer["impressions"]]
    assert sorted(map(encoded, sent)) == sorted(encoded(each) for each in logged(space) if each["user"] == "again")
    counted = [
        (reward["impression"], reward["time"]) for reward in space.values("rewards") if reward["user"] == "again"
    ]
    assert sorted(counted) == [(shown["id"], shown["time"]) for shown in answers[0]["impressions"]], "the earliest"


def test_the_examples_in_the_docs_work(own_system, tmp_path):
    system = own_system
    tool("kcat")
    space, docs = system.space, "".join((ROOT / "docs" / name).read_text() for name in ("events.md", "serving.md"))
    places = {"localhost:9092": space.address, "localhost:8470": system.open.url, "-t longplay": f"-t {space.name}"}
    lines = re.findall(r"^\$ (.*(?:kcat -P|curl ).*)", docs, re.MULTILINE)
    programs = re.findall(r"```text\n(import longplay\n.*?)```", docs, re.DOTALL)
    assert (len(lines), len(programs)) == (2, 2)
    shutil.copy(space.config, tmp_path / "longplay.toml")
    variables = {name: text for name, text in os.environ.items() if "proxy" not in name.lower()} | space.variables
    for command in [*(["sh", "-c", line] for line in lines), *([sys.executable, "-c", text] for text in programs)]:
        command[-1] = re.sub("|".join(places), lambda match: places[match[0]], command[-1])
        done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    simulated = {shown["id"] for shown in system.impressions}  # that world has a listener u7 too
    space.wait(
        lambda: len(listened(space, "u7").keys() - simulated) == 6, "the rewards of four impressions and two cards"
    )
    assert listened(space, "u7").items() >= {"imp-1": 0, "imp-2": 1.5}.items()
