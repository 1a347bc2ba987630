"""This module makes one request to a service that answers in JSON: a token endpoint or a schema registry."""

import base64
import json
import ssl
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

_TIMEOUT_S = 5


def request_json(
    url: str, login: tuple[str, str] | None, form: bytes | None = None, context: ssl.SSLContext | None = None
) -> tuple[int, dict[str, Any]]:
    """Returns the status and the answer, which is empty unless it is a JSON object. Raises `OSError` if none came."""
    request = Request(url, form)
    if login:
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(':'.join(login).encode()).decode()}")
    try:
        try:
            response = urlopen(request, timeout=_TIMEOUT_S, context=context)
        except HTTPError as refusal:
            response = refusal
        with response:
            body = response.read()
    except HTTPException as error:
        raise OSError(type(error).__name__) from None
    with suppress(ValueError):
        answer = json.loads(body)
        if isinstance(answer, dict):
            return response.status, answer
    return response.status, {}
