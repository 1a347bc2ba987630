"""A finished backtest's report in Chromium, against the log that it was made from."""

import re
from collections import Counter
from datetime import datetime

import pytest
from pytest import approx

from harness.events import DAY, HOUR, START_MS, at, offered, stream, write_log
from harness.running import json_lines, longplay
from tests.support.pages import assert_whole, backtest, last, numbers, said, traces
from tests.support.planted import PlantedWorld

pytestmark = pytest.mark.slow


def square(page, name):
    return page.get_by_role("button", name=f"{name}:")


def assert_finished(page):
    assert not re.search(r"\byet\b|1970|Wait for|\bLive\b", page.inner_text("body"))
    assert_whole(page)


def test_every_warning_of_the_terminal_is_on_the_page_with_the_name_of_the_log(visit, tmp_path):
    rows = [f"{START_MS + 60_000 * n},u{n % 7},i{n % 5},{40 + n}" for n in range(60)]
    (tmp_path / "plays <b>.csv").write_text("\n".join(["at,who,what,seconds", *rows, "soon,u,i,1"]))
    (tmp_path / "s.toml").write_text('log = {time = "at", user = "who", item = "what", ms_played = "seconds"}')
    done = longplay("backtest", tmp_path / "plays <b>.csv", "--config", tmp_path / "s.toml", "--out", tmp_path / "out")
    page = visit((tmp_path / "out/report.html").as_uri())
    warnings = [line.removeprefix("Warning: ") for line in done.stderr.splitlines() if line.startswith("Warning")]
    assert all(each in page.text_content("#warnings") for each in warnings)
    assert "Check the unit" in warnings[0]
    for words in warnings[0], "1 of the log's events could not be used", "line 62":
        assert words in page.inner_text("#warnings")
    assert "Report on plays <b>.csv" in page.inner_text("header")
    assert page.locator(".badge.well").count() == 0


def test_counts_are_those_of_the_log_however_old_its_streams_are(visit, tmp_path):
    settings = 'groupings.taste = {users = 3, items = 4, every = "7d", starts = 2}\nrewards.r = {kind = "threshold"}'
    result = backtest(tmp_path, PlantedWorld(impressions=4000, users=30, items=24, days=90).events(), settings)
    page, streams = visit(result.address), [each for each in json_lines(tmp_path / "rewards.jsonl") if each["listen_s"]]
    by_item = Counter(each["item"] for each in streams)
    shown = {line.locator("bdi").inner_text(): numbers(line)[1] for line in page.locator("#top-items li").all()}
    assert len(shown) > 15
    assert shown == {item: by_item[item] for item in shown}

    page.get_by_role("button", name="Streams", exact=True).click()
    since = datetime.fromisoformat(last(result, "groups")["since"])
    recent = sum(datetime.fromisoformat(each["time"]) >= since for each in streams)
    assert f"The {recent:,} streams since {since:%Y-%m-%d %H:%M} UTC" in page.inner_text("#clusters")
    assert sum(map(int, page.locator(".heat button").all_inner_texts())) == recent < len(streams) / 2
    assert page.inner_text(".badge.well") == "No check failed"
    assert_finished(page)


def test_clusters_of_features_are_named_by_value_and_one_with_no_stream_is_empty(visit, tmp_path):
    def play(n):
        country, long_id = ["SE", "BR"][n % 2], f"{'x' * 90}{n % 3}{'x' * 90}"
        candidates = [{"id": long_id, "features": {"year": 1990 + n % 4 // 2 + 10 * (n % 2)}}]
        fields = {"user": n % 30, "item": long_id, "context": {"country": country}, "candidates": candidates}
        return stream(n, n * 600, 3000 if country == "SE" else 60, **fields)

    settings = 'groupings.g = {method = "feature", user_feature = "country", item_feature = "year", items = 2}'
    settings += '\nrewards.played.kind = "threshold"\nmoments.prior_streams = 0.001'
    page = visit(backtest(tmp_path, [each for n in range(400) for each in play(n)], settings).address)
    assert square(page, "SE on 1990 to 1991").inner_text() == "50 min"
    assert square(page, "BR on 2000 to 2001").inner_text() == "60 s"
    assert square(page, "SE on 2000 to 2001").inner_text() == "empty"
    rows = [" ".join(text.split()) for text in page.locator(".heat .row:not(.column)").all_inner_texts()]
    assert sorted(rows) == ["BR short streams favour 2000 to 2001", "SE long streams favour 1990 to 1991"]
    assert "users by country, and columns groups of items by year" in page.inner_text("#clusters")
    assert "member" not in page.inner_html("#clusters")
    assert len(set(page.locator("#top-items li bdi").all_inner_texts())) == 3, "ids that differ only in the middle"


def test_a_replay_is_on_the_page(visit, tmp_path):
    shown = {"propensity": 0.5, "candidates": offered("a", "b")}
    events = [each for n in range(400) for each in stream(n, n * 60, 20 + n % 30, item="ab"[n % 2], **shown)]
    result = backtest(tmp_path, events, flags=["--replay"])
    found = result.summary["replay"]["even"]["stream_30s"]
    row = visit(result.address).locator(".replay tr", has_text="even")
    assert numbers(row) == approx([found["mean"], found["se"], found["kept"]], rel=0.005)


def test_a_short_log_says_that_its_grouping_was_never_fitted_and_what_to_do(visit, tmp_path):
    page = visit(backtest(tmp_path, [*stream(1, 0, 60), *stream(2, HOUR, 60)]).address)
    for words in (
        "taste was never fitted",
        "écouté compared each stream with all streams",
        '"every" in [groupings.taste]',
    ):
        assert words in page.inner_text("#warnings")
    assert_finished(page)


def test_a_log_with_nothing_usable_says_so(visit, tmp_path):
    log = write_log(tmp_path / "log.jsonl", [{"id": 1, "time": at(DAY), "item": "a", "user": "u", "propensity": 7}])
    assert longplay("backtest", log, "--out", tmp_path).exit_code == 1
    page = visit((tmp_path / "report.html").as_uri())
    assert said(page) == "The log has no usable impression."
    assert "propensity" in page.inner_text("#warnings")
    assert_finished(page)


def test_with_many_policies_it_says_what_was_not_compared_or_kept_and_no_colour_repeats(visit, tmp_path):
    settings = 'groupings.g = {users = 2, items = 2, starts = 1}\nshadow = {period = "1d", reward_models = false}\n'
    settings += "".join(f'rewards.r{n} = {{kind = "threshold", seconds = {30 + n}}}\n' for n in range(5))
    settings += "".join(f'policies.p{n} = {{reward = "r0", epsilon = {0.1 + n / 30}}}\n' for n in range(24))
    result = backtest(tmp_path, PlantedWorld(impressions=3000, users=30, items=24, days=4).events(), settings)
    page = visit(result.address)
    leader = said(page).split()[0]
    pairs = [(each["policy"], each["against"]) for each in result.summary["comparisons"] if each["metric"] == "r0"]
    uncompared = 23 - sum(leader in pair and "logged" not in pair for pair in pairs)
    assert re.search(rf"It is not compared directly with p\d+, p\d+ or {uncompared - 2} others\.", said(page))
    assert "There is no Lift here. It is kept for at most 100" in page.inner_text("#clusters")
    lines = traces(page, "history")
    grey = lines["As logged"]["line"]["color"]
    colours = Counter(each["line"]["color"] for name, each in lines.items() if name.startswith("p"))
    assert (colours.pop(grey), sorted(colours.values())) == (16, [1] * 8)
    assert lines[leader]["line"]["color"] != grey
    assert_whole(page)


def test_a_check_that_fails_or_has_not_run_is_on_the_page_and_nothing_there_is_green(visit, tmp_path):
    candidates = [{"id": "a", "scores": {"s": 0}}, {"id": "b", "scores": {"s": 1}}]
    fields = {"propensity": 0.5, "candidates": candidates}
    items = ["ab"[n % 3 > 0] for n in range(3000)]  # half of the rows of a are lost
    events = [e for n, item in enumerate(items) for e in stream(n, 60 * n, 60 * (item == "b"), item=item, **fields)]
    settings = 'goal.metric = "r"\nrewards.r.kind = "threshold"\npolicies.ranker.scores = "s"'
    page = visit(backtest(tmp_path, events, settings).address)
    checks = [" ".join(line.split()) for line in page.locator("#health p.check").all_inner_texts()]
    assert [line.split(":")[1].split()[0] for line in checks] == ["not", "failed", "not", "passed"]
    assert "The log is whole: failed The mean weight is 1.300, not 1." in checks[1]
    assert "The mean weight is 1.300" in page.inner_text("#goal-answer")
    assert (page.locator(".badge.good").count(), "No check failed" in page.inner_text("#health")) == (0, False)
    assert_finished(page)


def test_the_catalogue_s_coverage_is_that_of_the_log_s_candidates(visit, tmp_path):
    catalogue = [{"item": item, "time": at(0), "features": {"genre": "g"}} for item in "abc"]
    shown = [each for n in range(50) for each in stream(n, HOUR + n, 60, item="a", candidates=offered(*"abcd"))]
    result = backtest(tmp_path, catalogue + shown)
    assert (result.summary["looked_up"], result.summary["unknown_items"]) == (200, 50)
    assert numbers(visit(result.address).locator(".counts div", has_text="In the catalogue")) == [75, 200, 50]
