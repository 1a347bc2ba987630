"""All agents on a real Kafka, against a plain Faust agent that only counts: `python -m benchmarks.workers`.

Ours is the whole worker process from start to stop, for each impression and its share of the stream ends. The peer's
leaves out its start-up, and it gets impressions alone. Neither counts the broker.
"""

import sys

import msgspec

from benchmarks import cluster, job
from benchmarks.measure import check, medians, run, show_ratio

COUNT, PEERS_COUNT = 300_000, 20_000


def ours(broker, log, truth):
    with cluster.namespace(broker) as space:
        space.do("publish", log)
        worker = space.worker()
        wrong = job.faults(cluster.wait_for(space, impressions=truth.impressions), truth)
        space.wait_for_rewards()
        usage = cluster.stopped(worker)
        check(not wrong and sum(space.ends("rewards").values()) == truth.impressions, f"Wrong results: {wrong}")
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
        truth = job.write_log(log, job.plays(COUNT))
        cost = medians(plain=lambda: plain(broker), ours=lambda: ours(broker, log, truth))
    show_ratio("all workers on Kafka", cost["ours"], "a plain Faust agent", cost["plain"], aim=12)
