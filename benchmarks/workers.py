"""All agents on a real Kafka, against release 0.1 and a plain Faust agent: `python -m benchmarks.workers`.

Ours is the whole worker process from start to stop, for each impression and its share of the stream ends.
The plain agent only counts. Its figure leaves out its start-up, and it gets impressions alone.
Neither counts the broker.
"""

import sys

import msgspec

from benchmarks import cluster, job
from benchmarks.measure import check, last_release, medians, run, show_ratio

COUNT = 300_000
PEERS_COUNT = 20_000


def ours(broker, log, truth, sample=1, release=None):
    variables = release or {"LONGPLAY_SHADOW__SAMPLE": str(sample)}
    with cluster.namespace(broker, variables=variables) as space:
        space.do_in_a_process("publish", log)
        worker = space.worker()
        wrong = job.faults(cluster.wait_for(space, impressions=truth.impressions), truth, sample)
        space.wait(lambda: sum(space.ends("rewards").values()) >= truth.impressions, "the rewards")
        usage = cluster.stopped(worker)
        check(not wrong and sum(space.ends("rewards").values()) == truth.impressions, f"Wrong results: {wrong}")
        cluster.delete_own_topics(space)
        return usage.cpu_s / truth.impressions


def plain(broker):
    with cluster.namespace(broker) as space:
        space.send("impressions", [msgspec.json.encode(play.impression) for play in job.plays(PEERS_COUNT)])
        places = space.topic("impressions"), space.topic("rewards"), space.folder / "plain"
        usage = run(sys.executable, "-m", "benchmarks.plain_faust", broker.address, *places, PEERS_COUNT)
        check(sum(space.ends("rewards").values()) == PEERS_COUNT, "The peer skipped events.")
        return float(usage.output.split()[-1])


if __name__ == "__main__":
    with cluster.broker() as broker:
        log = broker.folder / "log.jsonl"
        release = last_release(broker.folder)
        truth = job.write_log(log, job.plays(COUNT // 3))
        for variables in None, release:  # compiles what is not yet cached
            ours(broker, log, truth, release=variables)
        truth = job.write_log(log, job.plays(COUNT))
        cost = medians(
            plain=lambda: plain(broker),
            ours=lambda: ours(broker, log, truth),
            sampled=lambda: ours(broker, log, truth, sample=0.05),
            release=lambda: ours(broker, log, truth, release=release),
        )
    show_ratio("all workers on Kafka", cost["ours"], "a plain Faust agent", cost["plain"], aim=8)
    show_ratio("the same at sample = 0.05", cost["sampled"], "a plain Faust agent", cost["plain"], aim=15)
    show_ratio("all workers on Kafka", cost["ours"], "0.1", cost["release"])
