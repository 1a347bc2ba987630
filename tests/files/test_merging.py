"""The rows of a table that are one impression."""

import random
from collections import defaultdict

import pytest

from harness.events import at
from harness.running import plan_of, run_files
from longplay.files import disk
from longplay.files.tables import duplicates, table
from tests.support.logs import PLAIN, read_log

WITH_ID = PLAIN + 'id = "play"\n'
BEATS = [f"p,u,a,{at(30 * n)},{30_000 * n}" for n in range(4)] + [f"q,v,b,{at(40)},7000", f"q,v,b,{at(50)},9000"]


def csv(header, rows):
    return "\n".join([header, *rows])


def run(folder, content, settings):
    (folder / "log.csv").write_text(content)
    return run_files([folder / "log.csv"], plan_of(settings))


@pytest.mark.parametrize("seed", range(3))
def test_heartbeats_are_one_play_from_the_first_with_the_greatest_total(tmp_path, seed):
    result = run(tmp_path, csv("play,user,item,time,ms", random.Random(seed).sample(BEATS, 6)), WITH_ID)
    assert (result.listen_s, result.summary["duplicates"], result.summary["stream_ends"]) == ({"p": 90, "q": 9}, 4, 2)
    assert [each["time"] for each in result.values("rewards")] == ["2026-03-01T00:00:00Z", "2026-03-01T00:00:40Z"]


@pytest.mark.parametrize("order", [1, -1])
def test_each_signal_has_its_greatest_value_and_the_fullest_row_gives_the_context(tmp_path, order):
    rows = [f"u,a,{at(5)},5000,,-1,tv", f"u,a,{at(5)},,1,,", f"u,a,{at(5)},0,0,-3,", f"u,b,{at(5)},0,0,0,car"]
    settings = PLAIN + 'signals = ["liked", "stars"]\ncontext = ["device"]'
    log = read_log(tmp_path, csv("user,item,time,ms,liked,stars,device", rows[::order]), settings)
    assert [(end["ms_played"], end["signals"]) for end in log.ends] == [(5000, {"liked": 1, "stars": -1})]
    assert log.each("context") == [{"device": "tv"}] * 3 + [{"device": "car"}]
    [warning] = log.warnings
    assert warning.endswith("Rows merged in this way: 2.")


def test_what_a_later_row_knows_is_no_context(tmp_path):
    rows = [f"p,u,a,{at(60)},60000,ended", f"p,u,a,{at(0)},0,"]
    log = read_log(tmp_path, csv("play,user,item,time,ms,state", rows), WITH_ID + 'context = ["state"]')
    assert (log.each("context"), log.played) == ([{}, {}], [60_000])


def test_a_row_of_another_item_or_user_gives_an_impression_none_of_its_time(tmp_path):
    content = csv("play,user,item,time,ms", [f"p,u,a,{at(0)},1", f"p,u,b,{at(1)},50", f"p,v,a,{at(2)},70"])
    log = read_log(tmp_path, content, WITH_ID)
    [warning] = log.warnings
    assert (log.played, "line 3 has the same play" in warning, "lost in this way: 2." in warning) == ([1], True, True)
    assert read_log(tmp_path, content).played == [1, 50, 70]


def test_rows_that_each_have_a_part_of_the_time_get_advice_that_works(tmp_path):
    content = csv("play,user,item,time,ms", [f"p,u,a,{at(10 * n)},10000" for n in range(5)])
    assert "[log.plays]" in read_log(tmp_path, content, WITH_ID).warnings[0]
    assert "[log.plays]" not in read_log(tmp_path, csv("play,user,item,time,ms", BEATS), WITH_ID).warnings[0]
    plays = f'[log.plays]\nfile = "{tmp_path}/log.csv"\nimpression = "play"\nms_played = "ms"'
    assert run(tmp_path, content, f'[log]\nid = "play"\nuser = "user"\n{plays}').listen_s == {"p": 50}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [PLAIN, WITH_ID])
@pytest.mark.parametrize("most_held", [3, 1000])
def test_an_impression_may_have_more_rows_than_are_in_memory(tmp_path, monkeypatch, settings, most_held):
    draw = random.Random(0)
    plays = [0] * 150 + [draw.randrange(60) for _ in range(150)]
    rows = [(play, draw.randrange(1, 10**6)) for play in draw.sample(plays, len(plays))]
    greatest = defaultdict(int)
    for play, ms in rows:
        greatest[play] = max(greatest[play], ms)
    monkeypatch.setattr(disk, "RUN_ROWS", 32)
    monkeypatch.setattr(table, "CHUNK_ROWS", 16)
    monkeypatch.setattr(duplicates, "_MOST_HELD", most_held)
    log = read_log(tmp_path, csv("play,user,item,time,ms", [f"{n},u,a,{at(n)},{ms}" for n, ms in rows]), settings)
    assert (log.played, len(log.impressions)) == ([greatest[play] for play in sorted(greatest)], 300)
    assert f"Rows merged in this way: {300 - len(greatest)}." in log.warnings[0]
