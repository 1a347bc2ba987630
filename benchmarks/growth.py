"""Time, memory and disk at one size and at ten times that: `python -m benchmarks.growth [flat] [open] [soak]`.

The job is the standard one by ids, with history. The soak has its features inline, since its items come and go.
"""

import json
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import cluster, job
from benchmarks.measure import LONGPLAY, check, run


def megabytes(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file()) / 1e6


def flat():
    for count in 300_000, 3_000_000:
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch, "log.jsonl")
            settings = Path(scratch, "settings.toml")
            truth = job.write_log(log, job.plays_by_id(count, step_ms=100), catalogue=job.catalogue())
            settings.write_text(job.SETTINGS)
            usage = run(*LONGPLAY, "backtest", log, "--config", settings, "--json")
            check(not job.faults(json.loads(usage.output), truth), "The summary is wrong.")
            print(
                f"backtest of {count:,}: {usage.cpu_s / count * 1e6:.1f} µs each, {usage.peak_mb:,.0f} MB", flush=True
            )


def held_open():
    """All are shown within one window. Then the worker is killed, and at last the window closes."""
    for count in 200_000, 2_000_000:
        with cluster.broker() as broker, cluster.namespace(broker) as space:
            log = space.folder / "log.jsonl"
            truth = job.write_log(log, job.plays_by_id(count, step_ms=2), catalogue=job.catalogue())
            space.do("publish", log, "--more")
            worker = space.worker()
            cluster.wait_for(space, open_impressions=count)
            time.sleep(12)  # for a checkpoint
            disk_mb = megabytes(worker.state_dir)
            usages = [cluster.stopped(worker, signal.SIGKILL)]
            recovery_s = []
            for home in "a", "wiped":
                start_s = time.monotonic()
                worker = space.worker(home=home)
                worker.wait_for_log("match, shard 0: running")
                recovery_s.append(time.monotonic() - start_s)
                usages.append(cluster.stopped(worker, signal.SIGKILL))
            space.do("publish", log)
            worker = space.worker()
            check(not job.faults(cluster.wait_for(space, impressions=count), truth), "The summary is wrong.")
            closing = cluster.stopped(worker)
            print(
                f"{count:,} open: {max(usage.peak_mb for usage in usages):,.0f} MB in memory, {disk_mb:,.0f} on disk."
                f" Recovery: {recovery_s[0]:.0f} s with the disk kept, {recovery_s[1]:.0f} s wiped."
                f" Closing them: {closing.cpu_s / count * 1e6:.0f} µs each, {closing.peak_mb:,.0f} MB.",
                flush=True,
            )


def soak(rounds=10, count=200_000):
    """A round is 2.3 days, and a grouping remembers 4. Memory is read from /proc, so this part needs Linux."""
    settings = job.SETTINGS.replace("[groupings.taste]", '[groupings.taste]\nhistory = "4d"')
    with cluster.broker() as broker, cluster.namespace(broker, settings) as space:
        worker = space.worker()
        log = space.folder / "log.jsonl"
        for done in range(1, rounds + 1):
            plays = job.plays(count, new_ids=True, candidates=4, first=(done - 1) * count)
            job.write_log(log, plays, until_ms=job.START_MS + 1000 * done * count)
            space.do("publish", log, "--more")
            space.wait(lambda done=done: space.status().get("impressions", 0) > done * count - 15_000, "the round")
            pages = int(Path(f"/proc/{worker.process.pid}/statm").read_text().split()[1])
            print(
                f"after {done * count:,}: {pages * 4096 / 1e6:,.0f} MB of memory,"
                f" {megabytes(worker.state_dir):,.0f} MB of disk",
                flush=True,
            )


if __name__ == "__main__":
    parts = {"flat": flat, "open": held_open, "soak": soak}
    for name in sys.argv[1:] or parts:
        parts[name]()
