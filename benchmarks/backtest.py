"""`longplay backtest` on the standard job, against Vowpal Wabbit and release 0.2: `python -m benchmarks.backtest`.

Our figures are of the whole process. Vowpal Wabbit only learns. Its figures leave out its start-up and the making of
its text, and are taken on a part of the log, since its cost an impression does not change. It has no catalogue, and
neither has 0.2, so both get the features inline.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import vowpalwabbit

from benchmarks import job
from benchmarks.measure import LONGPLAY, check, cpu_s, last_release, medians, run, show_ratio

BY_ID_COUNT = 1_000_000
INLINE_COUNT = 300_000
PEERS_COUNT = 30_000
COMPILING_COUNT = 100_000
"""A log of this length has a regrouping, and so needs all the kernels."""


class WrittenLog(NamedTuple):
    path: Path
    truth: job.Truth

    @classmethod
    def of(cls, path, plays, catalogue=()):
        return cls(path, job.write_log(path, plays, catalogue=catalogue))

    def backtest(self, more_settings="", variables=None):
        """Returns the CPU seconds of one checked run."""
        settings = self.path.with_suffix(".toml")
        settings.write_text(job.SETTINGS + more_settings)
        usage = run(*LONGPLAY, "backtest", self.path, "--config", settings, "--json", variables=variables)
        wrong = job.faults(json.loads(usage.output), self.truth)
        check(not wrong, f"The summary is wrong in {wrong}.")
        return usage.cpu_s


def vw_from_python(examples):
    workspace = vowpalwabbit.Workspace(job.VW_ARGUMENTS)
    spent_s = cpu_s(lambda: [workspace.learn(lines) for lines in examples])
    check(workspace.get_weighted_examples() == len(examples), "The peer skipped examples.")
    return spent_s / len(examples)


def vw_from_file(path, count):
    def drive():
        workspace = vowpalwabbit.Workspace(f"{job.VW_ARGUMENTS} --data {path}")
        check(workspace.get_weighted_examples() == count, "The peer skipped examples.")
        workspace.finish()

    # Its cost is one of two, a factor of two apart, from run to run. It gets the lower.
    return min(cpu_s(drive) for _ in range(5)) / count


def standard(folder, release, _):
    by_id = WrittenLog.of(folder / "by-id.jsonl", job.plays_by_id(BY_ID_COUNT), job.catalogue())
    inline = WrittenLog.of(folder / "inline.jsonl", job.plays(INLINE_COUNT))
    examples = [job.vw_lines(play) for play in job.plays(PEERS_COUNT)]
    text = folder / "log.vw"
    text.write_text("".join("\n".join(lines) + "\n\n" for lines in examples))
    cost = medians(
        by_id=lambda: by_id.backtest(job.NO_HISTORY) / BY_ID_COUNT,
        python=lambda: vw_from_python(examples),
        history=lambda: by_id.backtest() / BY_ID_COUNT,
        file=lambda: vw_from_file(text, PEERS_COUNT),
        inline=lambda: inline.backtest(job.NO_HISTORY) / INLINE_COUNT,
        release=lambda: inline.backtest(variables=release) / INLINE_COUNT,
    )
    show_ratio("by ids, no history", cost["by_id"], "VW from Python", cost["python"], aim=5)
    show_ratio("by ids, no history", cost["by_id"], "VW's file driver", cost["file"], aim=2)
    show_ratio("by ids, no history", cost["by_id"], "0.2", cost["release"])
    show_ratio("by ids, with history", cost["history"], "VW from Python", cost["python"], aim=3.5)
    show_ratio("inline, no history", cost["inline"], "VW from Python", cost["python"])
    show_ratio("inline, no history", cost["inline"], "0.2", cost["release"])


def start(folder, release, short):
    def compiling_s(variables):
        with tempfile.TemporaryDirectory() as empty:
            first_run_s = short.backtest(variables=variables | {"NUMBA_CACHE_DIR": empty})
        return first_run_s - short.backtest(variables=variables)

    tiny = WrittenLog.of(folder / "tiny.jsonl", job.plays(100))
    cost = medians(help=lambda: run(*LONGPLAY, "--help").cpu_s, tiny=tiny.backtest)
    print(f"longplay --help: {cost['help']:.2f} s; a backtest of 100 impressions: {cost['tiny']:.1f} s")
    cost = medians(ours=lambda: compiling_s({}), release=lambda: compiling_s(release))
    share = cost["ours"] / cost["release"]
    print(f"compiling: {cost['ours']:.1f} s; 0.2: {cost['release']:.1f} s; {share.span('.2f')} of it")


def main(folder):
    release = last_release()
    # These runs compile what is not yet cached.
    short = WrittenLog.of(folder / "short.jsonl", job.plays(COMPILING_COUNT))
    short.backtest(variables=release)
    WrittenLog.of(folder / "short-by-id.jsonl", job.plays_by_id(COMPILING_COUNT), job.catalogue()).backtest()
    parts = {"standard": standard, "start": start}
    for name in sys.argv[1:] or parts:
        parts[name](folder, release, short)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
