import json

import pytest

from harness.events import at, encoded, impression, write_log
from harness.running import longplay, plan_of
from longplay.files import open_log
from longplay.schemas.errors import LongplayError
from tests.support.logs import PLAIN, read_paths


def test_a_file_that_is_cut_short_while_it_is_read_is_an_error_and_no_filtered_events(tmp_path):
    path = write_log(tmp_path / "log.jsonl", [impression(n, n) for n in range(100)])
    with open_log([path], plan_of(""), at(1000)) as log:
        path.write_bytes(path.read_bytes()[:500])
        with pytest.raises(LongplayError, match=r"log\.jsonl was cut short"):
            log.read(0, 100)


@pytest.mark.parametrize("settings", ["", PLAIN], ids=["events", "table"])
@pytest.mark.parametrize(("count", "last_end"), [(2, b""), (2, b"\n"), (40_000, b"\r")])
def test_lines_that_end_in_carriage_returns_alone_get_an_error_whose_cure_works(tmp_path, settings, count, last_end):
    path = tmp_path / "log.jsonl"
    text = b"\r".join(encoded({"id": n, "time": at(n), "user": "u", "item": "a", "ms": 1}) for n in range(count))
    path.write_bytes(text + last_end)
    with pytest.raises(LongplayError, match=r"log\.jsonl ends its lines with a carriage return alone"):
        read_paths([path], settings)
    path.write_bytes(text.replace(b"\r", b"\n"))
    with open_log([path], plan_of(settings), at(count)) as log:
        assert len(log) == (2 * count if settings else count)


def test_a_line_that_is_nested_too_deep_for_python_is_one_dead_letter(tmp_path):
    deep = b'{"x":%b,"candidates":[]}' % (b"[" * 20_000 + b"]" * 20_000)
    shallower = b'{"x":%b,"candidates":[]}' % (b"[" * 1200 + b"]" * 1200)
    (tmp_path / "log.jsonl").write_bytes(b"\n".join([deep, shallower, encoded(impression(1))]))
    summary = json.loads(longplay("backtest", tmp_path / "log.jsonl", "--json").stdout)
    assert (summary["impressions"], summary["dead_letters_by_cause"]) == (1, {"too_large": 2})
