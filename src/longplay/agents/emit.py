"""The emit agent: encodes the public reward records, which costs several times what computing them does."""

from functools import partial

from longplay.agents.offsets import GroupOffsets
from longplay.agents.transport import Transport, resume_from
from longplay.config.plan import Plan
from longplay.monitor.input_alerts import data_lost
from longplay.monitor.logs import log_alert
from longplay.rewards.outcomes import RewardRows
from longplay.schemas.packing import unpack
from longplay.schemas.records import Fetch, Record
from longplay.streams.public import Keyed, alert_records, reward_records
from longplay.streams.topics import Topics


class EmitAgent:
    def __init__(self, plan: Plan, transport: Transport) -> None:
        self._topics, self._transport = Topics(plan), transport
        self._offsets = GroupOffsets(transport, "zero")

    async def take(self, fetch: Fetch) -> None:
        partition = await self._offsets.of(fetch)
        start = await resume_from(self._transport, fetch, partition.next_offset)
        if start is None:
            return None
        records = [record for record in fetch.records if record.offset >= start]
        if not records:
            return await self._offsets.commit_if_due(fetch)
        if start > partition.next_offset:
            alert = data_lost(fetch.topic, fetch.partition, partition.next_offset, start, records[0].stamp_ms)
            log_alert(alert)
            await self._transport.publish(self._topics.public["alerts"], alert_records([alert]))
        for record in records:
            rewards = await self._transport.compute(partial(_encoded, fetch, record))
            await self._transport.publish(self._topics.public["rewards"], rewards)
        partition.next_offset = fetch.end
        return await self._offsets.commit_if_due(fetch)

    async def finish(self) -> None:
        await self._offsets.commit_all()


def _encoded(fetch: Fetch, record: Record) -> Keyed:
    place = f"Offset {record.offset} of {fetch.topic}, partition {fetch.partition},"
    return reward_records(unpack(record.value, RewardRows, place))
