"""Errors that are meant for the user. Each message names the place, the cause and the cure."""

import difflib
from collections.abc import Iterable


class LongplayError(Exception):
    """The work cannot go on."""


class SettingsError(LongplayError):
    """The settings or flags are wrong."""


class FormatError(LongplayError):
    """Stored bytes are damaged, or newer than this version."""


class InvalidEvent(LongplayError, ValueError):
    """An event or a request is wrong. `field` says where, if one field is at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class MissingTopic(LongplayError):
    """A topic does not exist."""


class BrokerDown(LongplayError):
    """Trying again later may work."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest choice, or else lists all of them.

    >>> suggest("windw", ["window", "grace"])
    'Did you mean "window"?'
    """
    known = list(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f'Did you mean "{nearest[0]}"?'
    if not known:
        return "There are none to choose from."
    listed = known if len(known) <= 30 else [*known[:30], "..."]
    return f"The choices are: {', '.join(listed)}."
