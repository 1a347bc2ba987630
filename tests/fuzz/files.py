"""Fuzz targets for log files. Each gives a result or a `LongplayError`."""

# ruff: noqa: SIM905

import csv
import gzip
import io
import json
import tempfile
import tomllib
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from harness.events import at
from harness.running import longplay
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.files import open_log
from longplay.library.backtesting import run_backtest
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import Form
from longplay.schemas.results import DeadLetter
from longplay.validation.events import Validator
from tests.fuzz.events import NOW_MS, WINDOW_MS, impression, page, stream_end, unseen, verdict
from tests.fuzz.values import NUMBERS, SHORT_TEXTS, TEXTS, TIMES, changed, encoded, mangled, mutated, odd, written

_VALIDATOR = Validator(WINDOW_MS)
_SPELLED = [
    *("NA", "-", "1,234", "1.234", "1.234,5", "1 234,5", "1,234.5", "007", "7.0", "30%", "inf", "nan", "+1", "1_0"),
    *("0:03:20", "3:20", "999999:59:59,9", "٣:٠٠:٠٠", "٣:00:00", "0:0٣:00", "46082.84", "20260301", "874724710"),
    *("01.03.2026 20:15", "3/13/2026 8:15 PM", "13/3/2026", "1/3/2026", "1 Mar 2026", "Sun, Mar 1, 2026 9:15 pm +19"),
    *("0001/01/01 0:00 +19:59", "31.12.9999 23:59:59,999999 -19", "٠١/٠٣/٢٠٢٦", "99/99/0000", "may may 2026"),
    *("a|b", "a, b", '["a", "b"]', '["a", 1, null, ["b"]]', "[", "['a']", '[{"id": "a"}]', '["\\ud800"]', "[1e999]"),
]
_FORMATS = ["%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y", "%Y%m%d%H%M"]
_DIRECTIVES = [
    *(f"%{letter}" for letter in "YymdHIMSpbBjzZsfDFTcxX+%QUuCGV"),
    "%.f",
    "%#z",
    "%:z",
    "%3f",
    "%",
    *"-/ :Té",
]
_COLUMNS = "id", "user", "item", "time", "ms", "p", "slot", "device", "age", "saved", "tags", "offered"
_OTHER_NAMES = {
    "time": ["ts", "started", "end_time"],
    "ms": ["ms_played", "minutes", "listened", "ended_at", 'play "time"'],
    "p": ["propensity", "stop_time"],
    "slot": ["position"],
    "offered": ["candidates"],
    "id": ["User ID", "ID"],
}
_SQL_VALUES = [
    *_COLUMNS,
    *_COLUMNS,
    *"0 1 -1 2.5 1e308 9223372036854775807 -9223372036854775808 99999999999999999999 NULL TRUE 'a' '' '%(' *".split(),
    *("'2026-03-01'", "DATE '2026-03-01'", "INTERVAL '1 day'", "[1, 2]", "x'00'", '"^.*$"', '"User"', "nothing", "a.b"),
]
_SQL_FORMS = [
    *(f"{{}} {sign} {{}}" for sign in "+ - * / % // = <> < >= || AND OR LIKE ~ -> & <=>".split()),
    *(f"CAST({{}} AS {kind})" for kind in "BIGINT TINYINT DOUBLE TEXT DATE TIME TIMESTAMP INTERVAL BOOLEAN".split()),
    *(f"CAST({{}} AS {kind})" for kind in "BYTEA DECIMAL(38,10) HUGEINT INT[]".split()),
    *(f"{name}({{}})" for name in "ABS LN EXP ROUND LOWER LENGTH SUM COUNT FIRST UNNEST ARRAY_AGG COLUMNS".split()),
    *(f"{name}({{}}, {{}})" for name in "COALESCE NULLIF POW ROUND LEFT STRFTIME STRPTIME STRING_TO_ARRAY".split()),
    *("({})", "-{}", "NOT {}", "{} IS NULL", "{} IN ({}, {})", "{} BETWEEN {} AND {}", "SUBSTR({}, {}, {})"),
    *("CASE WHEN {} THEN {} ELSE {} END", "EXTRACT(hour FROM {})", "{}[{}]", "{} AS x", "{}, {}", "{} -- {}"),
]


def _cell(draw):
    cell = draw.choice(draw.choice([_SPELLED, _SPELLED, NUMBERS, TIMES, TEXTS]))
    if draw.random() < 0.05:
        return written(draw, odd(draw)).decode(errors="replace")
    return mutated(draw, encoded(cell)).decode(errors="replace") if draw.random() < 0.2 else cell


def _rows(draw, oddness):
    form, rows = draw.choice([None, _FORMATS[0], draw.choice(_FORMATS)]), []
    for n in range(draw.choice([1, 2, 6, 12, 32])):
        time_ms = at(n * 70_000)
        time = datetime.fromtimestamp(time_ms / 1000, UTC).strftime(form) if form else time_ms
        offered = draw.choice([["a", "b"], [{"id": "a", "features": {"f": 1}, "scores": {"s": 1}}, {"id": "b"}]])
        cells = n, n % 3, "ab"[n % 2], time, n * 20_000, 0.5, 1, "phone", 30.5, n % 2, ["x", "y"], offered
        rows.append(dict(zip(_COLUMNS, cells, strict=True)))
    for _ in range(draw.choice(oddness)):
        column, cell = draw.choice([*_COLUMNS, "time", "ms"]), _cell(draw)
        for row in draw.choice([rows, [draw.choice(rows)], [draw.choice(rows)]]):
            row[column] = cell
    if draw.random() < 0.2:
        row, column = draw.choice(rows), draw.choice(["offered", "offered", "tags"])
        row[column] = changed(draw, [{"id": row["item"], "features": {"f": 1}, "scores": {"s": 1}}, "c"])
    return rows


def _csv(draw, rows):
    header = list(rows[0])
    if draw.random() < 0.1:
        header[draw.randrange(len(header))] = _cell(draw)
    writer = csv.writer(text := io.StringIO(), delimiter=draw.choice(",,;\t|"), lineterminator=draw.choice("\n\n\r"))
    writer.writerows([[_cell(draw)]] * (draw.random() < 0.1) + [header])
    for row in rows:
        writer.writerow(written(draw, c).decode(errors="replace") if type(c) is list else c for c in row.values())
    return text.getvalue().encode(errors="replace")


def _json(draw, values):
    return draw.choice([b"\n".join(values), b"\r\n".join(values) + b"\n", b"[" + b",\n".join(values) + b"]"])


def _table_settings(draw, folder):
    named = {"id": "id", "user": "user", "position": "slot", "propensity": "p", "context": ["device", "age", "tags"]}
    named |= {"signals": ["saved"], "lists": ["tags"], "candidates": draw.choice(["offered", "offered", "all"])}
    log = {key: value for key, value in named.items() if draw.random() < 0.7}
    log[draw.choice(["ms_played", "seconds_played"])] = "ms"
    time_format = draw.choice([draw.choice(_FORMATS), "%s", "".join(draw.choices(_DIRECTIVES, k=draw.randrange(5)))])
    rare = {"time_format": time_format, "decimal": draw.choice(".,"), "sample": 0.5, "categorical": [_cell(draw)]}
    rare |= {"candidates": 2, draw.choice(["item", "time", "user", "id"]): draw.choice([*_COLUMNS, _cell(draw)])}
    log |= {key: value for key, value in rare.items() if draw.random() < 0.1}
    if log.get("candidates") == 2:
        log.pop("propensity", None)
    if draw.random() < 0.2:
        side, rows = draw.choice(["users", "items", "plays"]), _rows(draw, [0, 1, 3])
        (path := folder / f"{side}.csv").write_bytes(_csv(draw, rows if side == "plays" else rows[:2]))
        match = draw.choice([{"impression": "id"}, {"user": "user", "item": "item", "time": "time"}])
        log[side] = {"file": str(path), "signals": ["saved"]} | match if side == "plays" else str(path)
    # A settings file is UTF-8, and so holds no half of a surrogate pair.
    return json.loads(json.dumps(log, ensure_ascii=False).encode(errors="replace"))


@contextmanager
def _saved(draw, name, data, damaged=0.25):
    data = mutated(draw, data) if draw.random() < damaged else data
    if draw.random() < 0.05:
        name, data = name + ".gz", gzip.compress(data, mtime=0)
        data = mutated(draw, data) if draw.random() < 0.5 else data
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / name).write_bytes(data)
        yield path


def _read(draw, path, log_settings):
    """Read and validate every record. Now and then, run the whole backtest too."""
    with suppress(LongplayError):
        plan = Plan(read_settings({"log": log_settings, "rewards": {"stream": {"kind": "threshold"}}}))
        with open_log([path], plan, NOW_MS) as log:
            for form, value in (record for batch in log.batches() for record in batch.records):
                if form is Form.DEAD_LETTER:
                    DeadLetter(**json.loads(value))
                elif value is not None:
                    verdict(_VALIDATOR.event, form, value, NOW_MS)
        if draw.random() < 0.1:
            run_backtest(plan, [path], None, str.encode)


def json_events(draw):
    values = [
        mangled(draw, draw.choice([impression, stream_end, page, unseen])(draw, n, n), lines=False) for n in range(8)
    ]
    with _saved(draw, draw.choice(["log.jsonl", "log"]), _json(draw, values)) as path:
        yield path.read_bytes()
        _read(draw, path, draw.choice([{}, {}, {"ms_played": "ms"}]))


def _csv_table(draw, rows):
    return _saved(draw, "log.csv", _csv(draw, rows))


def _json_table(draw, rows):
    values = [mangled(draw, row, lines=False) if draw.random() < 0.3 else written(draw, row, False) for row in rows]
    return _saved(draw, "log.json", _json(draw, values), 0.1)


def _tables(draw, make):
    with make(draw, _rows(draw, [0, 1, 1, 2, 4])) as path:
        settings = _table_settings(draw, path.parent)
        yield settings, path.read_bytes()
        _read(draw, path, settings)


def csv_tables(draw):
    """With numbers, times and lists in any spelling, and tables of users, items and plays."""
    return _tables(draw, _csv_table)


def json_tables(draw):
    return _tables(draw, _json_table)


def _expression(draw, depth):
    if not depth:
        return draw.choice(_SQL_VALUES)
    return draw.choice(_SQL_FORMS).format(*(_expression(draw, draw.randrange(depth)) for _ in range(3)))


def sql(draw):
    """`[log] filter` and `[log.columns]`."""
    expression = _expression(draw, draw.choice([0, 1, 1, 1, 2, 3]))
    if draw.random() < 0.15:
        expression = mutated(draw, expression.encode()).decode(errors="replace")
    name = draw.choice(["new", "new", "time", "ms", "item", "value", draw.choice(SHORT_TEXTS)])
    settings = draw.choice([{"filter": expression}, *[{"columns": {name: expression}, "context": [name]}] * 2])
    with _saved(draw, "log.csv", _csv(draw, _rows(draw, [0, 0, 1])), 0) as path:
        yield settings, path.read_bytes()
        _read(draw, path, settings | {"user": "user", "ms_played": "ms"})


def guesses(draw):
    """`longplay init`, and then the settings that it wrote."""
    names = {name: draw.choice([name, *_OTHER_NAMES.get(name, [])]) for name in _COLUMNS}
    rows = _rows(draw, [0, 1, 2, 4])
    for row in rows if (column := draw.choice([None, "ms", "p"])) else ():
        row[column] = draw.choice([row["time"], row["time"], "3:20"]) if len(rows) > 6 else "3:20"
    rows = [{names[name]: cell for name, cell in row.items()} for row in rows]
    with draw.choice([_csv_table, _json_table])(draw, rows) as path:
        yield path.read_bytes()
        config = path.parent / "longplay.toml"
        if longplay("init", path, "--config", config).exit_code == 0:
            _read(draw, path, tomllib.loads(config.read_text("utf-8")).get("log", {}))
