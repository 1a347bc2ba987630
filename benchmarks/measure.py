"""CPU time and peak memory, and a figure beside its aim."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

REPEATS = int(os.environ.get("REPEATS", "5"))
LONGPLAY = sys.executable, "-m", "longplay"


class Usage(NamedTuple):
    cpu_s: float
    peak_mb: float
    output: bytes = b""


def reaped(process):
    """Wait for a child, and give what the operating system counted for all its threads."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def run(*command):
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        usage = reaped(process)
        output.seek(0), errors.seek(0)
        check(process.returncode == 0, f"{command} failed:\n{errors.read().decode()}")
        return usage._replace(output=output.read())


def cpu_s(job, *arguments):
    start = time.process_time()
    job(*arguments)
    return time.process_time() - start


def medians(**jobs):
    """Each job gives a cost. They take turns, so that a machine whose speed drifts treats them alike."""
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(REPEATS)]
    for name in jobs:
        print(f"  {name}:", *(f"{each[name]:.3g}" for each in rounds), file=sys.stderr)
    return {name: statistics.median(each[name] for each in rounds) for name in jobs}


def check(holds, fault):
    if not holds:
        sys.exit(fault)


def show_ratio(what, ours_s, peer, peers_s, aim=None):
    ratio = peers_s / ours_s
    verdict = "" if aim is None else f" (aim {aim:.3g}: {'reached' if ratio >= aim else 'MISSED'})"
    print(
        f"{what}: {ours_s * 1e6:.1f} µs; {peer}: {peers_s * 1e6:.1f} µs; {ratio:.2f} times its rate{verdict}",
        flush=True,
    )
