"""The closed loop under commands and more traffic. Each test leaves a trace, so it has a system of its own."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from harness.cluster import ROOT, Namespace
from harness.events import encoded
from harness.running import longplay
from longplay import Client, Decider
from tests.support.browser import chromium, opened
from tests.support.closed_loop import CANDIDATES, ROUND, SETTINGS, STOCK, WITH_ONE_KEY, System, decide, logged, serving
from tests.support.tools import tool

pytestmark = [pytest.mark.kafka, pytest.mark.long]


def listened(space, user):
    space.wait_for_rewards()
    return {reward["impression"]: reward["listen_s"] for reward in space.values("rewards") if reward["user"] == user}


@pytest.fixture
def own_system(namespace):
    return System(namespace(WITH_ONE_KEY).create())


def test_promote_and_rollback_reach_every_server_and_survive_a_restart(namespace):
    system = System(namespace(WITH_ONE_KEY + STOCK).create())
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
    named = STOCK.replace('Regression"', 'Regression", features = "named"')
    own_system = System(namespace(WITH_ONE_KEY + named).create())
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
