"""Publishes the feature store to `internal.features`, which servers follow.

Publishing waits for no checkpoint. So after a crash `reward` publishes nothing until it has caught up with the topic.
"""

from collections.abc import Sequence
from contextlib import suppress

from longplay.features.store.store import FeatureStore
from longplay.schemas.errors import FormatError
from longplay.schemas.packing import unpack
from longplay.state.checkpoint_log import CheckpointLog, KeysInMemory, Manifest, Position, epoch_of, is_manifest
from longplay.state.storage import TopicLog


class FeatureLog:
    """One owner's turn at writing the topic.

    The topic is a checkpoint log, so only what has changed is written, and a stale writer does no harm.
    """

    def __init__(self, log: TopicLog, topic: str) -> None:
        self._topic = topic
        self._table = KeysInMemory()
        self._checkpoints = CheckpointLog(log, topic, self._table)
        self._inherited: list[Position] = []
        """How much of the outcomes the last owner's store had taken in."""
        self._version: object = None

    async def claim(self) -> None:
        await self._checkpoints.claim_unread()
        if manifests := list(filter(is_manifest, self._table)):
            with suppress(FormatError):  # what cannot be read is replaced
                self._inherited = unpack(self._table[max(manifests, key=epoch_of)], Manifest, self._topic).positions

    async def is_mine(self) -> bool:
        return await self._checkpoints.is_mine()

    def is_ahead_of(self, positions: Sequence[Position]) -> bool:
        """Returns whether the topic has a later store than that of these positions, as it does after a crash."""
        inherited = {each.topic_id: each.next_offset for each in self._inherited}
        return any(each.next_offset < inherited.get(each.topic_id, 0) for each in positions)

    async def publish(self, store: FeatureStore, until_ms: int, positions: list[Position]) -> None:
        """Writes a store that holds all that takes effect before `until_ms`. It may raise `Superseded`."""
        if store.version == self._version:
            await self._checkpoints.advance(positions, until_ms)
        else:
            await self._checkpoints.write(positions, store, {}, until_ms)
            self._version = store.version


async def replace_features(
    log: TopicLog, topic: str, store: FeatureStore, until_ms: int, positions: list[Position]
) -> None:
    """Publishes a store in place of whatever the topic has, for a command that runs while no worker does."""
    features = FeatureLog(log, topic)
    await features.claim()
    await features.publish(store, until_ms, positions)
