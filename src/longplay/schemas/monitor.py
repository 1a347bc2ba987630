"""The records of the `monitor` topic."""

from msgspec import Struct

from longplay.schemas.results import GroupMoments
from longplay.schemas.summary import EstimateRecord, SummaryRecord


class GroupCell(GroupMoments):
    streams: float


class GroupsRecord(Struct, tag="groups", tag_field="kind"):
    """A grouping's moments, and the number of members in each cluster."""

    time: str
    grouping: str
    users: list[int]
    items: list[int]
    cells: list[GroupCell]


MonitorRecord = SummaryRecord | EstimateRecord | GroupsRecord
