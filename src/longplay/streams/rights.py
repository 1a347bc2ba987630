"""The ACLs that a namespace needs, for a team that has to ask for them."""

from typing import Literal

from msgspec import Struct

from longplay.streams.topics import Topics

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
        Acl("topic", "prefixed", prefix, _ON_TOPICS),
        *(Acl("topic", "literal", name, _ON_TOPICS) for name in outside),
        Acl("group", "prefixed", prefix, ["Read"]),
    ]
