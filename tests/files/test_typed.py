"""Parquet's types, and data frames."""

import io
import uuid
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import longplay
from harness.events import at
from harness.running import json_lines
from tests.support.logs import PLAIN, read_log

ID = uuid.UUID(int=2**127 + 5)
LISTED = PLAIN + 'candidates = "offered"'


def read(folder, settings=PLAIN, **columns):
    pq.write_table(pa.table({"user": ["u"], "item": ["a"], "time": [at(0)], "ms": [1]} | columns), data := io.BytesIO())
    return read_log(folder, data.getvalue(), settings, "log.parquet")


def test_a_time_in_a_zone_that_is_an_offset(tmp_path):
    time = datetime(2026, 3, 1, 5, 31, tzinfo=timezone(timedelta(hours=5, minutes=30)))
    assert read(tmp_path, time=pa.array([time], pa.timestamp("us", "+05:30"))).each("time") == [at(60)]


def test_a_decimal_id_has_no_fraction_and_a_decimal_in_a_list_is_a_number(tmp_path):
    offered = [[{"id": Decimal(7), "features": {"price": Decimal("1.50")}, "scores": {"old": Decimal("0.25")}}]]
    log = read(tmp_path, LISTED, item=pa.array([Decimal(7)], pa.decimal128(38, 9)), offered=offered)
    assert log.each("item") == ["7"]
    assert log.each("candidates") == [[{"id": 7, "features": {"price": 1.5}, "scores": {"old": 0.25}}]]


@pytest.mark.parametrize(
    ("kind", "id", "text"), [(pa.binary(), b"a", "a"), (pa.binary(16), ID.bytes, ID.hex), (pa.uuid(), ID.bytes, ID.hex)]
)
def test_binary_ids_are_the_same_in_a_list_as_alone(tmp_path, kind, id, text):
    ids = pa.array([id], kind)
    log = read(tmp_path, LISTED, item=ids, offered=pa.ListArray.from_arrays([0, 1], ids))
    assert (log.each("item"), log.each("candidates")) == ([text], [[text]])


def test_arrows_json_and_map_types(tmp_path):
    expected = [[{"id": "a", "features": {"n": 1}}]]
    as_json = pa.array(['[{"id": "a", "features": {"n": 1}}]'], pa.json_())
    kind = pa.list_(pa.struct({"id": pa.string(), "features": pa.map_(pa.string(), pa.int8())}))
    for offered in as_json, pa.array([[{"id": "a", "features": [("n", 1)]}]], kind):
        assert read(tmp_path, LISTED, offered=offered).each("candidates") == expected


CONFIG = {"log": {"user": "user", "seconds_played": "s", "context": ["age", "tags"], "lists": ["tags"]}}
ROWS = {
    "user": ["007", "7", "7"],
    "item": [1, 2, 1],
    "time": [datetime(2026, 3, 1, hour) for hour in (1, 2, 3)],
    "s": [timedelta(seconds=45), None, timedelta(seconds=1.5)],
    "age": [30.0, None, 41.0],
    "tags": [["a", "b"], None, ["c"]],
}
FRAMES = {
    "polars": lambda: pl.DataFrame(ROWS),
    "lazy": lambda: pl.LazyFrame(ROWS),
    "arrow": lambda: pa.table(ROWS),
    "pandas": lambda: pd.DataFrame(ROWS),
    "pandas, nullable": lambda: pd.DataFrame(ROWS).convert_dtypes().astype({"user": "category"}),
    "pandas, with an index": lambda: pd.DataFrame(ROWS).set_index("time").tz_localize("UTC").tz_convert("+05:30"),
    "pandas, mixed": lambda: pd.DataFrame(
        ROWS | {"user": ["007", 7, "7"], "tags": [np.array(["a", "b"]), np.nan, ["c"]]}
    ),
    "two frames": lambda: [pl.DataFrame(ROWS)[:1], pd.DataFrame(ROWS)[1:]],
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_gives_what_its_csv_gives(tmp_path, kind):
    rows = ["007,1,2026-03-01 01:00,45,30,a|b", "7,2,2026-03-01 02:00,,,", "7,1,2026-03-01 03:00,1.5,41,c"]
    (tmp_path / "log.csv").write_text("\n".join([",".join(ROWS), *rows]))
    summaries = [
        longplay.backtest(log, config=CONFIG, out=tmp_path / name)
        for name, log in {"file": tmp_path / "log.csv", "frame": FRAMES[kind]()}.items()
    ]
    assert (summaries[0]["streams"], summaries[0]) == (2, summaries[1])
    assert json_lines(tmp_path / "frame/rewards.jsonl") == json_lines(tmp_path / "file/rewards.jsonl")


def test_a_frames_faults_name_its_row_and_the_cure():
    with pytest.warns(UserWarning, match="the data frame, line 2: user is empty") as warned:
        longplay.backtest(pd.DataFrame(ROWS | {"user": ["a", None, "b"]}), config=CONFIG)
    assert warned[0].filename == __file__
    with pytest.raises(longplay.LongplayError, match="Give config="):
        longplay.backtest(pl.DataFrame(ROWS))
    for wrong in pl.Series([1]), pd.Series([1]), {"a": [1]}:
        with pytest.raises(longplay.LongplayError, match="takes one or more logs"):
            longplay.study(wrong)


@pytest.mark.slow
def test_a_study_of_a_frame_says_why_every_lift_is_0(tmp_path):
    n = np.arange(640)
    frame = pl.DataFrame({"user": n * 7 % 40, "item": n, "time": at(0) + 600_000 * n, "s": 100 + n * 37 % 200})
    found = longplay.study(frame, config={"log": {"user": "user", "seconds_played": "s"}}, out=tmp_path)
    assert (found["train_impressions"], found["test_impressions"], (tmp_path / "study.html").exists()) == (
        480,
        160,
        True,
    )
    assert "every test impression has the same stream_30s" in " ".join(found["notes"])
    assert "no model tells one of a user's items from another" in " ".join(found["notes"])
    assert all("cannot tell the rewards apart" in verdict["message"] for verdict in found["verdicts"].values())


def test_a_pandas_column_of_an_unusual_type_spoils_nothing():
    frame = pd.DataFrame({"user": "u", "item": ["a", "b"], "time": pd.to_datetime(["2026-03-01", "2026-03-02"])})
    frame = frame.assign(s=pd.to_timedelta([45, 5], "s").astype(object), bin=pd.cut([1, 2], 2))
    frame["month"], config = frame.time.dt.to_period("M"), {"log": {"user": "user", "seconds_played": "s"}}
    assert longplay.backtest(frame, config=config)["listen_s"]["mean"] == 25
