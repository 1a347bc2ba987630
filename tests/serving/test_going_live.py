"""From history to a finished ramp, on a real broker, with two servers."""

import json
import signal
import threading
import time
from contextlib import contextmanager
from itertools import count

import pytest
from playwright.sync_api import expect

from harness.cluster import Namespace, samples
from harness.events import encoded, write_log
from harness.running import longplay
from longplay import Client, Decider
from longplay.simulation.live import Pace, simulate_live
from longplay.simulation.traffic import Traffic
from longplay.streams.commands.promote import rollback
from tests.support.browser import chromium, opened
from tests.support.tools import promtool

pytestmark = pytest.mark.kafka

SETTINGS = """
join = {window = "1s", grace = "2s"}
learn = {snapshot_every = "2s", delay = "30s"}
shadow = {reward_models = false}
goal = {metric = "saved", guardrails = {played = 0.1}}
rollout = {steps = [0.05, 0.25, 0.5], hold = "3s"}
serve = {live = "ranker"}
rewards.played = {kind = "threshold", seconds = 0.1}
rewards.saved = {kind = "signal", signal = "saved"}
policies.ranker = {scores = "mine", epsilon = 0.5}
policies.learned = {reward = "saved", epsilon = 0.1, params = {bits = 10}}
policies.bad = {scores = "wrong", epsilon = 0.0}
"""
CANDIDATES = [
    {"id": "loved", "scores": {"mine": 1, "wrong": 0}},
    {"id": "liked", "scores": {"mine": 2, "wrong": 0}},
    {"id": "skipped", "scores": {"mine": 0, "wrong": 1}},
]


def stream_end(shown):
    """Of every item but one, all is played. Only one is ever saved."""
    played = {"ms_played": 200 * (shown["item"] != "skipped"), "signals": {"saved": shown["item"] == "loved"}}
    return {"id": 1, "impression": shown["id"]} | played


def decide(server, user, **fields):
    status, body = server.get("/v1/decide", encoded({"user": user, "candidates": CANDIDATES} | fields))
    assert status == 200, body
    return json.loads(body)["impressions"][0]


def policies(server):
    return [decide(server, user, log=False)["policy"] for user in range(200)]


@contextmanager
def traffic(space):
    stop, servers = threading.Event(), [each for each in space.servers if each.expected_to_run]

    def visit():
        with Client(space.config, bootstrap_servers=space.address, namespace=space.name) as client:
            for user in count():
                client.send_stream_end(**stream_end(decide(servers[user % 2], user % 5000)))
                if stop.wait(0.003):
                    return

    thread = threading.Thread(target=visit)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def wait_for_rollout(space, **fields):
    def matching():
        return (rollout := space.status().get("rollout") or {}).items() >= fields.items() and rollout

    return space.wait(matching, f"the rollout {fields}")


@pytest.fixture
def new(namespace):
    """It has topics, and a log of its history."""
    space = namespace(SETTINGS).create()
    start_ms, events = int(time.time() * 1000) - 86_400_000, []
    for n in range(600):
        shown = {"id": f"old-{n}", "time": start_ms + 1000 * n, "user": n, "item": CANDIDATES[n % 3]["id"]}
        events += [shown, stream_end(shown) | {"time": shown["time"] + 200}]
    space.history = write_log(space.folder / "history.jsonl", events)
    return space


@pytest.fixture
def space(new):
    """It is backfilled, and has a worker and two servers."""
    new.do("backfill", new.history)
    new.first_worker, new.servers = new.worker(), [new.server(), new.server()]
    for process in new.processes:
        process.wait_until_ready()
    new.wait_for_status(impressions=0)
    return new


def test_a_worker_waits_for_a_backfill_that_was_cut_off_and_a_servers_first_decision_is_trained(new, monkeypatch):
    space = new
    with monkeypatch.context() as patch:
        patch.setattr(
            "longplay.agents.embedded.backfill.snapshot_records", lambda *_: (_ for _ in ()).throw(ConnectionError)
        )
        assert "run this backfill again" in space.attempt("backfill", space.history).stderr
    worker = space.worker()
    worker.wait_for_log("Waiting for `longplay backfill`")
    assert worker.get("/readyz")[0] == 503
    done = json.loads(space.do("backfill", space.history, "--json").stdout)
    assert (done["impressions"], list(done["snapshots"])) == (600, ["learned"])

    trial = space.server(LONGPLAY_SERVE__LIVE="learned").wait_until_ready()
    shown = decide(trial, "u", log=False, id="first")
    assert (shown["snapshot"], shown["item"]) == (done["until"], "loved")
    trial.end()
    worker.wait_until_ready()
    space.wait_for_status(impressions=0, rollout=None)
    refused = space.attempt("backfill", space.history)
    assert (refused.exit_code, "--namespace NEW" in refused.stderr) == (1, True)


def test_what_cannot_be_rolled_out_is_refused_with_the_reason(new, tmp_path):
    space = new
    for arguments, words in [
        (["learned", "--share", "5"], "such as 0.05 for 5%"),
        (["learned", "--share", "nan"], "such as 0.05 for 5%"),
        (["learned", "--share", "1", "--ramp"], "below 1"),
        (["ranker", "--share", "0.05"], "its own control"),
    ]:
        result = space.attempt("promote", *arguments)
        assert (result.exit_code > 0, words in result.stderr) == (True, True), result.output
    aimless = Namespace(space.address, tmp_path / "aimless", SETTINGS.replace("goal =", "# "), {}, space.name)
    assert "--ramp needs a [goal]" in aimless.attempt("promote", "learned", "--ramp").stderr
    assert b"promotions" not in dict(space.read("internal.models"))


def test_a_share_is_the_same_users_on_every_server_and_in_a_decider_until_rollback(space):
    one, other = space.servers
    space.do("promote", "learned", "--share", "0.2")
    few = space.wait(lambda: "learned" in (found := policies(one)) and found == policies(other) and found, "the share")
    assert 15 < few.count("learned") < 70
    assert "End that with `longplay rollback`" in space.attempt("promote", "bad", "--share", "0.1").stderr
    space.do("promote", "learned", "--share", "0.6")
    space.wait(lambda: policies(one).count("learned") > 85, "the higher share")
    more = policies(one)
    assert all(now == "learned" for before, now in zip(few, more, strict=True) if before == "learned")
    place = {"bootstrap_servers": space.address, "namespace": space.name}
    with Decider(space.config, **place) as decider, Client(space.config, **place) as client:
        answers = [decider.decide(user=user, candidates=CANDIDATES, log=False)[0] for user in range(200)]
        assert [shown["policy"] for shown in answers] == more
        for shown in answers:
            client.send_impression(**shown)
            client.send_stream_end(**stream_end(shown))
    rollout = space.wait(lambda: (found := space.status()["rollout"])["started"] and found, "the Decider's impressions")
    assert (rollout["policy"], rollout["control"], rollout["share"]) == ("learned", "ranker", 0.6)
    assert rollout["state"] == "holding"

    assert "rolled back at 20" in space.do("rollback").stdout
    space.wait(lambda: {*policies(one), *policies(other)} == {"ranker"}, "the rollback")
    assert space.status()["rollout"]["state"] == "rolled_back"


@pytest.mark.long
def test_a_harmful_ramp_rolls_back_by_itself_and_every_view_says_why(space):
    one, other = space.servers
    assert "no [rollout] guardrails" in space.do("promote", "bad", "--ramp").stderr
    with traffic(space):
        rollout = wait_for_rollout(space, policy="bad", state="rolled_back")
    space.wait(lambda: {*policies(one), *policies(other)} == {"ranker"}, "the rollback")
    assert "bad is surely worse than ranker" in rollout["message"]
    assert rollout["harmed"] == (["saved", "played"] if "saved is" in rollout["message"] else ["played"])
    metric = rollout["harmed"][0]
    assert [alert["kind"] for alert in space.values("alerts")].count("rolled_back") == 1
    assert space.do("status").stdout.startswith("CRITICAL: rolled_back")
    assert samples(one)["longplay_rollout_state", "ranker", "bad", "rolled_back"] == 1
    space.wait(lambda: samples(space.first_worker).get(("longplay_rollout_lift", metric, "bad")) == -1, "the metrics")
    for process in one, space.first_worker:
        promtool("check", "metrics", text=process.get("/metrics")[1])
    with chromium() as browser, opened(browser, one.url + "/") as page:
        expect(page.locator("#rollout .head")).to_contain_text("rolled back")
        expect(page.locator("#rollout")).to_contain_text("surely worse")
        expect(page.locator("#rollout tbody tr", has_text=metric)).to_contain_text("−100%")


def test_a_share_that_is_promoted_with_no_settings_keeps_the_others_on_what_is_live(space):
    result = longplay("promote", "learned", "--share", "0.05", "--json", variables=space.variables)
    assert json.loads(result.stdout)["rollout"]["control"] == "ranker", result.output
    space.wait(lambda: set(policies(space.servers[0])) == {"learned", "ranker"}, "the share")

    edited = Namespace(space.address, space.folder / "edited", SETTINGS.replace("0.0}", "0.3}"), {}, space.name)
    assert "have [policies.bad] epsilon = 0.0 for the agent learn" in edited.attempt("promote", "bad").stderr
    with Decider(bootstrap_servers=space.address, namespace=space.name) as decider:
        served = {decider.decide(user=user, candidates=CANDIDATES, log=False)[0]["policy"] for user in range(200)}
    assert served == {"learned", "ranker"}, "a program with no settings has the workers' live policy"


@pytest.mark.long
def test_status_leads_with_a_fixed_share_that_harms_until_that_is_ended(space):
    space.do("promote", "bad", "--share", "0.5")
    with traffic(space):
        space.wait(lambda: space.status()["critical_alerts"], "the alert")
    # The first bound that shows harm lies close to the limit, so the alert may be raised anew until all has closed.
    logged = sum(space.ends("impressions").values())
    [alert] = space.wait_for_status(impressions=logged)["critical_alerts"]
    first_line = space.do("status").stdout.partition("\n")[0]
    assert first_line.startswith(f"CRITICAL: rollout_harms, at {alert['time']}. At 50% of users, bad is surely worse")
    assert "End it with `longplay rollback`" in space.status()["rollout"]["message"]
    space.do("rollback")
    assert space.status()["critical_alerts"] == []


@pytest.mark.long
def test_a_better_policy_ramps_to_everyone_through_the_death_of_a_worker_and_of_a_server(space):
    id = json.loads(space.do("promote", "learned", "--ramp", "--json").stdout)["rollout"]["id"]
    with traffic(space):
        space.wait(lambda: space.status()["rollout"]["step"] > 0, "the first step up")
        again = json.loads(space.do("promote", "learned", "--ramp", "--share", "0.05", "--json").stdout)["rollout"]
        assert (again["id"], again["share"] > 0.05) == (id, True), "a repeat must not start it again"
        space.first_worker.end(signal.SIGKILL)
        time.sleep(1)
        share = space.status()["rollout"]["share"]
        time.sleep(8)
        assert space.status()["rollout"]["share"] == share < 1
    space.servers[0].end(signal.SIGKILL)
    space.servers.append(restarted := space.server().wait_until_ready())
    assert decide(restarted, "u", log=False)["rollout"].items() >= {"id": id, "share": share}.items()
    with traffic(space):
        space.worker(home="b")
        rollout = wait_for_rollout(space, id=id, state="done", share=1)
    space.wait(lambda: {*policies(restarted), *policies(space.servers[1])} == {"learned"}, "everyone")
    assert (rollout["look"]["share"], rollout["metrics"]["saved"]["lower"] > 1) == (0.5, True)
    assert list(rollout["per_user"]) == ["listen_s_per_user", "days_per_user"]
    assert rollout["look"]["past_days"] > 0, "the earlier rollouts' impressions are this one's past"
    logged = [json.loads(value).get("rollout") or {} for _, value in space.read("impressions")]
    assert {each["share"] for each in logged if each.get("id") == id} == {0.05, 0.25, 0.5}

    space.do("promote", "bad", "--share", "0.1")
    assert space.status()["rollout"]["control"] == "learned"
    steps = [key for key, value in dict(space.read("internal.models")).items() if key.startswith(b"step/") and value]
    assert steps == [], "those of earlier rollouts are deleted"


@pytest.mark.long
def test_simulate_tells_of_a_rollout_and_of_its_end(space):
    space.do("promote", "learned")
    space.do("promote", "bad", "--share", "0.1")
    space.wait(lambda: "bad" in policies(space.servers[1]), "the share")
    plan, said = space.plan, []

    def say(text):
        said.append(text)
        if len(said) == 1:
            rollback(plan)

    simulate_live(plan, Traffic("music", 0), Pace(50, 300, 1e6), space.servers[1].url, lambda done: None, say)
    assert [text.partition(".")[0] for text in said] == [
        "bad now gets 10% of users, and learned the rest",
        "The rollout is over, and every user gets learned",
    ]
