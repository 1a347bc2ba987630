"""`longplay init`: what it writes must run, and must say what a person would have."""

import json
import tomllib

import pytest

from harness.events import at, stream, write_log
from harness.running import json_lines, longplay
from longplay.config.loading import load_settings, read_settings


def init(folder, content, name="log.csv"):
    (folder / name).write_text(content, encoding="utf-8")
    result = longplay("init", folder / name, "--config", folder / "s.toml")
    return result, tomllib.loads((folder / "s.toml").read_text(encoding="utf-8"))


def rewards(folder, name="log.csv"):
    assert longplay("backtest", folder / name, "--config", folder / "s.toml", "--out", folder / "out").exit_code == 0
    return json_lines(folder / "out/rewards.jsonl")


def test_with_no_log_or_with_events_it_writes_out_the_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in [], [write_log(tmp_path / "a.jsonl", stream(1, 0, 45)), "--force"]:
        assert longplay("init", *arguments).exit_code == 0
        assert "[policies.engaged]" in (tmp_path / "longplay.toml").read_text()
        assert load_settings(tmp_path / "longplay.toml", {}, {}) == read_settings({})


def test_it_replaces_a_file_only_when_told_to_and_never_the_log(tmp_path):
    (log := tmp_path / "log.csv").write_text("mine")
    results = longplay("init", "--config", log), longplay("init", log, "--config", log, "--force")
    assert ([result.exit_code for result in results], log.read_text()) == ([1, 1], "mine")


@pytest.mark.parametrize(
    "content",
    [
        f"user_id,track_id,duration_ms,time_ms,play_time_ms\n007,a,200000,{at(0)},90000",
        "Plays in March\n\nListener;Song;Played at;Seconds listened\n007;a;01.03.2026 00:00;90,0",
        f"customerId\tvideoId\ttimestamp\twatchMinutes\tplayCount\n007\ta\t{at(0) // 1000}\t1.5\t3",
        "uid,item,day,when,Listening time\n007,a,Sunday,2026-03-01T00:00Z,0:01:30",
        f"user,item,time,playlist_duration,play_duration\n007,a,{at(0)},5000,90000",
        f"user,item,time,time_played\n007,a,{at(0)},1:30",
        "user,item,start_time,end_time\n007,a,2026-03-01 00:00:00,2026-03-01 00:01:30",
        f"user,item,end_ts,start_ts\n007,a,{at(90) // 1000},{at(0) // 1000}",
        "user,item,date,played\n007,a,20260301,90000",
        "user,item,ended_at,seconds_played\n007,a,2026-03-01 00:01:30,90",
        json.dumps([{"user": {"id": "007"}, "track": {"uri": "a"}, "ts": at(0), "msPlayed": 90000}]),
        json.dumps({"id": 1, "user": "007", "item": "a", "time": at(0), "ms_played": 90000}),
    ],
)
def test_the_guess_runs_and_gives_the_row(tmp_path, content):
    name = "log.json" if content[0] in "[{" else "log.csv"
    assert init(tmp_path, content, name)[0].exit_code == 0
    [reward] = rewards(tmp_path, name)
    assert [reward[key] for key in ("user", "item", "time", "listen_s")] == ["007", "a", "2026-03-01T00:00:00Z", 90]


def test_it_shows_its_guess_and_its_doubts_and_takes_no_outcome_for_context(tmp_path):
    rows = [f"{n},u,a,{at(n)},{n + 1}0,0.5,1,3,{n % 2},fwdbtn" for n in range(3)]
    result, written = init(
        tmp_path, "\n".join(["id,user,item,time,duration,pscore,slot,tab,skipped,reason_end", *rows])
    )
    assert written["log"] == {
        **{name: name for name in ("id", "user", "item", "time")},
        **{"seconds_played": "duration", "propensity": "pscore", "position": "slot"},
        **{"context": ["tab"], "categorical": ["tab"], "signals": ["skipped"]},
    }
    for words in 'propensity = "pscore"', "CHECK the unit", "not the item's length", "Not used: reason_end":
        assert words in result.stdout
    document = longplay("init", tmp_path / "log.csv", "--config", tmp_path / "t.toml", "--json").stdout
    assert json.loads(document)["log"] == written["log"] | {"columns": {}}


def test_a_log_of_clicks_alone_is_rewarded_by_them(tmp_path):
    init(tmp_path, f"item,time,click\na,{at(0)},1\nb,{at(1)},0")
    assert [reward["rewards"] for reward in rewards(tmp_path)] == [{"success": 1}, {"success": 0}]


def test_what_it_cannot_guess_it_asks_for(tmp_path):
    result, written = init(tmp_path, "user,what,time\nu,a,2026-03-01")
    assert (result.exit_code, written["log"]) == (1, {"user": "user", "time": "time"})
    assert "looks like item or ms_played" in result.stderr


def test_names_and_cells_stay_text_in_the_file_and_the_terminal(tmp_path):
    row = {"user": "\x1b[2J\nsample = 0.1", "item": "a", "time": at(0), 'watch "minutes" \\': 1.5, "x\n[kafka]": 1}
    result, written = init(tmp_path, json.dumps([row]), "log.json")
    assert ("\x1b" in result.output, "sample" in written["log"], "kafka" in written) == (False, False, False)
    assert rewards(tmp_path, "log.json")[0]["listen_s"] == 90


def test_minutes_and_seconds_may_stand_beside_hours_and_a_cell_that_is_neither_is_refused(tmp_path):
    rows = [f"a,{at(n)},{cell}" for n, cell in enumerate(["3:20", "75:00", "1:02:03", "", "NA", "0:00", "3:x"])]
    assert "CHECK the unit" in init(tmp_path, "\n".join(["item,time,time_played", *rows]))[0].stdout
    assert [reward["listen_s"] for reward in rewards(tmp_path)] == [200, 4500, 3723, 0, 0, 0]
    assert [letter["line"] for letter in json_lines(tmp_path / "out/dead-letters.jsonl")] == [8]


@pytest.mark.parametrize(
    ("name", "cell", "taken"),
    [
        ("position", lambda n, played: n % 10, True),
        ("position", lambda n, played: n % 3 + 2 * (not played), True),  # later slots are played less
        ("position", lambda n, played: played, False),
        ("position", lambda n, played: 37 * n, False),
        ("device", lambda n, played: "ab"[n % 7 % 2], True),
        ("device", lambda n, played: f"model {n}" if played else "", False),
        ("context_state", lambda n, played: "playing" if played else "idle", False),
        ("context_progress", lambda n, played: played / 7, False),
    ],
)
def test_a_column_that_gives_the_outcome_away_or_is_no_slot_is_left_out_with_a_check(tmp_path, name, cell, taken):
    played = [(n * 7919 % 89 + 1) * (n * 31 % 11 < 5) for n in range(200)]
    rows = [f"a,{at(n)},{each},{cell(n, each)}" for n, each in enumerate(played)]
    result, written = init(tmp_path, "\n".join([f"item,time,seconds_played,{name}", *rows]))
    assert (name in [written["log"].get("position"), *written["log"].get("context", [])]) == taken
    assert (f"CHECK: {name} is left out" in result.stdout) != taken


def test_each_signal_gets_a_reward_and_the_offered_goal_runs_once_it_is_uncommented(tmp_path):
    rows = [f"u,a,{at(n)},40000,{n % 2},{n % 3 == 0:d},0" for n in range(6)]
    _, written = init(tmp_path, "\n".join(["user,item,time,ms_played,skipped,Is Liked?,is_forward", *rows]))
    signals = {name: table["signal"] for name, table in written["rewards"].items() if table["kind"] == "signal"}
    assert signals == {"skipped": "skipped", "Is_Liked": "Is Liked?", "is_forward": "is_forward"}
    assert [each["rewards"]["Is_Liked"] for each in rewards(tmp_path)] == [1, 0, 0, 1, 0, 0]
    before, offer = (tmp_path / "s.toml").read_text(encoding="utf-8").split("# [goal]")
    (tmp_path / "s.toml").write_text(before + "[goal]" + offer.replace("\n# ", "\n"), encoding="utf-8")
    rewards(tmp_path)
    goal = json.loads((tmp_path / "out/summary.json").read_bytes())["goal"]
    assert (goal["metric"], goal["guardrails"], "tuned" in goal["policies"]) == ("Is_Liked", {"stream_30s": 0.05}, True)


def test_the_signals_of_a_log_of_events_get_rewards_too(tmp_path):
    events = [event for n in range(500) for event in stream(n, n, 45)]
    events[-1]["signals"] = {"saved": True, "stream_30s": 1, "好": 0, "\ud800": 1}
    _, written = init(tmp_path, "\n".join(map(json.dumps, events)), "log.jsonl")
    signals = {name: table["signal"] for name, table in written["rewards"].items() if table["kind"] == "signal"}
    assert signals == {"saved": "saved", "stream_30s--4": "stream_30s", "signal": "好"}
    assert '# metric = "saved"' in (tmp_path / "s.toml").read_text(encoding="utf-8")
    assert len(rewards(tmp_path, "log.jsonl")) == 500
