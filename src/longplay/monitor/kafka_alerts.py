"""The alerts on Kafka and its registry: records that are lost, held back, or not of the declared shape."""

from longplay.schemas.alerts import (
    DATA_LOST,
    REGISTRY_DOWN,
    SHORT_OF_REPLICAS,
    UNREAD_PATH,
    Alert,
)
from longplay.schemas.packed import Source


def data_lost(topic: str, partition: int, start: int, end: int, time_ms: int) -> Alert:
    message = (
        f"Offsets {start} to {end - 1} of {topic}, partition {partition}, were deleted before longplay was done with"
        " them. What they held is missing from the results. Raise the topic's retention, and keep the workers running."
    )
    return DATA_LOST.alert(time_ms, message, about=f"{topic}/{partition}/{start}-{end}", time_in_id=False)


def input_made_again(source: Source, time_ms: int) -> Alert:
    message = (
        f"{source.topic} was deleted and made again. Any records of the old topic that had not been read are lost. The"
        ' new one is read from its start or, with [intake] start = "latest", from now on.'
    )
    return DATA_LOST.alert(time_ms, message, about=f"{source.topic}/{source.topic_id}", time_in_id=False)


def promotions_lost(topic: str, finder: str, time_ms: int) -> Alert:
    message = (
        f"{topic} was deleted and made again, so every promotion and rollout has ended, and each server serves its"
        " [serve] live. Promote again what is to be served."
    )
    return DATA_LOST.alert(time_ms, message, about=f"{topic}/{finder}")


def short_of_replicas(source: Source, in_sync: int, needed: int, time_ms: int) -> Alert:
    message = (
        f"{source.topic}, partition {source.partition}, has {in_sync} of the {needed} in-sync replicas that it needs,"
        " and may hold records that cannot be read yet. So its watermark is held, and no impression closes. Bring its"
        " brokers back."
    )
    return SHORT_OF_REPLICAS.alert(time_ms, message, about=f"{source.topic}/{source.partition}")


def registry_down(problem: str, time_ms: int) -> Alert:
    message = f"{problem} Records with a new schema wait for it, so no impression closes. Nothing is lost."
    return REGISTRY_DOWN.alert(time_ms, message)


def unread_path(source: Source, message: str, time_ms: int) -> Alert:
    return UNREAD_PATH.alert(time_ms, message, about=f"{source.topic}/{source.partition}")
