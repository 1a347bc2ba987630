"""What reading a log costs: CPU time beside a peer's, and peak memory at two sizes. All logs are simulated.

python -m benchmarks.log_reading [speed] [memory]
"""

import random
import sys
import tempfile
from pathlib import Path

import msgspec

from benchmarks import job
from benchmarks.measure import check, cpu_s, medians, run, show_ratio
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.files import open_log

TABLE = {"log": {"user": "user", "ms_played": "ms", "context": ["device", "age"]}}


def write_table(path, count):
    """In no order of time."""
    draw = random.Random(0).randrange
    with path.open("w") as file:
        file.write("user,item,time,ms,device,age\n")
        for _ in range(count):
            file.write(f"u{draw(10**6)},i{draw(10**5)},{job.START_MS + draw(10**9)},{draw(600_000)},tv,{draw(90)}\n")


def write_events(path, count):
    job.write_log(path, job.plays(count))


def read_all(path):
    """Sort the log, and read every record in order."""
    with open_log([path], Plan(read_settings(TABLE if path.suffix == ".csv" else {})), 2 * job.START_MS) as log:
        return sum(len(batch.records) for batch in log.batches())


def each_line(path, use):
    with path.open("rb", 2**18) as file:
        for line in file:
            use(line)


def speed(folder, count=300_000):
    write_events(path := folder / "log.jsonl", count)
    costs = medians(
        ours=lambda: cpu_s(read_all, path) / count,
        split=lambda: cpu_s(each_line, path, len) / count,
        decoded=lambda: cpu_s(each_line, path, msgspec.json.decode) / count,
    )
    print(f"{count:,} impressions, {path.stat().st_size / count:,.0f} bytes each with their stream ends")
    show_ratio("sort and read", costs["ours"], "splitting lines", costs["split"])
    show_ratio("sort and read", costs["ours"], "msgspec on each line", costs["decoded"])


def memory(folder):
    for write, name, counts in (
        (write_events, "log.jsonl", (100_000, 600_000)),
        (write_table, "log.csv", (500_000, 5_000_000)),
    ):
        for count in counts:
            write(path := folder / name, count)
            usage = run(sys.executable, "-m", "benchmarks.log_reading", "--read", path)
            check(int(usage.output) >= count, f"Records of {name} were lost.")
            print(
                f"{name}, {count:,} impressions, {path.stat().st_size / 1e6:,.0f} MB:"
                f" peak {usage.peak_mb:,.0f} MB, {usage.cpu_s:.1f} s of CPU",
                flush=True,
            )
        path.unlink()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        print(read_all(Path(sys.argv[2])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for name in sys.argv[1:] or ("speed", "memory"):
                {"speed": speed, "memory": memory}[name](Path(scratch))
