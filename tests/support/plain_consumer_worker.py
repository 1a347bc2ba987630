"""The command, as on a broker that tells nobody where its log ends: `python -m ... worker ...`."""

from longplay.agents.on_kafka import transport as kafka_transport
from longplay.cli.main import app


async def unknown(consumer, partitions):
    return dict.fromkeys(partitions, -1)


if __name__ == "__main__":
    kafka_transport.log_end_offsets = unknown
    app()
