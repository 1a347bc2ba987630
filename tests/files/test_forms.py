"""One table in the forms that people have it. Each gives the clean file's events, or a message with the cause."""

import gzip
import io
import json
import random
from datetime import datetime, timedelta

import polars as pl
import pytest

from harness.events import at, encoded, end, impression, stream
from harness.running import longplay
from longplay.files import disk
from longplay.files.tables import table
from longplay.schemas.errors import LongplayError
from tests.support.logs import PLAIN, read_log, read_paths

SETTINGS = '[log]\nuser = "user_id"\nseconds_played = "s"\ncontext = ["age"]\n'
ROWS = [
    {"user_id": "007", "item": "é", "time": "2026-03-01 20:15:00", "s": 1234.5, "age": 30},
    {"user_id": "7", "item": "b", "time": "2026-03-13 08:05:00", "s": 12.25, "age": None},
]
CLEAN = "user_id,item,time,s,age\n007,é,2026-03-01 20:15:00,1234.5,30\n7,b,2026-03-13 08:05:00,12.25,\n"
GERMAN = "User ID;Item;Time;S;Age\r\n007;é;01.03.2026 20:15;1.234,50;30\r\n7;b;13.03.2026 08:05;12,25;\r\n"


def parquet(frame):
    frame.write_parquet(data := io.BytesIO())
    return data.getvalue()


def dated(first, second):
    return CLEAN.replace("2026-03-01 20:15:00", first).replace("2026-03-13 08:05:00", second)


TYPED = pl.DataFrame(ROWS).with_columns(
    time=pl.Series([datetime.fromisoformat(row["time"]) for row in ROWS]),
    s=pl.Series([timedelta(seconds=row["s"]) for row in ROWS]),
)
FORMS = {
    "german.csv": "\ufeff" + GERMAN,
    "french.csv": GERMAN.replace("1.234,50", "1\u202f234,5").replace(".03.", "/03/"),
    "american.csv": dated("3/1/2026 8:15 PM", "3/13/2026 8:05 AM").replace("1234.5", '"1,234.50"'),
    "months.csv": dated('"Mar 1, 2026 20:15"', "13-Mar-2026 08:05:00 UTC"),
    "slashes.csv": dated("2026/03/01 21:15:00 +0100", "2026/3/13 8:05"),
    "title.csv": "Plays, March 2026;;;;\r\nExported by: me\r\n;;;;\r\n" + GERMAN + ";;;;\r\n",
    "sep.csv": "sep=;\r\n" + GERMAN,
    "mac.csv": CLEAN.replace("\n", "\r"),
    "spaces.csv": CLEAN.replace(",", " , "),
    "decomposed.csv": CLEAN.replace("é", "e\u0301"),
    "clock.csv": CLEAN.replace("1234.5", "0:20:34.5").replace("12.25", "00:00:12.25"),
    "header twice.csv": CLEAN.replace("\n7,", "\n\ufeffuser_id,item,time,s,age\n7,"),
    "german.tsv": GERMAN.replace(";", "\t"),
    "ruled.csv": CLEAN.replace("age\n", "age\n---,---,,-,-\n"),
    "tabs.txt": CLEAN.replace(",", "\t"),
    "LOG.CSV.GZ": gzip.compress(CLEAN.encode()),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "nested.json": json.dumps([row | {"user": {"id": row["user_id"]}} for row in ROWS]).replace("user_id", "x"),
    "rows.jsonl": "\n".join(json.dumps({k: v for k, v in row.items() if v is not None}) for row in ROWS[::-1]),
    "typed.parquet": parquet(TYPED),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    log = read_log(tmp_path_factory.mktemp("clean"), CLEAN, SETTINGS)
    assert (log.each("user"), log.each("time")) == (["007", "7"], [at(72_900), at(12 * 86_400 + 29_100)])
    assert (log.played, log.each("context")) == ([1_234_500, 12_250], [{"age": 30}, {}])
    return log


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_files_events(tmp_path, clean, name):
    settings = SETTINGS.replace("user_id", "user.id") if name == "nested.json" else SETTINGS
    assert read_log(tmp_path, FORMS[name], settings, name) == clean


def test_a_parquet_folder_is_one_table_with_the_columns_of_its_folders_names(tmp_path, clean):
    TYPED.write_parquet(tmp_path / "plays", partition_by="user_id")
    for part in (tmp_path / "plays").rglob("*.parquet"):
        part.write_bytes(parquet(pl.read_parquet(part.read_bytes()).drop("user_id")))
    (tmp_path / "plays/_SUCCESS").touch()
    assert read_paths([tmp_path / "plays"], SETTINGS) == clean


def test_dates_with_dots_in_a_feature_are_categories(tmp_path):
    log = read_log(tmp_path, f"user,item,time,ms,born\nu,a,{at(0)},1,15.01.1990", PLAIN + 'context = ["born"]')
    assert log.each("context") == [{"born": "15.01.1990"}]


REFUSED = {
    "dates.csv": (dated("01/03/2026 20:15", "02/03/2026 08:05"), r'line 2: time is "01/03/2026 20:15".*%d/%m/%Y %H:%M'),
    "thousands.csv": (GERMAN.replace("1.234,50", "1.234").replace("12,25", "12"), 'line 2: s is "1.234".*decimal'),
    "serial.csv": (dated("46082.84", "46094.34"), "a spreadsheet's day numbers"),
    "minutes.csv": (dated("202603012015", "202603130805"), 'line 2: .*202603012015.*"%Y%m%d%H%M"'),
    "packed.csv": (dated("20260301201500", "20260313080500"), 'line 2: .*"%Y%m%d%H%M%S"'),
    "1997.csv": (dated("1046454590", "874724710"), 'line 3: time holds seconds, such as 874724710.*"%s"'),
    "percent.csv": (CLEAN.replace(",30", ",30%"), 'line 2: age is "30%"'),
    "utf16.csv": (CLEAN.encode("utf-16"), "Save it as CSV in UTF-8"),
    "sheet.xlsx": (b"PK", "Save its sheet as CSV"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-12], "cannot be unpacked"),
    "cut.json": (json.dumps(ROWS, indent=2)[:-30], r"line 1\d: this is not a valid JSON array"),
    "wrapped.json": (json.dumps({"plays": ROWS}, indent=2), 'inside "plays"'),
    "cut.parquet": (parquet(TYPED)[:-9], "cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_for_sure_is_refused_with_the_cause(tmp_path, name):
    with pytest.raises(LongplayError, match=REFUSED[name][1]):
        read_log(tmp_path, REFUSED[name][0], SETTINGS, name)


def test_the_setting_that_a_refusal_names_settles_it(tmp_path):
    log = read_log(tmp_path, REFUSED["dates.csv"][0], SETTINGS + 'time_format = "%d/%m/%Y %H:%M"')
    assert log.each("time") == [at(72_900), at(86_400 + 29_100)]
    log = read_log(tmp_path, REFUSED["minutes.csv"][0], SETTINGS + 'time_format = "%Y%m%d%H%M"')
    assert log.each("time") == [at(72_900), at(12 * 86_400 + 29_100)]
    log = read_log(tmp_path, REFUSED["1997.csv"][0], SETTINGS + 'time_format = "%s"')
    assert log.each("time") == [874_724_710_000, 1_046_454_590_000]
    for mark, played_ms in (",", 1_234_000), (".", 1234):
        assert read_log(tmp_path, REFUSED["thousands.csv"][0], SETTINGS + f'decimal = "{mark}"').played[0] == played_ms


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.csv", f'Title\n\nuser,item,time,ms\nu,"two\nlines",{at(0)},1\n\nu,a,{at(1)},-1', 7),
        ("a.csv", f"user,item,time,ms\nu,a,{at(0)},1\n1.23457E+15,a,{at(1)},1", 3),
        ("a.json", json.dumps([{"user": 1, "item": 1, "time": at(0), "ms": ms} for ms in (1, -1)], indent=1), 8),
        ("a.parquet", parquet(pl.DataFrame({"user": 1, "item": 1, "time": at(0), "ms": [1, -1]})), 2),
    ],
    ids=["csv", "rounded id", "json", "parquet"],
)
def test_a_bad_row_has_the_line_that_an_editor_shows(tmp_path, name, content, line):
    log = read_log(tmp_path, content, name=name)
    assert (len(log.impressions), [letter["line"] for letter in log.letters]) == (1, [line])


def test_a_table_with_no_usable_row_fails_with_the_first_rows_faults(tmp_path):
    (tmp_path / "a.csv").write_text(f"user,item,time,ms\nu,a,{at(0) // 1000},1")
    (tmp_path / "s.toml").write_text(PLAIN)
    result = longplay("backtest", tmp_path / "a.csv", "--config", tmp_path / "s.toml")
    assert (result.exit_code, "line 2: time is 1772323200. That looks like seconds" in result.stderr) == (1, True)


def test_events_may_be_gzipped_or_in_an_array(tmp_path):
    events = [*stream(1, 0, 45), *stream(2, 1, 5)]
    lines = b"\n".join(map(encoded, events))
    for name, content in ("a.jsonl", lines), ("a.jsonl.gz", gzip.compress(lines)), ("a.json", json.dumps(events)):
        log = read_log(tmp_path, content, "", name)
        assert (log.impressions, log.ends) == (events[::2], events[1::2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.parquet"])
def test_a_log_that_is_sorted_on_disk_in_many_parts_gives_the_same(tmp_path, monkeypatch, name):
    draw = random.Random(0).randrange
    rows = [{"user": draw(5), "item": draw(3), "time": at(draw(60)), "ms": draw(1, 9999)} for _ in range(700)]
    frame = pl.DataFrame(rows)
    content = {"a.csv": frame.write_csv(), "a.json": json.dumps(rows), "a.parquet": parquet(frame)}[name]
    whole = read_log(tmp_path, content, name=name)
    longest = {(row["time"], row["user"], row["item"]): row for row in sorted(rows, key=lambda row: row["ms"])}
    assert whole.each("time") == sorted(row["time"] for row in rows)
    assert sorted(whole.played) == sorted(row["ms"] for row in longest.values())
    monkeypatch.setattr(disk, "RUN_ROWS", 50), monkeypatch.setattr(table, "CHUNK_ROWS", 37)
    assert read_log(tmp_path, content, name=name) == whole


def test_events_are_sorted_and_told_apart_whatever_the_order_of_their_fields(tmp_path):
    candidate_set = {"candidates": [{"id": "a", "features": {"time": 1, "ms_played": 2}}]}
    shown = [
        candidate_set | impression(1, 1),
        {"id": 2, "context": {"item": "x", "time": at(9), "candidates": 3}} | impression(2, 2) | candidate_set,
        impression(3, 3, user='"candidates"') | candidate_set | {"ms_played": 5},
        {"time": at(4)} | candidate_set | impression(4, 4),
    ]
    ended = {"time": at(5)} | candidate_set | end(4, 5, 30)
    log = read_log(tmp_path, b"\n".join(map(encoded, [ended, *shown[::-1]])), "", "a.jsonl")
    assert (log.impressions, log.ends) == (shown, [ended])


def test_the_name_of_a_zone_is_never_taken_for_utc(tmp_path):
    content = dated("Mar 01 20:15 UTC 2026", "Mar 13 08:05 EST 2026")
    with pytest.raises(LongplayError, match="write UTC in place of %Z"):
        read_log(tmp_path, content, SETTINGS + 'time_format = "%b %d %H:%M %Z %Y"')
    log = read_log(tmp_path, content, SETTINGS + 'time_format = "%b %d %H:%M UTC %Y"')
    assert (log.each("time"), [letter["line"] for letter in log.letters]) == ([at(72_900)], [3])


def test_a_cell_may_be_as_long_as_an_event(tmp_path, clean):
    header, first, second = CLEAN.splitlines()
    assert read_log(tmp_path, f"{header},lyrics\n{first},{'la' * 250_000}\n{second},", SETTINGS) == clean


@pytest.mark.parametrize("name", ["b.csv.zst", "b.csv.1", "b.csv.2.gz", "b.csv.2026-03-01", "b.csv-20260301"])
def test_a_folder_loses_no_packed_or_rotated_part_in_silence(tmp_path, clean, name):
    for each in "a.csv", "README.txt", "a.csv.md5", "export.zip":
        (tmp_path / each).write_text(CLEAN)
    assert read_paths([tmp_path], SETTINGS) == clean
    (tmp_path / name).touch()
    with pytest.raises(LongplayError, match=f"{name} .*(Unpack|Rename) it"):
        read_paths([tmp_path], SETTINGS)


def test_a_folder_loses_no_linked_folder_in_silence(tmp_path):
    for name in "log", "march":
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.csv").write_text(CLEAN)
    (tmp_path / "log/march").symlink_to(tmp_path / "march")
    with pytest.raises(LongplayError, match="march is a link to a folder"):
        read_paths([tmp_path / "log"], SETTINGS)


@pytest.mark.parametrize("third", [1, at(0)])
def test_one_small_time_does_not_make_seconds_count_from_the_logs_start(tmp_path, third):
    log = read_log(tmp_path, f"user,item,time,ms\nu,a,1772400000,1\nu,b,1,1\nu,c,{third},1\n")
    assert (log.each("item"), ["seconds" in letter["message"] for letter in log.letters]) == (["b", "c"], [True])


NOTES = {
    "LICENSE": "Copyright 2026, Some One\nYou may copy this, and change it.\n",
    "notice": "The data, such as it is, comes as it is.\nUse it; cite it.\nNo warranty, of any kind.\nThank you.\n",
    "exported_at": "2026-03-14 10:00:00,123\n",
    "SHA256SUMS": "ab12  a.csv\ncd34  b.csv\n",
    "README": "# Plays\n\n| file | rows |\n|---|---|\n| 000000_0 | 2 |\n",
    "done": "",
}


@pytest.mark.parametrize("form", ["title.csv", "spaces.csv", "tabs.txt", "rows.jsonl", "typed.parquet"])
def test_a_folder_is_its_logs_even_with_no_suffix_and_not_its_notes(tmp_path, clean, form):
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "000000_0").write_bytes(FORMS[form].encode() if isinstance(FORMS[form], str) else FORMS[form])
    assert read_paths([tmp_path], SETTINGS) == clean


@pytest.mark.parametrize(
    ("content", "words"), [(CLEAN.partition("\n")[2].encode(), "has no header"), (CLEAN.encode("utf-16"), "not UTF-8")]
)
def test_a_part_with_no_suffix_that_cannot_be_read_is_not_taken_for_a_note(tmp_path, content, words):
    (tmp_path / "a.csv").write_text(CLEAN)
    (tmp_path / "part-1").write_bytes(content)
    with pytest.raises(LongplayError, match=words):
        read_paths([tmp_path], SETTINGS)


@pytest.mark.parametrize(
    "rows", ["5,17,3\n5,220,-1", "u1\ti20\t4\nu2\ti3\t5", "ann,song,0.5\nbo,tune,12.25", "1 2 3\n4 5 6"]
)
def test_a_file_with_no_header_is_told_so_though_it_has_no_times(tmp_path, rows):
    with pytest.raises(LongplayError, match="has no header"):
        read_log(tmp_path, rows)
