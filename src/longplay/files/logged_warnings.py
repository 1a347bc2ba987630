"""Collects what stages and models would write to a worker's log. In a run on files, that belongs among its warnings."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGERS = [logging.getLogger(f"longplay.{package}") for package in ("decoding", "stages", "bandit")]


class _Collector(logging.Handler):
    def __init__(self, warnings: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._warnings = warnings
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if threading.get_ident() == self._thread and record.getMessage() not in self._warnings:
            self._warnings.append(record.getMessage())


@contextmanager
def logged_to(warnings: list[str]) -> Iterator[None]:
    """Adds each warning that this thread logs inside the block to the list, once."""
    collector = _Collector(warnings)
    for logger in _LOGGERS:
        logger.addHandler(collector)
    try:
        yield
    finally:
        for logger in _LOGGERS:
            logger.removeHandler(collector)
