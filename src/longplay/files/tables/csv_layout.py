"""Where the header of a CSV or TSV is, and what separates its cells."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from longplay.files.files import opened
from longplay.files.tables.header import Wanted, folded
from longplay.schemas.errors import LongplayError

_SEPARATORS = "\t;|,"
_HEADER_WITHIN = 50
_TIME = re.compile(r"\d{9,}(\.\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?")


class Layout(NamedTuple):
    separator: str
    skipped: int
    """The lines above the header."""


def find_layout(path: Path, wanted: Wanted) -> Layout:
    """The header is the first line that has the most wanted names, and then the most cells that could be names."""
    with opened(path) as binary, io.TextIOWrapper(binary, "utf-8-sig", newline="") as file:
        lines = list(islice(file, _HEADER_WITHIN))
    names = set(map(folded, wanted.names))
    scores = {}
    for skipped, line in enumerate(lines):
        for rank, separator in enumerate(_SEPARATORS):
            with suppress(csv.Error):
                cells = next(csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True))
                # Commas in a line that has tabs or semicolons are as likely to be in a list or a number.
                plain = not any(other in cell for cell in cells for other in _SEPARATORS[:rank])
                words = {folded(cell) for cell in cells if any(map(str.isalpha, cell))}
                if line.strip(_SEPARATORS + ' "\r\n'):
                    matches = len(names.intersection(map(folded, cells)))
                    scores[Layout(separator, skipped)] = matches, len(words) * plain, len(cells) > 1
    if not scores:
        raise LongplayError(f"{path} is empty. It needs a header, and then its rows.")
    layout = max(scores, key=scores.__getitem__)
    if scores[layout][0] < max(len(names), 1) and _is_row(lines[layout.skipped :], layout.separator):
        raise LongplayError(
            f"{path} has no header: line {layout.skipped + 1}, which is most like one, holds a time, as a row does. Add"
            " a first line that names the columns."
        )
    return layout


def _is_row(lines: Sequence[str], separator: str) -> bool:
    """Whether the first has a time where the next has one too. A table with a column for each day has counts there."""
    first, *others = ([cell.strip(' "\r\n') for cell in line.split(separator)] for line in lines[:2])
    pairs = zip(first, others[0] if others else first, strict=False)
    return any(_TIME.fullmatch(cell) and _TIME.fullmatch(below) for cell, below in pairs)
