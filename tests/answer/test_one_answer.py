"""The terminal, the dashboard and the study's page, each given the same result. The expected text is worked by hand."""

import pytest
from msgspec import structs

from longplay.cli.display import show_summary
from longplay.cli.study_run import show_study
from longplay.schemas.goal import PolicyVerdict, RelativeLift, SegmentEstimate
from longplay.schemas.results import ListenTime
from longplay.schemas.rollout import ArmComparison, ArmUsers, ArmValue, Look, Rollout
from longplay.schemas.study import BASELINE, Measure, Model, Study, Verdict
from longplay.schemas.summary import Comparison, Estimate, Logged, SummaryRecord
from longplay.shadow.verdicts.goal import GoalSettings, conclude
from longplay.studies.page import study_html
from tests.support.browser import chromium, opened
from tests.support.pages import assert_whole, dashboard_of, flat, report_of, said

pytestmark = pytest.mark.slow

SETTINGS = """
rewards.saved.kind = "threshold"
rewards.played.kind = "threshold"
policies.mixed.blend = {saved = 4, played = 1}
policies.rare.reward = "saved"
"""
TIME = "2026-01-02T03:04:05Z"

# Python rounds 12.5 to 12 and a browser rounds it to 13. Only one of them gives 0 a sign.
GAIN = RelativeLift(relative=0.125, lower=0.004, upper=0.253)
COST = RelativeLift(relative=0.0, lower=-0.0312, upper=None)
UNKNOWN = RelativeLift(relative=None, lower=None, upper=None)
GOAL = conclude(
    GoalSettings(metric="saved", guardrails={"played": 0.05}),
    {
        "rare": PolicyVerdict(
            verdict="wait", blend={"saved": 1}, lifts={"saved": UNKNOWN, "played": UNKNOWN}, n=9, reason="It is odd."
        ),
        "mixed": PolicyVerdict(
            verdict="ship", blend={"saved": 4, "played": 1}, lifts={"saved": GAIN, "played": COST}, n=900
        ),
    },
    alpha=0.05,
)
SEGMENTS = {
    "tier": {"free": {"mixed": {"saved": SegmentEstimate(n=400, snips=0.8125, lift=0.3125, lower=0.1, upper=1)}}}
}
SUMMARY = SummaryRecord(
    agent="learn",
    time=TIME,
    impressions=900,
    listen_s=ListenTime(mean=None, std=None),
    goal=GOAL,
    segments=SEGMENTS,
    logged={"saved": Logged(n=900, mean=0.5)},
    policies={"mixed": {"saved": Estimate(n=900, snips=0.5625, ess=500, lower=0.51, upper=0.62)}},
    comparisons=[Comparison("mixed", "logged", "saved", 900, 0.0625, 0.002, 0.1265, "better", reference=0.5)],
    rollout=Rollout(
        id="r",
        policy="mixed",
        control="rare",
        share=0.9999,
        state="holding",
        step=0,
        started=TIME,
        message="It waits for a command.",
        look=Look(
            time=TIME,
            share=0.9999,
            impressions={"treatment": 8000, "control": 100},
            users=ArmUsers(treatment=4000, control=12),
            past_days=2.5,
        ),
        per_user={
            "listen_s_per_user": ArmComparison(ArmValue(900, 850, 950), ArmValue(1000, 990, 1010), -0.1, -0.15, -0.04),
            "days_per_user": ArmComparison(ArmValue(2.1, 2.0, 2.2), ArmValue(2.0, 1.9, 2.1), 0.05, -0.01, 0.11),
        },
        metrics={"saved": ArmComparison(ArmValue(0.3, 0.2, 0.4), ArmValue(0.8, 0.7, 0.9), -0.625, -0.7, -0.05)},
        harmed=["saved"],
    ),
)
STUDY = Study(
    goal=GOAL,
    segments=SEGMENTS,
    train_impressions=2700,
    test_impressions=900,
    test_from=TIME,
    ranked_users=50,
    duplicates=0,
    dead_letters=0,
    groupings={},
    models={
        BASELINE: Model("30 s", 0.5, {"saved": {"precision_at_1": Measure(0.5, 0, 0, 0)}}, {}, {}),
        "long": Model("long", 0.5, {"saved": {"precision_at_1": Measure(0.8, 0.625, -0.01, 1.3)}}, {}, {}),
    },
    notes=[],
    verdicts={"saved": Verdict(measure="precision_at_1", winner=None, message="On saved, nothing wins.")},
    settings=None,
    warnings=[],
)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    (folder / "study.html").write_text(study_html(STUDY), encoding="utf-8")
    with (
        chromium() as browser,
        opened(browser, report_of(folder, dashboard_of([SUMMARY], SETTINGS))) as report,
        opened(browser, (folder / "study.html").as_uri()) as study,
    ):
        study.locator("details").evaluate_all("all => all.forEach((each) => (each.open = true))")
        assert_whole(report)
        return {"report": flat(report.inner_text("body")), "study page": flat(study.inner_text("body"))}


@pytest.fixture
def shown(pages, capsys, monkeypatch):
    """The text that each of the four shows."""
    monkeypatch.setenv("COLUMNS", "100")
    show_summary(SUMMARY, json=False, details=True)
    terminal = flat(capsys.readouterr().out)
    show_study(STUDY)
    return pages | {"terminal": terminal, "study terminal": flat(capsys.readouterr().out)}


def test_all_say_the_same_about_the_goal(shown):
    sentence = (
        "Ship mixed: +12% saved, for +0.0% played (it may fall by 5%). Against the logged traffic, it is 95% sure of"
        " +0.4% to +25% on saved and −3.1% or more on played."
    )
    for where, text in shown.items():
        assert sentence in text, where
        assert "rare: It is odd." in text, where
        assert text.index(" ship ") < text.index(" wait "), where


@pytest.mark.parametrize(
    ("lift", "interval"), [("+12%", "+0.4% to +25%"), ("+0.0%", "−3.1% or more"), ("+62%", "+20% or more")]
)
def test_all_show_the_same_lifts_in_the_goal_and_the_segments(shown, lift, interval):
    for where, text in shown.items():
        assert (f"{lift} ({interval})" if where == "study page" else f"{lift} {interval}") in text, where


@pytest.mark.parametrize(
    "words",
    [
        "0.562 0.510 to 0.620 +12% +0.4% to +25%",
        "The rollout of mixed against rare holds at 99.99% of users. It waits for a command.",
        "−62% −70% to −5.0%",
        "Measured at 99.99% of users, up to 2026-01-02 03:04 UTC: 8,000 impressions of mixed, and 100 of rare.",
        "They had about 4,000 and 12 users. The metrics are adjusted by only 2.5 days of the users' own past.",
        "listen_s_per_user",
        "−10% −15% to −4.0%",
        "days_per_user",
        "+5.0% −1.0% to +11%",
    ],
)
def test_the_terminal_and_the_report_show_the_same_leaderboard_and_rollout(shown, words):
    assert words in shown["terminal"]
    assert words in shown["report"]


def test_with_no_goal_the_terminal_and_the_report_name_the_same_leader(tmp_path, capsys):
    sentence = "mixed leads on saved at 0.562, and beats the logged policy by +12% (95% sure of +0.4% to +25%)."
    summary = structs.replace(SUMMARY, goal=None)
    show_summary(summary, json=False)
    assert sentence in flat(capsys.readouterr().out)
    with chromium() as browser, opened(browser, report_of(tmp_path, dashboard_of([summary], SETTINGS))) as report:
        assert said(report) == sentence


def test_a_study_shows_the_same_lift_of_a_model_in_the_terminal_and_on_its_page(shown):
    assert "long +62% (−1.0% to +130%)" in shown["study terminal"]
    assert "long +62% (−1.0% to +130%)" in shown["study page"]
