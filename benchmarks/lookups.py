"""`Decider.moments` among a million users, beside one decision: `python -m benchmarks.lookups`.

The clusters are made up, and published to a real Kafka as the agent `reward` would.
"""

import numpy as np

import longplay
from benchmarks import cluster, job
from benchmarks.measure import check, cpu_s, medians, show_ratio
from longplay.agents.on_kafka.topic_log import run_with_log
from longplay.agents.reward.moments_table import MomentsTable
from longplay.groups.clusters import Clusters
from longplay.groups.lookup import FrozenGrouping, FrozenMoments
from longplay.schemas.columns import id_hashes
from longplay.state.storage import TableInMemory
from longplay.streams.namespace.topics import Topics

USERS = 1_000_000
ITEMS = 100_000
COUNT = 20_000


def clusters(name, size, count):
    """The id NAME-N is in the cluster N % count."""
    hashes = id_hashes(f"{name}-{n}" for n in range(size))[:, 0]
    return Clusters(count, np.sort(hashes), np.argsort(hashes) % count)


if __name__ == "__main__":
    taste = FrozenGrouping(clusters("user", USERS, 6), clusters("item", ITEMS, 13), np.ones((7, 14, 3)), True)
    overall = FrozenGrouping(Clusters.empty(0), Clusters.empty(0), np.ones((1, 1, 3)))
    moments = FrozenMoments(job.START_MS, overall, {"taste": taste})
    numbers = np.random.default_rng(0).integers(0, [USERS, ITEMS], (COUNT, 2)).tolist()
    pairs = [{"user": f"user-{user}", "item": f"item-{item}"} for user, item in numbers]
    requests = [{key: play.impression[key] for key in ("user", "context", "candidates")} for play in job.plays(COUNT)]
    with cluster.broker() as broker, cluster.namespace(broker) as space:
        plan = space.plan
        run_with_log(
            plan.settings.kafka, lambda log: MomentsTable(log, Topics(plan), TableInMemory()).publish(moments), ""
        )
        with longplay.Decider(space.config, bootstrap_servers=space.address, namespace=space.name) as decider:
            found = [decider.moments(**pair)["groups"]["taste"] for pair in pairs]
            check([[each["user"], each["item"]] for each in found] == (np.array(numbers) % [6, 13]).tolist(), "Wrong.")
            cost = medians(
                ours=lambda: cpu_s(lambda: all(decider.moments(**pair) for pair in pairs)) / COUNT,
                peer=lambda: cpu_s(lambda: all(decider.decide(**each, log=False) for each in requests)) / COUNT,
            )
    show_ratio("one look-up", cost["ours"], "one decision, with no model to score and not logged", cost["peer"], aim=1)
