"""The live page in Chromium, given what a server in trouble would know. test_live_page.py has a real one."""

import re

import pytest
from msgspec import structs
from playwright.sync_api import expect

from longplay.config.settings import ServeSettings
from longplay.dashboard.present import ServerStatus
from longplay.dashboard.state import time_ms
from longplay.dashboard.view import view_json
from longplay.schemas.alerts import DATA_LOST, KINDS, ROLLED_BACK, ROLLOUT_HARMS, STALE_SNAPSHOT, Ends
from longplay.schemas.goal import Challenger
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.results import Exclusion
from longplay.schemas.rollout import ArmUsers, Look
from longplay.schemas.summary import Check, EstimateRecord
from longplay.serving.server import start_dashboard
from tests.support.answers import BAIT, CHECKS, TIME, rollout_of, settings_of, summary_of, verdict
from tests.support.pages import assert_whole, dashboard_of, flat, report_of

pytestmark = pytest.mark.slow

SETTINGS = settings_of(BAIT, 'join = {window = "1h", grace = "30s"}')
NOW_MS = time_ms("2026-01-02T04:04:40Z")
WELL = HealthRecord(TIME, [])


@pytest.fixture(scope="module")
def address():
    return start_dashboard(dashboard_of([]), ServeSettings(port=0))


@pytest.fixture
def live(visit, address):
    def open_page(records, **status):
        usual = {"now_ms": NOW_MS, "serving": "base"}
        view = view_json(dashboard_of([WELL, *records], SETTINGS), ServerStatus(**usual | status))
        page = visit(address)
        page.route("**/view.json", lambda route: route.fulfill(body=view))
        page.reload()
        expect(page.locator("header")).to_contain_text("serving base")
        return page

    return open_page


def in_force(rollout):
    return lambda measured, is_behind: rollout


def assert_not_green(page):
    assert page.locator(".badge.well").count() == 0
    assert_whole(page)


def test_when_all_is_well_the_page_is_green_and_has_no_notice(live):
    page = live([summary_of(BAIT, last_impression="2026-01-02T04:04:00Z")])
    assert (page.title(), page.inner_text("#warnings")) == ("longplay", "")
    assert page.inner_text(".badge.well") == "No check is failing"
    assert "Live · serving base · impressions up to 2026-01-02 03:04 UTC" in page.inner_text("header")


def test_a_harmful_rollout_and_lost_data_each_get_a_red_notice_at_the_top_and_are_in_the_title(live):
    harm = ROLLOUT_HARMS.alert(NOW_MS, "It is worse.", about="r")
    page = live([summary_of(BAIT), harm, DATA_LOST.alert(NOW_MS, "Gone.")], rollout=in_force(rollout_of()))
    notices = page.locator("#warnings .notice.critical")
    assert notices.all_inner_texts() == [
        "A rollout harms the goal. This was reported at 2026-01-02 04:04 UTC: It is worse.",
        "Data lost. This was reported at 2026-01-02 04:04 UTC: Gone.",
    ]
    expect(notices.last).to_be_in_viewport()
    assert page.title() == "⚠ A rollout harms the goal · Data lost · longplay"
    assert page.inner_text("#rollout .head .badge.bad") == "harmful"
    assert_not_green(page)


def test_every_kind_of_critical_alert_gets_a_notice_while_it_is_active(live):
    kinds = [kind for kind in KINDS.values() if kind.severity == "critical"]
    records = [summary_of(BAIT), *(kind.alert(NOW_MS, "Act.", about="r") for kind in kinds)]
    standing = [kind.name for kind in kinds if kind.ends is Ends.WITH_CAUSE]
    noticed = set()
    mismatch = Look(TIME, 0.5, {"treatment": 90, "control": 900}, ArmUsers(treatment=90, control=900, mismatch=-0.8))
    for rollout in rollout_of(look=mismatch), rollout_of(state="rolled_back", share=0):
        page = live(records, standing=standing, rollout=in_force(rollout))
        titles = [text.removesuffix(". ") for text in page.locator("#warnings .critical b").all_text_contents()]
        assert all(title in page.title() for title in titles)
        noticed |= set(titles)
    assert noticed == {kind.title for kind in kinds}


def test_the_alert_of_a_rollout_that_has_been_replaced_gets_no_notice(live):
    page = live([summary_of(BAIT), ROLLED_BACK.alert(NOW_MS, "Old.", about="earlier")])
    assert (page.title(), page.inner_text("#alerts li p")) == ("longplay", "Old.")


def test_the_rollout_s_card_says_when_it_rolled_back(live):
    rollout = rollout_of(state="rolled_back", share=0, rolled_back="2026-01-02T03:59:30Z")
    page = live([summary_of(BAIT)], rollout=in_force(rollout))
    assert "The rollout of mixed against base rolled back at 2026-01-02 03:59 UTC." in page.inner_text("#rollout")


def test_a_tab_in_the_background_still_learns_of_trouble(visit):
    board = dashboard_of([WELL, summary_of(BAIT)], SETTINGS)
    page = visit(start_dashboard(board, ServeSettings(port=0)))
    page.clock.install()
    page.reload()
    expect(page.locator(".badge.well")).to_be_visible()
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    board.add(DATA_LOST.alert(NOW_MS, "Gone."))
    page.route("**/view.json", lambda route: route.fulfill(body=view_json(board)))
    page.clock.fast_forward("05:00")
    expect(page).to_have_title("⚠ Data lost · longplay")


def test_when_the_traffic_stops_the_page_says_since_when_and_its_time_stands_still(live):
    page = live([summary_of(BAIT, last_impression="2026-01-02T01:30:00Z")])
    assert page.inner_text("#warnings").startswith("No impression since 2026-01-02 01:30 UTC.")
    assert "impressions up to 2026-01-02 01:30 UTC" in page.inner_text("header")
    assert_not_green(page)


def test_a_refused_token_is_not_taken_for_a_dead_server(visit):
    token = "a-token-of-16-characters"
    address = start_dashboard(dashboard_of([WELL, summary_of(BAIT)], SETTINGS), ServeSettings(port=0, token=token))
    page = visit(address.replace("//", f"//me:{token}@"))
    expect(page.locator(".badge.well")).to_be_visible()
    page.context.set_extra_http_headers({"Authorization": "Bearer one-that-is-outdated"})
    expect(page.locator("#warnings")).to_contain_text("The server refuses the token")
    assert "give [serve] token as the password" in page.inner_text("#warnings")
    assert "Not live" in page.inner_text("header")
    page.route("**/view.json", lambda route: route.fulfill(status=502))
    expect(page.locator("#warnings")).to_contain_text("The server answers with status 502")
    assert_not_green(page)


@pytest.mark.parametrize(
    ("is_just_back", "words"), [(True, "reconnect by themselves"), (False, "Start longplay worker")]
)
def test_silent_workers_are_to_be_started_unless_kafka_has_just_returned(live, is_just_back, words):
    silence = "No worker has reported. Start `longplay worker`."
    page = live([summary_of(BAIT)], silence=silence, is_kafka_just_back=is_just_back)
    assert words in page.inner_text("#warnings")
    assert ("Start" in page.inner_text("body")) != is_just_back
    assert "Not live" in page.inner_text("header")
    assert_not_green(page)


def test_before_the_first_impression_closes_the_page_says_when_results_are_due(live):
    times = {"first_impression": "2026-01-02T03:50:10Z", "last_impression": "2026-01-02T04:04:00Z"}
    page = live([summary_of({}, impressions=0, open_impressions=40, **times)])
    for part in "#warnings", "#listening":
        assert "The first results are due by 2026-01-02 04:51 UTC." in page.inner_text(part)
    assert "Nothing has been streamed" not in page.inner_text("body")


def test_an_alert_that_two_servers_raise_is_shown_once_and_names_both(live):
    def stale(server, age_s):
        return structs.replace(STALE_SNAPSHOT.alert(NOW_MS - 1000 * age_s, "Late.", about=server), server=server)

    page = live([summary_of(BAIT), stale("<b>", 0), stale("a", 2), stale("c", 7200)], standing=["stale_snapshot"])
    rows = page.locator("#alerts li").all()
    assert [row.locator(".server").all_inner_texts() for row in rows] == [["<b>", "a"], ["c"]]
    assert "when this was reported by <b>, a: Late." in page.inner_text("#health")


def test_an_excluded_range_is_a_labelled_band_in_the_value_over_time(visit, tmp_path):
    def period(hour):
        time = f"2026-01-01T{hour:02}:00:00Z"
        sums = {"n": 200, "ips": 0.3, "mean_weight": 1.0, "ess": 200.0, "logged": 0.1}
        return EstimateRecord(**sums, time=time, period=time, policy="mixed", metric="saved", final=True)

    excluded = Exclusion("2026-01-01T04:00:00Z", "2026-01-01T08:00:00Z", impressions=800, made=TIME)
    records = [summary_of(BAIT, excluded=[excluded]), *map(period, range(12))]
    chart = visit(report_of(tmp_path, dashboard_of(records, SETTINGS))).locator("#history-chart")
    label = chart.locator(".shape-label-text")
    expect(label).to_have_text("excluded")
    places = [
        point.bounding_box()["x"] for point in chart.locator(".scatterlayer .trace").first.locator(".point").all()
    ]
    assert len(places) == 8
    assert places[3] < label.bounding_box()["x"] < places[4]


def test_the_page_says_which_challengers_are_served_and_what_to_do_about_each_policy(live):
    policies = {
        "saves_only": verdict("reject", 1.2, -0.3, challenger=Challenger(0.05, {})),
        "bold": verdict("wait", 0.8, -0.04, advice="Make it one of [serve] challengers."),
        "mixed": verdict("ship", 0.6, -0.01, challenger=Challenger(0.1, {"saved": 0.03})),
    }
    summary = summary_of(policies, standing=["challenger_rejected"])
    page = live([summary], challengers={"mixed": 0.1, "saves_only": 0.05})
    assert "serving base · challengers mixed (10%), saves_only (5%)" in page.inner_text("header")
    served = page.locator("#goal .served").all_inner_texts()
    assert served == ["challenger, with 10% of requests", "challenger, with 5% of requests"]
    for words in "bold: Make it one of [serve] challengers.", "served until you take it out", "gives it −3.0% saved":
        assert words in page.inner_text("#goal")
    assert "A challenger is rejected" in page.inner_text("#health")
    assert_not_green(page)


def test_the_checks_stand_beside_the_verdicts_and_a_doubt_is_not_green(live):
    checks = CHECKS | {"whole_log": Check("in_doubt", "Rows may be lost.")}
    page = live([summary_of(BAIT, checks=checks)])
    button = page.locator("#goal").get_by_role("button", name="Checks on verdicts: 1 of 4 in doubt")
    expect(button).to_be_in_viewport()
    button.click()
    expect(page.get_by_text("Rows may be lost.")).to_be_in_viewport()
    assert_not_green(page)


def test_the_catalogue_s_coverage_is_among_the_counts_and_no_share_is_rounded_up_to_all(live):
    page = live([summary_of(BAIT, looked_up=100_000, unknown_items=3, judged_share=0.9999)])
    coverage = page.locator(".counts div", has_text="In the catalogue")
    assert (
        flat(coverage.inner_text()) == "In the catalogue 99.997% of 100,000 candidates 3 were bare ids that it lacked"
    )
    assert "99.99% of traffic can be judged" in page.inner_text("#leaderboard")
    assert not re.search(r"\b100%", page.inner_text("#health"))


def test_a_command_is_set_as_code_and_other_text_in_backticks_stays_as_it_is(live):
    alert = DATA_LOST.alert(NOW_MS, "The id `<i>` is lost. Run `longplay status <b>`.")
    page = live([summary_of(BAIT), alert], rollout=in_force(rollout_of()))
    assert page.inner_text("#alerts li p") == "The id `<i>` is lost. Run longplay status <b>."
    assert page.inner_text("#alerts code") == "longplay status <b>"
    assert page.inner_text("#rollout code") == "longplay rollback"
    assert "`longplay" not in page.inner_text("body")
