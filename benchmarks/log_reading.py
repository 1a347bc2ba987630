"""What reading a log costs: CPU time beside a peer's, and peak memory at two sizes. All logs are made up.

python benchmarks/log_reading.py speed
python benchmarks/log_reading.py memory
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from longplay.schemas.loading import read_settings
from longplay.stages.plan import Plan
from longplay.streams.logs import open_log

START_MS = 1_772_323_200_000
TABLE = {"log": {"user": "user", "ms_played": "ms", "context": ["device", "age"]}}


def write_events(path, count):
    """Impressions of 2.6 KB, with 20 candidates of 10 features. Half are streamed, and their ends come out of order."""
    draw = random.Random(0)
    features = [{f"f{k}": draw.randrange(10_000) / 10 for k in range(10)} for _ in range(500)]
    items = [json.dumps({"id": n, "features": each}, separators=(",", ":")) for n, each in enumerate(features)]
    context = json.dumps({f"c{k}": k for k in range(10)})
    with path.open("w") as file:
        for n in range(count):
            offered, time_ms = draw.sample(range(500), 20), START_MS + 100 * n
            file.write(
                f'{{"id":{n},"time":{time_ms},"user":{n % 9973},"item":{offered[0]},"propensity":0.05,'
                f'"context":{context},"candidates":[{",".join(items[k] for k in offered)}]}}\n'
            )
            if n % 2:
                played = draw.randrange(600_000)
                file.write(f'{{"id":0,"impression":{n},"time":{time_ms + played},"ms_played":{played}}}\n')


def write_table(path, count):
    """In no order of time."""
    draw = random.Random(0).randrange
    with path.open("w") as file:
        file.write("user,item,time,ms,device,age\n")
        for _ in range(count):
            file.write(f"u{draw(10**6)},i{draw(10**5)},{START_MS + draw(10**9)},{draw(600_000)},phone,{draw(90)}\n")


def read_all(path):
    """Sort the log and read every record in order."""
    with open_log([path], Plan(read_settings(TABLE if path.suffix == ".csv" else {})), 2 * START_MS) as log:
        for _ in log.batches():
            pass


def parse_lines(path):
    with path.open("rb") as file:
        for line in file:
            json.loads(line)


def cpu_s(job, path):
    start = time.process_time()
    job(path)
    return time.process_time() - start


def speed(folder, count=300_000):
    write_events(path := folder / "log.jsonl", count)
    ours, peer = (min(cpu_s(job, path) for _ in range(runs)) for job, runs in ((read_all, 3), (parse_lines, 1)))
    print(f"{count:,} impressions, {path.stat().st_size / count:,.0f} bytes each with their stream ends")
    print(f"sort and read: {1e6 * ours / count:.1f} µs an impression, {ours / peer:.2f} of json.loads on each line")


def memory(folder):
    for write, name, counts in (
        (write_events, "log.jsonl", (150_000, 1_500_000)),
        (write_table, "log.csv", (1_000_000, 10_000_000)),
    ):
        for count in counts:
            write(path := folder / name, count)
            print(f"{name}, {count:,} impressions, {path.stat().st_size / 1e6:,.0f} MB: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "peak", path], check=True)
        path.unlink()


if __name__ == "__main__":
    if sys.argv[1] == "peak":
        spent_s = cpu_s(read_all, Path(sys.argv[2]))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"peak {peak / 1e6:,.0f} MB, {spent_s:.1f} s of CPU")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            {"speed": speed, "memory": memory}[sys.argv[1]](Path(scratch))
