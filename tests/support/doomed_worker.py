"""The command, but it sends itself SIGKILL in the middle of one kind of work: `python -m ... MOMENT worker ...`."""

import os
import signal
import sys

from longplay.agents.on_kafka.transport import KafkaTransport
from longplay.bandit.hashed import HashedRegressor
from longplay.cli.main import app
from longplay.groups import itcc
from longplay.state.checkpoint_log import CheckpointLog

MOMENTS = {
    "regrouping": (itcc, "_descend", 2),
    "snapshot": (HashedRegressor, "freeze", 2),
    "checkpoint": (CheckpointLog, "_packed", 6),
}
"""What is called, and at which call the process dies."""


def doom(owner, name, fatal_call):
    real, calls = getattr(owner, name), iter(range(1, 10**9))

    def doomed(*arguments):
        if next(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    setattr(owner, name, doomed)


def doom_output():
    """Once Kafka has taken some rewards and then more, or examples, and before the commit that would say so."""
    publish, append, published = KafkaTransport.publish, KafkaTransport.append, set()

    async def noted(transport, topic, records):
        await publish(transport, topic, records)
        published.add(topic.rpartition(".")[2] if records else None)

    async def doomed(transport, topic, pairs, partition=0):
        sent = await append(transport, topic, pairs, partition)
        if "rewards" in published and topic.endswith((".examples", ".rewards")):
            os.kill(os.getpid(), signal.SIGKILL)
        return sent

    KafkaTransport.publish, KafkaTransport.append = noted, doomed


if __name__ == "__main__":
    if sys.argv[1] == "output":
        doom_output()
    else:
        doom(*MOMENTS[sys.argv[1]])
    app(sys.argv[2:])
