"""Workers, servers and commands while the broker is down. It is one story, because a broker is slow to start."""

import json

import pytest

from harness.cluster import eventually
from harness.events import encoded, offered

pytestmark = [pytest.mark.kafka, pytest.mark.long]

SETTINGS = """
join = {window = "10m", grace = "1s"}
worker = {log_format = "json"}
serve = {buffer_mb = 0.01, dashboard = false}
rewards.long = {kind = "mean"}
policies.uniform = {explore = "uniform"}
policies.ranked = {scores = "mine"}
"""


def decide(server, id):
    status, body = server.get("/v1/decide", encoded({"id": id, "user": "u", "candidates": offered("a", "b")}))
    assert status == 200, body
    answer = json.loads(body)
    return answer["impressions"][0] | {"logged": answer["logged"]}


def test_all_wait_for_a_broker_that_is_down_and_servers_go_on_deciding(broker, namespace):
    space = namespace(SETTINGS).create()
    space.do("promote", "ranked")
    worker, server, leaving = space.worker("intake", "match", "reward", "emit"), space.server(), space.server()
    for process in worker, server, leaving:
        process.wait_until_ready()
    answers = [decide(server, "before")]
    space.wait(lambda: list(space.read("impressions")), "the impression")

    broker.kill()
    try:
        new_worker, new_server = space.worker("learn", home="b"), space.server()
        decide(leaving, "never logged")
        leaving.process.terminate()
        refused = space.attempt("status")
        assert (refused.exit_code, "does not answer" in refused.stderr) == (1, True)
        for process in worker, server:
            eventually(lambda process=process: process.metric("longplay_broker_up") == 0, "the metric, with no traffic")

        answers += [decide(server, n) for n in range(100)]
        assert {answer["policy"] for answer in answers} == {"ranked"}
        warning = "missing_scores: a policy chooses at random, because the candidates lack its scores"
        assert server.get("/readyz") == (200, f"ok\n{warning}\n")  # these requests have none
        assert 0.01 * 2**20 - 300 < server.metric("longplay_buffered_bytes") <= 0.01 * 2**20
        lost = sum(not answer["logged"] for answer in answers)
        assert 0 < lost == server.metric("longplay_unlogged_impressions_total")
        server.wait_for_log("The buffer is full")

        new_worker.wait_for_log("Waiting for it")
        assert (new_worker.get("/livez"), new_worker.get("/readyz")) == ((200, "ok\n"), (503, "waiting for Kafka\n"))
        status, reason = eventually(lambda: new_server.get("/readyz"), "the new server")
        assert (status, "does not answer" in reason) == (503, True)
        answers.append(decide(new_server, "in the dark"))
        assert (answers[-1]["policy"], answers[-1]["propensity"]) == ("uniform", 0.5)
        assert leaving.end(None) == 1
        assert "1 impressions could not be logged" in leaving.log
    finally:
        broker.start()

    assert decide(new_server.wait_until_ready(), "after")["policy"] == "ranked"
    kept = {answer["id"] for answer in answers if answer["logged"]} | {"after-1"}
    space.wait(lambda: {json.loads(value)["id"] for _, value in space.read("impressions")} == kept, "the buffers")
    space.wait(lambda: space.status().get("open_impressions", 0) >= len(kept), "the workers")
    [alert] = space.wait(lambda: [each for each in space.values("alerts") if each["kind"] == "data_lost"], "the alert")
    assert alert["message"].startswith(f"{lost} impressions were served but not logged")
    for process in worker, server:
        eventually(
            lambda process=process: process.get("/metrics") and process.metric("longplay_broker_up"), "the metric"
        )
    assert [process.end() for process in (worker, new_worker, new_server, server)] == [0, 0, 0, 1]

    said = {each: [json.loads(line)["message"] for line in each.log.splitlines()] for each in space.processes}
    assert (said[worker][0], said[worker][-1]) == (f"Health and metrics are at {worker.url}.", "Stopped.")
    assert sum("Decisions go on, and their impressions wait" in message for message in said[server]) == 1
    assert not [each.log for each in space.processes if "Traceback" in each.log or '"asyncio"' in each.log]
