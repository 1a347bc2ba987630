"""Reads schemas from a registry that has Confluent's API."""

import time
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from longplay.config.intake_settings import IntakeSettings
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import RegisteredSchema
from longplay.streams.http_json import request_json
from longplay.streams.tls import context_trusting, distrust

_NO_SUCH_SCHEMA = 40403
"""Any other 404 may come from a proxy or a wrong address, and says nothing about the record."""
_RETRY_S = 1.0
_CA_SETTING = "[intake] registry_ca_location"


class RegistryDown(LongplayError):
    """The registry has said neither what a schema is nor that there is none."""


class _Reference(Struct):
    name: str
    subject: str
    version: int


class _SchemaAnswer(Struct, rename="camel"):
    schema: str
    schema_type: str = "AVRO"
    references: list[_Reference] | None = None


class SchemaRegistry:
    def __init__(self, settings: IntakeSettings) -> None:
        self._url, self._failed_s = str(settings.registry_url).rstrip("/"), -_RETRY_S
        self._query = "?deleted=true" + "&format=serialized" * (settings.format == "protobuf")
        user, password = settings.registry_username, settings.registry_password
        self._login = (user, password) if user and password else None
        self._context = context_trusting(settings.registry_ca_location, _CA_SETTING)

    def fetch(self, ids: Iterable[int]) -> dict[int, RegisteredSchema | None]:
        """None for an id that the registry does not know. It blocks, and after a failure first waits a second."""
        time.sleep(max(self._failed_s + _RETRY_S - time.monotonic(), 0))
        try:
            return {id: self._schema(id) for id in ids}
        except RegistryDown:
            self._failed_s = time.monotonic()
            raise

    def _schema(self, id: int) -> RegisteredSchema | None:
        if id >= 2**31:  # a registry would answer as it does for a wrong address
            return None
        status, body = self._get(f"schemas/ids/{id}")
        if status == 404 and body.get("error_code") == _NO_SUCH_SCHEMA:
            return None
        answer, references = self._answer(status, body), dict[str, str]()
        self._follow(answer, references, set())
        return RegisteredSchema(answer.schema_type.lower(), answer.schema, references)

    def _follow(self, answer: _SchemaAnswer, references: dict[str, str], seen: set[str]) -> None:
        for each in answer.references or ():
            if each.name not in seen:
                seen.add(each.name)
                inner = self._answer(*self._get(f"subjects/{quote(each.subject, safe='')}/versions/{each.version}"))
                self._follow(inner, references, seen)
                references[each.name] = inner.schema

    def _get(self, path: str) -> tuple[int, dict[str, Any]]:
        try:
            return request_json(f"{self._url}/{path}{self._query}", self._login, context=self._context)
        except OSError as error:
            if problem := distrust(error, _CA_SETTING):
                raise RegistryDown(f"The schema registry at {self._url} {problem}") from None
            raise self._down(f"does not answer ({error})", "that it runs, and [intake] registry_url") from None

    def _answer(self, status: int, body: dict[str, Any]) -> _SchemaAnswer:
        if status in (401, 403):
            raise self._down("refused the login", "[intake] registry_username and registry_password")
        try:
            return msgspec.convert(body, _SchemaAnswer)
        except msgspec.ValidationError:
            raise self._down(f"gave no schema (status {status})", "its log, and [intake] registry_url") from None

    def _down(self, problem: str, what: str) -> RegistryDown:
        return RegistryDown(f"The schema registry at {self._url} {problem}. Check {what}.")
