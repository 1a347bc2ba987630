"""A log filter that keeps clients from flooding the log."""

import logging
import math
import time
from collections import Counter

from aiohttp import web
from aiohttp.http import HttpProcessingError


class OncePerMinute(logging.Filter):
    """Lets each kind of message pass once a minute, with the number of those that it held back."""

    def __init__(self) -> None:
        super().__init__()
        self._passed_s: dict[object, float] = {}
        self._held_back = Counter[object]()

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError | web.RequestPayloadError):
            # aiohttp's traceback is of no use, and quotes the request, which may hold the token.
            record.msg = "A client sent something that is not valid HTTP."
            record.args = ()
            record.exc_info = None
            record.levelno = logging.WARNING
            record.levelname = "WARNING"
            error = None
        kind = (record.msg, type(error))
        now_s = time.monotonic()
        if now_s < self._passed_s.get(kind, -math.inf) + 60:
            self._held_back[kind] += 1
            return False
        self._passed_s[kind] = now_s
        if count := self._held_back.pop(kind, 0):
            record.msg = f"{record.msg} ({count:,} more since the last such line.)"
        return True
