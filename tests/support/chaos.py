"""Faults against real workers and real brokers, while a simulated log is published in slices.

`make chaos` runs the long version, on a cluster of three.
"""

import argparse
import json
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness.broker import Cluster
from harness.cluster import Namespace, without_repeats
from harness.events import encoded
from harness.running import run_files
from longplay.schemas.times import rfc3339
from tests.support.planted import START_MS, PlantedWorld
from tests.support.settings import EVERYTHING

DAY_MS = 86_400_000
AGENTS = "intake", "match", "reward", "emit", "learn"
WORKER_FAULTS = (
    "kill",
    "kill_in_regrouping",
    "wipe",
    "kill_after_output",
    "kill_in_snapshot",
    "freeze",
    "kill_in_checkpoint",
    "join_and_leave",
)
CLUSTER_FAULTS = "kill_leader", "kill_controller", "kill_coordinator"
BY_ARRIVAL = "played_past_window", "unmatched_stream_ends", "shard_behind", "rewards_behind"
"""These alerts come at a moment that depends on the order in which events are read."""
QUICK_CHECKPOINTS = {"LONGPLAY_WORKER__CHECKPOINT_EVERY": "200ms"}
"""A worker lives for a second or two here, and must get to write checkpoints for the next to start from."""
SHARDED = {"LONGPLAY_TOPICS__SHARDS": "3", "LONGPLAY_SHADOW__SAMPLE": "0.5"}


class Chaos:
    """Each fault is a method. It starts with one healthy worker, publishes a day of events, and leaves one again."""

    def __init__(self, broker, space, seed):
        self._broker, self._space, self._random = broker, space, random.Random(seed)
        self._home, self._worker = "a", space.worker()

    def kill(self, log):
        self._publish_until_busy(log)
        self._worker.end(signal.SIGKILL)
        self._restart()

    def wipe(self, log):
        self._publish_until_busy(log)
        self._worker.end(signal.SIGKILL)
        shutil.rmtree(self._worker.state_dir)
        self._restart()

    def kill_after_output(self, log):
        self._kill_in("output", log)

    def kill_in_regrouping(self, log):
        self._kill_in("regrouping", log)

    def kill_in_snapshot(self, log):
        self._kill_in("snapshot", log)

    def kill_in_checkpoint(self, log):
        self._kill_in("checkpoint", log)

    def freeze(self, log):
        """The standby takes over. Then the frozen worker wakes, still sure of its partitions, and the other dies."""
        standby = self._second_worker().wait_until_ready()
        self._publish_until_busy(log)
        owner, other = self._worker, standby
        if _last_start(standby) > _last_start(owner):
            owner, other = other, owner
        before = _last_start(other)
        owner.process.send_signal(signal.SIGSTOP)
        self._space.wait(lambda: _last_start(other) > before, "the standby to take over")
        owner.process.send_signal(signal.SIGCONT)
        time.sleep(self._random.uniform(1, 4))
        other.end(signal.SIGKILL)
        self._worker, self._home = owner, owner.state_dir.parent.name

    def join_and_leave(self, log):
        second = self._second_worker()
        second.wait_for_log("Health")
        self._publish_until_busy(log)
        second.wait_until_ready()
        time.sleep(self._random.uniform(0, 2))
        assert second.end() == 0, second.log

    def kill_broker(self, log):
        self._publish_until_busy(log)
        self._broker.kill()
        self._broker.start()

    def kill_leader(self, log):
        names = "impressions", "internal.events", "internal.outcomes.0", "internal.rewarded", "internal.examples"
        logs = "internal.journal.match", "internal.journal.join", "internal.journal.learn"
        self._kill_node(self._leader_of(self._space.topic(self._random.choice(names + logs))), log)

    def kill_controller(self, log):
        self._kill_node(self._broker.controller(), log)

    def kill_coordinator(self, log):
        self._worker.wait_until_ready()
        self._kill_node(self._broker.coordinator(self._space.topic(self._random.choice(AGENTS))), log)

    def finish(self):
        self._space.wait_for_rewards()
        assert self._worker.end() == 0, self._worker.log

    def _leader_of(self, topic):
        return self._random.choice(self._broker.partitions(topic))["leader_id"]

    def _kill_node(self, id, log):
        """The day must reach the learner on the two nodes that are left."""
        self._publish_until_busy(log)
        self._broker.nodes[id].kill()
        day = rfc3339(json.loads(log.read_bytes().partition(b"\n")[0])["time"] // DAY_MS * DAY_MS + DAY_MS // 2)
        self._space.wait(lambda: (self._space.status().get("time") or "") >= day, f"the results up to {day}")
        self._broker.nodes[id].start()
        self._broker.wait_until_in_sync()

    def _kill_in(self, moment, log):
        self._worker.end(signal.SIGKILL)
        doomed = self._space.worker(home=self._home, through=("tests.support.doomed_worker", moment))
        self._space.do("publish", log, "--more")
        assert doomed.end(None) == -signal.SIGKILL, doomed.log
        self._restart()

    def _restart(self):
        self._worker = self._space.worker(home=self._home)

    def _second_worker(self):
        return self._space.worker(home="b" if self._home == "a" else "a")

    def _publish_until_busy(self, log):
        """The workers are held while the day is published, so that the fault finds them at work."""
        running = [worker.wait_until_ready() for worker in self._space.processes if worker.expected_to_run]
        before = self._space.ends("internal.events")
        for worker in running:
            worker.process.send_signal(signal.SIGSTOP)
        self._space.do("publish", log, "--more")
        for worker in running:
            worker.process.send_signal(signal.SIGCONT)
        self._space.wait(lambda: self._space.ends("internal.events") != before, "intake to read")
        time.sleep(self._random.uniform(0, 0.5))


def _last_start(worker):
    """When it last became the owner of `reward`."""
    return max([line[:24] for line in worker.log.splitlines() if "reward: running" in line], default="")


def write_days(folder, world):
    paths = [folder / f"day-{day}.jsonl" for day in range(int(world.days))]
    days = [[] for _ in paths]
    for event in world.events():
        days[min((event["time"] - START_MS) // DAY_MS, len(days) - 1)].append(encoded(event) + b"\n")
    for path, lines in zip(paths, days, strict=True):
        path.write_bytes(b"".join(lines))
    return paths


def run_chaos(broker, folder, faults, impressions, seed, variables=None, say=print):
    """Raises unless every result equals the embedded run's. Returns how many rewards were written more than once."""
    logs = write_days(folder, PlantedWorld(impressions=impressions, days=len(faults) + 2, seed=seed))
    space = Namespace(broker.address, folder, EVERYTHING, QUICK_CHECKPOINTS | (variables or {})).create()
    try:
        space.do("publish", logs[0], "--more")
        chaos = Chaos(broker, space, seed)
        for number, (fault, log) in enumerate(zip(faults, logs[1:], strict=False), 1):
            say(f"{time.strftime('%H:%M:%S')} fault {number} of {len(faults)}: {fault}")
            getattr(chaos, fault)(log)
        space.do("publish", logs[-1])
        expected = run_files(logs, space.plan)
        status = space.wait_for_status(time=expected.summary["time"], patience_s=600)
        chaos.finish()
    finally:
        space.close()

    assert [worker.log for worker in space.processes if "Traceback" in worker.log] == []
    assert status == expected.summary
    assert status["impressions"] == impressions
    rewards = list(space.read("rewards"))
    assert without_repeats(rewards) == dict(expected.records["rewards"])
    assert space.models() == expected.models
    assert len(space.values("dead-letters")) == status["dead_letters"]
    estimates = [
        {value for value in without_repeats(records).values() if b'"final":true' in value}
        for records in (space.read("monitor"), expected.records["monitor"])
    ]
    assert estimates[0] == estimates[1]
    alerts = [
        {alert["id"] for alert in found if alert["kind"] not in BY_ARRIVAL}
        for found in (space.values("alerts"), expected.values("alerts"))
    ]
    assert alerts[0] == alerts[1], alerts
    return len(rewards) - impressions


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=209)
    parser.add_argument("--impressions", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kinds = WORKER_FAULTS + CLUSTER_FAULTS
    faults = [kinds[number % len(kinds)] for number in range(options.faults)]
    random.Random(options.seed).shuffle(faults)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        repeats = run_chaos(cluster, Path(folder), faults, options.impressions, options.seed, SHARDED)
    print(f"Faults: {dict(Counter(faults))}")
    print(f"All {options.impressions:,} rewards, the models and the estimates equal the embedded run's.")
    print(f"{repeats:,} rewards were written again, each with the same content.")


if __name__ == "__main__":
    main()
