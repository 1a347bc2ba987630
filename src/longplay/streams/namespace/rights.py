"""This module lists the ACLs that a namespace needs, for a team that has to ask for them."""

from typing import Literal

from msgspec import Struct

from longplay.streams.namespace.topics import Topics

_ON_TOPICS = ["Read", "Write", "DescribeConfigs"]


class Acl(Struct):
    resource: Literal["topic", "group"]
    pattern: Literal["prefixed", "literal"]
    name: str
    operations: list[str]


def acls(topics: Topics) -> list[Acl]:
    prefix = f"{topics.namespace}."
    outside = dict.fromkeys(name for name in (*topics.public.values(), topics.forgotten) if not name.startswith(prefix))
    return [
        Acl(resource="topic", pattern="prefixed", name=prefix, operations=_ON_TOPICS),
        *(Acl(resource="topic", pattern="literal", name=name, operations=_ON_TOPICS) for name in outside),
        Acl(resource="group", pattern="prefixed", name=prefix, operations=["Read"]),
    ]
