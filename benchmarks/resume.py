"""How long after SIGKILL a restarted worker is at work again, at the default settings, on a real broker.

The clock runs from the kill until an event that was sent after it has passed intake, the join and the learner, and
shows in `longplay status`. This is elapsed time, so run it on a quiet machine.
"""

import argparse
import shutil
import signal
import tempfile
import time
from pathlib import Path

from benchmarks.measure import REPEATS
from harness.broker import Broker
from harness.cluster import QUICK, Namespace

AIM_S = 30


def resume_s(space, wipe):
    worker = space.processes[-1]
    before = space.status()["dead_letters"]
    started_s = time.monotonic()
    worker.end(signal.SIGKILL)
    if wipe:
        shutil.rmtree(worker.state_dir)
    space.worker()
    space.send("impressions", [b"unusable, so that it shows with no wait for its window"])
    space.wait_for_status(dead_letters=before + 1)
    return time.monotonic() - started_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=200_000, help="How many are open at the kill.")
    count = parser.parse_args().impressions
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder)) as broker,
        Namespace(broker.address, Path(folder), "", dict.fromkeys(QUICK)).create() as space,
    ):
        space.worker()
        space.do("simulate", "--impressions", count, "--rate", 20_000)
        space.wait_for_status(open_impressions=count, patience_s=1800)
        for wipe, what in (False, "kept"), (True, "wiped"):
            times_s = sorted(resume_s(space, wipe) for _ in range(REPEATS))
            verdict = "reached" if times_s[-1] < AIM_S else "MISSED"
            shown = ", ".join(f"{each:.1f}" for each in times_s)
            print(f"{count:,} open impressions, state folder {what}: {shown} s (aim {AIM_S}: {verdict})", flush=True)


if __name__ == "__main__":
    main()
