"""`longplay backfill`: runs the embedded pipeline on history, and installs the result as a namespace's first state.

The counts and estimates are dropped, and the rest becomes the first checkpoints of `reward` and the learners. Two
records in `internal.history` enclose those writes. A worker does not start while the first is the last in that topic.
"""

import copy
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from longplay.agents.embedded.pipeline import Pipeline, StartingState, backtest
from longplay.agents.embedded.warnings import BacktestWarnings
from longplay.agents.on_kafka.topic_log import run_with_log
from longplay.agents.reward.feature_log import replace_features
from longplay.agents.reward.moments_table import MomentsTable
from longplay.config.plan import Plan
from longplay.features.names import name_keys
from longplay.files import Log
from longplay.monitor.history_features import HistoryFeatures
from longplay.schemas.errors import LongplayError
from longplay.schemas.impressions import Impressions
from longplay.schemas.summary import Summary
from longplay.schemas.times import NEVER_MS
from longplay.stages.reward_processor import RewardProcessor
from longplay.state.checkpoint_log import CheckpointLog, KeysInMemory, Position
from longplay.state.model_registry import snapshot_records
from longplay.state.storage import TableInMemory, TopicLog
from longplay.streams.commands.backfill_checks import BEGUN, ENDED, check_unused
from longplay.streams.namespace.topics import TopicMetadata, Topics

_SAMPLED_IMPRESSIONS = 2000


class LearnedHistory(Struct):
    """The state that a backfill has learned, and what the person who ran it should know."""

    state: StartingState
    summary: Summary
    features: HistoryFeatures | None
    warnings: list[str]


class _SpreadSample:
    """Keeps a random share of the impressions, so that the sample has every hour of the day, and every shelf.

    An event may be a page of many impressions, so the share is halved whenever the sample has grown too large.
    """

    def __init__(self, events: int) -> None:
        self._share = _SAMPLED_IMPRESSIONS / events
        self._random = np.random.default_rng(0)
        self._parts: list[Impressions] = []
        self._draws = np.empty(0)
        """The random number of each impression in the parts. It is below the share."""

    def add(self, impressions: Impressions) -> None:
        draws = self._random.random(len(impressions))
        rows = np.flatnonzero(draws < self._share)
        if not len(rows):
            return
        self._parts.append(_copied(impressions[rows]))
        self._draws = np.append(self._draws, draws[rows])
        while len(self._draws) > 2 * _SAMPLED_IMPRESSIONS:
            self._share /= 2
            kept = np.flatnonzero(self._draws < self._share)
            self._parts = [_copied(self.impressions()[kept])]
            self._draws = self._draws[kept]

    def impressions(self) -> Impressions:
        return Impressions.concat(self._parts) if self._parts else Impressions.none()


def _copied(part: Impressions) -> Impressions:
    """Returns a copy with its own features' names alone. A view would keep its whole batch in memory."""
    sets = part.candidate_sets
    sets.names = {key: sets.names[key] for key in set(name_keys(sets.features.words).tolist()) & sets.names.keys()}
    return copy.deepcopy(part)


def learn_history(
    log: Log, plan: Plan, key: bytes, progress: Callable[[int], None] = lambda done: None
) -> LearnedHistory:
    """Runs the embedded pipeline on a log.

    Impressions whose window is not over by now are left out, since their stream ends may yet come.
    """
    pipeline = Pipeline(plan, key, feature_names=True)
    warnings = BacktestWarnings(log, plan)
    sample = _SpreadSample(log.event_count)
    for output in backtest(log, pipeline, progress, until_ms=log.now_ms):
        warnings.add(output)
        if output.rewarded:
            sample.add(output.rewarded.outcomes.impressions)
    summary = pipeline.summary()
    messages = list(warnings.about(summary, "`longplay backtest --out DIR` lists them all."))
    if not summary.impressions:
        cause = (
            f"All its impressions were shown within the last window of {plan.settings.join.window}, and are unfinished."
            if summary.open_impressions
            else "It has no usable impression. For a table, `longplay init LOG` guesses the columns."
        )
        raise LongplayError("\n".join([*messages, f"The log teaches nothing, so nothing was stored. {cause}"]))
    state = pipeline.starting_state(plan)
    features = HistoryFeatures.of(sample.impressions(), log.now_ms + plan.settings.moments.half_life)
    state.learners["learn"].history_features = features
    return LearnedHistory(state=state, summary=summary, features=features, warnings=messages)


async def install(log: TopicLog, plan: Plan, metadata: TopicMetadata, state: StartingState) -> None:
    """Writes the state as the agents' first checkpoints, with its snapshots, moments and features.

    Workers wait from the first write to the last. Every write replaces that of an earlier attempt.
    """
    topics = Topics(plan)

    async def write(agent: str, inputs: Sequence[str], saved: Struct) -> None:
        checkpoints = CheckpointLog(log, topics.checkpoint_log(agent), KeysInMemory())
        await checkpoints.claim_unread()
        await checkpoints.write([Position(metadata.ids[topic], 0) for topic in inputs], saved, {})

    await log.append(topics.history, [BEGUN])
    await write("reward", list(map(topics.outcomes, range(metadata.shards))), state.reward_of(metadata.shards))
    for agent, learner in state.learners.items():
        await write(agent, [topics.examples], learner)
    for snapshot, ring_index in state.snapshots:
        await log.append(topics.models, list(snapshot_records(snapshot, ring_index)))
    moments = RewardProcessor(plan, 1, lambda job: job, {}, state.reward).moments()
    await MomentsTable(log, topics, TableInMemory()).publish(moments)
    await replace_features(log, topics.features, state.reward.reward.features.store, NEVER_MS, positions=[])
    await log.append(topics.history, [ENDED])


def install_in_kafka(plan: Plan, metadata: TopicMetadata, state: StartingState) -> None:
    check_unused(plan)  # a worker may have started meanwhile
    run_with_log(plan.settings.kafka, lambda log: install(log, plan, metadata, state), "Then run this backfill again.")
