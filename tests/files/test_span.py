"""Rows that lie far outside a log's span."""

import json

import pytest

from harness.events import DAY, at, impression
from tests.support.logs import read_log


def warnings(folder, times_ms):
    rows = [f"u,{n},{time_ms},1" for n, time_ms in enumerate(times_ms)]
    log = read_log(folder, "\n".join(["user,item,time,ms", *rows]))
    assert len(log.impressions) == len(rows)
    return log.warnings


@pytest.mark.parametrize("undated", [1, 10, 60])
def test_undated_rows_are_counted_however_many_they_are(tmp_path, undated):
    [warning] = warnings(tmp_path, [at(DAY * n) for n in range(20)] + list(range(undated)))
    assert "line 22 is dated 1970-01-01, far outside" in warning
    assert f"from 2026-03-01 to 2026-03-20. Rows that far out: {undated}." in warning


def test_they_are_found_beside_a_log_of_fifteen_years(tmp_path):
    [warning] = warnings(tmp_path, [0, *(at(-30 * DAY * n) for n in range(180))])
    assert "Rows that far out: 1." in warning


@pytest.mark.parametrize(
    "days", [[0], [0, 1, 2, 300], range(-3000, 0, 400), [*range(-2000, -1000, 10), *range(-500, 0, 10)]]
)
def test_a_pause_or_a_sparse_log_gets_no_warning(tmp_path, days):
    assert warnings(tmp_path, [at(DAY * day) for day in days]) == []


def test_events_get_the_warning_and_old_records_of_the_catalogue_do_not(tmp_path):
    events = [{"item": "a", "time": "2001-01-01T00:00:00Z", "features": {}}, impression(1, 0), impression(2, 9)]
    assert read_log(tmp_path, "\n".join(map(json.dumps, events)), "", "a.jsonl").warnings == []
    events.append(impression(3, -4000 * DAY))
    [warning] = read_log(tmp_path, "\n".join(map(json.dumps, events)), "", "a.jsonl").warnings
    assert "line 4 is dated 2015-03-19" in warning
