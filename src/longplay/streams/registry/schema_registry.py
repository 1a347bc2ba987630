"""This module reads schemas from a registry that has Confluent's API."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct

from longplay.config.intake_settings import IntakeSettings
from longplay.decoding.reader import RecordReader, UnusableSchema
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import Form, Record, RegisteredSchema
from longplay.streams.connecting.http_json import request_json
from longplay.streams.connecting.tls import context_trusting, distrust

_NO_SUCH_SCHEMA = 40403
"""The error code of an unknown id. Another 404 may be a proxy's or a wrong address's, and says nothing of the id."""
_RETRY_S = 1.0
_CA_SETTING = "[intake] registry_ca_location"
_CONTEXT = re.compile(r":\.[^:]*:")
"""The start of a subject that is in a schema context."""


class RegistryDown(LongplayError):
    """The registry has said neither what a schema is, in a form that can be used, nor that there is none."""


class RegistrySchemaUnusable(RegistryDown):
    """The registry answers, but with a schema that cannot be loaded."""


class _Reference(Struct):
    name: str
    subject: str
    version: int


class _SchemaAnswer(Struct, rename="camel"):
    schema: str
    schema_type: str = "AVRO"
    references: list[_Reference] | None = None
    subject: str | None = None


class SchemaRegistry:
    def __init__(self, settings: IntakeSettings) -> None:
        self._url = str(settings.registry_url).rstrip("/")
        self._format = settings.format
        self._failed_s = -_RETRY_S
        user = settings.registry_username
        password = settings.registry_password
        self._login = (user, password) if user and password else None
        self._context = context_trusting(settings.registry_ca_location, _CA_SETTING)

    def supply(self, reader: RecordReader, records: Sequence[Record], topic: str, form: Form) -> None:
        """Gives the reader the schemas that it lacks. It blocks, and after a failure first waits a second."""
        time.sleep(max(self._failed_s + _RETRY_S - time.monotonic(), 0))
        try:
            for id in sorted(reader.lacks(records, form)):
                self._supply_one(reader, id, topic, form)
        except RegistryDown:
            self._failed_s = time.monotonic()
            raise

    def _supply_one(self, reader: RecordReader, id: int, topic: str, form: Form) -> None:
        """Gives the reader one schema. Protobuf's source is tried first, since descriptors may be missing or wrong."""
        try:
            reader.add(form, id, self._schema(id, topic, {}))
        except UnusableSchema as cause:
            if self._format == "protobuf":  # a registry's own parser may take what protoc does not
                with suppress(UnusableSchema, RegistryDown):
                    reader.add(form, id, self._schema(id, topic, {"format": "serialized"}))
                    return
            raise RegistrySchemaUnusable(
                f"The schema registry at {self._url} gives schema {id} in a form that cannot be used: {cause}. Check"
                " its text and references there. Deleting it permanently makes dead letters of its records."
            ) from None

    def _schema(self, id: int, topic: str, query: dict[str, str]) -> RegisteredSchema | None:
        if id >= 2**31:  # a registry would answer as it does for a wrong address
            return None
        path = f"schemas/ids/{id}"
        # By the subject, a registry finds the context in which the id holds. Confluent's deserializers send it too.
        status, body = self._get(path, query | {"subject": f"{topic}-value"})
        if status == 404:  # subjects may be named after records
            status, body = self._get(path, query)
        if status == 404 and body.get("error_code") == _NO_SUCH_SCHEMA:
            return None
        answer = self._answer(path, status, body)
        references: dict[str, str] = {}
        self._follow(answer, query, references, set())
        schema = RegisteredSchema(format=answer.schema_type.lower(), text=answer.schema, references=references)
        if schema.format == self._format == "protobuf":
            from longplay.streams.registry.protobuf_source import compiled  # its library is optional

            return compiled(schema)
        return schema

    def _follow(self, answer: _SchemaAnswer, query: dict[str, str], references: dict[str, str], seen: set[str]) -> None:
        """Adds all that a schema refers to. A reference that names no context is in that of its schema."""
        context = _CONTEXT.match(answer.subject or "")
        for each in answer.references or ():
            if each.name not in seen:
                seen.add(each.name)
                subject = context[0] + each.subject if context and not _CONTEXT.match(each.subject) else each.subject
                path = f"subjects/{quote(subject, safe='')}/versions/{each.version}"
                status, body = self._get(path, query)
                inner = self._answer(path, status, body)
                self._follow(inner, query, references, seen)
                references[each.name] = inner.schema

    def _get(self, path: str, query: dict[str, str]) -> tuple[int, dict[str, Any]]:
        url = f"{self._url}/{path}?{urlencode(query | {'deleted': 'true'})}"
        try:
            return request_json(url, self._login, context=self._context)
        except OSError as error:
            if problem := distrust(error, _CA_SETTING):
                raise RegistryDown(f"The schema registry at {self._url} {problem}") from None
            raise self._down(f"does not answer ({error})", "that it runs, and [intake] registry_url") from None

    def _answer(self, path: str, status: int, body: dict[str, Any]) -> _SchemaAnswer:
        if status in (401, 403):
            raise self._down("refused the login", "[intake] registry_username and registry_password")
        try:
            return msgspec.convert(body, _SchemaAnswer)
        except msgspec.ValidationError:
            said = f": {str(body['message'])[:200]}" if "message" in body else ""
            problem = f"gave no schema for {path} (status {status}{said})"
            raise self._down(problem, "its log, and [intake] registry_url") from None

    def _down(self, problem: str, what: str) -> RegistryDown:
        return RegistryDown(f"The schema registry at {self._url} {problem}. Check {what}.")
