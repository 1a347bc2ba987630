"""The warnings that are printed beside the results of a backtest."""

from collections import Counter
from collections.abc import Iterator

from longplay.config.plan import Plan
from longplay.files import Log
from longplay.rewards.functions import SignalReward
from longplay.schemas.alerts import KINDS, MISSING_GOAL, REGROUP_FAILED, Alert
from longplay.schemas.monitor import GroupsRecord
from longplay.schemas.results import DeadLetter
from longplay.schemas.summary import Summary
from longplay.stages.processor import Output

WARNING = "Warning: "
_LETTERS_SHOWN = 5
_FEWEST_STREAMS = 30


class BacktestWarnings:
    """The first dead letters, the last alert of each kind, and other signs that the log or a setting is wrong."""

    def __init__(self, log: Log, plan: Plan) -> None:
        self._log = log
        self._plan = plan
        self._fitted: set[str] = set()
        self._letters: list[DeadLetter] = []
        self._alerts: dict[str, Alert] = {}
        self._counts: Counter[str] = Counter()

    def add(self, output: Output) -> None:
        self._letters += output.dead_letters[: _LETTERS_SHOWN - len(self._letters)]
        self._alerts.update((alert.kind, alert) for alert in output.alerts)
        self._fitted.update(record.grouping for record in output.monitor if isinstance(record, GroupsRecord))
        self._counts.update(alert.kind for alert in output.alerts)

    def about(self, summary: Summary, where_letters_are: str) -> Iterator[str]:
        """Yields the lines for a terminal: the first dead letters, and then the warnings."""
        yield from (f"{letter.file}, line {letter.line}: {letter.message}" for letter in self._letters)
        if more := summary.dead_letters - len(self._letters):
            yield f"There are {more:,} more dead letters. {where_letters_are}"
        yield from (WARNING + text for text in self.warnings(summary))

    def for_report(self, summary: Summary) -> Iterator[str]:
        """Yields the warnings for the report. Drift is no fault of the log, and has its own place on the page."""
        yield from self._misreadings(summary)
        if self._letters:
            first = self._letters[0]
            yield (
                f"{summary.dead_letters:,} of the log's events could not be used, and are in dead-letters.jsonl. The"
                f" first is on line {first.line}: {first.message}"
            )
        yield from (self._last_alert(kind) for kind in self._alerts if not KINDS[kind].is_drift)

    def warnings(self, summary: Summary) -> Iterator[str]:
        yield from self._misreadings(summary)
        yield from map(self._last_alert, self._alerts)

    def _last_alert(self, kind: str) -> str:
        others = f" (The last of {self._counts[kind]:,} alerts of its kind.)" if self._counts[kind] > 1 else ""
        return self._alerts[kind].message + others

    def _misreadings(self, summary: Summary) -> Iterator[str]:
        if summary.impressions and not summary.stream_ends:
            yield "Nothing in this log was played, so every reward is 0. Check that it has its stream ends."
        mean_s = summary.listen_s.mean or 0
        std_s = summary.listen_s.std or 0
        if summary.streams >= _FEWEST_STREAMS and mean_s + 3 * std_s < 30:
            yield (
                f"Streams last {mean_s:.2g} s on average, and few or none reach 30 s. Check the unit of the listening"
                " time: ms_played is in milliseconds, and [log] seconds_played in seconds."
            )
        yield from self._log.warnings
        if summary.stream_ends:
            yield from self._never_sent(summary)
        if summary.streams and REGROUP_FAILED.name not in self._alerts:
            yield from self._never_fitted()

    def _never_sent(self, summary: Summary) -> Iterator[str]:
        alerted = self._alerts[MISSING_GOAL.name].message if MISSING_GOAL.name in self._alerts else ""
        for name, found in summary.means.items():
            reward = self._plan.rewards.get(name)
            if isinstance(reward, SignalReward) and found.mean == 0 and name not in alerted:
                yield f'Nothing has earned {name}. Check that the stream ends carry the signal "{reward.signal}".'

    def _never_fitted(self) -> Iterator[str]:
        for name, (_, timing) in self._plan.groupings.items():
            rewards = " and ".join(reward for reward, each in self._plan.rewards.items() if each.grouping == name)
            if rewards and name not in self._fitted:
                yield (
                    f"The grouping {name} was never fitted: that happens every {timing.every}, and the log ends before"
                    f" the first time. So {rewards} compared each stream with all streams, and not with similar ones."
                    f' Use a longer log, or shorten "every" in [groupings.{name}].'
                )
