"""`longplay backtest` on JSON Lines, as a person runs it."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness.events import encoded, end, impression, offered, stream, write_log
from harness.running import json_lines, longplay

EVALUATED = {"propensity": 0.25, "candidates": offered("a", "b")}
EVENTS = [*stream("a", 0, 45, **EVALUATED), impression("b", 60, **EVALUATED)]


def test_the_table_shows_the_counts_and_each_policys_estimate(tmp_path):
    result = longplay("backtest", write_log(tmp_path / "a.jsonl", EVENTS))
    rows = [line.split() for line in result.stdout.splitlines()]
    assert (result.exit_code, rows[0][:4]) == (0, ["No", "estimate", "of", "stream_30s"])
    assert ["baseline", "0.5", "1", "2", "2", "2"] in rows
    assert (rows[-5][:2], rows[-4][:3]) == (["Impressions", "2"], ["Streams", "1", "45.0"])


def test_json_is_all_that_is_on_standard_output_and_a_bad_line_is_named(tmp_path):
    log = write_log(tmp_path / "a.jsonl", [*EVENTS, b"", impression("c", propensity=0)])
    result = longplay("backtest", log, "--json")
    assert json.loads(result.stdout)["dead_letters"] == 1
    assert result.stderr.startswith(f"{log}, line 5: propensity is 0. It must be above 0")


def test_several_files_in_any_order_and_as_windows_saves_them_are_one_log(tmp_path):
    (tmp_path / "ends.jsonl").write_bytes(b"\xef\xbb\xbf" + encoded(EVENTS[1]) + b"\r\n\r\n")
    (tmp_path / "shown.json").write_bytes(encoded(EVENTS[2]) + b"\r\n" + encoded(EVENTS[0]))
    parts = longplay("backtest", tmp_path / "ends.jsonl", tmp_path / "shown.json", "--json")
    assert parts.stdout == longplay("backtest", write_log(tmp_path / "a.jsonl", EVENTS), "--json").stdout != ""


def test_text_from_events_reaches_the_terminal_as_text(tmp_path):
    log = write_log(tmp_path / "a\x1b[2J.jsonl", [*EVENTS, impression("c", item="\x1b[2J[red]", **EVALUATED)])
    assert "\x1b" not in (output := longplay("backtest", log).output)
    assert "[red]" in output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no events"),
        (b"user,item\n1,2\n", "no usable impression"),
        (encoded(end("a", 0, 1)), "no usable impression"),
    ],
)
def test_a_log_of_which_nothing_is_usable_fails_and_says_why(tmp_path, content, words):
    (tmp_path / "a.txt").write_bytes(content)
    result = longplay("backtest", tmp_path / "a.txt", "--json")
    assert (result.exit_code, result.stdout, words in result.stderr) == (1, "", True)


def test_a_missing_log_is_wrong_use_and_a_log_is_never_overwritten(tmp_path):
    assert longplay("backtest", tmp_path / "none.jsonl").exit_code == 2
    result = longplay("backtest", write_log(tmp_path / "rewards.jsonl", EVENTS), "--out", tmp_path)
    assert (result.exit_code, json_lines(tmp_path / "rewards.jsonl")) == (1, EVENTS)


def test_neither_a_part_of_a_folder_nor_a_table_in_the_settings_is_overwritten(tmp_path):
    (folder := tmp_path / "log").mkdir()
    part = write_log(folder / "rewards.jsonl", EVENTS)
    result = longplay("backtest", folder, "--out", folder)
    assert (result.exit_code, json_lines(part)) == (1, EVENTS)

    plays = write_log(tmp_path / "rewards.jsonl", [{"of": 1, "ms": 5}])
    (tmp_path / "a.csv").write_text("id,item,time\n1,a,2026-03-01")
    settings = '[log]\nid = "id"\nplays = {file = "rewards.jsonl", impression = "of", ms_played = "ms"}'
    (tmp_path / "s.toml").write_text(settings)
    result = longplay("backtest", tmp_path / "a.csv", "--config", tmp_path / "s.toml", "--out", tmp_path)
    assert (result.exit_code, json_lines(plays)) == (1, [{"of": 1, "ms": 5}])
    assert "would be overwritten" in result.stderr


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    printed = subprocess.check_output([sys.executable, "-m", "longplay", "--version"], text=True)
    assert printed == f"longplay {project['version']}\n"


def test_help_loads_nothing_heavy():
    code = "import sys, longplay.cli.main; print(*{'numpy', 'numba', 'river', 'faust', 'polars'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_a_number_in_quotes_is_named_as_the_cause(tmp_path):
    log = write_log(tmp_path / "a.jsonl", [*EVENTS, impression("c", propensity="0.5")])
    assert 'propensity is "0.5". Write a number with no quotes.' in longplay("backtest", log).stderr


def table(folder, rows, log='user = "user"\nseconds_played = "played"'):
    (folder / "a.csv").write_text("\n".join(["user,item,time,played,n", *(f"{row},{n}" for n, row in enumerate(rows))]))
    (folder / "s.toml").write_text(f"rewards.long.kind = 'threshold'\npolicies.p.reward = 'long'\n[log]\n{log}")
    return folder / "a.csv", "--config", folder / "s.toml"


@pytest.mark.parametrize("command", ["backtest", "study"])
@pytest.mark.parametrize(("key", "factor"), [("ms_played", 1), ("seconds_played", 1000)])
def test_a_listening_time_in_the_wrong_unit_is_a_warning(tmp_path, command, key, factor):
    rows = [f"u,{n},2026-03-01,{(100 + 20 * n) * factor}" for n in range(40)]
    assert "Check the unit" in longplay(command, *table(tmp_path, rows, f'{key} = "played"')).stderr


def test_duplicates_that_differ_are_a_warning_whose_cure_works(tmp_path):
    rows = [f"u,a,2026-03-01,{played}" for played in (40, "40.0", 50, 0)]
    assert longplay("backtest", *table(tmp_path, rows[:2])).stderr == ""
    said = longplay("backtest", *table(tmp_path, rows)).stderr
    assert f"line 4 has the same user, item and time as {tmp_path / 'a.csv'}, line 2" in said
    assert "Rows merged in this way: 3. Their times are dates alone." in said
    cured = longplay("backtest", *table(tmp_path, rows, 'id = "n"\nseconds_played = "played"'), "--json")
    assert (cured.stderr, json.loads(cured.stdout)["impressions"]) == ("", 4)


def test_only_the_missing_listening_time_is_asked_for(tmp_path):
    said = longplay("backtest", *table(tmp_path, ["u,a,2026-03-01,1"], 'user = "user"')).stderr
    assert ("Set ms_played or seconds_played" in said, "Set item" in said) == (True, False)


def test_out_must_be_a_folder_and_the_report_is_pointed_to(tmp_path):
    log = write_log(tmp_path / "a.jsonl", EVENTS)
    for out in log, log / "below":
        assert f"{log} is a file, and --out needs a folder" in longplay("backtest", log, "--out", out).stderr
    assert str(tmp_path / "out/report.html") in longplay("backtest", log, "--out", tmp_path / "out").stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_the_output_is_utf_8_under_an_ascii_locale(tmp_path, flags):
    log = write_log(tmp_path / "log.jsonl", stream(1, 0, 45, policy="café"))
    variables = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    output = subprocess.check_output([sys.executable, "-m", "longplay", "backtest", log, *flags], env=variables)
    assert "café" in output.decode()


def test_a_grouping_that_was_never_fitted_and_a_signal_that_never_came_are_warnings(tmp_path):
    said = longplay("backtest", log := write_log(tmp_path / "a.jsonl", EVENTS)).stderr
    assert "Warning: The grouping taste was never fitted" in said
    (tmp_path / "s.toml").write_text("rewards.saved = {kind = 'signal', signal = 'sav'}\npolicies.p.reward = 'saved'")
    result = longplay("backtest", log, "--config", tmp_path / "s.toml")
    assert result.stderr == 'Warning: Nothing has earned saved. Check that the stream ends carry the signal "sav".\n'
    assert result.stdout.startswith("No policy leads on saved, which none of 2 impressions has earned.")
