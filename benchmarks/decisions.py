"""One decision in process, and over HTTP under `wrk`: `python -m benchmarks.decisions`.

Both use a snapshot that workers have learned from the standard job, and log every impression to a real Kafka.
"""

import shutil
import sys

import vowpalwabbit

from benchmarks import cluster, job
from benchmarks.http_load import HttpLoad
from benchmarks.measure import check, cpu_s, last_release, medians, run, show_ratio

TRAINING = 30_000
COUNT = 20_000


def logged(space):
    return sum(space.ends("impressions").values())


def in_process(space, released, plays):
    workspace = vowpalwabbit.Workspace(job.VW_ARGUMENTS)
    for play in plays:
        workspace.learn(job.vw_lines(play))
    examples = [job.vw_lines(play, labelled=False) for play in plays]

    def ours(space, log):
        before = logged(space)
        arguments = (space.config, len(plays), log)
        small_buffer = {"LONGPLAY_SERVE__BUFFER_MB": "32"}  # so that sending must keep up
        usage = run(
            sys.executable, "-m", "benchmarks.one_decider", *arguments, variables=space.variables | small_buffer
        )
        check(logged(space) - before == log * len(plays), "Impressions were not logged.")
        return float(usage.output)

    def peer():
        return cpu_s(lambda: sum(len(workspace.predict(lines)) for lines in examples)) / len(examples)

    def peer_from_objects():
        return cpu_s(lambda: sum(len(workspace.predict(job.vw_lines(play, False))) for play in plays)) / len(plays)

    cost = medians(
        alone=lambda: ours(space, False),
        logging=lambda: ours(space, True),
        peer=peer,
        objects=peer_from_objects,
        release=lambda: ours(released, False),
        release_logging=lambda: ours(released, True),
    )
    show_ratio("one decision", cost["alone"], "0.1", cost["release"])
    show_ratio("the same, logged to Kafka", cost["logging"], "0.1", cost["release_logging"])
    show_ratio("one decision", cost["alone"], "VW's predict", cost["peer"], aim=3)
    show_ratio("one decision", cost["alone"], "VW's predict, from the same Python objects", cost["objects"])
    show_ratio("the same, logged to Kafka", cost["logging"], "VW's predict", cost["peer"], aim=2)


def over_http(space, requests):
    with HttpLoad(space, requests) as load:
        cost = medians(ours=lambda: load.cpu_s("POST", "/v1/decide"), empty=lambda: load.cpu_s("GET", "/livez"))
        load.cpu_s("POST", "/v1/decide", 1)
    show_ratio("POST /v1/decide", cost["ours"], "GET /livez", cost["empty"], aim=1 / 3)
    load.show_latencies()


if __name__ == "__main__":
    check(shutil.which("wrk"), "This needs wrk, such as from `apt install wrk`.")
    plays = list(job.plays(COUNT))
    requests = [{name: play.impression[name] for name in ("user", "context", "candidates")} for play in plays]
    with (
        cluster.broker() as broker,
        cluster.namespace(broker) as space,
        cluster.namespace(broker, variables=last_release(broker.folder)) as released,
    ):
        job.write_log(log := space.folder / "log.jsonl", job.plays(TRAINING))
        for each in space, released:
            each.do_in_a_process("publish", log)
            worker = each.worker()
            cluster.wait_for(each, impressions=TRAINING)
            cluster.stopped(worker)
        in_process(space, released, plays)
        over_http(space, requests)
