"""This module lays out paragraphs and tables for the terminal, as lines. An empty line follows each."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from longplay.answer.model import Badge, Figure, Tone

Row = Sequence[str | Text]

STYLES: dict[Tone, str] = {"good": "bold green", "bad": "bold red", "doubt": "yellow", "neutral": ""}
_GAP = 2


def printable(text: str) -> str:
    """Escapes the characters that a terminal would read as control codes."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def paragraph(words: str, width: int, style: str = "") -> Iterator[Text]:
    for line in textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False):
        yield Text(line, style)
    yield Text()


def table(rows: Iterable[Row], width: int) -> Iterator[Text]:
    """Lays out rows, of which the first is the heading.

    A row's first cell is its name. A name with no room gets a line to itself, so that no number is cut or wrapped.
    """
    cells = [[Text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    names, *columns = zip(*cells, strict=True)
    column_widths = [_GAP + max(cell.cell_len for cell in column) for column in columns]
    room = width - sum(column_widths)
    name_width = max((name.cell_len for name in names if name.cell_len <= room), default=0)
    for line_number, (name, *values) in enumerate(cells):
        style = "" if line_number else "underline"
        if name.cell_len > name_width:
            yield Text.assemble(name, style=style)
            name = Text()
        line = Text.assemble(name, " " * (name_width - name.cell_len), style=style)
        for value, column_width in zip(values, column_widths, strict=True):
            line.append(" " * (column_width - value.cell_len)).append(value)
        line.rstrip()
        yield line
    yield Text()


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun.

    >>> counted(1, "user"), counted(1200, "user")
    ('1 user', '1,200 users')
    """
    return f"{count:,} {noun}s" if count > 1 else f"{count:,} {noun}"


def or_dash(text: str | None) -> str:
    return "-" if text is None else text


def figure_cells(figure: Figure) -> tuple[str, str]:
    """Returns one cell for a figure, and one for its interval."""
    return or_dash(figure.text), or_dash(figure.interval)


def label_cell(label: Badge | None) -> Text:
    return Text(label.text, STYLES[label.tone]) if label else Text()


def number(value: float | None, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form)
