"""Turns a record in JSON, Avro or Protobuf, of any shape, into events in longplay's JSON."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from longplay.config.intake_settings import IntakeSettings
from longplay.config.plan import Plan
from longplay.decoding.declared_defaults import DeclaredDefault, with_defaults
from longplay.decoding.decoder import Decoder, own_form
from longplay.decoding.json_text import event_json, parse, standard_json
from longplay.decoding.paths import EventBuilder
from longplay.decoding.unread_paths import UnreadPaths
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.records import CATALOGUE_FORMS, Form, Record, RegisteredSchema, form_of
from longplay.validation.rejected import Rejected, check_size, quoted

_PREFIX_BYTES = 5
"""The length of a record's prefix, which is a zero byte and the schema's id in the registry."""
_MOST_SCHEMAS = 1000
_OWN_FIELDS = {
    Form.IMPRESSION: {"id", "time", "user", "item"},
    Form.STREAM_END: {"id", "impression", "time"},
    Form.ITEM: {"item", "time", "features"},
    Form.USER: {"user", "time", "features"},
}


class UnusableSchema(LongplayError):
    """A registry has given a schema that cannot be loaded. Its records may well be good, so they must wait."""


class _SchemaKey(NamedTuple):
    """The identity of a schema. An id holds within one context of the registry, and each topic may have another."""

    form: Form | None
    """The kind of event that the topic holds."""
    id: int


class EventDecoder(Protocol):
    def __call__(self, value: bytes, form: Form | None = None) -> list[tuple[Form, bytes]]:
        """Returns the events of a record as JSON, each with its kind, or raises `Rejected`.

        `form` is what the record's topic holds, or None if that may be either kind.
        """


class RecordReader:
    """An `EventDecoder` that goes by `[intake] format` and the paths of the settings.

    It does no I/O: its owner asks which schemas it lacks, and hands it those before it reads.
    """

    def __init__(self, settings: IntakeSettings, one_topic: bool, of_files: bool) -> None:
        self._format = settings.format
        self._one_topic = one_topic
        is_protobuf = settings.format == "protobuf"
        sections = {
            Form.IMPRESSION: ("[intake.impressions]", settings.impressions),
            Form.STREAM_END: ("[intake.stream_ends]", settings.stream_ends),
            Form.ITEM: ("[intake.items]", settings.items),
            Form.USER: ("[intake.users]", settings.users),
        }
        self._builders: dict[Form, EventBuilder] = {}
        self._mixed_builders: dict[Form, EventBuilder] = {}
        """The builders for a file, or for a topic that has both kinds of event."""
        for form, (section, paths) in sections.items():
            if paths is None:
                continue
            # The catalogue has topics of its own. Among the events of a file, only a filter can tell its records.
            is_mixed = form not in CATALOGUE_FORMS or (of_files and paths.filter is not None)
            if is_mixed or not of_files:
                self._builders[form] = EventBuilder(section, paths, zero_is_unset=is_protobuf, of_files=of_files)
            if is_mixed:
                self._mixed_builders[form] = self._builders[form]
        self._readers: dict[_SchemaKey, Callable[[bytes], Any]] = {}
        self._refusals: dict[_SchemaKey, str] = {}
        """For each schema that cannot be used, the reason why its records are dead letters."""

    def load_format(self) -> Any:
        """Imports and returns the module that reads `[intake] format`, which needs an optional library."""
        try:
            return import_module(f"longplay.decoding.{self._format}_records")
        except ModuleNotFoundError:
            cure = f'pip install "longplay[{self._format}]"'
            raise SettingsError(f'[intake] format is "{self._format}", whose library is missing. Run {cure}.') from None

    def lacks(self, records: Iterable[Record], form: Form) -> set[int]:
        """Returns the ids of the schemas that it lacks for these records of one topic.

        An id that the registry did not know is asked for again.
        """
        if len(self._readers) > _MOST_SCHEMAS:
            self._readers = {}
        if len(self._refusals) > _MOST_SCHEMAS:
            self._refusals = {}
        framed = (record.value for record in records if record.value and record.form is None)
        ids = {id for id in map(_schema_id, framed) if id is not None}
        return {id for id in ids if self._key(form, id) not in self._readers}

    def add(self, form: Form, id: int, schema: RegisteredSchema | None) -> None:
        """Loads a schema, or raises `UnusableSchema`. None stands for an id that the registry does not know."""
        key = self._key(form, id)
        if schema is None:
            self._refusals[key] = (
                "is not in the registry. Check that the producer uses [intake] registry_url, and that the login may"
                " read its subject"
            )
        elif schema.format == "json":
            self._readers[key] = parse
        elif schema.format != self._format:
            self._refusals[key] = f'is {schema.format}, and [intake] format is "{self._format}". Change one'
        else:
            try:
                self._readers[key] = self.load_format().payload_reader(schema)
            except Exception as error:
                raise UnusableSchema(repr(error)[:300]) from None

    def __call__(self, value: bytes, form: Form | None = None) -> list[tuple[Form, bytes]]:
        check_size(value)
        form = self._held(form)
        if own := own_form(value):
            return [(own, value)]
        if form and form not in self._builders and (self._format == "json" or value[:1] == b"{"):
            return [(form, value)]
        try:
            return self._events(self._record(value, form), form)
        except Rejected:
            raise
        except Exception as error:  # so that no one record can stop intake
            message = f"The record has a value that no event can hold: {repr(error)[:300]}. Correct it."
            raise Rejected("decoder_failed", None, message) from None

    @property
    def unread(self) -> list[UnreadPaths]:
        """The paths that each section of the settings has found missing."""
        return [builder.unread for builder in self._builders.values()]

    def _key(self, form: Form | None, id: int) -> _SchemaKey:
        return _SchemaKey(self._held(form), id)

    def _held(self, form: Form | None) -> Form | None:
        """Returns what the topic of this form holds, or None if both kinds of event share it."""
        return None if self._one_topic and form not in CATALOGUE_FORMS else form

    def _events(self, record: dict[str, Any], form: Form | None) -> list[tuple[Form, bytes]]:
        builders = self._mixed_builders
        if form is not None:
            builders = {kind: builder for kind, builder in self._builders.items() if kind is form}
        kind = _page_or_unseen(record)
        if kind and form in (None, kind) and not any(each.has_its_shape(record) for each in builders.values()):
            if kind is Form.IMPRESSION:
                record["shelves"] = list(map(_without_nulls, record["shelves"]))
            return [self._as_it_is(kind, record)]
        events = [_event(kind, each.build(record)) for kind, each in builders.items() if each.takes(record)]
        kind = form or form_of(record)
        # Among records of the user's shapes, one of a kind that has no paths must look like longplay's own.
        has_own_shapes = any(each not in CATALOGUE_FORMS for each in builders)
        if not events and kind not in builders and (not has_own_shapes or record.keys() >= _OWN_FIELDS[kind]):
            return [self._as_it_is(kind, record)]
        return events

    def _as_it_is(self, kind: Form, record: dict[str, Any]) -> tuple[Form, bytes]:
        return _event(kind, with_defaults(record) if self._format == "protobuf" else record)

    def _record(self, value: bytes, form: Form | None) -> dict[str, Any]:
        """Decodes a record to plain values, which are still in the user's own shape."""
        id = _schema_id(value)
        if self._format == "json":
            record = parse(value if id is None else value[_PREFIX_BYTES:])
        elif id is not None:
            record = self._read_with_schema(value[_PREFIX_BYTES:], self._key(form, id))
        elif value.lstrip()[:1] == b"{":
            record = parse(value)
        else:
            message = "The record does not start with a zero byte and a schema id. Use the registry's serializer."
            raise Rejected("unknown_schema", None, message)
        if not isinstance(record, dict):
            raise Rejected("invalid_json", None, f"This is {quoted(record)}, not an object. Send one object a record.")
        return record

    def _read_with_schema(self, payload: bytes, key: _SchemaKey) -> Any:
        if key not in self._readers:
            raise Rejected("unknown_schema", None, f"Schema {key.id} {self._refusals.get(key, 'is not known here')}.")
        try:
            return self._readers[key](payload)
        except Rejected:
            raise
        except Exception as error:
            message = f"The record does not fit schema {key.id}: {repr(error)[:300]}. Check the producer's registry."
            raise Rejected("decoder_failed", None, message) from None


def decoder_of(plan: Plan, of_files: bool = False) -> EventDecoder | None:
    """Returns the decoder that the settings ask for, or None if records are events already."""
    intake = plan.settings.intake
    topics = plan.settings.topics
    if plan.decoder:
        name, function = plan.decoder
        return Decoder(name, function)
    one_topic = topics.public("impressions") == topics.public("stream_ends")
    return RecordReader(intake, one_topic, of_files) if intake.reshapes else None


def _page_or_unseen(record: dict[str, Any]) -> Form | None:
    """Returns the form of a page, or of a list of unseen cards, that has longplay's shape. No section describes those.

    It goes by values, since one schema may have the fields of every kind of event, and leave most of them unset.
    """
    if "shelves" not in record and "unseen" not in record:
        return None
    has = {name for name, value in record.items() if value is not None and not isinstance(value, DeclaredDefault)}
    if "time" not in has or any(name in has and record[name] != "" for name in ("item", "impression")):
        return None
    shelves = record.get("shelves")
    if isinstance(shelves, list) and has >= {"id", "user"} and any(map(_is_shelf, shelves)):
        return Form.IMPRESSION
    unseen = record.get("unseen")
    return Form.STREAM_END if isinstance(unseen, list) and (unseen or len(has) == 2) else None


def _is_shelf(member: object) -> bool:
    return isinstance(member, dict) and member.keys() >= {"name", "items"}


def _without_nulls(shelf: object) -> object:
    """In Avro any field may be a union with null, which stands for a field that is not set."""
    return {name: value for name, value in shelf.items() if value is not None} if isinstance(shelf, dict) else shelf


def _event(kind: Form, fields: dict[str, Any]) -> tuple[Form, bytes]:
    """The text of an item's or a user's features is stored, and has a limit of its own. So it has one writer."""
    return kind, standard_json(fields) if kind in CATALOGUE_FORMS else event_json(fields)


def _schema_id(value: bytes) -> int | None:
    return int.from_bytes(value[1:_PREFIX_BYTES]) if value[:1] == b"\0" and len(value) >= _PREFIX_BYTES else None
