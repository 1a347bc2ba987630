"""Each agent's CPU time beside release 0.1's, on a real Kafka: `python -m benchmarks.scale [ceiling] [small] [state]`.

An agent's ceiling is its cost when it is the slowest, so each runs alone, on all of its input. Its start-up, which is
what a run on a short log takes, is left out. `small` and `state` run whole workers.
"""

import argparse
import statistics
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import cluster, job
from benchmarks.growth import megabytes
from benchmarks.measure import REPEATS, check
from harness.cluster import samples
from harness.release import NO_HISTORY, release_source

SHORT = 5000
SAMPLE = 0.02


class Published:
    """The standard job in input topics, which any number of namespaces can read."""

    def __init__(self, broker, count, step_ms, more=False):
        self.broker = broker
        log = broker.folder / "log.jsonl"
        self.truth = job.write_log(log, job.plays(count, step_ms=step_ms))
        with cluster.namespace(broker) as space:
            space.do("publish", log, *["--more"] * more)
            self.topics = {"impressions": space.topic("impressions"), "stream_ends": space.topic("stream-ends")}
            self.records = sum(sum(space.ends(name).values()) for name in ("impressions", "stream-ends"))
        log.unlink()

    @contextmanager
    def namespace(self, source=None, shards=1, sample=1):
        """With `source`, its workers are that release's."""
        variables = {f"LONGPLAY_TOPICS__{key.upper()}": name for key, name in self.topics.items()}
        ours = {"LONGPLAY_TOPICS__SHARDS": str(shards), "LONGPLAY_SHADOW__SAMPLE": str(sample)}
        with cluster.namespace(
            self.broker, variables=variables | ({"PYTHONPATH": str(source)} if source else ours)
        ) as space:
            yield space
            cluster.delete_own_topics(space)


def fetched(worker):
    worker.check()
    return sum(value for (name, *_), value in samples(worker).items() if name == "longplay_records_fetched_total")


def alone(space, agent, records):
    """The agent's usage, once it has taken so many records."""
    worker = space.worker(agent, home=agent)
    while fetched(worker) < records:
        time.sleep(1)
    return cluster.stopped(worker)


def size(space, *topics):
    return sum(sum(space.ends(f"internal.{topic}").values()) for topic in topics)


def by_agent(log, source=None, shards=1, sample=1):
    """Seconds of CPU."""
    outcomes = [f"outcomes.{shard}" for shard in range(shards)]
    inputs = {"join": ["events"]} if source else {"match": ["events"], "reward": outcomes, "emit": ["rewarded"]}
    with log.namespace(source, shards, sample) as space:
        costs = {"intake": alone(space, "intake", log.records).cpu_s}
        for agent, topics in (inputs | {"learn": ["examples"]}).items():
            costs[agent] = alone(space, agent, size(space, *topics)).cpu_s
        check(sum(space.ends("rewards").values()) == log.truth.impressions, "Rewards are missing.")
        space.worker("learn", home="learn")  # the last one may have stopped before its last summary
        wrong = job.faults(cluster.wait_for(space, impressions=log.truth.impressions), log.truth, sample)
        check(not wrong, f"Wrong results: {wrong}")
    return costs


def ceiling(broker, source, count, step_ms):
    logs = Published(broker, count, step_ms), Published(broker, SHORT, step_ms)
    cases = {
        "0.1": {"source": source},
        f"sample {SAMPLE}": {"sample": SAMPLE},
        f"sample {SAMPLE}, 8 shards": {"sample": SAMPLE, "shards": 8},
    }
    by_agent(logs[1], source), by_agent(logs[1], sample=SAMPLE)  # compiles the kernels

    def net(case):
        """Start-up is half of a run, and wanders with the machine, so each run has a measurement of it beside it."""
        whole, start_up = (by_agent(log, **case) for log in logs)
        return {agent: (whole[agent] - start_up[agent]) / (count - SHORT) for agent in whole}

    rounds = [{name: net(case) for name, case in cases.items()} for _ in range(REPEATS)]

    def each_s(name, agent):
        return [costs[name][agent] for costs in rounds]

    print(f"{count:,} impressions, one each {step_ms} ms:")
    for name in cases:
        for agent in rounds[0][name]:
            ratios = [join_s / own_s for join_s, own_s in zip(each_s("0.1", "join"), each_s(name, agent), strict=True)]
            cost_s, ratio = statistics.median(each_s(name, agent)), statistics.median(ratios)
            aim = f" (aim 6: {'reached' if ratio >= 6 else 'MISSED'})" * (
                name != "0.1" and agent in ("reward", "learn")
            )
            spread = f"{ratio:.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
            print(f"  {name}: {agent} {cost_s * 1e6:.1f} µs; {spread} times the rate of 0.1's join{aim}", flush=True)


def whole_worker(log, source=None):
    with log.namespace(source) as space:
        worker = space.worker()
        wrong = job.faults(cluster.wait_for(space, impressions=log.truth.impressions), log.truth)
        while sum(space.ends("rewards").values()) < log.truth.impressions:
            time.sleep(1)
        check(not wrong, f"Wrong results: {wrong}")
        return cluster.stopped(worker).cpu_s / log.truth.impressions


def small(broker, source, count, step_ms):
    short = Published(broker, SHORT, step_ms)
    log = Published(broker, count, step_ms)
    whole_worker(short, source), whole_worker(short)  # compiles the kernels
    rounds = [(whole_worker(log, source), whole_worker(log)) for _ in range(REPEATS)]
    old_s, new_s = map(statistics.median, zip(*rounds, strict=True))
    ratios = [new / old for old, new in rounds]
    verdict = "reached" if new_s <= 1.2 * old_s else "MISSED"
    print(
        f"One worker, one shard, no sampling, with start-up: {new_s * 1e6:.0f} µs; 0.1: {old_s * 1e6:.0f} µs;"
        f" {new_s / old_s:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times its CPU (aim 1.2: {verdict})",
        flush=True,
    )


def state(broker, source, count, _):
    """What open impressions take. All are shown within one window, and each shard has a worker of its own."""
    log = Published(broker, count, 1, more=True)
    for name, case in [
        ("0.1", {"source": source}),
        ("1 shard", {}),
        (f"1 shard, sample {SAMPLE}", {"sample": SAMPLE}),
        (f"4 shards, sample {SAMPLE}", {"sample": SAMPLE, "shards": 4}),
    ]:
        with log.namespace(**case) as space:
            agent = "join" if "source" in case else "match"
            workers = [space.worker(agent, home=str(shard)) for shard in range(case.get("shards", 1))]
            time.sleep(20 + 5 * len(workers))  # until the group has placed the shards
            idle_mb = list(map(resident_mb, workers))
            alone(space, "intake", log.records)
            while sum(map(fetched, workers)) < size(space, "events"):
                time.sleep(1)
            time.sleep(12)  # for a checkpoint
            counts = [worker.metric("longplay_open_impressions") for worker in workers]
            check(sum(counts) == count, f"{sum(counts)} impressions are open.")
            grown_mb = max(resident_mb(worker) - idle for worker, idle in zip(workers, idle_mb, strict=True))
            for worker in workers:
                cluster.stopped(worker)
            disk_mb = max(megabytes(worker.state_dir) for worker in workers)
            buffers = [
                path for each in workers for name in ("shelf", "buffer-*") for path in each.state_dir.glob(f"*/{name}")
            ]
            each_bytes = sum(map(megabytes, buffers)) * 1e6 / count
            print(
                f"{name}: the largest worker has {max(counts):,.0f} open, has grown by {grown_mb:,.0f} MB and has"
                f" {disk_mb:,.0f} MB on disk. Event buffers: {each_bytes:,.0f} bytes for each.",
                flush=True,
            )


def resident_mb(worker):
    return worker.metric("process_resident_memory_bytes") / 1e6


if __name__ == "__main__":
    parts = {"ceiling": ceiling, "small": small, "state": state}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--impressions", type=int, default=300_000)
    parser.add_argument("--step-ms", type=int, default=1000, help="Between impressions. The standard job has 1000.")
    options = parser.parse_args()
    for part in options.parts:
        with cluster.broker() as broker:
            source = release_source(Path(broker.folder))
            check(source, NO_HISTORY)
            parts[part](broker, source, options.impressions, options.step_ms)
