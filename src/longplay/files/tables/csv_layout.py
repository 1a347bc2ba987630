"""Finds where the header of a CSV or TSV is, and what separates its cells."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from longplay.files.files import SEPARATORS, opened
from longplay.files.tables.header import Wanted, folded
from longplay.schemas.errors import LongplayError

_HEADER_WITHIN = 50
_TIME = re.compile(r"\d{9,}(\.\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?")
_FRACTION = re.compile(r"[-+]?\d+[.,]\d+")
_NUMBERS = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


class Layout(NamedTuple):
    separator: str
    skipped: int
    """The number of lines above the header."""


class _Score(NamedTuple):
    """How much a line, split by one separator, is like a header. Scores are compared field by field."""

    wanted_names: int
    possible_names: int
    has_several_cells: bool


def find_layout(path: Path, wanted: Wanted) -> Layout:
    """Returns the layout of a file.

    The header is the first line that has the most wanted names, and then the most cells that could be names.
    """
    with opened(path) as binary, io.TextIOWrapper(binary, "utf-8-sig", newline="") as file:
        lines = list(islice(file, _HEADER_WITHIN))
    names = set(map(folded, wanted.names))
    scores = {}
    for skipped, line in enumerate(lines):
        if not line.strip(SEPARATORS + ' "\r\n'):
            continue
        for separator in SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True))
                scores[Layout(separator, skipped)] = _score(cells, separator, names)
    if not scores:
        raise LongplayError(f"{path} is empty. It needs a header, and then its rows.")
    layout = max(scores, key=scores.__getitem__)
    if scores[layout].wanted_names < max(len(names), 1) and _is_row(lines[layout.skipped :], layout.separator):
        raise LongplayError(
            f"{path} has no header: line {layout.skipped + 1}, which is most like one, holds values, as a row does."
            " Add a first line that names the columns."
        )
    return layout


def _score(cells: Sequence[str], separator: str, names: set[str]) -> _Score:
    # Commas in a line that has tabs or semicolons are as likely to be in a list or a number.
    likelier_separators = SEPARATORS[: SEPARATORS.index(separator)]
    has_likelier_separator = any(other in cell for cell in cells for other in likelier_separators)
    words = {folded(cell) for cell in cells if any(map(str.isalpha, cell))}
    return _Score(
        wanted_names=len(names.intersection(map(folded, cells))),
        possible_names=0 if has_likelier_separator else len(words),
        has_several_cells=len(cells) > 1,
    )


def _is_row(lines: Sequence[str], separator: str) -> bool:
    """Returns whether the first line holds values like those of the next, if there is one.

    It does if both have a time or a fraction in one column, or if they differ in nothing but numbers. A table with a
    column for each day has dates in its header, but counts below them.
    """
    rows = [[cell.strip(' "\r\n\ufeff') for cell in line.split(separator)] for line in lines[:2]]
    pairs = list(zip(rows[0], rows[-1], strict=False))
    if any(form.fullmatch(cell) and form.fullmatch(below) for form in (_TIME, _FRACTION) for cell, below in pairs):
        return True
    shapes = [(_NUMBERS.sub("0", cell), _NUMBERS.sub("0", below)) for cell, below in pairs if cell and below]
    return bool(shapes) and all("0" in shape and shape == below for shape, below in shapes)
