"""Tables as logs. Each must give what the same impressions give as events."""

import csv
import io
import json
from datetime import UTC, datetime

import polars as pl
import pytest

from harness.events import at, end, impression
from harness.running import longplay, plan_of, run, run_files
from longplay.schemas.errors import LongplayError
from tests.support.logs import PLAIN, read_log

HEADER = "id,user,item,time,ms,p,device,age,saved"
ROWS = [
    f"1,007,a,{at(0)},45000,0.5,phone,30,1",
    f'2,7,b,{at(60)},0,0.25,"tv, large",,0',
    f"3,7,a,{at(120)},,0.5,phone,41.5,",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
SETTINGS = """
[log]
id = "id"
user = "user"
ms_played = "ms"
propensity = "p"
context = ["device", "age"]
signals = ["saved"]
candidates = "all"
"""


def read(folder, content, settings=SETTINGS, name="log.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return run_files([folder / name], plan_of(settings))


@pytest.fixture(scope="module")
def as_events():
    both = {"candidates": [{"id": "a"}, {"id": "b"}]}
    return run(
        [
            impression(1, 0, user="007", propensity=0.5, context={"device": "phone", "age": 30}, **both),
            end(1, 0, 45, signals={"saved": 1}),
            impression(2, 60, user=7, item="b", propensity=0.25, context={"device": "tv, large"}, **both),
            impression(3, 120, user=7, propensity=0.5, context={"device": "phone", "age": 41.5}, **both),
        ]
    )


def rewritten(**dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(csv.reader(CLEAN.splitlines()))
    return text.getvalue()


SAVED_AS = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,,,,\n\n"),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "header in capitals, with spaces": CLEAN.replace(HEADER, HEADER.upper().replace(",", " , ")),
    "empty columns at the end": CLEAN.replace("\n", ",,\n"),
    "rows in another order": "\n".join([HEADER, *ROWS[::-1]]),
    "dates": CLEAN.replace(str(at(0)), "2026-03-01").replace(str(at(60)), "2026-03-01 00:01:00"),
    "zones": CLEAN.replace(str(at(0)), "2026-03-01T01:00:00+01:00").replace(str(at(60)), "2026-03-01T00:01Z"),
    "words for nothing": CLEAN.replace(",,0.5", ",NA,0.5").replace('",,', '",null,'),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_csv_gives_what_its_events_give(tmp_path, as_events, form):
    assert read(tmp_path, SAVED_AS[form]) == as_events


def test_tsv_and_parquet_give_the_same(tmp_path, as_events):
    assert read(tmp_path, rewritten(delimiter="\t"), name="log.tsv") == as_events
    frame = pl.read_csv(CLEAN.encode(), schema_overrides={"user": pl.String})
    times = [datetime.fromtimestamp(time / 1000, UTC) for time in frame["time"]]
    for table in frame, frame.with_columns(time=pl.Series(times), saved=pl.col("saved") > 0):
        table.write_parquet(data := io.BytesIO())
        assert read(tmp_path, data.getvalue(), name="log.parquet") == as_events


@pytest.mark.parametrize(
    ("row", "field"),
    [
        (f"4,u,a,{at(9)},-1,0.5,,,", "ms_played"),
        (f"4,u,a,{at(9)},3:20,0.5,,,", "ms_played"),
        (f"4,u,a,{at(9)},٣:00:00,0.5,,,", "ms_played"),
        (f"4,u,a,{at(9)},1,0,,,", "propensity"),
        (f"4,,a,{at(9)},1,0.5,,,", "user"),
        (f"4,u,a,{at(9) // 1000},1,0.5,,,", "time"),
        ("4,u,a,2099-01-01,1,0.5,,,", "time"),
        (f"4,u,a,{at(9)},1,0.5,,,yes please", "signals"),
        (f"4,u,a,{at(9)},1,0.5,tv, large,30,1", None),
    ],
)
def test_a_bad_row_is_a_dead_letter_with_its_line(tmp_path, as_events, row, field):
    result = read(tmp_path, "\n".join([HEADER, ROWS[0], "", row, *ROWS[1:]]))
    [letter] = result.values("dead_letters")
    assert (letter["file"], letter["line"], letter["field"]) == (str(tmp_path / "log.csv"), 4, field)
    assert (result.records["rewards"], result.models) == (as_events.records["rewards"], as_events.models)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("device", "devise"), 'no column "device". Did you mean "devise"'),
        (CLEAN.replace("saved", "ms"), '2 columns named "ms"'),
        (CLEAN.replace("phone", "téléphone").encode("latin-1"), "Save it as CSV in UTF-8"),
        (CLEAN.replace('large"', "large"), "line 3"),
        (CLEAN.replace("41.5", '"41,5"'), 'line 4: age is "41,5"'),
        ("", "is empty"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_cause(tmp_path, content, words):
    with pytest.raises(LongplayError, match=words):
        read(tmp_path, content)


def test_with_no_id_column_the_longest_of_equal_rows_counts_and_up_to_the_window(tmp_path):
    rows = [f"u,a,{at(0)},20", f"u,a,{at(0)},10", f"u,a,{at(0)},30", f"u,b,{at(0)},9999", f"u:a,b,{at(0)},1"]
    result = read(
        tmp_path,
        "\n".join(["user,item,time,s", *rows]),
        'join.window = "1h"\n[log]\nuser = "user"\nseconds_played = "s"',
    )
    assert (sorted(result.listen_s.values()), result.summary["duplicates"]) == ([1, 30, 3600], 2)


def test_feature_tables_are_joined_and_unmapped_columns_of_the_log_are_ignored(tmp_path):
    (tmp_path / "users.csv").write_text("user,age\nu,30\n")
    (tmp_path / "items.csv").write_text('item,tags,label,length\na,"x, y",12,200\nb,,13,\n')
    settings = f"""[log]
    id = "id"
    user = "user"
    ms_played = "ms"
    users = "{tmp_path / "users.csv"}"
    items = "{tmp_path / "items.csv"}"
    lists = ["tags"]
    categorical = ["lab*"]
    """
    result = read(tmp_path, f"id,user,item,time,ms,length\n1,u,a,{at(0)},40000,999\n2,v,b,{at(1)},0,999", settings)
    first = [{"id": "a", "features": {"tags": ["x", "y"], "label": "12", "length": 200}}]
    second = impression(2, 1, user="v", item="b", candidates=[{"id": "b", "features": {"label": "13"}}])
    inline = run([impression(1, context={"user.age": 30}, candidates=first), end(1, 0, 40), second])
    assert (result.summary["looked_up"], inline.summary["looked_up"]) == (2, 0), "only the table has a catalogue"
    result.summary["looked_up"] = 0
    for each in result.records, inline.records:  # a summary's key is a hash of its text
        each["monitor"] = [value.replace(b'"looked_up":2', b'"looked_up":0') for _, value in each["monitor"]]
    assert result == inline


def with_candidates(folder, *cells):
    rows = [["u", "a", at(n), 1000, cell] for n, cell in enumerate(cells)]
    csv.writer(text := io.StringIO()).writerows([["user", "item", "time", "ms", "offered"], *rows])
    return read_log(folder, text.getvalue(), PLAIN + 'candidates = "offered"')


def test_a_candidate_in_a_cell_may_hold_an_integer_of_over_64_bits(tmp_path):
    offered = [{"id": "a", "features": {"n": 10**25}}, {"id": -(10**25)}]
    assert with_candidates(tmp_path, json.dumps(offered)).each("candidates") == [offered]


@pytest.mark.parametrize(
    "value", [r'"\ud800"', "-" + "9" * 4300, "[" * 900 + "]" * 900], ids=["half a pair", "digits", "nesting"]
)
def test_a_list_in_a_cell_that_cannot_be_stored_costs_its_row_alone(tmp_path, value):
    found = with_candidates(tmp_path, f'[{{"id": "a", "extra": {value}}}]', '["a", "b"]')
    assert ([letter["line"] for letter in found.letters], found.each("time")) == ([2], [at(1)])

    in_features = tmp_path / "features.csv"
    rows = [["u", "a", at(0), 0, f'[{{"id": "a", "features": {{"x": [{value}, {{}}]}}}}]'], ["u", "a", at(1), 1, "a"]]
    with in_features.open("w") as file:
        csv.writer(file).writerows([["user", "item", "time", "ms", "offered"], *rows])
    (tmp_path / "settings.toml").write_text(PLAIN + 'candidates = "offered"')
    result = longplay("backtest", in_features, "--config", tmp_path / "settings.toml", "--json")
    assert [json.loads(result.stdout)[name] for name in ("dead_letters", "impressions")] == [1, 1]


@pytest.mark.parametrize("name", ["", r"\u0000position"])
def test_a_derived_column_cannot_take_a_name_that_the_reader_needs(tmp_path, name):
    with pytest.raises(LongplayError, match=r"\[log.columns\] has a column named"):
        read(tmp_path, CLEAN, PLAIN + f'context = ["{name}"]\ncolumns."{name}" = "1"')


def test_a_column_of_a_file_cannot_take_a_name_that_the_reader_needs(tmp_path):
    (tmp_path / "users.csv").write_text("user,\0place\n7,here\n")
    with pytest.raises(LongplayError, match=r"users\.csv has a column named"):
        read(tmp_path, CLEAN, PLAIN + f'users = "{tmp_path / "users.csv"}"')
