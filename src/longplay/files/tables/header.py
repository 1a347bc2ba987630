"""Finds the columns that the settings name."""

import re
import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from longplay.schemas.errors import LongplayError, suggest

USUAL_CURE = "Name the columns under [log] in the settings."


def folded(name: str) -> str:
    """Returns a name without its case, spaces, hyphens and underscores, by which two spellings of it are compared.

    >>> folded(" User ID") == folded("user_id") == folded("userId")
    True
    """
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name)).casefold()


def check_names(names: Iterable[str], place: str) -> None:
    """Raises an error for a column's name that is empty, or that starts with a null character.

    The readers' own columns have names that start so, and polars renames one that has no name.
    """
    for name in names:
        if name[:1] in ("", "\0"):
            raise LongplayError(f"{place} has a column named {name[:60]!r}. Give it a name that starts with a letter.")


class Wanted(NamedTuple):
    """The columns that are to be read from a table."""

    names: Sequence[str]
    others: bool = False
    """Whether all other columns that have a name are wanted too."""
    amounts: Sequence[str | None] = ()
    """The columns that must hold numbers."""
    cures: Mapping[str, str] = {}
    """The advice to give if a column is missing, where that is not `USUAL_CURE`."""
    optional: Container[str] = ()
    """The columns that may be missing."""

    def among(self, header: Sequence[str], path: Path) -> dict[str, int]:
        """Returns the index of each wanted column in a header.

        Letter case and spacing matter only where two columns differ in nothing else.
        """
        names = [name.strip() for name in header]
        columns = {}
        for name in self.names:
            found = [column for column, known in enumerate(names) if known == name]
            if not found:
                found = [column for column, known in enumerate(names) if known and folded(known) == folded(name)]
            if len(found) > 1:
                raise LongplayError(f'{path} has {len(found)} columns named "{name}". Rename all but one.')
            if not found and name in self.optional:
                continue
            if not found:
                choices = suggest(name, (known[:60] for known in names if known))
                cure = self.cures.get(name, USUAL_CURE)
                raise LongplayError(f'{path} has no column "{name}". {choices} {cure}')
            columns[name] = found[0]
        taken = set(columns.values())
        for column, name in enumerate(names):
            if self.others and name and column not in taken:
                if name in columns:
                    raise LongplayError(f'{path} has two columns named "{name}". Rename one.')
                columns[name] = column
        check_names(columns, str(path))
        return columns
