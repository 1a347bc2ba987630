"""Paragraphs, tables and numbers for the terminal. An empty line follows each paragraph and table."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

Row = Sequence[str | Text]


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def paragraph(words: str, width: int, style: str = "") -> Iterator[Text]:
    for line in textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False):
        yield Text(line, style)
    yield Text()


def table(rows: Iterable[Row], width: int) -> Iterator[Text]:
    """The first row is the heading. A name with no room gets a line to itself: no number is ever cut or wrapped."""
    cells = [[Text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    names, *others = ([cell.cell_len for cell in column] for column in zip(*cells, strict=True))
    sizes = [2 + max(column) for column in others]
    room = max((size for size in names if size + sum(sizes) <= width), default=0)
    for line_number, (name, *values) in enumerate(cells):
        style = "" if line_number else "underline"
        if names[line_number] > room:
            yield Text.assemble(name, style=style)
            name = Text()
        line = Text.assemble(name, " " * (room - name.cell_len), style=style)
        for value, size in zip(values, sizes, strict=True):
            line.append(" " * (size - value.cell_len)).append(value)
        line.rstrip()
        yield line
    yield Text()


def decimals(value: float, digits: int) -> int:
    """How many decimal places show that many digits of `value`.

    >>> decimals(0.244, 3), decimals(0.00351, 3), decimals(0, 3)
    (3, 5, 3)
    """
    return min(digits - 1 - math.floor(math.log10(min(value or 0.5, 0.5))), 9)


def number(value: float | None, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form)
