"""Every feature through every interface, in one table: `python -m benchmarks.features [ROW ...] [--only INTERFACE]`.

A cell has the µs of CPU for an impression or a decision, and then its ratio to the standard job in the same round. No
figure has a start-up in it. A first log spans two days whatever its size, so every policy has snapshots to score with.

| interface | what is timed |
|---|---|
| small, large | `longplay backtest`, in this process |
| decider | `Decider.decide`, logged to Kafka |
| http | A server's process, for each `POST /v1/decide` under `wrk` |
| workers | One process with all agents, on a second log that follows a small one and has an impression each second |
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import longplay
from benchmarks import cluster, job
from benchmarks.feature_rows import INTERFACES, ROWS, STANDARD
from benchmarks.http_load import HttpLoad
from benchmarks.measure import REPEATS, Cost, check, cpu_s
from harness import running
from harness.cluster import eventually

_DAY_MS = 86_400_000
_SPAN_MS = 2 * _DAY_MS
_SCORED_SHARE = 1 - 4.5 / 48
"""The share of a log that comes after its first snapshot has taken effect."""
_PEERS_COUNT = 500
_SIGNING = '[worker]\nsigning_key = "a key for the benchmark alone, and no secret"\n'
_HEADINGS = {
    "small": "backtest, small",
    "large": "backtest, large",
    "decider": "`Decider`",
    "http": "HTTP",
    "workers": "workers",
}


class Sizes(NamedTuple):
    small: int
    large: int
    large_if_slow: int
    workers: int
    decisions: int

    def scaled(self, factor):
        return Sizes(*(4 * round(size * factor / 4) for size in self))  # whole slates


SIZES = Sizes(small=4000, large=100_000, large_if_slow=20_000, workers=20_000, decisions=2000)


class Logs:
    """Writes each log once. They lie in the last week, so that a decision made now finds its user's history."""

    def __init__(self, folder):
        self._folder = folder
        self._shift_ms = (time.time_ns() // 10**6 // _DAY_MS - 7) * _DAY_MS - job.START_MS
        self._written = {}

    def of(self, row, count, is_second=False):
        """Returns the file and the sums of a log. A second log starts after the first has closed."""
        key = row.plays, row.catalogue, row.write, count, is_second
        if key not in self._written:
            step_ms = 1000 if is_second else _SPAN_MS // count
            plays = row.plays(count, step_ms=step_ms, first=10**6 * is_second)
            shift_ms = self._shift_ms + is_second * (3 * _DAY_MS - 10**6 * step_ms)
            shifted = (job.Play(shown | {"time": shown["time"] + shift_ms}, ms_played) for shown, ms_played in plays)
            path = self._folder / f"log-{len(self._written)}"
            self._written[key] = row.write(path, shifted, () if is_second else row.catalogue())
        return self._written[key]


def check_summary(row, summary, truth):
    wrong = job.faults(summary, truth)
    if row.slots > 1 and "judged" in wrong:  # a slate is one observation
        counts = {each["n"] for by_metric in summary["policies"].values() for each in by_metric.values()}
        if counts == {truth.impressions // row.slots}:
            wrong.remove("judged")
    check(not wrong, f"{row.name}: the summary is wrong in {wrong}.")
    estimate = summary["policies"]["engaged"]["stream_30s"]
    check(estimate["ess"] < estimate["n"] * (1 - 1e-6), f"{row.name}: the policy never scored, and stayed uniform.")


def backtest_s(row, log, truth):
    settings = log.with_name("settings.toml")
    settings.write_text(job.SETTINGS + row.settings + _SIGNING)
    start_s = time.process_time()
    result = running.longplay("backtest", log, "--config", settings, "--json")
    spent_s = time.process_time() - start_s
    check(result.exit_code == 0, f"{row.name}: {result.output}")
    check_summary(row, json.loads(result.stdout), truth)
    return spent_s / truth.impressions


def on_files(row, logs, sizes, interfaces):
    all_counts = {"small": sizes.small, "large": sizes.large_if_slow if row.is_slow else sizes.large}
    counts = {name: count for name, count in all_counts.items() if name in interfaces}
    if counts:
        backtest_s(row, *logs.of(row, sizes.small))  # loads the row's kernels and modules
    return {name: backtest_s(row, *logs.of(row, count)) for name, count in counts.items()}


def summary_after(row, space, impressions):
    """Returns the summary once the workers have done so many `impressions` in all."""
    space.wait(lambda: sum(space.ends("rewards").values()) >= impressions, "the rewards", patience_s=900)
    summary = cluster.wait_for(space, impressions=impressions)
    check(sum(space.ends("rewards").values()) == impressions, f"{row.name}: too many rewards.")
    return summary


def decider_s(row, space, requests):
    def decide_all():
        for request in requests:
            decider.decide(**request)

    before = sum(space.ends("impressions").values())
    with longplay.Decider(space.config, bootstrap_servers=space.address, namespace=space.name) as decider:
        eventually(lambda: decider.decide(**requests[0], log=False)[0]["snapshot"], "a snapshot")
        spent_s = cpu_s(decide_all)
    logged = sum(space.ends("impressions").values()) - before
    check(logged == row.slots * len(requests), f"{row.name}: impressions were not logged.")
    return spent_s / len(requests)


def on_kafka(row, logs, sizes, interfaces, broker):
    """The workers come first, since decisions need their snapshots and their catalogue."""
    costs = {}
    requests = [
        {name: play.impression[name] for name in ("user", "context", "candidates")} | {"slots": row.slots}
        for play in row.plays(sizes.decisions * row.slots)
        if play.impression.get("position", 1) == 1
    ]
    with cluster.namespace(broker, job.SETTINGS + row.settings + _SIGNING) as space:
        worker = space.worker()
        log, first = logs.of(row, sizes.small)
        row.send(space, log)
        load = HttpLoad(space, requests) if "http" in interfaces else None  # it starts while the worker does
        summary_after(row, space, first.impressions)
        if "workers" in interfaces:
            log, second = logs.of(row, sizes.workers, is_second=True)
            truth = job.Truth(*map(sum, zip(first, second, strict=True)))
            before_s = worker.metric("process_cpu_seconds_total")
            row.send(space, log)
            check_summary(row, summary_after(row, space, truth.impressions), truth)
            costs["workers"] = (worker.metric("process_cpu_seconds_total") - before_s) / second.impressions
        cluster.stopped(worker)
        if load:
            with load:
                costs["http"] = load.cpu_s("POST", "/v1/decide", seconds=1)
        if "decider" in interfaces:
            costs["decider"] = decider_s(row, space, requests)
        cluster.delete_own_topics(space)
    return costs


def costs_of(row, logs, sizes, interfaces, broker):
    """Returns the CPU seconds of an impression or a decision, by interface."""
    started_s = time.monotonic()
    interfaces = set(interfaces) & set(row.interfaces)
    costs = on_files(row, logs, sizes, interfaces)
    if interfaces - costs.keys():
        costs |= on_kafka(row, logs, sizes, interfaces, broker)
    figures = ", ".join(f"{name} {cost * 1e6:.0f}" for name, cost in costs.items())
    print(f"  {row.name}: {figures} µs, in {time.monotonic() - started_s:.0f} s", file=sys.stderr)
    return costs


def allowances(row, standard):
    """Returns what the row's aim is a multiple of, by interface."""
    found = {name: cost * row.aim.of_standard for name, cost in standard.items()}
    if row.aim.peer:
        peer = row.aim.peer(list(row.plays(_PEERS_COUNT)))
        of_backtest = peer.impression_s + _SCORED_SHARE * peer.scoring_s
        by_interface = {"small": of_backtest, "large": of_backtest, "workers": peer.impression_s + peer.scoring_s}
        found = {name: cost + by_interface.get(name, peer.scoring_s) for name, cost in found.items()}
    return found


class Measured(NamedTuple):
    """One round of one row. Each field has CPU seconds by interface."""

    own: dict
    standard: dict
    allowance: dict


def one_round(rows, logs, sizes, interfaces, broker):
    standard = costs_of(STANDARD, logs, sizes, interfaces, broker)
    beside_slow = standard | on_files(STANDARD._replace(is_slow=True), logs, sizes, {"large"} & set(interfaces))
    measured = {}
    for row in rows:
        own = standard if row is STANDARD else costs_of(row, logs, sizes, interfaces, broker)
        base = beside_slow if row.is_slow else standard
        measured[row.name] = Measured(own=own, standard=base, allowance=allowances(row, base) if row.aim else {})
    return measured


def cell(row, rounds, interface):
    if interface not in rounds[0].own:
        return ""
    own = Cost([each.own[interface] for each in rounds])
    if row is STANDARD:
        return f"{own * 1e6:.0f}"
    ratios = [f"{own / Cost([each.standard[interface] for each in rounds]):.1f} ×"]
    if row.aim:
        of_aim = own / Cost([each.allowance[interface] for each in rounds])
        if row.aim.peer:
            ratios.append(f"{of_aim:.2f} × {aim_base(row.aim)}")
        if of_aim > row.aim.times:
            ratios.append("missed")
    return f"{own * 1e6:.0f} ({', '.join(ratios)})"


def aim_base(aim):
    if aim.peer and aim.of_standard:
        return f"[{aim.peer_name} + standard]"
    return aim.peer_name or "standard"


def show(rows, rounds, interfaces):
    print("| job |", *(f"{_HEADINGS[name]} |" for name in interfaces), "aim |")
    print("|---" * (len(interfaces) + 2) + "|")
    for row in rows:
        cells = [cell(row, [each[row.name] for each in rounds], name) for name in interfaces]
        aim = f"{row.aim.times:g} × {aim_base(row.aim)}" if row.aim else ""
        print("|", " | ".join([row.what, *cells, aim]), "|")


def main():
    by_name = {row.name: row for row in ROWS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(by_name))
    parser.add_argument("--only", action="append", choices=INTERFACES, help="an interface, and there may be several")
    parser.add_argument("--scale", type=float, default=1, help="a factor for every size")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - by_name.keys():
        parser.error(f"There is no row {min(unknown)}. The rows are {', '.join(by_name)}.")
    rows = [row for row in ROWS if row is STANDARD or row.name in (arguments.rows or by_name)]
    interfaces = [name for name in INTERFACES if name in (arguments.only or INTERFACES)]
    with ExitStack() as stack:
        logs = Logs(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        broker = stack.enter_context(cluster.broker()) if set(interfaces) - {"small", "large"} else None
        rounds = [one_round(rows, logs, SIZES.scaled(arguments.scale), interfaces, broker) for _ in range(REPEATS)]
    show(rows, rounds, interfaces)


if __name__ == "__main__":
    main()
