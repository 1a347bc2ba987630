"""What reading a log costs: CPU time beside a peer's, and peak memory at two sizes. All logs are simulated.

python -m benchmarks.log_reading [events] [tables] [candidates]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from benchmarks import job
from benchmarks.measure import LONGPLAY, check, cpu_s, medians, run, show_ratio
from harness.running import plan_of
from longplay.files import open_log
from longplay.schemas.impressions import WantedColumns

TABLE = '[log]\nuser = "user"\nms_played = "ms"\ncontext = ["device", "age"]\n'
_PART = 1_000_000


def write_table(path, count):
    """Six columns, over twelve days, in no order of time."""
    draw = np.random.default_rng(0).integers
    with (text := path.with_suffix(".csv")).open("wb") as file:
        for start in range(0, count, _PART):
            size = min(_PART, count - start)
            ids = {
                name: name[0] + pl.Series(draw(most, size=size)).cast(str)
                for name, most in [("user", 10**6), ("item", 10**5)]
            }
            others = {"time": job.START_MS + draw(10**9, size=size), "ms": draw(600_000, size=size), "device": "tv"}
            pl.DataFrame(ids | others | {"age": draw(90, size=size)}).write_csv(file, include_header=not start)
    if path != text:
        pl.scan_csv(text).sink_parquet(path)
        text.unlink()


def write_events(path, count):
    job.write_log(path, job.plays(count))


def read_all(path):
    """The CPU time of sorting the log and of then reading it as a backtest does, and how many impressions it has."""
    start_s = time.process_time()
    count = 0
    with open_log([path], plan_of("" if path.suffix == ".jsonl" else TABLE), 2 * job.START_MS) as log:
        sorted_s = time.process_time()
        for start, marker in log.markers(size=log.batch_records):
            rows, records = log.for_intake(start, marker.sent, WantedColumns())
            count += sum(form == b"impression" for _, (form, _) in records) + (len(rows.impressions) if rows else 0)
    return sorted_s - start_s, time.process_time() - sorted_s, count


def measured(path, count):
    """In a process of its own."""
    usage = run(sys.executable, "-m", "benchmarks.log_reading", "--read", path)
    sort_s, read_s, found = json.loads(usage.output)
    check(found == count, f"Impressions of {path.name} were lost.")
    print(
        f"{path.name}, {count:,} impressions, {path.stat().st_size / 1e6:,.0f} MB: peak {usage.peak_mb:,.0f} MB;"
        f" {sort_s / count * 1e6:.1f} µs to read and sort, and {read_s / count * 1e6:.1f} to hand on",
        flush=True,
    )
    path.unlink()


def each_line(path, use):
    with path.open("rb", 2**18) as file:
        for line in file:
            use(line)


def events(folder, count=300_000):
    write_events(path := folder / "log.jsonl", count)
    costs = medians(
        ours=lambda: cpu_s(read_all, path) / count,
        split=lambda: cpu_s(each_line, path, len) / count,
        decoded=lambda: cpu_s(each_line, path, msgspec.json.decode) / count,
    )
    print(f"{count:,} impressions, {path.stat().st_size / count:,.0f} bytes each with their stream ends")
    show_ratio("sort and read", costs["ours"], "splitting lines", costs["split"])
    show_ratio("sort and read", costs["ours"], "msgspec on each line", costs["decoded"])
    for size in 100_000, 600_000:
        write_events(path, size)
        measured(path, size)


def tables(folder):
    for name in "log.csv", "log.parquet":
        for count in 5_000_000, 50_000_000:
            write_table(folder / name, count)
            measured(folder / name, count)


def write_job_as_table(folder, count):
    """Writes the standard job as a table that lists each row's candidates, and one of items. Returns its `[log]`."""
    rows = []
    items = {}
    for impression, ms_played in job.plays(count):
        offered = {each["id"]: each["features"] for each in impression["candidates"]}
        items |= offered
        fields = {name: impression[name] for name in ("id", "time", "user", "item", "propensity")}
        rows.append(fields | impression["context"] | {"offered": json.dumps(list(offered)), "ms": ms_played})
    pl.DataFrame(rows).write_csv(folder / "job.csv")
    pl.DataFrame([{"item": id} | features for id, features in items.items()]).write_csv(folder / "items.csv")
    return (
        '[log]\nid = "id"\nuser = "user"\nms_played = "ms"\npropensity = "propensity"\ncandidates = "offered"\n'
        f'items = "{folder / "items.csv"}"\ncontext = {json.dumps(list(impression["context"]))}\n'
    )


def candidates(folder, count=300_000):
    """The standard job as a table, against the same log as JSON."""
    write_events(folder / "job.jsonl", count)
    (folder / "job.jsonl.toml").write_text(job.SETTINGS)
    (folder / "job.csv.toml").write_text(job.SETTINGS + write_job_as_table(folder, count))
    results = {}

    def cost(name):
        usage = run(*LONGPLAY, "backtest", folder / name, "--config", folder / f"{name}.toml", "--json")
        results[name] = json.loads(usage.output)["policies"]
        return usage.cpu_s / count

    cost("job.csv")  # compiles the kernels
    costs = medians(table=lambda: cost("job.csv"), events=lambda: cost("job.jsonl"))
    check(results["job.csv"] == results["job.jsonl"], "The table's estimates differ from those of the events.")
    show_ratio("backtest of a table with candidates", costs["table"], "the same log as JSON", costs["events"], aim=1)


if __name__ == "__main__":
    parts = {"events": events, "tables": tables, "candidates": candidates}
    if sys.argv[1:2] == ["--read"]:
        print(json.dumps(read_all(Path(sys.argv[2]))))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for name in sys.argv[1:] or parts:
                parts[name](Path(scratch))
