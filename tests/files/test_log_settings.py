"""What `[log]` can say beyond one column for each field."""

import json
import math
from collections import Counter

import pytest
from scipy.stats import chisquare

from harness.events import at
from harness.running import plan_of, run_files
from longplay.schemas.errors import LongplayError, SettingsError
from tests.support.logs import PLAIN, read_log

PLAYS = f"""user,item,time,ms,kind,Track Length,day
007,a,{at(0)},30000,song,60,2026-03-01 10:00
7,b,{at(1)},5000,podcast,3600,2026-03-02 11:00
8,c,{at(2)},9000,,9.5,2026-03-03 12:00
"""


@pytest.mark.parametrize(
    ("expression", "items"),
    [
        ("kind = 'song'", "a"),
        ("kind <> 'song'", "b"),
        ("KIND IS NULL OR ms < 6000", "bc"),
        ("track_length > 10", "ab"),
        ('ms / 1000 >= 0.5 * "Track Length"', "ac"),
        ("user = '007'", "a"),
        ("day >= '2026-03-02'", "bc"),
        ("day < '2026-03-02 11:30:00'", "ab"),
        (f"time > {at(0)} AND kind <> 'user'", "b"),
        ("item IN ('a', 'c')", "ac"),
    ],
)
def test_a_filter_keeps_the_rows_for_which_it_is_true_and_counts_the_others(tmp_path, expression, items):
    log = read_log(tmp_path, PLAYS, PLAIN + f"filter = '''{expression} '''")
    assert ("".join(log.each("item")), log.filtered, log.letters) == (items, 3 - len(items), [])


def test_derived_columns_may_use_one_another_and_replace_the_files(tmp_path):
    settings = """context = ["share", "long", "hour"]
    filter = "share > 0.1"
    [log.columns]
    share = "ms / 1000 / track_length"
    long = "share > 0.6"
    hour = "EXTRACT(hour FROM day)"
    item = "upper(item) || '!'"
    """
    log = read_log(tmp_path, PLAYS, PLAIN + settings)
    assert log.each("item") == ["A!", "C!"]
    assert log.each("context") == [
        {"share": 0.5, "long": "false", "hour": 10},
        {"share": pytest.approx(9 / 9.5), "long": "true", "hour": 12},
    ]


def test_whole_numbers_divide_as_numbers_do(tmp_path):
    log = read_log(tmp_path, PLAYS, '[log]\nseconds_played = "s"\ncolumns.s = "ms / 4000"')
    assert log.played == [7500, 1250, 2250]


def test_a_row_that_is_filtered_out_need_not_be_valid(tmp_path):
    log = read_log(tmp_path, PLAYS + ",,never,1,advert,1,\n", PLAIN + "filter = \"kind <> 'advert'\"")
    assert (log.filtered, log.letters) == (2, [])


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("ms >", "which fails"),
        ("ms + 1", "true or false for each row"),
        ("kind > 3", "kind is text"),
        ('kind = "song"', "no column \"song\".*'single quotes'"),
        ("kin = 'song'", 'Did you mean "kind"'),
        ("ms > avg(ms)", "cells of one row"),
        ("ms IN (SELECT 1)", "cells of one row"),
        ("ms < 0", "no usable row.*ms < 0"),
    ],
)
def test_a_wrong_filter_is_explained(tmp_path, expression, words):
    with pytest.raises(LongplayError, match=words):
        read_log(tmp_path, PLAYS, PLAIN + f"filter = '''{expression} '''")


def test_a_filter_is_refused_on_events_and_not_ignored(tmp_path):
    with pytest.raises(SettingsError, match="only to tables"):
        read_log(tmp_path, '{"id": 1, "time": 0, "user": 1, "item": 1}', '[log]\nfilter = "1 = 2"', "log.jsonl")


@pytest.mark.parametrize("cell", ["a,7", "a, 7", '["a", 7]', "['a', '7']", "[a 7]", "{a,7}", "a|7", "a;7"])
def test_each_row_may_list_its_candidates(tmp_path, cell):
    (tmp_path / "items.csv").write_text("item,genre\n7,jazz\na,\n")
    content = 'user,item,time,ms,p,shown\nu,a,{},1,0.25,"{}"'.format(at(0), cell.replace('"', '""'))
    log = read_log(tmp_path, content, PLAIN + f'propensity = "p"\ncandidates = "shown"\nitems = "{tmp_path}/items.csv"')
    assert log.each("candidates") == [["a", 7 if cell == '["a", 7]' else "7"]]
    assert log.items == [
        {"item": "7", "time": 0, "features": {"genre": "jazz"}},
        {"item": "a", "time": 0, "features": {}},
    ]
    assert log.each("propensity") == [0.25]


def test_a_row_whose_item_is_not_among_its_candidates_is_a_dead_letter_with_its_line(tmp_path):
    (path := tmp_path / "log.csv").write_text(f'user,item,time,ms,c\nu,a,{at(0)},1,"a,b"\nu,z,{at(1)},1,"a,b"')
    result = run_files([path], plan_of(PLAIN + 'candidates = "c"'))
    assert [(letter["line"], letter["field"]) for letter in result.values("dead_letters")] == [(3, "item")]


def test_drawn_candidates_hide_the_logged_item_among_uniform_others(tmp_path):
    rows = [f"u{n},{n % 30},{at(n)},0" for n in range(3000)]
    log = read_log(tmp_path, "\n".join(["user,item,time,ms", *rows]), PLAIN + "candidates = 5")
    candidate_sets = [(shown["item"], shown["candidates"]) for shown in log.impressions]
    assert (set(log.each("propensity")), {len(set(ids)) for _, ids in candidate_sets}) == ({0.2}, {5})
    slots = Counter(ids.index(item) for item, ids in candidate_sets)
    others = Counter(id for item, ids in candidate_sets for id in ids if id != item)
    assert (len(slots), len(others)) == (5, 30)
    assert min(chisquare(list(counts.values())).pvalue for counts in (slots, others)) > 0.001
    assert read_log(tmp_path, "\n".join(["user,item,time,ms", *rows[::-1]]), PLAIN + "candidates = 5") == log


def test_a_sample_keeps_whole_users_and_lies_inside_a_larger_one(tmp_path):
    content = "\n".join(["user,item,time,ms", *(f"{n % 1000},a,{at(n)},1" for n in range(2000))])
    small, large = (read_log(tmp_path, content, PLAIN + f"sample = {share}") for share in (0.1, 0.5))
    assert set(Counter(small.each("user")).values()) == {2}
    assert set(small.each("user")) < set(large.each("user"))
    assert abs(len(small.impressions) / 2 - 100) < 4 * math.sqrt(1000 * 0.1 * 0.9)
    assert small.filtered + len(small.impressions) == 2000


SHOWN = f"id,user,item,time\n1,u,a,{at(0)}\n2,u,a,{at(100)}\n3,v,a,{at(0)}\n"


def with_plays(folder, plays, keys, more=""):
    (folder / "log.csv").write_text(SHOWN), (folder / "plays.csv").write_text(plays)
    settings = f'[log]\nid = "id"\nuser = "user"\n{more}\n[log.plays]\nfile = "{folder}/plays.csv"\n{keys}'
    return run_files([folder / "log.csv"], plan_of(settings + '\nseconds_played = "s"'))


def test_plays_that_name_their_impression_add_up(tmp_path):
    result = with_plays(tmp_path, "of,s\n1,20\n1,20\n3,5\n9,1\n2,x", 'impression = "of"')
    assert result.listen_s == {"1": 40, "2": 0, "3": 5}
    letters = [(each["file"], each["line"], each["cause"]) for each in result.values("dead_letters")]
    assert letters == [(f"{tmp_path}/plays.csv", 5, "unmatched"), (f"{tmp_path}/plays.csv", 6, "invalid_field")]


BY_PAIR = 'user = "who"\nitem = "what"\ntime = "when"'
PAIRED = f"who,what,when,s\nu,a,{at(99)},1\nu,a,{at(100)},2\nu,a,{at(500)},4\nu,a,{at(500)},4\nv,a,{at(7)},8\n"


def test_other_plays_go_to_the_last_impression_of_their_user_and_item(tmp_path):
    result = with_plays(tmp_path, PAIRED + f"v,a,{at(-1)},16\nv,a,{at(20_000)},32", BY_PAIR)
    assert (result.listen_s, result.summary["duplicates"]) == ({"1": 1, "2": 6, "3": 8}, 1)
    assert [(each["line"], each["cause"]) for each in result.values("dead_letters")] == [
        (7, "unmatched"),
        (8, "past_window"),
    ]


def test_the_plays_of_a_filtered_impression_go_with_it(tmp_path):
    result = with_plays(tmp_path, PAIRED, BY_PAIR, 'filter = "id <> 2"')
    assert (result.listen_s, result.summary["filtered"], result.summary["dead_letters"]) == ({"1": 1, "3": 8}, 4, 0)


def test_plays_of_which_none_matches_are_refused(tmp_path):
    with pytest.raises(LongplayError, match="Write ids alike"):
        with_plays(tmp_path, "of,s\n001,20", 'impression = "of"')


def test_with_no_user_rows_that_look_alike_are_different_strangers(tmp_path):
    rows = [{"item": "a", "time": at(0), "ms": ms} for ms in (1000, 0, 3000)]
    (tmp_path / "log.json").write_text(json.dumps(rows))
    result = run_files([tmp_path / "log.json"], plan_of('[log]\nms_played = "ms"'))
    assert (list(result.listen_s.values()), result.summary["duplicates"]) == ([1, 0, 3], 0)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({}, '[log.plays]\nfile = "PLAYS"\nimpression = "of"\nms_played = "ms"'),
        ({"minutes": 0.5}, 'seconds_played = "s"\ncolumns.s = "minutes * 60"'),
        ({"play": {"ms": 30_000}}, 'ms_played = "play.ms"'),
        ({"msPlayed": 30_000}, 'ms_played = "ms_played"'),
    ],
)
def test_json_rows_that_look_like_impression_events_keep_their_listening_time(tmp_path, fields, settings):
    (plays := tmp_path / "plays.csv").write_text("of,ms\n1,30000")
    row = json.dumps({"id": 1, "time": at(0), "user": "u", "item": "a"} | fields)
    settings = '[log]\nid = "id"\nuser = "user"\n' + settings.replace("PLAYS", str(plays))
    assert read_log(tmp_path, row, settings, "log.jsonl").played == [30_000]


def with_tables(folder, settings, items="item,genre,Track Length,kind\na,jazz,60,x\nb,talk,3600,x\n"):
    (
        (folder / "items.csv").write_text(items),
        (folder / "users.csv").write_text("user,age,genre\n007,30,pop\n7,12,talk\n"),
    )
    return read_log(
        folder, PLAYS.replace(",Track Length", ",other"), PLAIN + settings.replace("TABLES", TABLES.format(folder))
    )


TABLES = 'users = "{0}/users.csv"\nitems = "{0}/items.csv"\n'


@pytest.mark.parametrize(
    ("expression", "items"),
    [
        ("age >= 18", "a"),
        ("age IS NULL", "c"),
        ("ms / 1000 >= 0.5 * track_length", "a"),
        ('item."Track Length" > 100', "b"),
        ("user.genre = item.genre", "b"),
        ("\"user.genre\" = 'pop'", "a"),
        ("kind = 'song'", "a"),  # the log's own comes first
        ("item.kind = 'x'", "ab"),
    ],
)
def test_a_filter_may_use_the_tables_of_users_and_items(tmp_path, expression, items):
    log = with_tables(tmp_path, f"TABLES filter = '''{expression} '''")
    assert ("".join(log.each("item")), log.filtered, log.letters) == (items, 3 - len(items), [])


def test_a_derived_column_may_use_them_too_and_finds_them_by_a_derived_id(tmp_path):
    settings = 'TABLES context = ["share"]\n[log.columns]\nitem = "upper(item)"\nshare = "ms / 1000 / track_length"'
    log = with_tables(tmp_path, settings, "item,Track Length\nA,60\nB,10\n")
    assert [context.get("share") for context in log.each("context")] == [0.5, 0.5, None]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("filter = \"genre = 'pop'\"", "write user.genre or item.genre"),
        ('[log.columns]\nx = "track_length"\nitem = "\'a\'"', "Derive item before it"),
    ],
)
def test_a_column_of_theirs_that_cannot_be_found_for_sure_is_refused(tmp_path, settings, words):
    with pytest.raises(SettingsError, match=words):
        with_tables(tmp_path, f"TABLES {settings}")


@pytest.mark.parametrize(("unit_ms", "settings"), [(1000, 'time_format = "%s"'), (1, "")])
@pytest.mark.parametrize("candidates", ["", '\ncandidates = "all"'])
def test_times_may_count_from_the_logs_own_start(tmp_path, unit_ms, settings, candidates):
    times_s = [40_000, 900_000, 1_500_000, 3_999_999, 5_000_000]
    rows = [f"u,a,{time_s * 1000 // unit_ms},1000" for time_s in times_s]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time,ms", *rows]))
    result = run_files([tmp_path / "log.csv"], plan_of(PLAIN + settings + candidates))
    assert (result.listen_s, result.summary["dead_letters"]) == ({f"u:a:{1000 * each}": 1 for each in times_s}, 0)


@pytest.mark.parametrize("word", ["NULL", "\\N", "NA"])
def test_an_id_that_may_mean_none_gets_a_warning_with_a_filter_that_works(tmp_path, word):
    content = f"user,item,time,ms\n1,a,{at(0)},1\n{word},b,{at(1)},1\n{word},c,{at(2)},1"
    [warning] = (log := read_log(tmp_path, content)).warnings
    assert (log.each("user"), f"line 3: user is {word}" in warning) == (["1", word, word], True)
    log = read_log(tmp_path, content, f"{PLAIN}filter = '''{warning.split('filter: ')[1]}'''")
    assert (log.each("user"), log.filtered, log.warnings) == (["1"], 2, [])


@pytest.mark.parametrize(
    ("expression", "items", "warns"),
    [
        ("ms > '00:01:00'", "abc", True),
        ("'00:01:00' <= \"ms\"", "abc", True),
        ("ms <> '0:00:30'", "bc", False),
        ("CAST(ms AS TIME) > TIME '00:01:00'", "bc", False),
    ],
)
def test_a_length_of_time_that_sql_compares_as_text_gets_a_warning(tmp_path, expression, items, warns):
    content = f"user,item,time,ms\nu,a,{at(0)},0:00:30\nu,b,{at(1)},0:02:15\nu,c,{at(2)},1:00:00"
    log = read_log(tmp_path, content, f"{PLAIN}filter = {json.dumps(expression)}")
    assert (log.each("item"), ["as text" in each for each in log.warnings]) == (list(items), [True] * warns)


def test_an_id_with_more_digits_than_a_float_has_is_refused_and_a_round_one_is_not(tmp_path):
    log = read_log(tmp_path, f"user,item,time,ms\n1e+05,a,{at(0)},1\n1e+17,a,{at(1)},1\n1.5e+21,a,{at(2)},1")
    assert (log.each("user"), [letter["line"] for letter in log.letters]) == (["1e+05"], [3, 4])


def test_a_misspelt_column_of_the_items_gets_its_name(tmp_path):
    (tmp_path / "i.csv").write_text("item,kind\na,song")
    settings = f"{PLAIN}items = '{tmp_path / 'i.csv'}'\nfilter = 'item.kindd IS NULL'"
    with pytest.raises(LongplayError, match=r'Did you mean "item\.kind"'):
        read_log(tmp_path, f"user,item,time,ms\nu,a,{at(0)},1", settings)
