"""The interface between an agent and Kafka, and the rule by which each agent resumes its input."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from longplay.monitor.logs import log_alert
from longplay.schemas.alerts import Alert
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import Fetch
from longplay.state.storage import Pair, Sent, TopicLog
from longplay.streams.public import Keyed, alert_records


class Transport(TopicLog, Protocol):
    """All that an agent needs from Kafka and from the clock. Tests put a simulated broker behind it."""

    async def scatter(self, topic: str, records: Mapping[int, Sequence[Pair]]) -> list[Sent]:
        """Appends to several partitions at once. Returns when all is durable."""

    async def publish(self, topic: str, records: Keyed) -> None:
        """Writes each record to the partition of its key. Returns when all is durable."""

    async def probe(self, topics: Sequence[str]) -> list[list[int]] | None:
        """Returns each partition's end offset, asked for after the partition counts, or None if the broker is down."""

    def replicas(self, topic: str, partition: int) -> tuple[int, int]:
        """Returns how many of a partition's replicas were in sync at the last probe, and how many it has."""

    async def committed(self, topic: str, partition: int) -> int | None: ...

    async def group_offsets(self, group: str, topic: str, partitions: int) -> list[int] | None:
        """Returns another consumer group's offsets, with 0 where it has none, or None if the broker does not say."""

    async def commit(self, topic: str, partition: int, offset: int) -> None:
        """Commits an offset. It may fail silently, which only makes a replay longer."""

    def seek(self, topic: str, partition: int, offset: int) -> None: ...

    def pause(self, topic: str, partition: int, paused: bool) -> None:
        """Stops or resumes a partition's fetches. Some may already be on their way."""

    def seconds(self) -> float:
        """Reads a monotonic clock. It decides when to write checkpoints and reports, and never what they hold."""

    def now_ms(self) -> int:
        """Reads the real time. It only ever keeps a ramp from going up, or a watermark from advancing."""


class Agent(Protocol):
    async def take(self, fetch: Fetch) -> None:
        """Processes one fetch.

        Fetches come at least once a second for each partition that is not paused. They may repeat, overlap or leave
        gaps.
        """

    async def finish(self) -> None:
        """Saves all progress at shutdown, so that nothing has to be replayed."""


async def raise_alert(transport: Transport, topic: str, alert: Alert) -> None:
    """Logs and publishes an alert of an agent with no processor. Other agents' alerts go out with their output."""
    log_alert(alert)
    await transport.publish(topic, alert_records([alert]))


async def resume_from(transport: Transport, fetch: Fetch, wanted: int) -> int | None:
    """Returns the offset in this fetch at which to resume. That is `wanted`, unless retention has deleted it.

    If the fetch does not follow on, it asks for one that does, and returns None.
    """
    if not fetch.start <= wanted <= fetch.end:
        earliest, end = await transport.bounds(fetch.topic, fetch.partition)
        if wanted > end:
            raise LongplayError(
                f"{fetch.topic}, partition {fetch.partition}, ends at offset {end}, but longplay has read it up to"
                f" {wanted}. It was made again or has lost records. Restart the workers, and if this stays, start again"
                " in a new namespace."
            )
        wanted = max(wanted, earliest)
    if fetch.start <= wanted <= fetch.end:
        return wanted
    transport.seek(fetch.topic, fetch.partition, wanted)
    return None
