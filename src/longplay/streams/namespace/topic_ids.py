"""This module asks for topics' ids through aiokafka, whose own request for metadata is too old to return them.

A topic that is deleted and made again keeps its name, and may grow past the offset that a reader has. Its id differs.
"""

from collections.abc import Collection
from typing import Any
from uuid import UUID

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema, TaggedFields

_TEXT = CompactString("utf-8")
_NUMBERS = CompactArray(Int32)
_ID = ("id_high", Int64), ("id_low", Int64)
_TAGS = "tags", TaggedFields
_METADATA = 3
_FIRST_WITH_IDS = 10


class _MetadataAnswer(Response):  # type: ignore[misc]
    API_KEY = _METADATA
    API_VERSION = _FIRST_WITH_IDS
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        (
            "topics",
            CompactArray(
                ("error_code", Int16),
                ("name", _TEXT),
                *_ID,
                ("is_internal", Boolean),
                (
                    "partitions",
                    CompactArray(
                        ("error_code", Int16),
                        ("partition", Int32),
                        ("leader", Int32),
                        ("leader_epoch", Int32),
                        ("replicas", _NUMBERS),
                        ("in_sync", _NUMBERS),
                        ("offline", _NUMBERS),
                        _TAGS,
                    ),
                ),
                ("topic_operations", Int32),
                _TAGS,
            ),
        ),
        ("cluster_operations", Int32),
        _TAGS,
    )


class _MetadataQuestion(RequestStruct):  # type: ignore[misc]
    FLEXIBLE_VERSION = True
    API_KEY = _METADATA
    API_VERSION = _FIRST_WITH_IDS
    RESPONSE_TYPE = _MetadataAnswer
    SCHEMA = Schema(
        ("topics", CompactArray(*_ID, ("name", _TEXT), _TAGS)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_operations", Boolean),
        ("include_topic_operations", Boolean),
        _TAGS,
    )


class _TopicIdRequest(Request[_MetadataQuestion]):  # type: ignore[misc]
    API_KEY = _METADATA

    def __init__(self, topics: Collection[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: type[_MetadataQuestion]) -> _MetadataQuestion:
        return request_struct_class(
            topics=[(0, 0, topic, {}) for topic in self._topics],  # an id of zeros asks by name
            allow_auto_topic_creation=False,
            include_cluster_operations=False,
            include_topic_operations=False,
            tags={},
        )


async def topic_ids(client: Any, topics: Collection[str]) -> dict[str, str]:
    """Returns each topic's id, as kafka-python writes it. A topic that is missing or hidden is left out."""
    answer = await client.send(client.get_random_node(), _TopicIdRequest(topics))
    return {
        name: str(UUID(int=(high % 2**64) << 64 | low % 2**64))
        for error_code, name, high, low, *_ in answer.topics
        if not error_code
    }
