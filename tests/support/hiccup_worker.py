"""The command, but its first write to Kafka fails as a dropped connection does: `python -m ... worker ...`."""

import os

from aiokafka.errors import KafkaConnectionError

from longplay.agents.on_kafka.transport import KafkaTransport
from longplay.cli.main import app


async def dropped(*_):
    raise KafkaConnectionError


if __name__ == "__main__":
    if "HAD_HICCUP" not in os.environ:
        os.environ["HAD_HICCUP"] = "yes"  # which outlives an exec
        KafkaTransport.append = dropped
    app()
