"""These checks say whether a namespace can take a backfill, and whether one is under way."""

from kafka import TopicPartition

from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError
from longplay.state.storage import Pair
from longplay.streams.connecting.connection import newest_first, reading_client
from longplay.streams.namespace.topics import Topics

BEGUN: Pair = b"backfill", b'{"kind":"backfill","final":false}'
ENDED: Pair = b"backfill", b'{"kind":"backfill","final":true}'
"""A backfill's state goes to several topics, so `BEGUN` and `ENDED` enclose it, in the topic `history`."""
_HAS_RUN = (
    "A worker has run in the namespace {0}, and history cannot go before what it has learned. Backfill a new one:"
    " `longplay topics create --namespace NEW`, then `longplay backfill --namespace NEW`, and only then start workers."
    " To keep your producers as they are, name their topics in [topics] impressions and stream_ends."
)


def check_unused(plan: Plan) -> None:
    """Raises if a worker has run. Each agent that can start alone writes to one of these topics at once."""
    topics = Topics(plan)
    names = [topics.events, topics.checkpoint_log("match"), topics.examples]
    if not plan.settings.topics.monitor:  # one of the user's may be shared
        names.append(topics.public["monitor"])
    with reading_client(plan.settings.kafka) as consumer:
        partitions = [TopicPartition(name, number) for name in names for number in consumer.partitions_for_topic(name)]
        if any(consumer.end_offsets(partitions).values()):
            raise LongplayError(_HAS_RUN.format(topics.namespace))


def is_unfinished(plan: Plan) -> bool:
    """Returns whether a backfill is storing its state, or was cut off while it did."""
    with reading_client(plan.settings.kafka) as consumer:
        last = newest_first(consumer, TopicPartition(Topics(plan).history, 0), 1)
        return any((record.key, record.value) == BEGUN for record in last)
