"""Faults against real workers and real brokers, while a simulated log is published in slices.

`make chaos` runs the long version, on a cluster of three.
"""

import argparse
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

import numpy as np

from harness.broker import Cluster
from harness.cluster import Namespace, without_repeats
from harness.network import Network
from harness.running import run_files
from longplay.features.hashing import hash_candidate
from longplay.features.store.store import FeatureStore
from longplay.schemas.columns import id_hashes
from longplay.schemas.lists import WordLists
from longplay.schemas.packing import encode
from longplay.schemas.times import rfc3339
from longplay.state.checkpoint_follower import CheckpointFollower
from tests.support.mixed_log import ITEMS, USERS, write_days
from tests.support.settings import EVERYTHING

AGENTS = "intake", "match", "reward", "emit", "learn"
WORKER_FAULTS = (
    "partition",
    "kill",
    "kill_in_regrouping",
    "wipe",
    "kill_after_output",
    "kill_in_snapshot",
    "freeze",
    "kill_in_checkpoint",
    "join_and_leave",
)
CLUSTER_FAULTS = "kill_leader", "kill_controller", "kill_coordinator", "long_partition"
LATE_WRITES = (
    "internal.examples",
    "internal.journal.join",
    "internal.features",
    "internal.outcomes.0",
    "internal.journal.learn",
    "internal.events",
    "internal.journal.match",
    "internal.models",
    "internal.rewarded",
    "rewards",
)
"""Partitions take turns to begin at a write to each of these topics."""
REQUEST_TIMEOUT_S = 40
"""After so long aiokafka closes a silent connection, and sends its writes again on a new one."""
BY_ARRIVAL = "played_past_window", "unmatched_stream_ends", "shard_behind", "rewards_behind"
"""These alerts come at a moment that depends on the order in which events are read."""
QUICK_CHECKPOINTS = {"LONGPLAY_WORKER__CHECKPOINT_EVERY": "200ms"}
"""A worker lives for a second or two here, and must get to write checkpoints for the next to start from."""
SHARDED = {"LONGPLAY_TOPICS__SHARDS": "3", "LONGPLAY_SHADOW__SAMPLE": "0.5"}


class Chaos:
    """Each fault is a method. It starts with one healthy worker, publishes a day of events, and leaves one again."""

    def __init__(self, broker, space, seed):
        self._broker = broker
        self._space = space
        self._random = random.Random(seed)
        self._late_writes = cycle(LATE_WRITES)
        self._home = "a"
        self._proxied = self._proxied_worker() if broker.network else None
        """The only worker that uses the network's proxies."""
        self._worker = self._proxied or space.worker()

    def kill(self, day):
        self._publish_until_busy(day)
        self._worker.end(signal.SIGKILL)
        self._restart()

    def wipe(self, day):
        self._publish_until_busy(day)
        self._worker.end(signal.SIGKILL)
        shutil.rmtree(self._worker.state_dir)
        self._restart()

    def kill_after_output(self, day):
        self._kill_in("output", day)

    def kill_in_regrouping(self, day):
        self._kill_in("regrouping", day)

    def kill_in_snapshot(self, day):
        self._kill_in("snapshot", day)

    def kill_in_checkpoint(self, day):
        self._kill_in("checkpoint", day)

    def freeze(self, day):
        """The standby takes over. Then the frozen worker wakes, still sure of its partitions, and the other dies."""
        standby = _wait_until_ready(self._second_worker())
        self._publish_until_busy(day)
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

    def partition(self, day, at_least_s=0):
        """The worker is cut off in the middle of a write, and runs on, while another takes over and does the day.

        Then the network heals, the stale writes arrive, and the other worker dies.
        """
        network = self._broker.network
        if self._worker is not self._proxied:
            self._worker.end(signal.SIGKILL)
            self._worker = self._proxied = self._proxied_worker()
        _wait_until_ready(self._worker)
        topic = next(self._late_writes)
        network.cut_at_write(self._space.topic(topic))
        self._space.do("publish", day.path, "--more")
        self._space.wait(lambda: network.is_cut, f"a write to {topic}")
        heals_s = time.monotonic() + at_least_s
        other = self._second_worker()
        self._space.wait(lambda: _last_start(other), "the other worker to take over")
        self._wait_for_results(day)
        time.sleep(max(heals_s - time.monotonic(), 0))
        before = self._space.ends(topic)
        network.heal()
        self._space.wait(lambda: self._space.ends(topic) != before, f"the late write to {topic}")
        time.sleep(self._random.uniform(1, 4))
        other.end(signal.SIGKILL)

    def long_partition(self, day):
        self.partition(day, at_least_s=REQUEST_TIMEOUT_S + 5)

    def join_and_leave(self, day):
        second = self._second_worker()
        second.wait_for_log("Health")
        self._publish_until_busy(day)
        _wait_until_ready(second)
        time.sleep(self._random.uniform(0, 2))
        assert second.end() == 0, second.log

    def kill_broker(self, day):
        self._publish_until_busy(day)
        self._broker.kill()
        self._broker.start()

    def kill_leader(self, day):
        names = "impressions", "internal.events", "internal.outcomes.0", "internal.rewarded", "internal.examples"
        logs = "internal.journal.match", "internal.journal.join", "internal.journal.learn"
        self._kill_node(self._leader_of(self._space.topic(self._random.choice(names + logs))), day)

    def kill_controller(self, day):
        self._kill_node(self._broker.controller(), day)

    def kill_coordinator(self, day):
        _wait_until_ready(self._worker)
        self._kill_node(self._broker.coordinator(self._space.topic(self._random.choice(AGENTS))), day)

    def finish(self):
        self._space.wait_for_rewards()
        assert self._worker.end() == 0, self._worker.log

    def _leader_of(self, topic):
        return self._random.choice(self._broker.partitions(topic))["leader_id"]

    def _kill_node(self, id, day):
        """The day must reach the learner on the two nodes that are left."""
        self._publish_until_busy(day)
        self._broker.nodes[id].kill()
        self._wait_for_results(day)
        self._broker.nodes[id].start()
        self._broker.wait_until_in_sync()

    def _wait_for_results(self, day):
        noon = rfc3339(day.noon_ms)
        self._space.wait(lambda: (self._space.status().get("time") or "") >= noon, f"the results up to {noon}")

    def _kill_in(self, moment, day):
        self._worker.end(signal.SIGKILL)
        doomed = self._space.worker(home=self._home, through=("tests.support.doomed_worker", moment))
        self._space.do("publish", day.path, "--more")
        assert doomed.end(None) == -signal.SIGKILL, doomed.log
        self._restart()

    def _restart(self):
        self._worker = self._space.worker(home=self._home)

    def _proxied_worker(self):
        return self._space.worker(home=self._home, LONGPLAY_KAFKA__BOOTSTRAP_SERVERS=self._broker.network.address)

    def _second_worker(self):
        return self._space.worker(home="b" if self._home == "a" else "a")

    def _publish_until_busy(self, day):
        """The workers are held while the day is published, so that the fault finds them at work."""
        running = [_wait_until_ready(worker) for worker in self._space.processes if worker.expected_to_run]
        before = self._space.ends("internal.events")
        for worker in running:
            worker.process.send_signal(signal.SIGSTOP)
        self._space.do("publish", day.path, "--more")
        for worker in running:
            worker.process.send_signal(signal.SIGCONT)
        self._space.wait(lambda: self._space.ends("internal.events") != before, "intake to read")
        time.sleep(self._random.uniform(0, 0.5))


def _wait_until_ready(worker):
    """The log's removed items raise `unknown_items`, which /readyz then lists."""
    return worker.wait_until_ready(may_warn=True)


def _last_start(worker):
    """When it last became the owner of `reward`."""
    return max([line[:24] for line in worker.log.splitlines() if "reward: running" in line], default="")


def _compare_feature_stores(space, embedded_store, last_ms):
    """Every user must get the same features and history with every item, from a server as in the embedded run."""
    follower = CheckpointFollower("internal.features", FeatureStore)
    for key, value in space.read("internal.features"):
        follower.add(key, value)
    stores = follower.changed(), embedded_store
    assert follower.complete_until_ms > last_ms
    candidates = b"".join(hash_candidate(item, {}) for item in range(ITEMS))
    users = id_hashes(map(str, range(USERS)))[:, 0].copy()
    time_ms = np.full(USERS, follower.complete_until_ms - 1)
    published, embedded = (store.look_up(WordLists.of([candidates] * USERS), users, time_ms) for store in stores)
    assert len(embedded.features.words) > 2 * USERS * ITEMS, "the catalogue gave no features"
    assert embedded.history.values.any(axis=1).mean() > 0.9, "few users have history"
    assert encode(published.features) == encode(embedded.features)
    assert encode(published.history) == encode(embedded.history)


def run_chaos(broker, folder, faults, impressions, seed, variables=None, say=print):
    """Raises unless every result equals the embedded run's. Returns how many rewards were written more than once."""
    days = write_days(folder, impressions, len(faults) + 2, seed)
    logs = [day.path for day in days]
    space = Namespace(broker.address, folder, EVERYTHING, QUICK_CHECKPOINTS | (variables or {})).create()
    try:
        space.do("publish", logs[0], "--more")
        chaos = Chaos(broker, space, seed)
        for number, (fault, day) in enumerate(zip(faults, days[1:], strict=False), 1):
            say(f"{time.strftime('%H:%M:%S')} fault {number} of {len(faults)}: {fault}")
            getattr(chaos, fault)(day)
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
    _compare_feature_stores(space, expected.feature_store, days[-1].noon_ms)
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
    folder = Path(tempfile.mkdtemp())
    print(f"If the run fails, its logs stay in {folder}.")
    with Network() as network, Cluster(folder, network) as cluster:
        repeats = run_chaos(cluster, folder, faults, options.impressions, options.seed, SHARDED)
    shutil.rmtree(folder)
    print(f"Faults: {dict(Counter(faults))}")
    print(f"All {options.impressions:,} rewards, the models, estimates and features equal the embedded run's.")
    print(f"{repeats:,} rewards were written again, each with the same content.")


if __name__ == "__main__":
    main()
