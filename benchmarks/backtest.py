"""`longplay backtest` on the standard job, against release 0.1 and Vowpal Wabbit: `python -m benchmarks.backtest`.

Our figures are of the whole process. Vowpal Wabbit only learns. Its figures leave out its start-up and the making of
its text, and are taken on a tenth of the log, since its cost an impression does not change.
"""

import json
import sys
import tempfile
from pathlib import Path

import vowpalwabbit

from benchmarks import job
from benchmarks.measure import LONGPLAY, check, cpu_s, last_release, medians, run, show_ratio

COUNT = 300_000
TENTH = 30_000
MORE_POLICIES = 4
RIVER = 'model = "river.linear_model.LogisticRegression"\n'
THREE_MODELS = """
[rewards.long]
kind = "threshold"
seconds = 600

[goal]
metric = "long"
guardrails = {stream_30s = 0.05}
baseline = "engaged"
"""


class Logs:
    def __init__(self, folder):
        self.folder = folder
        self._truths = {}
        self.release = last_release(folder)

    def backtest(self, count, plays=job.plays, more_settings="", *flags, variables=None):
        """CPU seconds of one checked run."""
        log = self.folder / f"{count}-{plays.__name__}.jsonl"
        settings = self.folder / "settings.toml"
        if log not in self._truths:
            self._truths[log] = job.write_log(log, plays(count))
        settings.write_text(job.SETTINGS + more_settings)
        usage = run(*LONGPLAY, "backtest", log, "--config", settings, "--json", *flags, variables=variables)
        wrong = job.faults(json.loads(usage.output), self._truths[log])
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


def standard(logs):
    examples = [job.vw_lines(play) for play in job.plays(TENTH)]
    text = logs.folder / "log.vw"
    text.write_text("".join("\n".join(lines) + "\n\n" for lines in examples))
    more = "".join(f'[policies.p{n}]\nreward = "stream_30s"\nepsilon = 0.{n + 1}\n' for n in range(MORE_POLICIES))
    cost = medians(
        whole=lambda: logs.backtest(COUNT),
        release=lambda: logs.backtest(COUNT, variables=logs.release),
        tenth=lambda: logs.backtest(TENTH),
        python=lambda: vw_from_python(examples),
        file=lambda: vw_from_file(text, TENTH),
        more=lambda: logs.backtest(COUNT, job.plays, more),
        lean=lambda: logs.backtest(COUNT, job.plays, "[shadow]\nreward_models = false\n"),
        out=lambda: logs.backtest(COUNT, job.plays, "", "--out", logs.folder / "out"),
    )
    steady_s = (cost["whole"] - cost["tenth"]) / (COUNT - TENTH)
    show_ratio("backtest, start-up included", cost["whole"] / COUNT, "0.1", cost["release"] / COUNT, aim=2.2)
    show_ratio("backtest, start-up included", cost["whole"] / COUNT, "VW from Python", cost["python"], aim=3)
    show_ratio("the same without reward models", cost["lean"] / COUNT, "VW from Python", cost["python"])
    show_ratio("the same with --out", cost["out"] / COUNT, "VW from Python", cost["python"])
    show_ratio("backtest, steady state", steady_s, "VW's file driver", cost["file"], aim=1.2)
    further = (cost["more"] - cost["whole"]) / MORE_POLICIES / COUNT
    print(f"each further policy: {(further / steady_s).span('.0%')} of the steady state (aim 25% at most)")


def tuned(logs):
    cost = medians(
        fixed=lambda: logs.backtest(COUNT, job.plays, THREE_MODELS),
        tuned=lambda: logs.backtest(COUNT, job.plays, f'{THREE_MODELS}[policies.tuned]\nblend = "auto"\n'),
    )
    more = (cost["tuned"] - cost["fixed"]) / cost["fixed"]
    print(f'blend = "auto" over three models that exist: {more.span(".0%")} more (aim 10% at most)')


def variant(logs, what, plays, more_settings="", aim=None):
    examples = [job.vw_lines(play) for play in plays(TENTH)]
    cost = medians(ours=lambda: logs.backtest(COUNT, plays, more_settings), python=lambda: vw_from_python(examples))
    show_ratio(f"backtest, {what}", cost["ours"] / COUNT, "VW from Python", cost["python"], aim)


def novel(logs):
    variant(logs, "no feature repeats", job.novel_plays, aim=1.5)


def scored(logs):
    variant(logs, "candidates with scores", job.scored_plays)


def river(logs):
    variant(logs, "river's LogisticRegression", job.plays, RIVER)


def start(logs):
    def first_run_s(variables):
        with tempfile.TemporaryDirectory() as empty:
            return logs.backtest(100_000, variables=variables | {"NUMBA_CACHE_DIR": empty})

    cost = medians(help=lambda: run(*LONGPLAY, "--help").cpu_s, tiny=lambda: logs.backtest(100))
    print(f"longplay --help: {cost['help']:.2f} s; a backtest of 100 impressions: {cost['tiny']:.1f} s")
    cost = medians(
        ours=lambda: first_run_s({}) - logs.backtest(100_000),
        release=lambda: first_run_s(logs.release) - logs.backtest(100_000, variables=logs.release),
    )
    share = cost["ours"] / cost["release"]
    print(f"compiling: {cost['ours']:.1f} s; 0.1: {cost['release']:.1f} s; {share.span('.2f')} of it (aim 0.5 at most)")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, standard, tuned, novel, scored, river)}
    with tempfile.TemporaryDirectory() as scratch:
        logs = Logs(Path(scratch))
        for release in None, logs.release:  # compiles what is not yet cached, a regrouping included
            logs.backtest(100_000, variables=release)
        for name in sys.argv[1:] or parts:
            parts[name](logs)
