"""The `[intake]` section: how records are encoded, and where each field of an event is in them."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from longplay.config.tables import Secret, must_be_url

FieldPath = Annotated[str, Meta(min_length=1)]
"""A path is names with dots between them, as in "listener.id". A number is a place in a list."""
FieldPaths = FieldPath | dict[str, FieldPath]
"""The path of an object, or a path for each of its members."""
ANY_VALUE = "*"


class RecordPaths(Struct, frozen=True, kw_only=True):
    """The settings that every section of paths has."""

    filter: dict[str, Any] | None = None
    time_unit: Literal["s", "ms", "us", "ns"] = "ms"

    def __post_init__(self) -> None:
        for path, wanted in (self.filter or {}).items():
            values = wanted if isinstance(wanted, list) else [wanted]
            if not values or not all(isinstance(value, str | int | float) for value in values):
                raise ValueError(
                    f'filter has no value for "{path}". Give text, a number, true, false or a list of them.'
                )


class ImpressionPaths(RecordPaths, frozen=True, kw_only=True):
    id: FieldPath
    time: FieldPath
    user: FieldPath
    item: FieldPath
    propensity: FieldPath | None = None
    position: FieldPath | None = None
    policy: FieldPath | None = None
    snapshot: FieldPath | None = None
    decision: FieldPath | None = None
    rollout: FieldPath | None = None
    mixture: FieldPath | None = None
    context: FieldPaths | None = None
    candidates: FieldPath | None = None
    candidate_id: FieldPath = "id"
    candidate_features: FieldPaths | None = None
    candidate_scores: FieldPaths | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.candidates and (self.candidate_features or self.candidate_scores):
            raise ValueError("has paths inside a candidate. Add candidates, the path of their list.")


class StreamEndPaths(RecordPaths, frozen=True, kw_only=True):
    id: FieldPath
    time: FieldPath
    impression: FieldPath
    ms_played: FieldPath | None = None
    seconds_played: FieldPath | None = None
    signals: FieldPaths | None = None
    unseen: FieldPath | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.ms_played) == bool(self.seconds_played):
            raise ValueError("needs one of ms_played and seconds_played. Give the path of the playing time.")


class ItemPaths(RecordPaths, frozen=True, kw_only=True):
    item: FieldPath
    time: FieldPath | None = None
    features: FieldPaths


class UserPaths(RecordPaths, frozen=True, kw_only=True):
    user: FieldPath
    time: FieldPath | None = None
    features: FieldPaths


class IntakeSettings(Struct, frozen=True):
    decoder: str | None = None
    start: Literal["earliest", "latest"] = "earliest"
    format: Literal["json", "avro", "protobuf"] = "json"
    registry_url: str | None = None
    registry_username: str | None = None
    registry_password: Secret | None = None
    registry_ca_location: Path | None = None
    impressions: ImpressionPaths | None = None
    stream_ends: StreamEndPaths | None = None
    items: ItemPaths | None = None
    users: UserPaths | None = None

    def __post_init__(self) -> None:
        must_be_url(registry_url=self.registry_url)
        if self.decoder and self.reshapes:
            raise ValueError("has a decoder, which gets each record as it is. Remove it, or format and the paths.")
        if self.format != "json" and not self.registry_url:
            raise ValueError(f'format is "{self.format}". Add registry_url, the address of the schema registry.')
        if self.format == "json" and (self.registry_url or self.registry_username or self.registry_ca_location):
            raise ValueError('registry_* has no effect unless format is "avro" or "protobuf". JSON needs no registry.')
        if bool(self.registry_username) != bool(self.registry_password):
            raise ValueError("needs both registry_username and registry_password, or neither.")

    @property
    def reshapes(self) -> bool:
        """Whether records need more than validation."""
        return bool(self.format != "json" or self.impressions or self.stream_ends or self.items or self.users)

    @property
    def unfiltered(self) -> list[str]:
        """The sections that cannot tell their records from those of the other kind."""
        sections = {"[intake.impressions]": self.impressions, "[intake.stream_ends]": self.stream_ends}
        return [name for name, paths in sections.items() if paths and paths.filter is None]


def filter_needed(section: str, place: str) -> str:
    """Returns the error message for a section that has no filter, where `place` holds both kinds of event."""
    return (
        f"{section} needs a filter, since {place} may hold both kinds of event. Add one, such as"
        f' filter = {{ type = "play" }} or {{ "playback.ms" = "{ANY_VALUE}" }}. With {{}} it takes every record.'
    )
