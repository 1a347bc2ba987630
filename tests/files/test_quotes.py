"""Quotes in a CSV or TSV: every line becomes a row, part of a cell that really spans lines, or a message."""

import csv
import io
import random

import pytest

from harness.events import at
from harness.running import longplay
from longplay.files.tables import table
from longplay.schemas.errors import LongplayError
from tests.support.logs import PLAIN, read_log


def unquoted(titles, mark="\t"):
    rows = [["u", str(at(n)), title, str(1000 * n + 1000)] for n, title in enumerate(titles)]
    return "\n".join(map(mark.join, [["user", "time", "item", "ms"], *rows]))


@pytest.mark.parametrize("chunk_rows", [1, 1000])
@pytest.mark.parametrize("mark", "\t,;")
@pytest.mark.parametrize(
    "titles",
    [
        ["a", '"Opening', "b", "c", 'Club Cut 12"', "d"],
        ["a", '"Opening', 'Club Cut 12"'],
        ['"Opening', "b", 'Call "Me" Back'],
        ["a", '"Tall Tom" Sample', "b"],
        ["a", '"Never closed', "b"],
        ['7" single', "a", '12" single'],
    ],
)
def test_a_quote_in_a_file_that_quotes_nothing_is_a_letter(tmp_path, monkeypatch, titles, mark, chunk_rows):
    monkeypatch.setattr(table, "CHUNK_ROWS", chunk_rows)
    log = read_log(tmp_path, unquoted(titles, mark))
    assert (log.each("item"), log.played, log.letters) == (titles, [1000 * n + 1000 for n in range(len(titles))], [])


def test_the_setting_decides_where_the_file_does_not(tmp_path):
    content = unquoted(['"Whole"', '"Opening', 'Cut 12"'])
    assert read_log(tmp_path, content).each("item") == ["Whole", '"Opening', 'Cut 12"']
    assert read_log(tmp_path, content, PLAIN + "quoting = false").each("item") == ['"Whole"', '"Opening', 'Cut 12"']
    assert read_log(tmp_path, content, PLAIN + "quoting = true").played == [1000, 3000]


def test_a_cell_that_swallows_what_look_like_rows_gets_a_warning(tmp_path):
    (tmp_path / "a.tsv").write_text(unquoted(['"Opening', "b", 'Cut 12"']).replace("Opening\t1000", "Opening"))
    for settings, warns in (PLAIN, True), (PLAIN + "quoting = true", False):
        (tmp_path / "s.toml").write_text(settings)
        result = longplay("backtest", tmp_path / "a.tsv", "--config", tmp_path / "s.toml")
        assert ("line 2: a quoted cell goes on for 3 lines" in result.stderr) == warns


def test_a_broken_quote_among_quoted_cells_is_never_read_with_the_quotes_in_the_ids(tmp_path):
    log = read_log(tmp_path, f'user,time,item,ms\n"u",{at(0)},"a",1\n"u",{at(1)},"12" mix",1')
    assert (log.each("user"), [letter["line"] for letter in log.letters]) == (["u"], [3])


@pytest.mark.parametrize("seed", range(6))
def test_whatever_pythons_writer_quotes_is_read_back_with_its_line(tmp_path, monkeypatch, seed):
    draw, mark, text = random.Random(seed), ",\t;"[seed % 3], io.StringIO()
    monkeypatch.setattr(table, "CHUNK_ROWS", 3)
    items = ["x" + "".join(draw.choices('ab ,;\t"\n\\é', k=draw.randrange(8))) + "y" for _ in range(200)]
    writer = csv.writer(text, delimiter=mark, quoting=(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)[seed % 2])
    writer.writerows([["user", "time", "item", "ms"], *(["u", at(n), item, 1] for n, item in enumerate(items))])
    writer.writerow(["u", "never", "a", 1])
    log = read_log(tmp_path, text.getvalue())
    assert (log.each("item"), [letter["line"] for letter in log.letters]) == (items, [text.getvalue().count("\n")])


@pytest.mark.parametrize("time", ["2026-03-01 20:15:00.1234567", at(0), "01.03.2026"])
def test_a_file_with_no_header_is_refused_for_that(tmp_path, time):
    with pytest.raises(LongplayError, match="has no header: line 1"):
        read_log(tmp_path, f"{time}\tanna\tFilm\t20\n{time}\tben\tShow\t30\n")


@pytest.mark.parametrize(
    "cell", ["[\n1001,1002,1003,1004,1005\n]", "Played on\n2026-03-01, at home, loud, twice, nice"]
)
def test_a_quoted_cell_stays_whole_though_a_line_of_it_has_as_many_commas_as_a_row(tmp_path, cell):
    log = read_log(tmp_path, f'time,user,item,ms,note\n2026-03-01 10:00:00,u,i,40000,"{cell}"\n')
    assert (log.each("item"), log.played, log.letters) == (["i"], [40000], [])


def test_a_tsv_needs_no_time_in_its_rows_to_show_that_a_quote_is_a_letter(tmp_path):
    (tmp_path / "i.tsv").write_text('item\ttitle\tkind\na\t"Opening\tsong\nb\tB\tsong\nc\tCut 12"\tsong\nd\tD\tad')
    plays = "\n".join(["user,time,item,ms", *(f"u,{at(n)},{item},1" for n, item in enumerate("abcd"))])
    log = read_log(tmp_path, plays, PLAIN + f"items = '{tmp_path / 'i.tsv'}'\nfilter = \"kind = 'song'\"")
    assert log.each("item") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("rows", "warns"),
    [
        ('u,A,"Opening,0,5\nv,B,b,10,6\nw,C,Cut 12",20,7', True),
        ('u,"A, B","Opening,0,5\nw,C,Cut 12",20,7', True),
        ('u,"A, B","Two, short\nlines",0,5', False),
        ('"Two\nlines",A,a,0,5', False),
    ],
)
def test_a_cell_that_could_hold_rows_gets_a_warning_whatever_their_times(tmp_path, rows, warns):
    log = read_log(tmp_path, f"user,artist,item,time,ms\n{rows}", PLAIN + 'time_format = "%s"')
    assert ["line 2: a quoted cell goes on" in warning for warning in log.warnings] == [True] * warns
