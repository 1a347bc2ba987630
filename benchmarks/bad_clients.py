"""Good decisions beside bad clients, on Linux: `python -m benchmarks.bad_clients [LOAD ...]`.

Each load gets a new server that logs to a real Kafka. A bad client connects again as soon as it is closed, and each
good request comes on a new connection. Those are in turn a single decision, and a page of ten shelves of 8 from 30.
"""

import multiprocessing
import statistics
import sys
import time

from benchmarks import cluster
from benchmarks.measure import check
from harness.bad_clients import GOOD, GOOD_PAGE, BadClients, loads, peak_mb, start_server

SECONDS = 8
AIM_MS = 100
AIM_MB = 600


def misbehave(port, load, results):
    """In a process of its own, so that the good client does not wait for this one's interpreter lock."""
    with BadClients(port, load, rounds=100_000, seconds=SECONDS) as clients:
        clients.join()
    results.put((clients.closed, dict(clients.statuses)))


def measure(space, name, load):
    server = start_server(space, load.descriptors).wait_until_ready()
    results = multiprocessing.SimpleQueue()
    bad = multiprocessing.Process(target=misbehave, args=(server.port, load, results))
    times_ms = []
    failed = 0
    bad.start()
    while bad.is_alive():
        for path, request in ("/v1/decide", GOOD), ("/v1/page", GOOD_PAGE):
            start_s = time.perf_counter()
            status, answer = server.get(path, request) or (None, "")
            times_ms.append(1000 * (time.perf_counter() - start_s))
            failed += status != 200 or '"logged":true' not in answer
            time.sleep(0.02)
    check(bad.exitcode == 0, "The bad clients failed.")
    closed, statuses = results.get()
    peak = peak_mb(server)
    unlogged = server.metric("longplay_unlogged_impressions_total")
    server.end()
    reached = max(times_ms) < AIM_MS and peak < AIM_MB and not failed and not unlogged
    print(
        f"{load.connections} × {name}: {len(times_ms)} good decisions, {failed} failed, median"
        f" {statistics.median(times_ms):.0f} ms, slowest {max(times_ms[::2]):.0f} ms, slowest page"
        f" {max(times_ms[1::2]):.0f} ms; peak {peak:.0f} MB;"
        f" {unlogged:.0f} unlogged; {len(server.log):,} bytes of log; {closed:,} bad connections closed,"
        f" statuses {statuses} (aim {AIM_MS} ms and {AIM_MB} MB: {'reached' if reached else 'MISSED'})",
        flush=True,
    )


if __name__ == "__main__":
    every = loads()
    check(set(sys.argv[1:]) <= set(every), f"The loads are: {', '.join(every)}.")
    with cluster.broker() as broker, cluster.namespace(broker) as space:
        for name in sys.argv[1:] or every:
            measure(space, name, every[name])
