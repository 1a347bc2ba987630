"""With a goal, the report and the terminal follow it: one headline, one reference, and the policies in its order."""

import re

import pytest
from playwright.sync_api import expect

from harness.events import offered, stream
from longplay.cli.display import show_summary
from longplay.schemas.goal import RelativeLift
from longplay.schemas.monitor import GroupCell, GroupsRecord
from longplay.schemas.summary import CellEstimates, EstimateRecord
from tests.support.answers import BAIT, TIME, rollout_of, settings_of, summary_of, verdict
from tests.support.pages import (
    assert_across_the_screen,
    assert_whole,
    backtest,
    dashboard_of,
    flat,
    report_of,
    row,
    traces,
)

pytestmark = pytest.mark.slow

ORDER = ["mixed", "bold", "saves_only"]


@pytest.fixture
def report(visit, tmp_path):
    def open_page(policies, *records, more="", width=1200, **fields):
        board = dashboard_of([summary_of(policies, **fields), *records], settings_of(policies, more))
        return visit(report_of(tmp_path, board), width=width)

    return open_page


def first_lines(locator):
    return [text.splitlines()[0] for text in locator.all_inner_texts()]


def test_the_report_has_one_headline_and_one_reference_and_the_goal_s_order(report):
    page = report(BAIT)
    [headline] = page.locator(".answer h2").all_inner_texts()
    assert headline.startswith("Ship mixed: +60% saved")
    assert " leads " not in page.inner_text("body")
    assert first_lines(page.locator("#goal tbody th")) == ORDER
    assert first_lines(page.locator(".ranks tbody th")) == [*ORDER, "base", "As logged"]
    assert page.locator("#segments thead th").all_inner_texts() == ["tier", *ORDER]
    for part in "#goal tbody tr", ".ranks tbody tr", "#segments tbody td":
        assert "+60%" in page.locator(part).first.inner_text()
    assert "+220%" not in page.inner_text("body"), "that is its lift over what was logged"
    assert row(page, "mixed").locator(".badge.good").count() == 1
    assert row(page, "saves_only").locator(".good").count() == 0
    assert "on the goal: reject" in row(page, "saves_only").inner_text()

    page.get_by_role("button", name="played").click()
    expect(page.locator("#leaderboard h2")).to_have_text("Each policy on played")
    assert first_lines(page.locator(".ranks tbody th"))[:3] == ORDER
    page.get_by_role("button", name="saved").click()
    page.get_by_label("Against").select_option("logged")
    expect(row(page, "mixed")).to_contain_text("+220%")
    assert page.inner_text("#warnings") == ""


def test_the_terminal_prints_what_decides_and_with_details_the_rest_in_the_same_terms(capsys):
    show_summary(summary_of(BAIT), json=False)
    brief = capsys.readouterr().out
    assert brief.startswith("Ship mixed: +60% saved")
    assert ("SNIPS" in brief, "by tier" in brief, "add --details" in brief) == (False, False, True)
    assert len(brief.splitlines()) <= 24

    show_summary(summary_of(BAIT), json=False, details=True)
    whole = capsys.readouterr().out
    assert "by tier" in whole
    assert " leads " not in whole
    leaderboard = [flat(line) for line in whole.partition("SNIPS")[2].splitlines()[1:5]]
    assert [line.split()[0] for line in leaderboard] == [*ORDER, "base"]
    assert "+60% +58% to +62% better" in leaderboard[0]
    assert "reference" in leaderboard[3]


def test_among_thirteen_policies_the_one_to_ship_has_a_colour_a_label_and_the_first_place_in_each_legend(report):
    policies = {f"p{n}": verdict("reject", 1 + n / 10, -0.2 - n / 100) for n in range(11)} | {"mixed": BAIT["mixed"]}
    sums = {"n": 200, "ips": 0.3, "mean_weight": 1.0, "ess": 200.0, "logged": 0.1}
    periods = [
        EstimateRecord(**sums, time=TIME, period=TIME, policy=name, metric="saved", final=True)
        for name in ["base", *policies]
    ]
    for width in 1200, 390:
        page = report(policies, *periods, width=width)
        colours = [each["marker"]["color"] for each in traces(page, "trade-off-0").values()]
        assert colours.count(traces(page, "trade-off-0")["mixed"]["marker"]["color"]) == 1
        for chart in "#trade-off-0-chart", "#history-chart":
            assert page.locator(f"{chart} .legendtext").first.text_content() == "mixed"
        assert "base" in page.locator("#history-chart .legendtext").all_text_contents()
        label = page.locator("#trade-off-0-chart .annotation-text", has_text="mixed: ship")
        assert_across_the_screen(label)


def test_a_wait_says_whether_more_impressions_would_prove_or_reject(report):
    page = report(BAIT | {"saves_only": verdict("wait", 1.2, -0.06, more_impressions=7000)})
    assert [flat(text) for text in page.locator('#goal [data-label="Verdict"]').all_inner_texts()[1:]] == [
        "wait about 5,000 more impressions should prove it",
        "wait about 7,000 more impressions should reject it",
    ]


@pytest.mark.parametrize(
    ("lift", "cause"),
    [
        (RelativeLift(0.0, -0.9, 2.5), "there is too little data"),
        (RelativeLift(0.0, -1.0, None), "there is too little data"),
        (RelativeLift(0.0, -0.01, 0.01), "that is too near a limit"),
    ],
)
def test_too_little_data_is_not_called_too_near_a_limit(report, lift, cause):
    page = report({"bold": verdict("wait", 0, 0, lifts={"saved": lift, "played": RelativeLift(0.0, -0.01, 0.01)})})
    assert cause in page.inner_text("#goal-answer")


@pytest.mark.parametrize(
    ("fields", "beginning"),
    [
        ({}, "No verdict, and waiting will not help: bold cannot be judged on the goal. No impression has both"),
        ({"propensity": 0.5, "candidates": offered("a", "b")}, "Wait: bold cannot be judged on the goal. The effect"),
    ],
)
def test_a_reader_is_told_to_wait_only_if_that_can_help(visit, tmp_path, fields, beginning):
    events = [each for n in range(20) for each in stream(n, 60 * n, 60, **fields)]
    page = visit(backtest(tmp_path, events, settings_of(["bold"])).address)
    assert flat(page.inner_text("#goal-answer")).startswith(beginning)
    assert_whole(page)


def test_lifts_by_co_cluster_are_over_the_baseline_on_a_scale_that_ends_at_losing_everything(report):
    def cells(*values):
        lifts = [value - 0.05 for value in values]
        return {"saved": CellEstimates([0, 1], [0, 0], [500] * 2, list(values), lifts, [0.01] * 2, [300.0] * 2)}

    groups = GroupsRecord(TIME, "g", [1, 1], [1], [GroupCell(user, 0, 60.0, 1.0, 0.1, 9.0, 9) for user in (0, 1)])
    by_policy = {"base": cells(0.1, 0.1), "mixed": cells(0.621, 0.05)}
    page = report(BAIT, groups, more="groupings.g = {users = 2, items = 1}", cells={"g": by_policy})
    page.get_by_role("button", name="Lift").click()
    assert "Lift of mixed over base" in page.inner_text("#clusters")
    assert page.locator(".heat button").all_inner_texts() == ["+521%", "−50%"]
    assert page.locator(".scale span").all_inner_texts()[:2] == ["−100%", "+521%"]


@pytest.mark.parametrize("name", ["mixed", "a_policy_with_a_name_of_29_ch", "W" * 64])
def test_on_a_phone_every_lift_and_name_is_on_the_screen_with_no_scrolling_sideways(report, name):
    policies = {f"p{n}": BAIT["saves_only"] for n in range(5)} | {name: BAIT["mixed"]}
    page = report(policies, width=390, rollout=rollout_of(name))
    page.click("#leaderboard summary")
    for part in "#rollout", "#goal", "#leaderboard", "#segments":
        assert_across_the_screen(page.locator(f"{part} tbody :is(th, td)"))
    assert page.locator(".scroll:has(table)").evaluate_all("all => all.every((e) => e.scrollWidth <= e.clientWidth)")
    label = "cell => getComputedStyle(cell, '::before').content"
    for part, heading, lift in ("#rollout", "Lift", "−95%"), ("#segments", name, "+60%"):
        first = page.locator(f"{part} tbody td").first
        assert (first.evaluate(label), first.locator("b").inner_text()) == (f'"{heading}"', lift)
    assert_whole(page)


def test_a_table_that_is_too_wide_for_a_desktop_keeps_its_rows_names_when_it_scrolls(report):
    page = report({f"a_policy_with_a_long_name_{n}": BAIT["mixed"] for n in range(12)})
    table = page.locator("#segments .scroll")
    assert table.evaluate("area => { area.scrollLeft = area.scrollWidth; return area.scrollLeft; }") > 500
    names = page.locator("#segments tbody th")
    assert_across_the_screen(names)
    assert re.match("free", names.first.inner_text())
