"""A server under `wrk`."""

import re
import shutil

import msgspec

from benchmarks.measure import check, run
from harness.cluster import eventually

SECONDS = 8
CONNECTIONS = 32

_SCRIPT = """
local requests, n = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    local headers = {["Content-Type"] = "application/json"}
    table.insert(requests, wrk.format(arguments[2], nil, headers, arguments[2] == "POST" and body or nil))
  end
end
function request() n = n % #requests + 1; return requests[n] end
"""


class HttpLoad:
    """Starts a server of a namespace, and waits until it has a snapshot. `requests` are sent to it in turn."""

    def __init__(self, space, requests):
        check(shutil.which("wrk"), "This needs wrk, such as from `apt install wrk`.")
        self._script = space.folder / "requests.lua"
        self._bodies = space.folder / "requests.jsonl"
        self._script.write_text(_SCRIPT)
        self._bodies.write_bytes(msgspec.json.Encoder().encode_lines(requests))
        self._latencies = {}
        self.server = space.server().wait_until_ready()
        eventually(lambda: self.server.metric("longplay_snapshot_age_seconds") > 0, "a snapshot")

    def cpu_s(self, method, path, connections=CONNECTIONS, seconds=SECONDS):
        """Returns the server's CPU time for each request."""
        metric = self.server.metric
        before_s = metric("process_cpu_seconds_total")
        options = "-t1", f"-c{connections}", f"-d{seconds}s", "--latency", "-s", self._script
        address = f"http://127.0.0.1:{self.server.port}{path}"
        text = run("wrk", *options, address, "--", self._bodies, method).output.decode()
        check("Non-2xx" not in text and "Socket errors" not in text, text)
        eventually(lambda: metric("longplay_buffered_bytes") == 0, "the buffer to drain")
        check(metric("longplay_unlogged_impressions_total") == 0, "Impressions were not logged.")
        count = int(re.search(r"(\d+) requests in", text)[1])
        self._latencies[path, connections] = count / seconds, *re.findall(r"(?:50|99)% +(\S+)\n", text)
        return (metric("process_cpu_seconds_total") - before_s) / count

    def show_latencies(self):
        for (path, connections), (rate, p50, p99) in self._latencies.items():
            print(f"{path}, {connections} connections: {rate:,.0f} a second, p50 {p50}, p99 {p99}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.end()
