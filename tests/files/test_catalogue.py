"""The catalogue in files. The reference is a log whose events have all their features written out by hand."""

import json

import pytest

import longplay
from harness.events import DAY, HOUR, at, end, impression, stream, write_log
from harness.running import plan_of, run, run_files
from longplay.files import open_log
from longplay.guessing.logs import guess_log
from longplay.schemas.errors import LongplayError, SettingsError
from tests.support.logs import PLAIN, features_learned, read_log, read_paths

YEAR = 365 * DAY


def item(id, seconds, **features):
    return {"item": id, "time": at(seconds), "features": features}


def user(id, seconds, **features):
    return {"user": id, "time": at(seconds), "features": features}


def described(id, **features):
    return {"id": id, "features": features}


def in_full(folder, *events):
    return features_learned([write_log(folder / "in-full.jsonl", events)])


def tables(folder):
    (folder / "items.csv").write_text("item,genre,length\na,jazz,200\n7,pop,\n")
    (folder / "users.csv").write_text("user,age\nu,30\n")
    return f"items = '{folder}/items.csv'\nusers = '{folder}/users.csv'\n"


JAZZ = described("a", genre="jazz", length=200)
POP = described("7", genre="pop")


@pytest.mark.parametrize("batch_records", [1, 3, 100])
def test_an_impression_gets_the_records_that_were_in_effect_at_its_time(tmp_path, batch_records):
    events = [
        impression(1, 0, candidates=["a", 7]),
        item("a", HOUR, genre="talk"),
        impression(2, 2 * HOUR, candidates=["a", 7]),
        {"user": "u", "time": at(3 * HOUR), "features": None},
        impression(3, 4 * HOUR),
        item("a", -YEAR, genre="jazz", length=200),
        item(7, -DAY, genre="pop"),
        user("u", -DAY, country="SE"),
        item("a", DAY, genre="later"),
    ]
    found = features_learned([write_log(tmp_path / "log.jsonl", events)], batch_records=batch_records)
    talk = described("a", genre="talk")
    assert found == in_full(
        tmp_path,
        impression(1, 0, context={"country": "SE"}, candidates=[JAZZ, POP]),
        impression(2, 2 * HOUR, context={"country": "SE"}, candidates=[talk, POP]),
        impression(3, 4 * HOUR, candidates=[talk]),
    )


@pytest.mark.parametrize("batch_records", [1, 100])
def test_records_long_before_and_after_the_events_change_no_count_and_no_period(batch_records):
    events = [*stream(1, 0, 40), *stream(2, 5 * HOUR, 10)]
    catalogue = [user("v", -3 * YEAR, age=1), user("v", -YEAR, age=2), user("v", HOUR, age=3), user("v", 9 * DAY)]
    alone = run(events)
    beside = run([*catalogue, *events], batch_records=batch_records)
    assert beside.summary == alone.summary
    assert beside.records == alone.records


def test_a_logs_span_markers_and_counts_are_those_of_its_events(tmp_path):
    events = [item("a", -YEAR), item("b", -DAY), impression(1, 0), user("u", 5), impression(2, 10), item("a", DAY)]
    with open_log([write_log(tmp_path / "log.jsonl", events)], plan_of('join.window = "1h"'), at(YEAR)) as log:
        assert (len(log), log.event_count, log.latest_ms) == (6, 2, at(10))
        assert [log.count_before(at(seconds)) for seconds in (0, 6, 2 * DAY)] == [0, 1, 2]
        markers = [marker.watermark_ms for _, marker in log.markers(size=1)]
    assert markers == [0, at(0), at(5), at(10), at(10), at(10 + HOUR) + 1]


def test_a_catalogue_alone_is_no_log(tmp_path):
    with pytest.raises(LongplayError, match="There are no events in"):
        longplay.backtest(write_log(tmp_path / "items.jsonl", [item("a", 0)]))


def test_an_invalid_record_is_a_dead_letter_with_its_line(tmp_path):
    events = [impression(1), item("a", 0, genre={"nested": 1}), {"user": "u", "features": {}}]
    letters = run(events).values("dead_letters")
    assert sorted((letter["line"], letter["field"]) for letter in letters) == [(2, "features"), (3, "time")]


def test_an_event_with_a_field_named_features_is_still_an_event():
    assert run([impression(1, features={"x": 1}), end(1, 0, 40, features=None, item="a")]).listen_s == {"1": 40}


def test_a_json_array_that_starts_with_many_records_holds_events(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps([*(item(n, 0) for n in range(150)), impression(1)], indent=2))
    log = read_paths([tmp_path / "log.json"], "")
    assert (len(log.items), len(log.impressions)) == (150, 1)


def test_init_needs_no_columns_for_a_log_that_starts_with_its_catalogue(tmp_path):
    log = write_log(tmp_path / "log.jsonl", [*(item(n, 0, genre="jazz") for n in range(150)), *stream(1, 0, 40)])
    assert guess_log([log]).guess is None


@pytest.mark.slow
def test_a_study_finds_and_names_a_feature_of_the_catalogue(tmp_path):
    events = [item(n, -DAY, genre="jazz" if n % 2 else "talk") for n in range(600)]
    for n in range(600):  # no item is shown twice, so only its genre can tell
        events += stream(n, 600 * n, 90 if n % 2 else 5, user=n % 7, item=n)
    found = longplay.study(write_log(tmp_path / "log.jsonl", events), out=tmp_path)
    assert found["train_impressions"] + found["test_impressions"] == 600
    assert "item.genre" in json.dumps(found["models"])


def test_the_tables_of_users_and_items_apply_beside_a_log_of_bare_ids(tmp_path):
    log = write_log(tmp_path / "log.jsonl", [impression(1, candidates=["a", 7, "new"]), impression(2, 1, user="v")])
    assert features_learned([log], '[log]\nuser = "user"\n' + tables(tmp_path)) == in_full(
        tmp_path,
        impression(1, context={"user.age": 30}, candidates=[JAZZ, POP, {"id": "new"}]),
        impression(2, 1, candidates=[JAZZ]),
    )


def test_a_file_of_records_applies_beside_a_filtered_table_and_replaces_a_row_of_its_items(tmp_path):
    (tmp_path / "log.csv").write_text(f"user,item,time,ms\nv,a,{at(0)},1\nv,a,{at(1)},0\nv,a,{at(DAY)},1\n")
    records = write_log(tmp_path / "records.jsonl", [item("a", HOUR, genre="talk")])
    found = features_learned(
        [tmp_path / "log.csv", records], PLAIN + 'filter = "ms > 0"\n' + tables(tmp_path).split("\n")[0]
    )
    later = impression(2, DAY, candidates=[described("a", genre="talk")])
    assert found == in_full(tmp_path, impression(1, candidates=[JAZZ]), later)


def test_the_tables_are_in_effect_in_a_log_that_counts_from_its_own_start(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,time,ms\nu,a,0,1\n")
    found = features_learned([tmp_path / "log.csv"], PLAIN + 'time_format = "%s"\n' + tables(tmp_path), batch_records=1)
    assert found == in_full(tmp_path, impression(1, context={"user.age": 30}, candidates=[JAZZ]))


def test_candidates_that_are_objects_still_get_the_features_of_the_table_of_items(tmp_path):
    shown = [{"id": 7, "scores": {"old": 0.5}}, described("a", length=5, genre=None), {"id": "b"}]
    log = write_log(tmp_path / "log.jsonl", [{"user": "u", "item": "a", "time": at(0), "ms": 1, "shown": shown}])
    expected = [POP, described("a", genre="jazz", length=5), {"id": "b"}]
    assert features_learned([log], PLAIN + 'candidates = "shown"\n' + tables(tmp_path)) == in_full(
        tmp_path, impression(1, context={"user.age": 30}, candidates=expected)
    )


def test_a_row_of_a_table_that_is_too_large_for_the_catalogue_is_a_dead_letter_with_its_line(tmp_path):
    (tmp_path / "items.csv").write_text(f"item,lyrics\na,la\nb,{'la' * 40_000}\n")
    (tmp_path / "log.csv").write_text(f"user,item,time,ms\nu,a,{at(0)},1\n")
    result = run_files([tmp_path / "log.csv"], plan_of(PLAIN + f"items = '{tmp_path}/items.csv'"))
    [letter] = result.values("dead_letters")
    assert (letter["file"], letter["line"], letter["cause"]) == (str(tmp_path / "items.csv"), 3, "too_large")


def test_records_that_are_named_as_a_table_get_a_warning(tmp_path):
    records = write_log(tmp_path / "items.jsonl", [item("a", 0, genre="jazz")])
    [warning] = read_log(tmp_path, f"user,item,time,ms\nu,a,{at(0)},1", PLAIN + f"items = '{records}'").warnings
    assert "give it as one more log" in warning


def test_the_columns_of_features_belong_to_the_shown_item_and_win_over_the_table(tmp_path):
    rows = f"user,item,time,ms,plays,genre,tags,tab\nv,a,{at(0)},1,12,soul,x|y,1\nu,7,{at(1)},1,,,,2\n"
    (tmp_path / "log.csv").write_text(rows)
    settings = 'features = ["plays", "genre", "tags"]\nlists = ["tags"]\ncontext = ["tab"]\n'
    first = described("a", plays=12, genre="soul", tags=["x", "y"], length=200)
    assert features_learned([tmp_path / "log.csv"], PLAIN + settings + tables(tmp_path)) == in_full(
        tmp_path,
        impression(1, 0, context={"tab": 1}, candidates=[first]),
        impression(2, 1, item="7", context={"tab": 2, "user.age": 30}, candidates=[POP]),
    )


@pytest.mark.parametrize("candidates", ['"offered"', '"all"', "20"])
def test_features_that_only_the_shown_candidate_would_have_are_refused(candidates):
    with pytest.raises(SettingsError, match="Only the shown item would have those features"):
        plan_of(PLAIN + f'features = ["plays"]\ncandidates = {candidates}')
