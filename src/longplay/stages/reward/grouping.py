"""Keeps one grouping's clusters and running moments, and schedules the job that renews the clusters."""

from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
from msgspec import Struct

from longplay.config.groupings import GroupingDefinition
from longplay.config.settings import MomentSettings
from longplay.groups.clusters import Clusters
from longplay.groups.feature_values import Labels, add_labels, cluster_names, lone_members
from longplay.groups.lookup import FrozenGrouping
from longplay.rewards.calibration import CalibrationTable
from longplay.rewards.moments import MomentTable
from longplay.rewards.outcomes import Grouped
from longplay.schemas.alerts import GROUPS_MOVED, REGROUP_FAILED
from longplay.schemas.columns import Array, Floats, Ints, is_in
from longplay.schemas.errors import LongplayError
from longplay.schemas.impressions import Impressions
from longplay.schemas.monitor import GroupCell, GroupsRecord
from longplay.schemas.times import NEVER_MS, period_end, rfc3339
from longplay.stages.processor import Output
from longplay.stages.reward.regroup import HISTORY_USER, Regrouping, history_rows, regroup
from longplay.stages.sorted_index import SortedIndex

Job = Callable[[], Regrouping]
StartJob = Callable[[Job], Job]
"""A function that starts a job, and returns the call that waits for its result. That may be the job itself."""

JobResults = dict[str, Regrouping | str]
"""How the jobs since the last checkpoint ended: a result, or an error. A replay takes them from here."""

_MOVES_REMEMBERED = 10
_MOVES_NEEDED = 3
_STEADY_STREAMS = 100
"""With fewer streams than this for each co-cluster, fitted clusters move by chance alone."""


class GroupingState(Struct):
    users: Clusters
    items: Clusters
    moments: MomentTable
    history: SortedIndex
    cut_ms: int | None = None
    """Where the next job's input ends. It is None while no stream has come since the last job."""
    job_cut_ms: int | None = None
    """Where the running job's input ends."""
    moves: list[float] = []
    """The share of listening that each of the latest regroupings moved."""
    moving: bool = False
    """Whether the last regrouping moved far more than usual, and that has raised an alert."""
    history_from_ms: int = NEVER_MS
    """Where the last job's input began. Some older rows may still be in `history`, and do not count."""
    labels: Labels = {}
    """The text of the values that may come to name a cluster, in a grouping by features."""


class Grouping:
    def __init__(
        self,
        name: str,
        definition: GroupingDefinition,
        settings: MomentSettings,
        start_job: StartJob,
        job_results: JobResults,
        state: GroupingState | None,
    ) -> None:
        self._name = name
        self._settings = settings
        self._start_job = start_job
        self._job_results = job_results
        self._method, self._timing = definition
        users, items = self._method.shape
        self.state = state or GroupingState(
            users=Clusters.empty(users),
            items=Clusters.empty(items),
            moments=MomentTable.empty(users, items),
            history=SortedIndex(4),
        )
        self.calibrations: list[CalibrationTable] = []
        """Tables by co-cluster, which follow each regrouping."""
        self._wait: Job | None = None
        self._queued: list[Job] = []
        """The job, until its thread begins it."""
        self._applied: list[str] = []
        self._counts: Ints | None = None
        """The streams of the history by co-cluster, with the unknown last. They are counted when first needed."""

    def advance(self, time_ms: int, output: Output) -> int:
        """Starts and applies the jobs that are due by `time_ms`. Returns the next time at which one may be."""
        state = self.state
        delay_ms = self._timing.delay_ms
        while True:
            if state.job_cut_ms is not None and self._wait is None and self._key() not in self._job_results:
                self._start(state.job_cut_ms)
            if state.job_cut_ms is not None:
                if time_ms < state.job_cut_ms + delay_ms:
                    return state.job_cut_ms + delay_ms
                self._apply_result(state.job_cut_ms, output)
            if state.cut_ms is None or time_ms < state.cut_ms:
                return period_end(time_ms, self._timing.every)
            rows = self._job_rows(state.cut_ms)
            if len(rows):
                state.history_from_ms = int(rows[0, state.history.time_column])
                state.history.expire(state.history_from_ms)
                self._counts = None
            state.job_cut_ms = state.cut_ms
            state.cut_ms = None

    def observe(self, shown: Impressions, listen_s: Floats, forgotten: Array) -> Grouped:
        """Takes in impressions that all lie before the time that `advance` returned. The `forgotten` are not kept."""
        state = self.state
        time_ms = shown.time_ms
        user_keys, item_keys = self._method.keys(shown.user_hash, shown.item_hash, shown.feature_values)
        users = state.users.of(user_keys)
        items = state.items.of(item_keys)
        moments = state.moments.observe(users, items, time_ms, listen_s, self._settings)
        kept_s = np.where(forgotten, 0, listen_s)
        streamed = kept_s > 0
        if streamed.any():
            state.history.add(history_rows(time_ms, user_keys, item_keys, kept_s))
            state.cut_ms = period_end(int(time_ms[0]), self._timing.every)
            if self._counts is not None:
                np.add.at(self._counts, (users[streamed], items[streamed]), 1)
            columns = [shown.feature_values[name] for name in self._method.columns if name in shown.feature_values]
            add_labels(state.labels, [column[streamed] for column in columns])
        return Grouped(users=users, items=items, moments=moments)

    def forget(self, user_hashes: Ints) -> None:
        """Removes users from the clusters and the history. A job that is under way starts again without them."""
        state = self.state
        sizes = len(state.history), len(state.users.members)
        state.history.keep(lambda rows: ~is_in(rows[:, HISTORY_USER], user_hashes))
        state.users = state.users.without(user_hashes)
        if (len(state.history), len(state.users.members)) != sizes:
            self._wait = None
            self._counts = None
            self._queued.clear()

    def drop_applied_job_results(self) -> None:
        """Drops the results of the jobs that the state has applied. Once it is saved, no replay needs them."""
        while self._applied:
            del self._job_results[self._applied.pop()]

    def _key(self) -> str:
        return f"{self._name}/{self.state.job_cut_ms}"

    def _job_rows(self, cut_ms: int) -> Ints:
        state = self.state
        timing = self._timing
        rows = state.history.all()
        from_ms = max(cut_ms - timing.history, state.history_from_ms)
        start, stop = np.searchsorted(rows[:, state.history.time_column], [from_ms, cut_ms])
        return rows[max(start, stop - timing.max_streams) : stop]

    def _start(self, cut_ms: int) -> None:
        state = self.state
        rows = self._job_rows(cut_ms)
        if not len(rows):  # all who streamed have been forgotten
            state.job_cut_ms = None
            return
        job: Job = partial(regroup, self._method, rows, state.users, state.items, self._settings)
        queued = [job]
        self._queued = queued
        self._wait = self._start_job(partial(_run_queued, queued))

    def _apply_result(self, cut_ms: int, output: Output) -> None:
        state = self.state
        key = self._key()
        time_ms = cut_ms + self._timing.delay_ms
        if self._wait is not None:
            try:
                self._job_results[key] = self._wait()
            except LongplayError as error:
                self._job_results[key] = str(error)
            except Exception as error:
                self._job_results[key] = (
                    f"{repr(error)[:300]}. If memory ran out, give the worker more, or lower max_streams under a new"
                    " name."
                )
            output.job_finished = True
        result = self._job_results[key]
        self._wait = None
        state.job_cut_ms = None
        self._applied.append(key)
        if isinstance(result, str):
            message = f"The job of [groupings.{self._name}] failed, so the old clusters stay until the next. {result}"
            output.alerts.append(REGROUP_FAILED.alert(time_ms, message, about=key, time_in_id=False))
            return
        state.users = result.users
        state.items = result.items
        self._counts = None
        if state.labels:
            named = *lone_members(state.users), *lone_members(state.items)
            state.labels = {member: state.labels[member] for member in named if member in state.labels}
        state.moments.regroup(result.fitted, result.kept, self._method.overfits, time_ms, self._settings)
        for table in self.calibrations:
            table.regroup(result.kept)
        output.monitor.append(self.report(time_ms))
        if result.moved is not None:
            self._alert_if_moved(result.moved, result.streams, key, time_ms, output)

    def _alert_if_moved(self, moved: float, streams: int, key: str, time_ms: int, output: Output) -> None:
        state = self.state
        usual = median(state.moves) if len(state.moves) >= _MOVES_NEEDED else 1.0
        # Twice the usual, and a tenth more: where nothing ever moves, one listener who does raises no alert.
        unusual = moved > 2 * usual + 0.1
        if unusual and not state.moving:
            message = (
                f"[groupings.{self._name}] has moved {moved:.0%} of recent listening to other clusters, where"
                f" {usual:.0%} is usual. Its rewards now mean something else. {self._cause(streams)} Judge policies on"
                " a metric with a fixed meaning until the groups settle."
            )
            output.alerts.append(GROUPS_MOVED.alert(time_ms, message, about=key, time_in_id=False))
        state.moves = [*state.moves, moved][-_MOVES_REMEMBERED:]
        state.moving = unusual

    def _cause(self, streams: int) -> str:
        cells = self.state.users.count * self.state.items.count
        if self._method.overfits and streams < _STEADY_STREAMS * cells:
            return (
                f"The likely cause is too few streams: {streams:,} for {cells:,} co-clusters. Give it fewer clusters,"
                " with its keys users and items, or more streams."
            )
        return "Look for a change in the catalogue, the audience or the logging."

    def frozen(self, time_ms: int) -> FrozenGrouping:
        state = self.state
        frozen = FrozenGrouping.of(state.users, state.items, state.moments, time_ms, self._settings)
        if self._method.columns:  # an id says nothing of its features
            frozen.users = Clusters.empty(state.users.count)
            frozen.items = Clusters.empty(state.items.count)
        return frozen

    def report(self, time_ms: int) -> GroupsRecord:
        state = self.state
        users, items = np.indices((state.users.count, state.items.count)).reshape(2, -1)
        moments = state.moments.look_up(users, items, time_ms, np.zeros(len(users)), self._settings)
        streams = state.moments.streams(time_ms, self._settings)[users, items]
        counts = self._counted()
        cells = []
        for n, (user, item) in enumerate(zip(users.tolist(), items.tolist(), strict=True)):
            cell = GroupCell(
                user=user,
                item=item,
                mean_s=moments.mean_s.item(n),
                std_s=moments.std_s.item(n),
                gamma=moments.gamma.item(n),
                streams=streams.item(n),
                count=counts.item(user, item),
            )
            cells.append(cell)
        user_column, item_column = self._method.features
        return GroupsRecord(
            time=rfc3339(time_ms),
            grouping=self._name,
            users=state.users.sizes(),
            items=state.items.sizes(),
            cells=cells,
            since=rfc3339(state.history_from_ms) if state.history_from_ms > NEVER_MS else None,
            unclustered=int(counts.sum() - counts[users, items].sum()),
            user_names=cluster_names(state.users, state.labels) if user_column else [],
            item_names=cluster_names(state.items, state.labels) if item_column else [],
        )

    def _counted(self) -> Ints:
        state = self.state
        if self._counts is None:
            self._counts = np.zeros((state.users.count + 1, state.items.count + 1), np.int64)
            for segment in state.history.segments:
                time_ms, user_keys, item_keys, _ = segment.rows.T
                np.add.at(
                    self._counts,
                    (state.users.of(user_keys), state.items.of(item_keys)),
                    time_ms >= state.history_from_ms,
                )
        return self._counts


def _run_queued(queued: list[Job]) -> Regrouping:
    """Takes the one job out of `queued`, and runs it.

    A job holds users' rows, and may wait long for its thread. The thread gets only the list, so that `Grouping.forget`
    can empty it: the rows are then freed at once, and the job never runs. Nobody waits for the `IndexError`.
    """
    job = queued.pop()
    return job()
