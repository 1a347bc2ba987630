"""One decision in process, and over HTTP under `wrk`: `python -m benchmarks.decisions`.

Both use a snapshot that workers have learned from the standard job, and log every impression to a real Kafka.
"""

import re
import shutil
import signal
import subprocess
import sys
import urllib.request

import msgspec
import vowpalwabbit

from benchmarks import cluster, job
from benchmarks.measure import LONGPLAY, check, cpu_s, last_release, medians, run, show_ratio
from harness.broker import free_port
from harness.cluster import eventually

TRAINING = 30_000
COUNT = 20_000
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


def logged(space):
    return sum(space.ends("impressions").values())


def in_process(space, released, plays):
    workspace = vowpalwabbit.Workspace(job.VW_ARGUMENTS)
    for play in plays:
        workspace.learn(job.vw_lines(play))
    examples = [job.vw_lines(play, labelled=False) for play in plays]

    def ours(space, log):
        before = logged(space)
        arguments = (space.config, len(plays), log)
        small_buffer = {"LONGPLAY_SERVE__BUFFER_MB": "32"}  # so that sending must keep up
        usage = run(
            sys.executable, "-m", "benchmarks.one_decider", *arguments, variables=space.variables | small_buffer
        )
        check(logged(space) - before == log * len(plays), "Impressions were not logged.")
        return float(usage.output)

    def peer():
        return cpu_s(lambda: sum(len(workspace.predict(lines)) for lines in examples)) / len(examples)

    def peer_from_objects():
        return cpu_s(lambda: sum(len(workspace.predict(job.vw_lines(play, False))) for play in plays)) / len(plays)

    cost = medians(
        alone=lambda: ours(space, False),
        logging=lambda: ours(space, True),
        peer=peer,
        objects=peer_from_objects,
        release=lambda: ours(released, False),
        release_logging=lambda: ours(released, True),
    )
    show_ratio("one decision", cost["alone"], "0.1", cost["release"])
    show_ratio("the same, logged to Kafka", cost["logging"], "0.1", cost["release_logging"])
    show_ratio("one decision", cost["alone"], "VW's predict", cost["peer"], aim=3)
    show_ratio("one decision", cost["alone"], "VW's predict, from the same Python objects", cost["objects"])
    show_ratio("the same, logged to Kafka", cost["logging"], "VW's predict", cost["peer"], aim=2)


def over_http(space, requests):
    port = free_port()
    script = space.folder / "requests.lua"
    bodies = space.folder / "requests.jsonl"
    script.write_text(_SCRIPT)
    bodies.write_bytes(msgspec.json.Encoder().encode_lines(requests))
    flags = "--config", space.config, "--bootstrap-server", space.address, "--namespace", space.name
    server = subprocess.Popen([*LONGPLAY, "serve", *flags, "--port", str(port)], stderr=subprocess.DEVNULL)
    latencies = {}
    address = f"http://127.0.0.1:{port}"

    def metric(name):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/metrics") as page:
                return float(re.search(rf"^{name} (\S+)", page.read().decode(), re.M)[1])
        except OSError:
            return None

    def load(method, path, connections=CONNECTIONS):
        """The server's CPU time for each request."""
        before_s = metric("process_cpu_seconds_total")
        options = ["-t1", f"-c{connections}", f"-d{SECONDS}s"]
        text = run("wrk", *options, "--latency", "-s", script, address + path, "--", bodies, method).output.decode()
        check("Non-2xx" not in text and "Socket errors" not in text, text)
        eventually(lambda: metric("longplay_buffered_bytes") == 0, "the buffer to drain")
        count = int(re.search(r"(\d+) requests in", text)[1])
        latencies[path, connections] = count / SECONDS, *re.findall(r"(?:50|99)% +(\S+)\n", text)
        return (metric("process_cpu_seconds_total") - before_s) / count

    try:
        eventually(lambda: metric("longplay_snapshot_age_seconds"), "the server")
        cost = medians(ours=lambda: load("POST", "/v1/decide"), empty=lambda: load("GET", "/livez"))
        load("POST", "/v1/decide", 1)
        check(metric("longplay_unlogged_impressions_total") == 0, "Impressions were not logged.")
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait()
    show_ratio("POST /v1/decide", cost["ours"], "GET /livez", cost["empty"], aim=1 / 3)
    for (path, connections), (rate, p50, p99) in latencies.items():
        print(f"{path}, {connections} connections: {rate:,.0f} a second, p50 {p50}, p99 {p99}")


if __name__ == "__main__":
    check(shutil.which("wrk"), "This needs wrk, such as from `apt install wrk`.")
    plays = list(job.plays(COUNT))
    requests = [{name: play.impression[name] for name in ("user", "context", "candidates")} for play in plays]
    with (
        cluster.broker() as broker,
        cluster.namespace(broker) as space,
        cluster.namespace(broker, variables=last_release(broker.folder)) as released,
    ):
        job.write_log(log := space.folder / "log.jsonl", job.plays(TRAINING))
        for each in space, released:
            each.do_in_a_process("publish", log)
            worker = each.worker()
            cluster.wait_for(each, impressions=TRAINING)
            cluster.stopped(worker)
        in_process(space, released, plays)
        over_http(space, requests)
