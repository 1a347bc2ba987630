"""One decision in process, and over HTTP under `wrk`: `python -m benchmarks.decisions`.

Both use a snapshot that workers have learned from the standard job, and log every impression to a real Kafka.
Vowpal Wabbit and release 0.2 have no catalogue, and get the features inline.
"""

import sys
from contextlib import ExitStack

import msgspec
import vowpalwabbit

from benchmarks import cluster, job
from benchmarks.http_load import HttpLoad
from benchmarks.measure import check, cpu_s, last_release, medians, run, show_ratio

TRAINING = 100_000
COUNT = 20_000


def logged(space):
    return sum(space.ends("impressions").values())


def requests_of(plays):
    return [{name: play.impression[name] for name in ("user", "context", "candidates")} for play in plays]


def train(space, plays, catalogue=()):
    log = space.folder / "log.jsonl"
    job.write_log(log, plays, catalogue=catalogue)
    space.do_in_a_process("publish", log)
    worker = space.worker()
    cluster.wait_for(space, impressions=TRAINING)
    cluster.stopped(worker)


def ours(space, requests, log):
    path = space.folder / "requests.json"
    path.write_bytes(msgspec.json.encode(requests))
    before = logged(space)
    variables = space.variables | {"LONGPLAY_SERVE__BUFFER_MB": "32"}  # so that sending must keep up
    usage = run(sys.executable, "-m", "benchmarks.one_decider", space.config, path, log, variables=variables)
    check(logged(space) - before == log * len(requests), "Impressions were not logged.")
    return float(usage.output)


def in_process(no_history, history, released):
    plays = list(job.plays(COUNT))
    inline = requests_of(plays)
    by_id = requests_of(job.plays_by_id(COUNT))
    workspace = vowpalwabbit.Workspace(job.VW_ARGUMENTS)
    for play in plays:
        workspace.learn(job.vw_lines(play))
    examples = [job.vw_lines(play, labelled=False) for play in plays]

    def peer():
        return cpu_s(lambda: sum(len(workspace.predict(lines)) for lines in examples)) / len(examples)

    cost = medians(
        unlogged=lambda: ours(no_history, by_id, log=False),
        by_id=lambda: ours(no_history, by_id, log=True),
        peer=peer,
        history=lambda: ours(history, by_id, log=True),
        release=lambda: ours(released, inline, log=True),
    )
    show_ratio("by ids, no history, logged", cost["by_id"], "VW's predict", cost["peer"], aim=3)
    show_ratio("by ids, no history, logged", cost["by_id"], "0.2", cost["release"])
    show_ratio("by ids, no history, not logged", cost["unlogged"], "VW's predict", cost["peer"])
    show_ratio("by ids, with history, logged", cost["history"], "VW's predict", cost["peer"])


def over_http(space):
    with HttpLoad(space, requests_of(job.plays_by_id(COUNT))) as load:
        cost = medians(ours=lambda: load.cpu_s("POST", "/v1/decide"), empty=lambda: load.cpu_s("GET", "/livez"))
        load.cpu_s("POST", "/v1/decide", 1)
    show_ratio("POST /v1/decide by ids, with history", cost["ours"], "GET /livez", cost["empty"])
    load.show_latencies()


if __name__ == "__main__":
    with cluster.broker() as broker, ExitStack() as stack:
        no_history = stack.enter_context(cluster.namespace(broker, job.SETTINGS + job.NO_HISTORY))
        history = stack.enter_context(cluster.namespace(broker))
        released = stack.enter_context(cluster.namespace(broker, variables=last_release()))
        train(no_history, job.plays_by_id(TRAINING), job.catalogue())
        train(history, job.plays_by_id(TRAINING), job.catalogue())
        train(released, job.plays(TRAINING))
        in_process(no_history, history, released)
        over_http(history)
