"""What a namespace writes with no traffic, and how late impressions then close: `python -m benchmarks.idle`."""

import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from harness.broker import Broker
from harness.cluster import Namespace

SETTINGS = {"the defaults": "", "32 partitions and 16 shards": "topics = {partitions = 32, shards = 16}"}
SETTLING_S = 30
MEASURED_S = 600
"""Two idle checkpoints, which are the rarest of the regular writes."""


def sizes(folder, namespace):
    """The bytes of each topic's segments. The shards' topics of outcomes count as one."""
    found = Counter()
    for segment in folder.rglob(f"{namespace}.*/*.log"):
        found[re.sub(r"[.\d]*-\d+$", "", segment.parent.name).partition(".")[2]] += segment.stat().st_size
    return found


def main(folder):
    with Broker(folder) as broker:
        usual = {"LONGPLAY_WORKER__CHECKPOINT_EVERY": None}
        spaces = {
            name: Namespace(broker.address, folder / str(n), settings, usual).create()
            for n, (name, settings) in enumerate(SETTINGS.items())
        }
        try:
            workers = {name: space.worker().wait_until_ready() for name, space in spaces.items()}
            time.sleep(SETTLING_S)
            before = {name: sizes(folder, space.name) for name, space in spaces.items()}
            ages_s = {name: [] for name in spaces}
            started_s = time.monotonic()
            while (passed_s := time.monotonic() - started_s) < MEASURED_S:
                for name, worker in workers.items():
                    ages_s[name].append(
                        worker.metric("longplay_clock_age_seconds") - spaces[name].plan.settings.join.grace / 1000
                    )
                time.sleep(0.7)
            for name, space in spaces.items():
                written = sizes(folder, space.name) - before[name]
                daily_mb = {topic: round(size * 86_400 / passed_s / 1e6, 1) for topic, size in written.most_common()}
                print(f"With {name}: {sum(daily_mb.values()):,.0f} MB a day, {daily_mb}")
                print(f"  The watermark is {np.mean(ages_s[name]):.1f} s behind, and at most {max(ages_s[name]):.1f} s")
        finally:
            for space in spaces.values():
                space.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        main(Path(made))
