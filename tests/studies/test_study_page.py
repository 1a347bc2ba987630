"""The study's page in Chromium, given results that are made by hand."""

import re
from contextlib import ExitStack
from itertools import combinations

import pytest
from playwright.sync_api import expect

from longplay.answer.head_to_head_sentence import messages
from longplay.cli.study_run import show_study
from longplay.schemas.study import HeadToHead, RankerLift, RankerResult
from tests.support.answers import BAIT, study_of, verdict
from tests.support.browser import chromium, opened
from tests.support.pages import assert_across_the_screen, assert_whole, study_page_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page_of(browser, tmp_path):
    def open_page(study, **options):
        page = stack.enter_context(opened(browser, study_page_of(tmp_path, study), **options))
        page.locator("details").evaluate_all("all => all.forEach((each) => (each.open = true))")
        page.wait_for_selector(".hm image")
        return page

    with ExitStack() as stack:
        yield open_page


def head_to_head(policies):
    """Every policy beats popularity on the goal's metric."""
    rankers = {}
    for name, each in policies.items():
        gain = each.lifts["saved"].relative
        lift = RankerLift(gain, gain - 0.1, gain + 0.1, "better", None)
        rankers[f"policies.{name}"] = RankerResult({"saved": 0.1 * (1 + gain)}, {"popularity": {"saved": lift}})
    rankers["popularity"] = RankerResult({"saved": 0.1}, {})
    found = HeadToHead(messages=[], notes=[], measure="precision_at_1", metric="saved", rankers=rankers, slots={})
    found.messages = messages(found)
    return found


def test_with_a_goal_the_study_has_one_headline_and_says_no_yes_to_a_rejected_policy(page_of):
    page = page_of(study_of(BAIT, head_to_head=head_to_head(BAIT)))
    [headline] = page.locator(".answer").all_inner_texts()
    assert headline.strip().startswith("Ship mixed")
    findings = page.locator("#head-to-head .finding p").all_inner_texts()
    assert [re.split("[.,]", each)[0] for each in findings] == [
        "mixed: yes",
        "bold: yes",
        "saves_only: the goal rejects it",
    ]
    rankers = page.locator("#head-to-head td:first-child").all_inner_texts()
    assert rankers == ["mixed", "bold", "saves_only", "popularity"]
    assert page.locator('details [data-label="policy"]').first.inner_text() == "mixed"


@pytest.mark.parametrize("width", [1200, 390])
def test_the_names_of_eight_policies_that_earn_alike_do_not_overlap(page_of, width):
    policies = {f"a_policy_with_a_long_name_{n}": verdict("wait", 0.3 + n / 1000, -0.04) for n in range(8)}
    plot = page_of(study_of(policies), width=width).locator("[data-figure]").first
    names = plot.locator("text", has_text="a_policy")
    boxes = names.evaluate_all("all => all.map((each) => each.getBoundingClientRect())")
    assert len(boxes) == 8
    assert all(a["bottom"] <= b["top"] or b["bottom"] <= a["top"] for a, b in combinations(boxes, 2))
    assert max(box["bottom"] for box in boxes) <= plot.locator(".nsewdrag").bounding_box()["y"]
    assert_across_the_screen(names)
    assert len(set(plot.evaluate("chart => chart.data.slice(1).map((each) => each.marker.symbol)"))) == 8


def test_with_no_baseline_in_the_goal_each_table_names_its_reference_and_nothing_speaks_of_winners(page_of, capsys):
    study = study_of({"bold": BAIT["bold"]}, baseline="logged")
    show_study(study)
    on_page = page_of(study).inner_text("body")
    for text in on_page, capsys.readouterr().out:
        assert not re.search("baseline|winner", text)
        assert "No policy has met the goal so far. The settings already declare bold" in text
    assert on_page.count("lift over the logged traffic") == 2
    assert "above the 30 s model" in on_page


def test_on_a_phone_every_verdict_and_lift_is_on_the_screen_beside_its_row_s_name(page_of):
    policies = BAIT | {"a_policy_with_a_name_of_29_ch": verdict("ship", 0.7, -0.01, blend={"saved": 4, "played": 1})}
    page = page_of(study_of(policies, head_to_head=head_to_head(policies)), width=390)
    assert page.locator('[data-label="verdict"]').all_inner_texts() == ["ship", "ship", "wait", "reject"]
    assert_across_the_screen(page.locator("td:not(:empty), .ytick text"))
    assert page.locator(".wide").evaluate_all("all => all.every((each) => each.scrollWidth <= each.clientWidth)")
    assert_whole(page)


def test_the_plots_follow_a_switch_to_dark_mode_and_back(page_of):
    page = page_of(study_of(BAIT), color_scheme="light")
    for scheme, ink in ("dark", "rgb(255, 255, 255)"), ("light", "rgb(0, 0, 0)"):
        page.emulate_media(color_scheme=scheme)
        for plot in page.locator("[data-figure]").all():
            expect(plot.locator(".ytick text").first).to_have_css("fill", ink)


def test_a_command_in_a_warning_is_set_as_code(page_of):
    page = page_of(study_of(BAIT, warnings=["Run `longplay init <b>`."]))
    assert (page.inner_text("p code"), "`" in page.inner_text("body")) == ("longplay init <b>", False)
