"""Notices a path or a filter of the settings that no record matches, or that records have stopped matching."""

from collections import defaultdict
from collections.abc import Mapping

from longplay.monitor.absence import Absence
from longplay.validation.rejected import quoted

_FIRST_RECORDS = 100
"""How many records may lack a path that none has had. Such a path is most likely a misspelling."""
_PATIENCE = 1000
"""How many records in a row may fail the filter, or lack a path that earlier ones had."""


class UnreadPaths:
    """The paths and the filter of one section of the settings, with a message for each that records do not match.

    A file may well start without what comes later, so what never came to one is reported only at its end.
    """

    def __init__(self, section: str, of_files: bool) -> None:
        self._section = section
        self._of_files = of_files
        self._filter = Absence()
        self._paths: defaultdict[str, Absence] = defaultdict(Absence)
        self._messages: dict[str | None, str] = {}
        """The messages that have not been taken yet, by path. The filter's is under None."""

    @property
    def standing(self) -> bool:
        lacking = (each.is_too_long(_patience(each)) for each in self._paths.values())
        return self._filter.is_too_long(_PATIENCE) or any(lacking)

    def add_filtered(self, is_taken: bool) -> None:
        if self._filter.add(is_taken, _PATIENCE) and (self._filter.seen or not self._of_files):
            self._tell_of_filter(self._filter.run_text)

    def add_record(self, found: Mapping[str, bool]) -> None:
        """Counts one record. `found` says whether it had something at each path."""
        for path, has_it in found.items():
            absence = self._paths[path]
            if absence.add(has_it, _patience(absence)) and (absence.seen or not self._of_files):
                self._tell_of_path(path, absence.run_text)

    def end_files(self) -> None:
        """Reports, at the end of a log, each path or filter that no record has matched."""
        if self._filter.run and not self._filter.seen:
            self._tell_of_filter(f"log's {self._filter.run:,}")
        for path, absence in self._paths.items():
            if not absence.seen:
                self._tell_of_path(path, f"log's {absence.run:,}")

    def take_messages(self) -> list[str]:
        messages = list(self._messages.values())
        self._messages = {}
        return messages

    def _tell_of_filter(self, which: str) -> None:
        self._messages[None] = f"The filter of {self._section} took none of the {which} records. Check it."

    def _tell_of_path(self, path: str, which: str) -> None:
        cure = "Earlier ones had. Check for a new schema." if self._paths[path].seen else "Check the spelling."
        self._messages[path] = f"None of the {which} records of {self._section} has {quoted(path)}. {cure}"


def _patience(absence: Absence) -> int:
    return _PATIENCE if absence.seen else _FIRST_RECORDS
