"""This module runs `longplay demo`."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from longplay.agents.embedded.pipeline import Pipeline
from longplay.cli.display import as_json, progress_bar, say, show_summary, show_table
from longplay.config.plan import Plan
from longplay.dashboard.report import report_html
from longplay.dashboard.state import Dashboard
from longplay.schemas.errors import SettingsError
from longplay.schemas.rollout import salt_of, share_text
from longplay.schemas.times import DAY_MS
from longplay.serving.server import start_dashboard
from longplay.simulation.home.traffic import HomeTraffic
from longplay.simulation.home.trial import ORACLE, Earnings, Trial
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import START_MS, Traffic, span_ms_of
from longplay.stages.processor import Output
from longplay.streams.commands.promote import check_promotion

_REPORT_EVERY_S = 1
_DEMO_LEGEND = """
The goal is more saves, which are rare, for at most 10% of the 30 s streams.
In --world bait, what draws streams is not what gets saved, so that has a price.
In --world music the two mostly agree, and in flat there is nothing to gain.
All policies learn from the same traffic. What each is paid for:
  explorer    A stream of 30 s. It alone is served, and picks half at random.
  baseline    A stream of 30 s. Like those below, it picks a tenth at random.
  above_mean  A stream that is longer than the mean of all.
  engaged     One longer than the mean for that kind of listener and playlist.
  saves_only  A save.
  mixed       A stream of 30 s, and four times as much for a save.
  tuned       A blend that longplay chooses, to meet the goal.
A lift is how much more each would have earned than baseline, had it been served.
The report and --details also have "satisfied", the simulation's hidden truth,
which no policy sees. No winner is built in.
"""
_HOME_LEGEND = """
A home page has three shelves of 8 playlists from 30. No playlist is on it twice,
no artist is on a shelf twice, and some pages have a pin. The team's own ranker
fills it, from counts that reach back before the log. The team sends longplay only
ids, that ranker's scores, and a catalogue. Three untuned policies learn from it:
  no_history  It knows the catalogue, but not what each user has played.
  default     It also remembers each user's plays.
  on_ranker   It starts from the ranker's score, and learns what to add to it.
The table has the streams of 30 s that each one's pages would earn in the second
half of the log, with no exploration, and the small artists' share of the cards
that are scrolled to. Only a simulation knows these, and its oracle knows every
taste. The log has no propensities, so the dashboard has no estimates. For those,
and a verdict on a goal: longplay demo --world bait
"""


def run_demo(
    plan: Plan,
    world: str,
    impressions: int,
    days: float,
    seed: int,
    out: Path | None,
    ramp: str | None,
    json: bool,
    details: bool,
    legend: bool,
) -> None:
    if ramp is not None:
        check_promotion(plan, ramp, ramp=True)
        if ramp == plan.live:
            raise SettingsError(f"--ramp names {ramp}, which is live, and so would be its own control. Name another.")
    say(f'Simulated data: {impressions:,} impressions over {days:g} days in the world "{world}". {plan.live} is live.')
    if legend:
        print(_DEMO_LEGEND, file=sys.stderr)
    loop = Loop(plan, Traffic(world, seed), plan.live)
    assert loop.pipeline
    page = _DemoPage(plan, loop.pipeline, out, json)
    done = 0
    demo_ramp = _DemoRamp(loop, ramp, plan.settings.rollout.shares[0], salt_of(f"demo-{seed}")) if ramp else None
    with progress_bar("Decide, listen, reward, learn", impressions) as progress:
        for step in loop.run(impressions, span_ms_of(days)):
            page.add(step.outputs)
            done += len(step.chosen)
            progress(done)
            if demo_ramp and len(step.chosen) and done >= impressions // 4:
                demo_ramp.follow(int(step.visits.time_ms[-1]))
    summary = loop.pipeline.summary()
    show_summary(summary, json, details)
    if summary.goal and page.address:
        say("")
        say(summary.goal.message)  # the tables have scrolled it off the screen
    page.end()


def run_home_demo(
    plan: Plan, impressions: int, days: float, seed: int, out: Path | None, json: bool, legend: bool
) -> None:
    """Runs the demo of `home`. Its log has no propensities, so it shows the world's true values, and no estimate."""
    say(f'Simulated data: {impressions:,} impressions over {days:g} days in the world "home".')
    if legend:
        print(_HOME_LEGEND, file=sys.stderr)
    trial = Trial(plan, HomeTraffic(seed))
    page = _DemoPage(plan, trial.pipeline, out, json)
    earnings = Earnings()
    done = 0
    with progress_bar("Listen, reward, remember, learn", impressions) as progress:
        for step in trial.run(impressions, span_ms_of(days)):
            page.add(step.outputs)
            for ranking in step.rankings:
                earnings.add(ranking)
            done += step.impressions
            progress(done)
    streams = earnings.streams_a_page()
    exposure = earnings.exposure()
    if json:
        truth = {"true_streams": streams, "true_exposure": exposure}
        print(as_json(msgspec.to_builtins(trial.pipeline.summary()) | truth))
    elif streams:
        rows = [("simulated truth", "streams a page", "of the oracle's", "small artists")]
        for name, each in sorted(streams.items(), key=lambda item: -item[1]):
            rows.append((name, f"{each:.3f}", f"{each / streams[ORACLE]:.1%}", f"{exposure[name]:.1%}"))
        show_table(rows)
    else:
        say("No visit came in the second half of the time, so nothing was judged. Raise --impressions or --days.")
    page.end()


class _DemoPage:
    """This keeps the demo's dashboard. It serves that if the demo runs on a terminal, and writes it to `out`."""

    def __init__(self, plan: Plan, pipeline: Pipeline, out: Path | None, json: bool) -> None:
        self._dashboard = Dashboard(plan, "Simulated data")
        self._pipeline = pipeline
        self._out = out
        if out:
            out.mkdir(parents=True, exist_ok=True)
        is_watched = sys.stdout.isatty() and not json and plan.settings.serve.dashboard
        self.address = start_dashboard(self._dashboard, plan.settings.serve) if is_watched else None
        if self.address:
            say(f"Watch it at {self.address}")
        self._reported_s = time.monotonic()

    def add(self, outputs: list[Output]) -> None:
        if self.address and time.monotonic() - self._reported_s > _REPORT_EVERY_S:
            outputs = [*outputs, *self._pipeline.report()]
            self._reported_s = time.monotonic()
        for output in outputs:
            for record in (*output.monitor, *output.alerts):
                self._dashboard.add(record)

    def end(self) -> None:
        if self._out:
            (self._out / "report.html").write_text(report_html(self._dashboard), encoding="utf-8")
            say(f"The report is in {self._out / 'report.html'}.")
        say("These results are simulated. To try a log of your own: longplay init LOG")
        if self.address:
            say(f"The dashboard stays up at {self.address} until you press Ctrl-C.")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()


class _DemoRamp:
    """This starts the ramp of `demo --ramp`, and announces each of its steps."""

    def __init__(self, loop: Loop, policy: str, first_share: float, salt: str) -> None:
        self._loop = loop
        self._policy = policy
        self._first_share = first_share
        self._salt = salt
        self._announced_share: float | None = None

    def follow(self, time_ms: int) -> None:
        """Starts the ramp if it has not started, and announces its share if that is new."""
        if not self._loop.rollout:
            self._loop.roll_out(self._policy, self._first_share, ramp=True, salt=self._salt)
        rollout = self._loop.rollout
        if rollout and rollout.share != self._announced_share:
            self._announced_share = rollout.share
            day = (time_ms - START_MS) / DAY_MS
            step = f"Day {day:.1f}: {self._policy} gets {share_text(rollout.share)} of users."
            say(f"{step} {rollout.reason}" if rollout.reason else step)
