"""Times and lists in `[log] filter` and `[log.columns]`."""

import io
import json
from datetime import datetime

import polars as pl
import pytest

from harness.events import at
from longplay.schemas.errors import SettingsError
from tests.support.logs import PLAIN, read_log

# In UTC these are 22:30 on 7 March, and 03:30 and 15:30 on 8 March. New York's clocks go forward between the last two.
TIMES = {
    "offsets": ["2026-03-07T17:30:00-05:00", "2026-03-08T12:30:00+09:00", "2026-03-08T15:30:00Z"],
    "no zone": ["2026-03-07 22:30:00", "2026-03-08 03:30:00", "2026-03-08 15:30:00"],
}


def dated(cells):
    rows = [f"u,{item},{cell},1,{at(0) // 1000}" for item, cell in zip("abc", cells, strict=True)]
    return "\n".join(["user,item,time,ms,epoch_s", *rows])


def filtered(folder, content, sql, name="log.csv", more=""):
    return "".join(read_log(folder, content, f"{PLAIN}{more}filter = {json.dumps(sql)}", name).each("item"))


@pytest.mark.parametrize("form", TIMES)
@pytest.mark.parametrize(
    ("sql", "items"),
    [
        ("time >= '2026-03-07T23:00:00-05:00'", "c"),
        ("time < '2026-03-08 08:00+09'", "a"),
        ("time = '2026-03-08T09:00:00+0530'", "b"),
        ("time IN ('2026-03-08T04:30:00+01:00', '2026-03-08T15:30:00Z')", "bc"),
        ("time BETWEEN '2026-03-07T18:00-05:00' AND '2026-03-07T23:00-05:00'", "b"),
        ("time > TIMESTAMP '2026-03-07 23:00:00-05:00'", "c"),
        ("time > TIMESTAMPTZ '2026-03-07 23:00:00-05:00'", "c"),
        ("time > CAST('2026-03-07 23:00:00-05:00' AS TIMESTAMP)", "c"),
        ("time > TIMESTAMP '2026-03-07 23:00:00'", "bc"),
        ("time > TIMESTAMP '2026-03-07 23:00:00' AT TIME ZONE 'America/New_York'", "c"),
        ("time AT TIME ZONE 'America/New_York' < '2026-03-08'", "ab"),
        ("CAST(time at time zone 'Asia/Tokyo' AS DATE) = '2026-03-08'", "ab"),
        ("EXTRACT(hour FROM time AT TIME ZONE 'UTC') = 3", "b"),
        ("EXTRACT(hour FROM time AT TIME ZONE 'UTC' AT TIME ZONE 'Asia/Tokyo') = 12", "b"),
        ("EXTRACT(hour FROM TO_TIMESTAMP(epoch_s) AT TIME ZONE 'Asia/Tokyo') = 9", "abc"),
        ("item <> 'at time zone ''x'''", "abc"),
    ],
)
def test_a_time_means_the_instant_that_it_names(tmp_path, form, sql, items):
    assert filtered(tmp_path, dated(TIMES[form]), sql) == items


@pytest.mark.parametrize("form", TIMES)
def test_the_local_hour_follows_daylight_saving(tmp_path, form):
    settings = """context = ["hour"]\ncolumns.hour = "EXTRACT(hour FROM time AT TIME ZONE 'America/New_York')" """
    assert read_log(tmp_path, dated(TIMES[form]), PLAIN + settings).each("context") == [
        {"hour": hour} for hour in (17, 22, 11)
    ]


def test_the_time_may_be_derived_from_local_times_that_have_no_zone(tmp_path):
    settings = """time = "start"
    columns.ended = "time AT TIME ZONE 'Asia/Tokyo'"
    columns.start = "CAST(ended AS BIGINT) - ms"
    """
    log = read_log(tmp_path, dated(TIMES["no zone"]), PLAIN + settings)
    assert log.each("time") == [
        1000 * datetime.fromisoformat(f"{cell}+09:00").timestamp() - 1 for cell in TIMES["no zone"]
    ]


def test_text_that_looks_like_a_time_stays_as_it_is(tmp_path):
    content = dated(TIMES["offsets"]).replace("u,a", "2026-03-01T10:00+02:00,a")
    assert filtered(tmp_path, content, "user = '2026-03-01T10:00+02:00'") == "a"


@pytest.mark.parametrize("sql", ["time AT TIME ZONE 'Asia/Tokio' > '2026-03-08'", "time > '2026-03-08 10:00 EST'"])
def test_an_unknown_zone_is_refused(tmp_path, sql):
    with pytest.raises(SettingsError, match="which fails"):
        filtered(tmp_path, dated(TIMES["offsets"]), sql)


ROWS = [
    {"item": "a", "n": 7, "ids": [7, 12], "tags": ["x, y", 'say "z"'], "cards": [{"id": 1}]},
    {"item": "b", "n": 1, "ids": [None, 5, 6], "tags": ["jazz"], "cards": []},
    {"item": "c", "n": 7, "ids": [], "tags": [], "cards": None},
    {"item": "d", "n": 7, "ids": None, "tags": None, "cards": [{"id": 1}, {"id": 2}]},
]
ROWS = [row | {"user": "u", "time": at(n), "ms": 1} for n, row in enumerate(ROWS)]


def in_form(name):
    if name == "log.jsonl":
        return "\n".join(map(json.dumps, ROWS))
    if name == "log.csv":
        cells = [
            {key: json.dumps(each) if isinstance(each, list) else each for key, each in row.items()} for row in ROWS
        ]
        return pl.DataFrame(cells).write_csv()
    pl.DataFrame(ROWS).write_parquet(data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
@pytest.mark.parametrize(
    ("sql", "items"),
    [
        ("ids[2] > 9", "a"),
        ("ids[1] IS NULL", "bcd"),
        ("ARRAY_LENGTH(ids) = 0", "c"),
        ("ids IS NULL", "d"),
        ("n = ANY(ids)", "a"),
        ("ARRAY_CONTAINS(tags, 'jazz')", "b"),
        ("tags[1] = 'x, y' AND tags[2] = 'say \"z\"'", "a"),
        ("ARRAY_LENGTH(cards) > 1", "d"),
        ("tags LIKE '%az%'", "b"),
        ("tags <> '[]'", "ab"),
    ],
)
def test_a_list_is_a_list_and_its_text_where_text_is_needed(tmp_path, name, sql, items):
    assert filtered(tmp_path, in_form(name), sql, name) == items


def test_a_column_that_is_named_in_lists_is_one_and_codes_in_it_stay_text(tmp_path):
    content = f"user,item,time,ms,tags\nu,a,{at(0)},1,007|8\nu,b,{at(1)},1,7\nu,c,{at(2)},1,NA"
    assert filtered(tmp_path, content, "tags[1] = '007'", more='lists = ["tags"]\n') == "a"


def test_a_list_of_the_items_is_one_too(tmp_path):
    (tmp_path / "items.csv").write_text("item,moods\na,\"['calm', 'dark']\"\nb,['fast']")
    more = f"items = '{tmp_path / 'items.csv'}'\n"
    assert filtered(tmp_path, in_form("log.csv"), "'dark' = ANY(item.moods)", more=more) == "a"


def test_a_member_of_a_list_may_be_the_item(tmp_path):
    settings = PLAIN + 'candidates = "ids"\nfilter = "item IS NOT NULL"\ncolumns.item = "ids[2]"'
    log = read_log(tmp_path, in_form("log.parquet"), settings, "log.parquet")
    assert (log.each("item"), log.each("candidates")) == (["12", "5"], [[7, 12], ["5", "6"]])


def test_a_list_makes_no_more_rows_and_its_letters_are_not_counted_in_silence(tmp_path):
    with pytest.raises(SettingsError, match="cells of one row"):
        filtered(tmp_path, in_form("log.csv"), "UNNEST(ids) > 1")
    [warning] = read_log(tmp_path, in_form("log.csv"), PLAIN + 'filter = "LENGTH(ids) > 2"').warnings
    assert 'ARRAY_LENGTH("ids")' in warning
