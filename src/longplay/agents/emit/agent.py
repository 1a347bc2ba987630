"""The emit agent: encodes the public reward records, which costs several times what computing them does."""

import time
from functools import partial

from longplay.agents.commit.offsets import GroupOffsets
from longplay.agents.commit.transport import Transport, raise_alert, resume_from
from longplay.config.plan import Plan
from longplay.rewards.outcomes import RewardRows
from longplay.schemas.alerts import DATA_LOST, Alert
from longplay.schemas.packing import unpack
from longplay.schemas.records import Fetch, Record
from longplay.streams.namespace.topics import Topics
from longplay.streams.public import Keyed, reward_records


class EmitAgent:
    def __init__(self, plan: Plan, transport: Transport) -> None:
        self._topics = Topics(plan)
        self._transport = transport
        self._offsets = GroupOffsets(transport, start="zero")

    async def take(self, fetch: Fetch) -> None:
        partition = await self._offsets.of(fetch)
        start = await resume_from(self._transport, fetch, partition.next_offset)
        if start is None:
            return
        if start > partition.next_offset:
            alert = _deleted_alert(fetch, partition.next_offset, start)
            await raise_alert(self._transport, self._topics.public["alerts"], alert)
        for record in fetch.records:
            if record.offset >= start:
                rewards = await self._transport.compute(partial(_encoded, fetch, record))
                await self._transport.publish(self._topics.public["rewards"], rewards)
        partition.next_offset = fetch.end
        await self._offsets.commit_if_due(fetch)

    async def finish(self) -> None:
        await self._offsets.commit_all()


def _encoded(fetch: Fetch, record: Record) -> Keyed:
    place = f"Offset {record.offset} of {fetch.topic}, partition {fetch.partition},"
    return reward_records(unpack(record.value, RewardRows, place))


def _deleted_alert(fetch: Fetch, start: int, end: int) -> Alert:
    now_ms = int(time.time() * 1000)
    message = (
        f"Offsets {start} to {end - 1} of {fetch.topic}, partition {fetch.partition}, were deleted, and emit has no"
        " record of having published them. Their rewards may be missing from the rewards topic; the learners are not"
        " affected. If no worker ran for longer than the broker's offsets.retention.minutes, that record may only"
        " have expired."
    )
    return DATA_LOST.alert(now_ms, message, about=f"{fetch.topic}/{fetch.partition}/{start}-{end}")
