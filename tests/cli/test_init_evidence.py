"""`longplay init` weighs every column, by its name and by its cells. All exports here are made up."""

import json
import os
import random
import subprocess
import sys
import tomllib

import pytest

from harness.events import at
from harness.running import json_lines, longplay

HEARD = [200, 4, 180, 0, 12, 60, 75, 31, 150, 9]


def write(path, seed=None, **columns):
    """A column is a function of the row's number. The order of the columns is drawn."""
    names = list(columns) if seed is None else random.Random(seed).sample(list(columns), len(columns))
    rows = [[str(columns[name](n)) for name in names] for n in range(len(HEARD))]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(",".join, [names, *rows])), encoding="utf-8")
    return path


def guessed(folder, *logs):
    result = longplay("init", *logs, "--config", folder / "s.toml", "--json", "--force")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def rewards(folder, *logs):
    assert longplay("backtest", *logs, "--config", folder / "s.toml", "--out", folder / "out").exit_code == 0
    return json_lines(folder / "out/rewards.jsonl")


def heard(n):
    return HEARD[n]


BASE = {"user_id": lambda n: f"u{n % 3}", "track_id": lambda n: f"t{n % 4}", "started_at": lambda n: at(600 * n)}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "rival",
    [
        {"seconds_since_last_play": lambda n: 7000 + 999 * n},
        {"playback_speed": lambda n: 1 + n % 2 / 2},
        {"playhead_seconds": lambda n: 20 + HEARD[n], "stream_bitrate": lambda n: 320},
        {"paused_play_secs": lambda n: n},
        {"stream_length_seconds": lambda n: 200 + 10 * (n % 4)},
        {"watch_seconds": lambda n: 30},
        {"view_seconds": lambda n: 5000 + 100 * n, "ended_at": lambda n: at(600 * n + 240)},
    ],
    ids=lambda rival: next(iter(rival)),
)
def test_the_listening_time_wins_wherever_its_rivals_stand(tmp_path, seed, rival):
    found = guessed(tmp_path, write(tmp_path / "log.csv", seed, **BASE, **rival, listened_seconds=heard))
    assert (found["log"]["seconds_played"], found["checks"]) == ("listened_seconds", [])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"watch_seconds": lambda n: 3 * n}, "it could also be watch_seconds"),
        ({"visitor_id": lambda n: n % 2}, "it could also be visitor_id"),
        ({"video_id": lambda n: n % 5}, "it could also be video_id"),
        ({"shown_at": lambda n: at(600 * n - 100)}, "it could also be shown_at"),
        ({"track_id": lambda n: "t"}, "it has one value"),
        ({"user_id": lambda n: "u"}, "it has one value"),
        ({"listened_seconds": lambda n: 100 + n % 2}, "nearly constant"),
        ({"listened_seconds": lambda n: 200 + 50 * (n % 4)}, "as an item's length is"),
        (
            {"listened_seconds": lambda n: 1000 * HEARD[n], "ended_at": lambda n: at(600 * n + 240)},
            "far above the time",
        ),
    ],
)
def test_a_close_rival_and_a_guess_that_the_data_speaks_against_get_a_check(tmp_path, more, words):
    found = guessed(tmp_path, write(tmp_path / "log.csv", **BASE | {"listened_seconds": heard} | more))
    assert [check for check in found["checks"] if words in check]
    assert words in (tmp_path / "s.toml").read_text()


def test_a_rival_that_says_the_same_and_a_column_that_is_mostly_empty_are_none(tmp_path):
    same = {"played_ms": lambda n: 1000 * HEARD[n], "song_id": lambda n: n % 4}
    columns = BASE | {
        "user_id": lambda n: "x" * (n == 0),
        "visitor_identifier": lambda n: n % 3,
        "listened_seconds": heard,
    }
    found = guessed(tmp_path, write(tmp_path / "log.csv", **columns, **same))
    assert (found["log"]["user"], found["checks"]) == ("visitor_identifier", [])


def test_a_title_is_joined_to_its_maker_and_plays_that_never_overlap_are_one_persons(tmp_path):
    columns = {"Song Title": lambda n: "Home", "Performer": lambda n: "AB"[n % 2], "played_at": lambda n: at(600 * n)}
    guessed(tmp_path, log := write(tmp_path / "log.csv", **columns, seconds_played=heard))
    assert {(each["user"], each["item"]) for each in rewards(tmp_path, log)} == {("me", "A - Home"), ("me", "B - Home")}
    guessed(tmp_path, write(log, **columns | {"played_at": at}, seconds_played=heard))
    assert len({each["user"] for each in rewards(tmp_path, log)}) == len(HEARD)


def test_a_time_that_is_each_plays_end_is_told_by_the_plays_that_would_overlap(tmp_path):
    lengths = [20, 300] * 20
    rows = [f"u,a,{at(sum(lengths[: n + 1]))},{length}" for n, length in enumerate(lengths)]
    (log := tmp_path / "log.csv").write_text("\n".join(["user,item,time,seconds_played", *rows]))
    assert "seems to be its end" in " ".join(guessed(tmp_path, log)["checks"])
    assert rewards(tmp_path, log)[1]["time"] == "2026-03-01T00:00:20Z"


def test_a_share_of_a_length_and_times_from_zero(tmp_path):
    columns = {"uid": lambda n: 1 + n % 2, "item_id": lambda n: n, "timestamp": lambda n: 500_000 * n}
    log = write(tmp_path / "log.csv", **columns, played_pct=lambda n: 10 * n, length_seconds=lambda n: 200)
    guessed(tmp_path, log)
    assert [each["listen_s"] for each in rewards(tmp_path, log)] == [20 * n for n in range(10)]


def test_a_folder_of_several_kinds_gets_the_settings_of_the_commonest_and_the_command_for_those(tmp_path):
    write(tmp_path / "log/a.csv", book=lambda n: n, started_at=at, seconds_played=heard)
    write(tmp_path / "log/0.csv", name=lambda n: n)
    ours = [write(tmp_path / f"log/{name}.csv", **BASE, seconds_played=heard) for name in "bc"]
    result = longplay("init", tmp_path / "log", "--config", tmp_path / "s.toml")
    assert "mixes kinds of file" in result.stdout
    assert f"longplay backtest {ours[0]} {ours[1]} --config" in result.stdout
    refused = longplay("backtest", tmp_path / "log", "--config", tmp_path / "s.toml")
    assert (refused.exit_code, "mixes kinds of file" in refused.stderr) == (1, True)


def test_it_looks_at_every_file_that_it_is_given(tmp_path):
    first = write(tmp_path / "1.csv", **BASE, seconds_played=heard, liked=lambda n: "")
    second = write(tmp_path / "2.csv", **BASE, seconds_played=heard, liked=lambda n: n % 2)
    assert guessed(tmp_path, first, second)["log"]["signals"] == ["liked"]


def test_tables_beside_the_log_are_suggested_by_their_ids_and_work_once_uncommented(tmp_path):
    log = write(tmp_path / "data/plays.csv", **BASE, seconds_played=heard)
    write(tmp_path / "data/people.csv", userId=lambda n: f"u{n}", age=lambda n: n)
    write(tmp_path / "data/catalogue.csv", track_id=lambda n: f"t{n}", genre=lambda n: "ab"[n % 2])
    write(tmp_path / "data/items-of-another.csv", track_id=lambda n: n, genre=lambda n: "a")
    write(tmp_path / "data/user-likes.csv", user_id=lambda n: "u1", liked=lambda n: n)
    assert guessed(tmp_path, log)["suggested"] == {"users": "data/people.csv", "items": "data/catalogue.csv"}
    text = (tmp_path / "s.toml").read_text().replace("# users =", "users =").replace("# items =", "items =")
    (tmp_path / "s.toml").write_text(text)
    assert (tomllib.loads(text)["log"]["items"], len(rewards(tmp_path, log))) == ("data/catalogue.csv", len(HEARD))


@pytest.mark.parametrize(("indent", "count"), [(1, 3), (None, 3), (1, 30_000), (None, 30_000)])
def test_rows_inside_an_answer_get_a_command_that_takes_them_out(tmp_path, indent, count):
    rows = [{"user": 1, "item": 1, "time": at(0), "ms_played": 1}] * count
    (log := tmp_path / "a.json").write_text(json.dumps({"ok": [1], "the body": {"n": 3, "rows": rows}}, indent=indent))
    result = longplay("init", log, "--config", tmp_path / "s.toml")
    assert (result.exit_code, f"""jq -c '."the body".rows[]' {log}""" in result.stderr) == (1, True)


@pytest.mark.slow
def test_accents_in_cells_names_and_paths_under_an_ascii_locale(tmp_path):
    log = write(tmp_path / "écoutes.csv", **BASE | {"track_id": lambda n: "é好"}, seconds_played=heard, année=at)
    write(tmp_path / "usagés.csv", user_id=lambda n: f"u{n}", age=lambda n: n)
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for flags in [], ["--json", "--force"]:
        command = [sys.executable, "-m", "longplay", "init", log, "--config", tmp_path / "é.toml", *flags]
        done = subprocess.run(command, env=locale, capture_output=True, check=False)
        assert (done.returncode, "usagés.csv" in done.stdout.decode()) == (0, True), done.stderr
    assert "é好" in (tmp_path / "é.toml").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("header", "rows", "meant"),
    [
        (
            "time,user,show_id,title,ms_played",
            "@,u,s,Ep 1,#|@,v,s,Ep 2,#|@,u,z,Ep 1,#",
            "u s - Ep 1|v s - Ep 2|u z - Ep 1",
        ),
        ("user,Song Name,Playlist Name,time,ms_played", "u,Hi,Gym,@,#|v,Hi,Car,@,#|u,Yo,Car,@,#", "u Hi|v Hi|u Yo"),
        ("user,artist,track,time,ms_played", "u,A,Hi,@,#|v,B,Hi,@,#|u,B,Yo,@,#", "u A - Hi|v B - Hi|u B - Yo"),
        ("user,track_name,artist,time,ms_played", "u,1999,A,@,#|v,07,B,@,#|u,Yo,B,@,#", "u A - 1999|v B - 07|u B - Yo"),
        ("time,device_id,video_id,author_user_id,play_ms", "@,u,a,c,#|@,v,a,c,#|@,u,b,d,#", "u a|v a|u b"),
        ("user,item,time,playback_latency_ms,duration_ms", "u,a,@,300,#|v,a,@,700,#|u,b,@,20,#", "u a|v a|u b"),
        ("user,item,time,display_time_ms,duration_ms", "u,a,@,300,#|v,a,@,700,#|u,b,@,20,#", "u a|v a|u b"),
        ("user,item,time,total_listening_ms,duration_ms", "u,a,@,9,#|v,a,@,99,#|u,b,@,999,#", "u a|v a|u b"),
        ("user,item,timestamp,ms_played,session_start", "u,a,@,#,~|u,a,@,#,~|v,a,@,#,~", "u a|u a|v a"),
        (
            "event_date,event_timestamp,user_pseudo_id,stream_id,video_id,watch_time_ms",
            "20260301,@000,1.7,9,a,#|20260301,@000,2.7,9,a,#|20260301,@000,1.7,9,b,#",
            "1.7 a|2.7 a|1.7 b",
        ),
    ],
)
def test_a_column_whose_name_only_sounds_right_is_passed_over(tmp_path, header, rows, meant):
    times, lengths = [at(3600 * n + 61) for n in range(3)], [40, 50, 60]
    rows = zip(rows.replace("~", str(at(1))).split("|"), times, lengths, strict=True)
    lines = [row.replace("@", str(time)).replace("#", f"{length}000") for row, time, length in rows]
    (log := tmp_path / "log.csv").write_text("\n".join([header, *lines]))
    guessed(tmp_path, log)
    found = rewards(tmp_path, log)
    assert "|".join(f"{each['user']} {each['item']}" for each in found) == meant
    assert [(each["time"][11:19], each["listen_s"]) for each in found] == [
        (f"0{n}:01:01", lengths[n]) for n in range(3)
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("User,Track,Date,Play Time\nu,a,2026-03-01,02:15:00\nv,b,2026-03-01,03:40:10", "as a time of day is"),
        ("User,Track,Date,ms_played\nu,a,2026-03-01,5\nv,b,2026-03-02,6", "it has only whole days"),
        ("user,item,time,ms_played\nu,a,46095.4,5\nv,b,46096.5,6", "a spreadsheet's day numbers"),
        ("user,track,end_time,play_time\nu,a,2026-03-01T10:00:00Z,0:40:00", "is used as its start"),
        (f"user_id,item,time,ms_played\nu,a,{at(1)},5\n,b,{at(2)},6", "50% of its cells are empty"),
    ],
)
def test_a_guess_that_may_lose_or_misplace_rows_gets_a_check(tmp_path, content, words):
    (tmp_path / "log.csv").write_text(content)
    assert words in " ".join(guessed(tmp_path, tmp_path / "log.csv")["checks"])


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ([30 + 7 * (n % 3) for n in range(30)], "as a user's total is"),
        ([n * n % 500 for n in range(30)], "as a running total does"),
        ([900 - n * n for n in range(30)], "as a running total does"),
        ([HEARD[n % 10] for n in range(30)], None),
    ],
)
def test_a_total_is_told_from_a_listening_time_by_its_cells(tmp_path, column, words):
    rows = [f"u{n % 3},t{n % 4},{at(3600 * n)},{seconds}" for n, seconds in enumerate(column)]
    (log := tmp_path / "log.csv").write_text("\n".join(["user,item,time,listen_seconds", *rows]))
    assert [words in check for check in guessed(tmp_path, log)["checks"]] == [True] * bool(words)


@pytest.mark.parametrize(
    "columns",
    [
        {"Watch time (hours)": lambda n: f"{HEARD[n] / 3600:.12f}"},
        {"play_duration_us": lambda n: HEARD[n] * 10**6},
        {"play_duration_ns": lambda n: HEARD[n] * 10**9},
        {"percent_played": lambda n: HEARD[n] / 200, "length_seconds": lambda n: 200},
        {"elapsed_seconds": heard, "duration_seconds": lambda n: 200 + 50 * (n % 4)},
        {"duration_seconds": heard, "predicted_watch_seconds": lambda n: 50 + n % 7},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_the_listening_time_is_found_in_any_unit(tmp_path, columns):
    guessed(tmp_path, log := write(tmp_path / "log.csv", **BASE, **columns))
    assert [each["listen_s"] for each in rewards(tmp_path, log)] == pytest.approx(HEARD)


def test_another_plays_item_loses_and_one_that_is_constant_so_far_is_named(tmp_path):
    columns = {"started_at": BASE["started_at"], "seconds_played": heard}
    log = write(tmp_path / "log.csv", **columns, prev_track_id=lambda n: n % 3, track=lambda n: n % 4)
    assert guessed(tmp_path, log)["log"]["item"] == "track"
    write(log, **columns, track_id=lambda n: "t", playlist_id=lambda n: n % 3)
    assert "it could also be track_id" in " ".join(guessed(tmp_path, log)["checks"])


def test_rows_whose_user_or_item_is_a_word_for_none_are_left_out_as_it_says(tmp_path):
    ids = {"user_id": lambda n: "NULL" if n < 2 else n % 3, "track_id": lambda n: {8: "\\N", 9: ""}.get(n, f"t{n}")}
    log = write(tmp_path / "log.csv", **BASE | ids, seconds_played=heard)
    assert "NULL is taken to say so" in " ".join(guessed(tmp_path, log)["checks"])
    assert [each["item"] for each in rewards(tmp_path, log)] == [f"t{n}" for n in range(2, 8)]


@pytest.mark.parametrize(
    ("date", "clock"), [("2026-03-13", "{}:05:00"), ("13.03.2026", "{}:05"), ("3/13/2026", "{}:05 AM")]
)
def test_a_date_and_a_time_of_day_in_two_columns_are_one_time(tmp_path, date, clock):
    columns = {"Date": lambda n: date, "Time": lambda n: clock.format(n + 1), "seconds_played": heard}
    log = write(tmp_path / "log.csv", user_id=BASE["user_id"], track_id=BASE["track_id"], **columns)
    assert guessed(tmp_path, log)["checks"] == []
    assert [each["time"] for each in rewards(tmp_path, log)] == [f"2026-03-13T{n + 1:02}:05:00Z" for n in range(10)]


def test_a_time_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,timestamp,ms_played\nu,a,3/13/26 8:00,5")
    result = longplay("init", tmp_path / "log.csv", "--config", tmp_path / "s.toml")
    assert (result.exit_code, "timestamp has cells such as 3/13/26 8:00" in result.stdout) == (1, True)
