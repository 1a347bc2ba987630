"""CPU time and peak memory, and a figure beside its aim."""

import compileall
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import longplay
from harness.release import NO_HISTORY, kept_release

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


def run(*command, variables=None):
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=os.environ | (variables or {})
        )
        usage = reaped(process)
        output.seek(0), errors.seek(0)
        check(process.returncode == 0, f"{command} failed:\n{errors.read().decode()}")
        return usage._replace(output=output.read())


def cpu_s(job, *arguments):
    start = time.process_time()
    job(*arguments)
    return time.process_time() - start


class Cost(float):
    """The median of some rounds. Arithmetic on costs is done round by round."""

    def __new__(cls, rounds):
        cost = super().__new__(cls, statistics.median(rounds))
        cost.rounds = rounds
        return cost

    def __sub__(self, other):
        return self._by_round(operator.sub, other)

    def __truediv__(self, other):
        return self._by_round(operator.truediv, other)

    def _by_round(self, operation, other):
        others = other.rounds if isinstance(other, Cost) else [other] * len(self.rounds)
        return Cost(list(map(operation, self.rounds, others)))

    def span(self, form):
        return f"{self:{form}} ({min(self.rounds):{form}} to {max(self.rounds):{form}})"


def medians(**jobs):
    """Each job gives a cost. They take turns, so that a machine whose speed drifts treats them alike."""
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(REPEATS)]
    for name in jobs:
        print(f"  {name}:", *(f"{each[name]:.3g}" for each in rounds), file=sys.stderr)
    return {name: Cost([each[name] for each in rounds]) for name in jobs}


def last_release():
    """The variables with which a process runs release 0.2. It and today's get their bytecode, as pip would make it."""
    check(source := kept_release("0.2"), NO_HISTORY)
    compileall.compile_dir(Path(longplay.__file__).parent, quiet=1)
    return {"PYTHONPATH": str(source)}


def check(holds, fault):
    if not holds:
        sys.exit(fault)


def show_ratio(what, ours_s, peer, peers_s, aim=None):
    ratio = peers_s / ours_s
    times = ratio.span(".2f") if isinstance(ratio, Cost) else f"{ratio:.2f}"
    verdict = "" if aim is None else f" (aim {aim:.3g}: {'reached' if ratio >= aim else 'MISSED'})"
    print(
        f"{what}: {ours_s * 1e6:.1f} µs; {peer}: {peers_s * 1e6:.1f} µs; {times} times its rate{verdict}",
        flush=True,
    )
