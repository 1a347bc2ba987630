"""`longplay init` on logs whose rows belong together, hold lists, or have decorated names. All are made up."""

import json
import random
import re
import shutil
import subprocess
import tomllib

import pytest

from harness.events import at
from harness.running import json_lines, longplay
from longplay.schemas.times import rfc3339


def init(folder, rows):
    """Returns the guess for some rows of JSON, with all its checks as one text."""
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = longplay("init", folder / "log.jsonl", "--config", folder / "s.toml", "--json", "--force")
    found = json.loads(result.stdout)
    return found["log"], " ".join(found["checks"])


def rewards(folder):
    result = longplay("backtest", folder / "log.jsonl", "--config", folder / "s.toml", "--out", folder / "out")
    assert (result.exit_code, json_lines(folder / "out/dead-letters.jsonl")) == (0, [])
    return json_lines(folder / "out/rewards.jsonl")


def plays(count=12):
    return [
        {
            "user_id": f"u{n % 3}",
            "track_id": f"t{n % 5}",
            "time": at(3600 * n + 7),
            "seconds_played": 20 * (n * 5 % 7 + 1),
        }
        for n in range(count)
    ]


def heartbeats(more):
    """Each play as a row for every 20 s. `more` gives further columns, from the play's number and the total."""
    rows = []
    for n, play in enumerate(plays()):
        for total in range(20, play.pop("seconds_played") + 1, 20):
            rows.append(play | {"time": play["time"] + 1000 * total, "event_id": len(rows)} | more(n, total))
    return random.Random(0).sample(rows, len(rows))


HEARD = [play["seconds_played"] for play in plays()]


@pytest.mark.parametrize(
    "more",
    [
        lambda n, total: {"session": f"s{n}", "played_s": total},
        lambda n, total: {"ga_session_id": n % 3, "played_s": total},  # one session has several plays
        lambda n, total: {"trace_uuid": f"s{n}", "total_watch_time_ms": 1000 * total, "duration": 900 + n % 5},
    ],
)
def test_rows_that_share_a_session_and_a_rising_total_become_one_play(tmp_path, more):
    assert "rises through the rows of one" in init(tmp_path, heartbeats(more))[1]
    assert [each["listen_s"] for each in rewards(tmp_path)] == HEARD


def test_a_rising_total_with_no_session_is_said_to_be_so(tmp_path):
    log, checks = init(tmp_path, heartbeats(lambda n, total: {"played_s": total}))
    assert (log["id"], "no column seems to name the play" in checks) == ("event_id", True)


@pytest.mark.parametrize("is_users_total", [False, True])
def test_replays_in_a_session_are_not_taken_for_heartbeats(tmp_path, is_users_total):
    draw = random.Random(1).randrange
    rows = [
        {"user": "u", "session_id": n // 10, "item": draw(3), "time": at(600 * n + 1)}
        | {"seconds_played": 100 * n + draw(99) if is_users_total else draw(300)}
        for n in range(200)
    ]
    assert "id" not in init(tmp_path, rows)[0]


@pytest.mark.parametrize("later_s", [0, 45])
def test_feedback_in_a_row_of_its_own_goes_with_its_impression(tmp_path, later_s):
    shown = [play | {"liked": 0} | ({"impression_id": n} if later_s else {}) for n, play in enumerate(plays())]
    likes = [row | {"liked": 1, "seconds_played": None, "time": row["time"] + 1000 * later_s} for row in shown[:3]]
    assert "merged" in init(tmp_path, [row | {"event_id": n} for n, row in enumerate(likes + shown)])[1]
    found = [(each["listen_s"], each["rewards"]["liked"]) for each in rewards(tmp_path)]
    assert found == [(seconds, n < 3) for n, seconds in enumerate(HEARD)]


@pytest.mark.parametrize(
    "decorated", ["{}:token", "{} (string)", "properties.{}", "event.params.{}", "ev_{}", "{}_raw"]
)
def test_a_role_is_found_in_a_decorated_name(tmp_path, decorated):
    rows = [play | {"liked": n % 2, "position": n % 4, "device": "tv"} for n, play in enumerate(plays())]
    log, _ = init(tmp_path, [{decorated.format(key): value for key, value in row.items()} for row in rows])
    names = {"user": "user_id", "item": "track_id"} | {key: key for key in ("time", "seconds_played", "position")}
    assert {key: log[key] for key in names} == {key: decorated.format(name) for key, name in names.items()}
    assert (log["signals"], log["context"]) == ([decorated.format("liked")], [decorated.format("device")])
    assert [each["listen_s"] for each in rewards(tmp_path)] == HEARD


def test_an_id_with_a_suffix_is_checked_and_what_is_anothers_has_no_role(tmp_path):
    names = {"user_id": "user_id_sha256", "track_id": "track_id_v2"}
    others = {"track.language": "sv", "prev_liked": 1, "user_agent": "x", "artist_rank": 3}
    rows = [{names.get(key, key): value for key, value in play.items()} | others for play in plays()]
    log, checks = init(tmp_path, [row | {"album": {"id": n}} for n, row in enumerate(rows)][:5])
    assert (log["user"], "user: such as u0. CHECK: only a part" in checks) == ("user_id_sha256", True)
    assert log.keys() == {"user", "item", "time", "seconds_played", "columns"}
    assert init(tmp_path, rows)[0]["item"] == "track_id_v2"


@pytest.mark.parametrize("name", ["request_id", "impression_id", "meta.slateId"])
def test_a_requests_id_is_the_decision(tmp_path, name):
    slots = [(n, slot) for n in range(6) for slot in range(3)]
    rows = [
        {name: n, "user": n % 2, "item": n + slot, "slot": slot, "time": at(99 * n), "click": 0} for n, slot in slots
    ]
    log, _ = init(tmp_path, rows)
    assert (log["decision"], "id" in log, len(rewards(tmp_path))) == (name, False, 18)
    log, checks = init(tmp_path, [rows[0] | {name: None}, *rows[1:]])
    assert ("decision" in log, "seems to name each row's slate" in checks) == (False, True)


@pytest.mark.parametrize("spell", [list, "|".join])
def test_a_list_that_holds_the_item_is_its_candidates(tmp_path, spell):
    rows = [play | {"recent": spell(["t9", "t1"]), "shown": spell(["t8", play["track_id"]])} for play in plays()]
    log, checks = init(tmp_path, rows)
    assert (log["candidates"], "holds each row's item" in checks, len(rewards(tmp_path))) == ("shown", True, 12)
    log, checks = init(tmp_path, [play | {"candidates": 20} for play in plays()])
    assert ("candidates" in log, "candidates is left out" in checks) == (False, True)


def test_a_list_of_the_one_clicked_item_wins_over_a_column_that_is_mostly_empty(tmp_path):
    rows = [
        play | {"track_id": None if n % 4 else 1, "track_ids_clicked": [n + 50], "track_ids_shown": [n + 50, 99]}
        for n, play in enumerate(plays())
    ]
    assert init(tmp_path, rows)[0]["candidates"] == "track_ids_shown"
    assert [each["item"] for each in rewards(tmp_path)] == [str(n + 50) for n in range(12)]


@pytest.mark.parametrize(("gaps", "is_checked"), [(1, False), (10, True)])
def test_a_filter_that_drops_many_rows_is_checked(tmp_path, gaps, is_checked):
    log, checks = init(tmp_path, [play | {"track_id": None} if n < gaps else play for n, play in enumerate(plays(40))])
    assert ("IS NOT NULL" in log["filter"], "leaves out 25% of the rows" in checks) == (True, is_checked)
    assert ("filter:" in checks) == is_checked


@pytest.mark.parametrize(
    "spell",
    [lambda s: s, lambda s: 1000 * s, lambda s: 10**6 * s, lambda s: f"{1970 + s // 31_557_600}-03-01T00:{s % 59:02}Z"],
)
def test_undated_rows_get_a_check_with_a_filter_that_leaves_them_out(tmp_path, spell):
    rows = [play | {"time": spell(n if n < 2 else play["time"] // 1000)} for n, play in enumerate(plays())]
    _, checks = init(tmp_path, rows)
    assert "Rows that far out: 2." in checks
    text = (tmp_path / "s.toml").read_text()
    cure = re.search("add to the filter: (.*)", text)[1]
    (tmp_path / "s.toml").write_text(text.replace("\nitem =", f"\nfilter = {json.dumps(cure)}\nitem ="))
    assert sorted(each["listen_s"] for each in rewards(tmp_path)) == sorted(HEARD[2:])


def test_day_numbers_under_any_name_of_a_time_get_their_cure(tmp_path):
    rows = [{"user": 1, "item": n, "Listened on": 46_100 + n / 7, "seconds_played": 9 * n} for n in range(9)]
    log, checks = init(tmp_path, rows)
    assert (log["time"], "Format them as dates" in checks, "own start" in checks) == ("Listened on", True, False)


def test_rows_that_merely_hold_a_list_are_not_told_to_take_it_out(tmp_path):
    rows = [{"user": 1, "item": n, "time": at(n), "credits": [{"role": "bass"}]} for n in range(3)]
    assert init(tmp_path, rows)[0].keys() >= {"user", "item", "time"}
    (tmp_path / "s.toml").write_text('[log]\nms_played = "ms"')
    assert "jq" not in longplay("backtest", tmp_path / "log.jsonl", "--config", tmp_path / "s.toml").stderr


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
@pytest.mark.parametrize("as_array", [False, True])
def test_the_command_that_takes_rows_out_keeps_their_user(tmp_path, as_array):
    inner = [{"item": "a", "time": at(60 * n), "ms_played": 1000 * n} for n in (1, 2)]
    rows = [{"user": user, "tags": [{"name": "x"}], "plays": inner} for user in "uv"]
    (tmp_path / "a.json").write_text(json.dumps(rows) if as_array else "\n".join(map(json.dumps, rows)))
    said = longplay("init", tmp_path / "a.json", "--config", tmp_path / "s.toml").stderr
    subprocess.run(
        re.search("`(.*)`", said)[1].replace("rows.jsonl", "log.jsonl"), shell=True, cwd=tmp_path, check=True
    )
    longplay("init", tmp_path / "log.jsonl", "--config", tmp_path / "s.toml")
    assert tomllib.loads((tmp_path / "s.toml").read_text())["log"]["user"] == "user"
    assert [(each["user"], each["listen_s"]) for each in rewards(tmp_path)] == [("u", 1), ("v", 1), ("u", 2), ("v", 2)]


@pytest.mark.parametrize(("time", "earlier_s"), [("time", 0), ("ended_at", 1)])
def test_a_like_of_the_same_moment_neither_shifts_its_play_nor_stays_apart(tmp_path, time, earlier_s):
    shown = [{time: play.pop("time"), **play, "liked": 0} for play in plays()]
    init(tmp_path, shown + [row | {"liked": 1, "seconds_played": None} for row in shown])
    found = [(each["time"], each["listen_s"], each["rewards"]["liked"]) for each in rewards(tmp_path)]
    assert found == [(rfc3339(at(3600 * n + 7 - earlier_s * heard)), heard, 1) for n, heard in enumerate(HEARD)]


def test_an_item_that_was_saved_as_a_float_is_still_found_in_its_list(tmp_path):
    rows = [f'u,{n}.0,{at(n)},5,"[{n}, 99]"' for n in range(5)]
    (tmp_path / "a.csv").write_text("\n".join(["user,item,time,ms_played,shown", *rows]))
    assert 'candidates = "shown"' in longplay("init", tmp_path / "a.csv", "--config", tmp_path / "s.toml").stdout
