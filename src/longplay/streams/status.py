"""The running system's summary, from the `monitor` topic."""

from typing import NamedTuple

import msgspec
from kafka import TopicPartition

from longplay.schemas.errors import LongplayError
from longplay.schemas.summary import Summary, SummaryRecord
from longplay.stages.judge import merge_summaries
from longplay.stages.plan import Plan
from longplay.streams.connection import newest_first, reading_client, require_topic
from longplay.streams.public import summary_key
from longplay.streams.topics import Topics

_SEARCH = 50_000


class Status(NamedTuple):
    summary: Summary
    written_ms: int
    """When the oldest of the summaries in it was written."""
    silent: list[str]
    """Learning agents that have written none."""


def read_status(plan: Plan) -> Status:
    topic = Topics(plan).public["monitor"]
    wanted = {summary_key(agent).encode(): agent for agent in plan.learners}
    summaries, written_ms = [], []
    with reading_client(plan.settings.kafka) as consumer:
        require_topic(consumer, topic)
        for record in newest_first(consumer, TopicPartition(topic, 0), _SEARCH):
            if wanted.pop((record.key or b"").rpartition(b"/")[0], None):
                summaries.append(msgspec.json.decode(record.value, type=SummaryRecord))
                written_ms.append(record.timestamp)
            if not wanted:
                break
    if not summaries:
        raise LongplayError(f"{topic} has no summary yet. Start `longplay worker`, whose learn agent writes one.")
    summaries.sort(key=lambda summary: list(plan.learners).index(summary.agent))
    return Status(merge_summaries(summaries), min(written_ms), list(wanted.values()))
