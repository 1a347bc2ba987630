"""All agents on a real Kafka, against release 0.2 and a plain Faust agent: `python -m benchmarks.workers`.

Ours is the whole worker process from start to stop, for each impression and its share of the stream ends.
The plain agent only counts. Its figure leaves out its start-up, and it gets the same impressions by id, alone.
Release 0.2 gets the features inline. None counts the broker.
"""

import sys

import msgspec

from benchmarks import cluster, job
from benchmarks.backtest import COMPILING_COUNT, INLINE_COUNT, WrittenLog
from benchmarks.measure import check, last_release, medians, run, show_ratio

BY_ID_COUNT = 1_000_000
PEERS_COUNT = 20_000


def ours(broker, log, more_settings="", sample=1, release=None):
    truth = log.truth
    variables = {"LONGPLAY_SHADOW__SAMPLE": str(sample)} | (release or {})
    with cluster.namespace(broker, job.SETTINGS + more_settings, variables) as space:
        space.do_in_a_process("publish", log.path)
        worker = space.worker()
        wrong = job.faults(cluster.wait_for(space, impressions=truth.impressions), truth, sample)
        space.wait(lambda: sum(space.ends("rewards").values()) >= truth.impressions, "the rewards")
        usage = cluster.stopped(worker)
        check(not wrong and sum(space.ends("rewards").values()) == truth.impressions, f"Wrong results: {wrong}")
        cluster.delete_own_topics(space)
        return usage.cpu_s / truth.impressions


def plain(broker):
    with cluster.namespace(broker) as space:
        space.send("impressions", [msgspec.json.encode(play.impression) for play in job.plays_by_id(PEERS_COUNT)])
        places = space.topic("impressions"), space.topic("rewards"), space.folder / "plain"
        usage = run(sys.executable, "-m", "benchmarks.plain_faust", broker.address, *places, PEERS_COUNT)
        check(sum(space.ends("rewards").values()) == PEERS_COUNT, "The peer skipped events.")
        return float(usage.output.split()[-1])


def main(broker):
    folder = broker.folder
    release = last_release()
    # These runs compile what is not yet cached.
    ours(broker, WrittenLog.of(folder / "inline.jsonl", job.plays(COMPILING_COUNT)), release=release)
    ours(broker, WrittenLog.of(folder / "by-id.jsonl", job.plays_by_id(COMPILING_COUNT), job.catalogue()))
    inline = WrittenLog.of(folder / "inline.jsonl", job.plays(INLINE_COUNT))
    by_id = WrittenLog.of(folder / "by-id.jsonl", job.plays_by_id(BY_ID_COUNT), job.catalogue())
    cost = medians(
        plain=lambda: plain(broker),
        by_id=lambda: ours(broker, by_id, job.NO_HISTORY),
        history=lambda: ours(broker, by_id),
        sampled=lambda: ours(broker, by_id, sample=0.05),
        release=lambda: ours(broker, inline, release=release),
    )
    show_ratio("by ids, no history", cost["by_id"], "a plain Faust agent", cost["plain"], aim=15)
    show_ratio("by ids, no history", cost["by_id"], "0.2", cost["release"])
    show_ratio("by ids, with history", cost["history"], "a plain Faust agent", cost["plain"])
    show_ratio("the same at sample = 0.05", cost["sampled"], "a plain Faust agent", cost["plain"])


if __name__ == "__main__":
    with cluster.broker() as running:
        main(running)
