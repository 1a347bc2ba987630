"""The shipped settings, on made-up files with the columns of the real ones."""

import json
import random
import re
from pathlib import Path

import pytest
from pytest import approx

from harness.events import at
from harness.running import json_lines, longplay

EXAMPLES = Path(__file__).parents[2] / "examples"


def backtest(log, config, out):
    result = longplay("backtest", log, "--config", config, "--out", out, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), json_lines(out / "rewards.jsonl")


@pytest.mark.parametrize("guessed", [False, True])
def test_a_spotify_history_is_one_users_tracks_from_when_each_started(tmp_path, guessed):
    common = {"platform": "android", "shuffle": False, "skipped": None}
    plays = [
        {"ts": "2026-03-01T20:03:20Z", "ms_played": 200_000, "spotify_track_uri": "spotify:track:a", **common},
        {"ts": "2026-03-01T21:00:00Z", "ms_played": 900_000, "spotify_track_uri": None, **common},
        {"ts": "2026-03-01T21:00:00Z", "ms_played": 0, "spotify_track_uri": "spotify:track:b", **common},
    ]
    (log := tmp_path / "Streaming_History_Audio_2026.json").write_text(json.dumps(plays, indent=2))
    config = tmp_path / "s.toml" if guessed else EXAMPLES / "spotify-history.toml"
    assert not guessed or longplay("init", log, "--config", config).exit_code == 0
    summary, rewards = backtest(log, config, tmp_path / "out")
    assert (summary["filtered"], summary["dead_letters"]) == (1, 0)
    assert [(each["user"], each["item"], each["time"], each["listen_s"]) for each in rewards] == [
        ("me", "spotify:track:a", "2026-03-01T20:00:00Z", 200),
        ("me", "spotify:track:b", "2026-03-01T21:00:00Z", 0),
    ]


def test_a_random_kuairand_log_can_be_evaluated_and_uniform_equals_what_was_logged(tmp_path):
    draw = random.Random(0).randrange
    played = [draw(60_000) for _ in range(300)]
    rows = [f"{draw(9)},{draw(40)},{at(60 * n)},{ms},1,{draw(2)},0,1" for n, ms in enumerate(played)]
    header = "user_id,video_id,time_ms,play_time_ms,tab,long_view,is_like,is_rand"
    (tmp_path / "log.csv").write_text("\n".join([header, *rows, f"1,99,{at(1)},50000,1,1,0,0"]))
    summary, _ = backtest(tmp_path / "log.csv", EXAMPLES / "kuairand-random.toml", tmp_path / "out")
    estimate, share = summary["policies"]["uniform"]["stream_30s"], sum(ms >= 30_000 for ms in played) / 300
    assert (estimate["n"], estimate["ips"], estimate["mean_weight"]) == approx((300, share, 1))


@pytest.mark.slow
def test_the_kuairand_settings_take_the_publishers_feature_tables(shared, tmp_path):
    data, settings = shared / "data/kuairand", (EXAMPLES / "kuairand-random.toml").read_text()
    settings = re.sub(
        "# users = .*\n# items = .*", f'users = "{data}/users.csv"\nitems = "{data}/videos.csv"', settings
    )
    (tmp_path / "s.toml").write_text(settings.replace("# sample = 0.1", "sample = 0.02"))
    result = longplay("backtest", data / "log.csv", "--config", tmp_path / "s.toml")
    assert (result.exit_code, "is_rand = 1" in result.stderr) == (1, True)  # this is the production log
    (tmp_path / "s.toml").write_text((tmp_path / "s.toml").read_text().replace("is_rand = 1", "is_rand = 0"))
    summary, rewards = backtest(data / "log.csv", tmp_path / "s.toml", tmp_path / "out")
    assert (summary["dead_letters"], len(rewards) + summary["duplicates"] + summary["filtered"]) == (0, 94_784)
