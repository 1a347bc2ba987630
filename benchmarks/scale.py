"""Each agent's CPU time and state, on a real Kafka: `python -m benchmarks.scale [agents] [state]`.

The job is the standard one by ids, with history. Release 0.2 gets the features inline. All agents run at once, each in
a process of its own. What a run on the start of the log takes is left out, and with it their start-up.
"""

import argparse
import time
from contextlib import contextmanager

from benchmarks import cluster, job
from benchmarks.growth import megabytes
from benchmarks.measure import REPEATS, Cost, check, last_release
from harness.cluster import samples

AGENTS = "intake", "match", "reward", "emit", "learn"
SHORT = 100_000
"""A log of this length has a regrouping, and so loads all the code that a longer one does."""
SAMPLE = 0.02
REWARD_AIM_S = 7e-6


class Published:
    """The job in input topics, which any number of namespaces can read. `release` has the variables that run 0.2."""

    def __init__(self, broker, count, step_ms, release=None, more=False):
        self._broker = broker
        self._release = release or {}
        log = broker.folder / "log.jsonl"
        if release:
            self.truth = job.write_log(log, job.plays(count, step_ms=step_ms))
        else:
            self.truth = job.write_log(log, job.plays_by_id(count, step_ms=step_ms), catalogue=job.catalogue())
        inputs = ["impressions", "stream-ends"] if release else ["impressions", "stream-ends", "items", "users"]
        with cluster.namespace(broker) as space:
            space.do_in_a_process("publish", log, *["--more"] * more)
            self._topics = {f"LONGPLAY_TOPICS__{name.upper().replace('-', '_')}": space.topic(name) for name in inputs}
        log.unlink()

    @contextmanager
    def namespace(self, shards, sample):
        settings = {"LONGPLAY_TOPICS__SHARDS": str(shards), "LONGPLAY_SHADOW__SAMPLE": str(sample)}
        with cluster.namespace(self._broker, variables=self._topics | settings | self._release) as space:
            yield space
            cluster.delete_own_topics(space)

    def cpu_s_by_agent(self, shards):
        count = self.truth.impressions
        with self.namespace(shards, SAMPLE) as space:
            workers = {agent: space.worker(agent, home=agent) for agent in AGENTS}
            wrong = job.faults(cluster.wait_for(space, impressions=count), self.truth, SAMPLE)
            check(not wrong, f"Wrong results: {wrong}")
            space.wait(lambda: sum(space.ends("rewards").values()) == count, "the rewards")
            return {agent: cluster.stopped(worker).cpu_s for agent, worker in workers.items()}


def agents(broker, count, step_ms):
    release = last_release()
    ours = Published(broker, count, step_ms), Published(broker, SHORT, step_ms)
    old = Published(broker, count, step_ms, release), Published(broker, SHORT, step_ms, release)
    cases = {"2 shards": (ours, 2), "8 shards": (ours, 8), "0.2, 2 shards": (old, 2)}
    for whole, _ in ours, old:
        whole.cpu_s_by_agent(1)  # compiles what is not yet cached

    def net(logs, shards):
        """Start-up wanders with the machine, so each run has a measurement of it beside it."""
        whole, start_up = (log.cpu_s_by_agent(shards) for log in logs)
        return {agent: (whole[agent] - start_up[agent]) / (count - SHORT) for agent in AGENTS}

    rounds = [{name: net(*case) for name, case in cases.items()} for _ in range(REPEATS)]
    print(f"µs for each of {count:,} impressions, one each {step_ms} ms, at sample = {SAMPLE}:")
    for name in cases:
        costs_us = {agent: Cost([1e6 * each[name][agent] for each in rounds]) for agent in AGENTS}
        print(f"  {name}:", "; ".join(f"{agent} {cost.span('.1f')}" for agent, cost in costs_us.items()))
    reward_s = Cost([each["2 shards"]["reward"] for each in rounds])
    print(f"reward, with 2 shards: aim {REWARD_AIM_S * 1e6:.0f}: {'reached' if reward_s <= REWARD_AIM_S else 'MISSED'}")


def open_impressions(workers):
    found = []
    for worker in workers:
        worker.check()
        found.append(sum(value for (name, *_), value in samples(worker).items() if name == "longplay_open_impressions"))
    return found


def resident_mb(worker):
    return worker.metric("process_resident_memory_bytes") / 1e6


def state(broker, count, _):
    """What open impressions take. All are shown within one window, and each shard has a worker of its own."""
    log = Published(broker, count, 1, more=True)
    for shards, sample in (1, 1), (1, SAMPLE), (4, SAMPLE):
        with log.namespace(shards, sample) as space:
            workers = [space.worker("match", home=str(shard)) for shard in range(shards)]
            time.sleep(20 + 5 * shards)  # until the group has placed the shards
            idle_mb = list(map(resident_mb, workers))
            space.worker("intake", home="intake")
            while sum(open_impressions(workers)) < count:
                time.sleep(1)
            time.sleep(12)  # for a checkpoint
            counts = open_impressions(workers)
            grown_mb = max(resident_mb(worker) - idle for worker, idle in zip(workers, idle_mb, strict=True))
            for worker in workers:
                cluster.stopped(worker)
            disk_mb = max(megabytes(worker.state_dir) for worker in workers)
            buffers = [path for worker in workers for path in worker.state_dir.glob("*/buffer-*")]
            each_bytes = sum(map(megabytes, buffers)) * 1e6 / count
            print(
                f"{shards} shards, sample {sample}: the largest worker has {max(counts):,.0f} open, has grown by"
                f" {grown_mb:,.0f} MB and has {disk_mb:,.0f} MB on disk. Event buffers: {each_bytes:,.0f} bytes each.",
                flush=True,
            )


if __name__ == "__main__":
    parts = {"agents": agents, "state": state}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--impressions", type=int, default=400_000)
    parser.add_argument("--step-ms", type=int, default=1000, help="Between impressions. The standard job has 1000.")
    options = parser.parse_args()
    for part in options.parts:
        with cluster.broker() as running:
            parts[part](running, options.impressions, options.step_ms)
