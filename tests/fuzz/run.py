"""The long run of the fuzzer. Targets take turns in a child process, so that a crash or a hang is one more finding."""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter

_HANG_S = 180
"""Long enough to compile the kernels."""
_MEMORY_BYTES = 6 * 2**30


def _serve(pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    from tests.fuzz.targets import TARGETS, fuzz

    pipe.send(list(TARGETS))
    while case := pipe.recv():
        try:
            pipe.send((fuzz(*case), None, None))
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if f"{os.sep}longplay{os.sep}" in frame.filename] or frames
            place = f"{type(error).__name__} at {os.path.basename(ours[-1].filename)}:{ours[-1].lineno}"
            pipe.send((0, place, "".join(traceback.format_exception(error, limit=-8, chain=False))))


class Child:
    def __init__(self):
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self.targets = self._pipe.recv()

    def run(self, target, seed):
        """How many inputs passed, and the place and the story of a finding, if there is one."""
        self._pipe.send((target, seed))
        try:
            if self._pipe.poll(_HANG_S):
                return self._pipe.recv()
            place = "a hang"
        except EOFError:
            place = "a crash"
        self.stop()
        self._start()
        return 0, place, ""

    def stop(self):
        self._process.kill()
        self._process.join()


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.run", description=__doc__)
    parser.add_argument("targets", nargs="*", help="all by default")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=int(time.time()) * 1000, help="the first; a new one by default")
    parser.add_argument("--seeds", type=int, default=sys.maxsize, help="the most for each target")
    options, started_s = parser.parse_args(), time.monotonic()
    # The scanner reads without bounds checks. Numba's cache does not know which setting compiled a kernel.
    os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": os.path.abspath("build/numba-bounds-checked")}
    seeds, inputs, spent_s, findings = Counter(), Counter(), Counter(), Counter()
    with tempfile.TemporaryDirectory() as os.environ["TMPDIR"]:  # for what a killed child leaves
        child = Child()
        targets = options.targets or child.targets
        if unknown := set(targets) - set(child.targets):
            parser.error(f"{', '.join(unknown)} is no target. They are: {', '.join(child.targets)}.")
        while time.monotonic() - started_s < 60 * options.minutes:
            if not (left := [target for target in targets if seeds[target] < options.seeds]):
                break
            target, before_s = min(left, key=spent_s.__getitem__), time.monotonic()
            count, place, story = child.run(target, seed := options.seed + seeds[target])
            seeds[target] += 1
            inputs[target] += count
            spent_s[target] += min(time.monotonic() - before_s, 3)  # what is longer went to compiling
            if place:
                findings[target, place] += 1
                print(f"FINDING {target} {seed}: {place}", story if findings[target, place] == 1 else "", flush=True)
        child.stop()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{time.monotonic() - started_s:.0f} s, and {used.ru_utime + used.ru_stime:.0f} s of CPU time.")
    for target in targets:
        print(f"{target}: {inputs[target]:,} inputs passed, from {seeds[target]:,} seeds starting at {options.seed}.")
    for (target, place), count in findings.items():
        print(f"{target}: {place}, {count:,} times.")
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
