"""All agents on a real Kafka, against a plain Faust agent that only counts: `python -m benchmarks.workers`.

Ours is the whole worker process from start to stop, for each impression and its share of the stream ends. The peer's
leaves out its start-up, and it gets impressions alone. Neither counts the broker.
"""

import sys

import msgspec

from benchmarks import cluster, job
from benchmarks.measure import check, medians, run, show_ratio

COUNT, PEERS_COUNT = 300_000, 20_000
AGENTS = "intake", "join", "learn"


def ours(broker, log, truth, *groups):
    """The cost of each process. Each group of agents gets one."""
    with cluster.namespace(broker) as space:
        space.do("publish", log)
        workers = [space.worker(*agents, home=str(n)) for n, agents in enumerate(groups)]
        wrong = job.faults(cluster.wait_for(space, impressions=truth.impressions), truth)
        usages = [cluster.stopped(worker) for worker in workers]
        check(not wrong and sum(space.ends("rewards").values()) == truth.impressions, f"Wrong results: {wrong}")
        return [usage.cpu_s / truth.impressions for usage in usages]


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
        cost = medians(plain=lambda: plain(broker), ours=lambda: ours(broker, log, truth, [])[0])
        apart = ours(broker, log, truth, *([agent] for agent in AGENTS))
    show_ratio("all workers on Kafka", cost["ours"], "a plain Faust agent", cost["plain"], aim=12)
    for agent, cost_s in zip(AGENTS, apart, strict=True):
        print(f"{agent} alone, in one run: {cost_s * 1e6:.0f} µs, which is {1 / cost_s:,.0f} a second on one core")
