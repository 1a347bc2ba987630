"""What a rollout knows of its users: their past, whether they come back, and each arm's share. All is simulated."""

import time

import msgspec
import numpy as np
import pytest
from pytest import approx

from harness.events import START_MS
from harness.ramp_worlds import (
    DAY_MS,
    HOUR_MS,
    PER_USER_GUARDRAILS,
    SETTINGS,
    Population,
    evaluator_of,
    new_ramp,
    observe,
)
from harness.running import plan_of, run
from longplay.agents.worker.meter import Meter
from longplay.agents.worker.metrics import Metrics
from longplay.answer.rollout import rollout_answer
from longplay.config.agent_settings import AgentSettings
from longplay.monitor.critical_alerts import Raised, active_critical_alerts
from longplay.schemas.columns import Categories, id_hashes
from longplay.schemas.errors import SettingsError
from longplay.schemas.packing import decode, encode
from longplay.schemas.results import ListenTime
from longplay.schemas.rollout import RampStep
from longplay.schemas.summary import SummaryRecord
from longplay.shadow.rollouts.buckets import buckets_of, fixed_buckets_of
from longplay.shadow.rollouts.past import DAYS, LISTEN_S, SLOTS
from longplay.stages.evaluate.state import EvaluateState
from longplay.state.promotions import in_force
from tests.support.rows import values_of

PLAN = plan_of(SETTINGS)
GUARDED = plan_of(SETTINGS + PER_USER_GUARDRAILS)
ASSIGNMENT = in_force(new_ramp("a", 0.5), []).assignment


class Service:
    """The same users day after day, and an evaluator that sees all that they are shown."""

    def __init__(self, plan=PLAN, users=5000, daily=20_000, **effects):
        self.population = Population(np.random.default_rng(0), users, **effects)
        self.state = EvaluateState()
        self.evaluator = evaluator_of(plan, self.state)
        self.daily = daily
        self.now_ms = START_MS
        self.alerts = []

    def shown(self, days, **changes):
        """With a share of 0 there is no rollout."""
        assignment = msgspec.structs.replace(ASSIGNMENT, **changes)
        start_ms = self.now_ms
        self.now_ms += round(days * DAY_MS)
        examples = self.population.examples(start_ms, self.now_ms, round(days * self.daily), assignment)
        if not assignment.share:
            examples.assignments = None
        return examples

    def see(self, examples):
        self.alerts += observe(self.evaluator, examples).alerts
        return self.evaluator.report()

    def run(self, days, **changes):
        return self.see(self.shown(days, **changes))

    @property
    def kinds(self):
        return [alert.kind for alert in self.alerts]


def is_treated(examples):
    return examples.assignments.mapped(lambda each: each.arm == "treatment", False, bool)


def width(comparison):
    return comparison.upper - comparison.lower


# The past


def test_the_past_is_each_buckets_sums_which_halve_in_two_weeks_and_then_end():
    service = Service()
    examples = service.shown(0.9, share=0)
    service.see(examples)
    buckets = fixed_buckets_of(examples.user_hashes)
    expected = [
        np.bincount(buckets, weights, 10_000) for weights in (None, examples.listen_s, examples.rewards["saved"])
    ]
    sums = service.state.user_past.sums
    for day, kept in (14, 0.5), (400, 0):
        service.now_ms = START_MS + day * DAY_MS
        [other] = fixed_buckets_of((one := service.shown(1 / 20_000, share=0)).user_hashes)
        service.see(one)
        found = np.array([sums.totals[SLOTS], sums.totals[LISTEN_S], sums.earned.at(metric="saved")])
        assert np.delete(found, other, 1) == approx(kept * np.delete(expected, other, 1))
    assert sums.covered_ms < 3 * DAY_MS


def test_a_past_narrows_every_interval_and_the_report_says_how_much_there_is():
    reports = {}
    for past_days in 0, 0.5, 14:
        service = Service(streamed_lift=0.05)
        if past_days:
            service.run(past_days, share=0)
        reports[past_days] = service.run(4.1)
        assert reports[past_days].look.past_days == approx(past_days, abs=0.01)
    assert width(reports[14].metrics["streamed"]) < width(reports[0].metrics["streamed"]) / 3
    assert reports[14].metrics["streamed"].relative == approx(0.05, abs=0.03)
    for name, each in reports[14].per_user.items():
        assert width(each) < width(reports[0].per_user[name]) / 2
    for past_days, words in (0, "no past of these users"), (0.5, "by under a day of"), (14, "by 14 days of"):
        assert words in rollout_answer(reports[past_days]).measured


def test_the_past_is_frozen_before_the_first_impression_and_lasts_through_steps_and_commands():
    service = Service(streamed_lift=-0.1)
    service.run(7.5, share=0)
    before = service.state.user_past.sums.totals.sum(axis=1)
    service.run(2, share=0.25, ramp=False)
    service.run(1, id="b")
    report = service.run(1.1, id="b", step=1, share=0.6)
    assert (report.id, report.look.past_days) == ("b", approx(7.5, abs=0.01))
    assert service.state.user_past.before(ASSIGNMENT.salt).totals.sum(axis=1) == approx(before)


def test_a_rollout_that_release_0_2_began_keeps_its_users_and_has_no_past():
    service = Service()
    service.run(3, share=0)
    report = service.run(1.1, salt="0123456789abcdef")
    assert (service.alerts, report.look.past_days) == ([], 0)
    assert report.metrics["streamed"].lower < 0 < report.metrics["streamed"].upper


def test_a_metric_that_is_added_starts_with_no_past_and_the_others_keep_theirs():
    service = Service()
    service.run(2, share=0)
    saved = service.state.user_past.sums.earned.at(metric="saved").copy()
    evaluator_of(plan_of('rewards.long = {kind = "mean"}\n' + SETTINGS), service.state)
    earned = service.state.user_past.sums.earned
    assert (earned.at(metric="saved").tolist(), earned.at(metric="long").any()) == (saved.tolist(), False)


def test_three_frozen_pasts_are_kept_and_none_for_over_28_days_after_its_rollout():
    service = Service(daily=500)
    service.run(1, share=0)
    for name in "abcd":
        service.run(0.1, id=name, salt=f"fixed-{name}")
    past = service.state.user_past
    assert [salt for salt in past.frozen if past.before(salt)] == ["fixed-b", "fixed-c", "fixed-d"]
    service.run(30, share=0)
    assert not any(map(past.before, past.frozen))


def test_batches_and_restarts_change_nothing_though_rollouts_and_days_start_within_a_batch():
    examples = Service(daily=1500).shown(3.2)
    other = Service(daily=1500).shown(3.2, id="b", salt="fixed-b")
    assignments = values_of(examples.assignments)
    assignments[3500:] = values_of(other.assignments)[3500:]
    assignments[:1700] = [None] * 1700
    examples.assignments = Categories.of(assignments)
    examples.limited = np.arange(len(examples)) % 9 == 0
    states = []
    for size in len(examples), 211:
        state = EvaluateState()
        for start in range(0, len(examples), size):
            observe(evaluator_of(GUARDED, state), examples.rows(start, start + size))
            state = decode(encode(state), EvaluateState)
        assert 1 < state.experiments["a"].look.past_days < 2 < state.experiments["b"].look.past_days
        states.append(encode(state))
    assert states[0] == states[1]


# Whether people come back


def test_the_metrics_for_each_user_are_those_of_an_exact_count_and_include_users_who_stop_coming():
    service = Service()
    examples = service.shown(4.1)
    has_left = is_treated(examples) & (examples.user_hashes % 20 == 0)
    examples = examples.where(~has_left)
    report = service.see(examples)
    examples = examples.where(slice(sum(report.look.impressions.values())))
    treated = is_treated(examples)
    control_users = len(set(examples.user_hashes[~treated]))
    for arm, rows in ("treatment", treated), ("control", ~treated):
        played = rows & (examples.listen_s > 0)
        days = len(set(zip(examples.user_hashes[played], examples.time_ms[played] // DAY_MS, strict=True)))
        found = {name: getattr(each, arm).mean for name, each in report.per_user.items()}
        expected = {"listen_s_per_user": examples.listen_s[rows].sum(), "days_per_user": days}
        assert found == approx({name: total / control_users for name, total in expected.items()}, rel=0.01)
        assert getattr(report.look.users, arm) == approx(len(set(examples.user_hashes[rows])), rel=0.01)


def test_a_limited_account_adds_its_days_and_nothing_else():
    service = Service()
    examples = service.shown(0.5)
    examples.limited = np.ones(len(examples), bool)
    service.see(examples)
    step = service.state.experiments["a"].step
    assert step.sums[DAYS].sum() == approx(len(set(examples.user_hashes[examples.listen_s > 0])), rel=0.01)
    assert (step.impressions.any(), np.delete(step.sums, DAYS, 0).any()) == (False, False)


@pytest.mark.parametrize(("plan", "state"), [(PLAN, "ramping"), (GUARDED, "rolled_back")])
def test_a_policy_that_people_come_back_to_less_rolls_back_only_by_a_guardrail(plan, state):
    service = Service(plan, days_lost=0.3, saved_lift=0.2)
    service.run(14, share=0)
    report = service.run(8.1)
    assert (report.state, report.per_user["days_per_user"].upper < -0.02) == (state, True)
    if state == "rolled_back":
        assert (service.kinds, "days_per_user" in report.harmed) == (["rolled_back"], True)
        assert "days_per_user is −" in report.message
        assert "where it may fall by 2%" in report.message
        assert [row.name for row in rollout_answer(report).rows if row.tone == "bad"] == report.harmed


def test_they_hold_only_the_last_step_until_they_are_proved():
    for share, steps in (0.25, [RampStep("a", 1, 0.5)]), (0.5, []):
        service = Service(GUARDED, users=100_000, daily=500)
        service.run(8.2, share=share)
        assert service.evaluator.ramp(None) == steps
    report = service.evaluator.report()
    assert (report.waiting_for, "days_per_user" in report.message) == ("guardrails", True)


@pytest.mark.parametrize(("hold", "needed", "days"), [("1d", "7d", 8), ("3h", "21h", 1), ("5d", "7d", 10)])
def test_they_are_not_proved_before_people_have_had_a_week_or_seven_holds_to_come_back(hold, needed, days):
    plan = plan_of(f'{SETTINGS}{PER_USER_GUARDRAILS}\nrollout.hold = "{hold}"')
    service = Service(plan, users=100_000, daily=300_000 // days, streamed_lift=0.3)
    report = service.run(0.95 * days)
    assert all(each.lower > 0 for each in report.per_user.values())
    assert service.evaluator.ramp(None) == []
    assert f"waits for a look at {needed} or more" in report.message
    service.run(0.1 * days)
    assert service.evaluator.ramp(None) == [RampStep("a", 1, 1.0)]


def test_a_fixed_share_with_no_goal_raises_an_alert_by_them():
    service = Service(plan_of(SETTINGS.partition("}}")[2] + PER_USER_GUARDRAILS), days_lost=0.5)
    service.run(7, share=0)
    service.run(4.1, ramp=False)
    assert service.kinds == ["rollout_harms"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("rollout.guardrails.day_per_user = 0.02", 'guardrails has "day_per_user". Did you mean "days_per_user"?'),
        ("rollout.guardrails.saved = 0.02", r"belongs in \[goal\]"),
        ("rollout.guardrails.days_per_user = 2", "such as 0.02 for 2%"),
        ("rollout.guardrails.days_per_user = -0.02", "from 0 to below 1"),
        ("rollout.guardrails.days_per_user = nan", "from 0 to below 1"),
        ('rollout.guardrails.days_per_user = "2%"', "must be a number"),
        ("rollout.guardrails = 0.02", "must be a table"),
        ('rollout.guardrails.days_per_user = 0\nrewards.days_per_user = {kind = "mean"}', "Rename the reward"),
    ],
)
def test_a_bad_guardrail_is_refused_with_its_cure(settings, words):
    with pytest.raises(SettingsError, match=words):
        plan_of(SETTINGS + settings)


def test_settings_with_no_guardrails_are_published_as_release_0_2_published_them():
    def names(plan):
        return [name for name in AgentSettings.of(plan, "learn").values if name.startswith("[rollout]")]

    assert names(PLAN) == ["[rollout] steps", "[rollout] hold"]
    assert "[rollout] guardrails.days_per_user" in names(GUARDED)


def test_prometheus_has_both_with_the_users_and_their_past():
    service = Service()
    service.run(2, share=0)
    report = service.run(1.1)
    summary = SummaryRecord(
        agent="learn",
        time=None,
        listen_s=ListenTime(mean=None, std=None),
        logged={},
        policies={},
        comparisons=[],
        rollout=report,
    )
    metrics = Metrics(PLAN)
    meter = Meter("learn", PLAN, 1)
    meter.fetched_at_s = time.time()
    meter.summary = msgspec.json.encode(summary)
    metrics.meters.append(meter)
    value = metrics.registry.get_sample_value
    for name, each in report.per_user.items():
        labels = {"policy": "new", "metric": name}
        assert value("longplay_rollout_lift_lower", labels) == each.lower
        assert value("longplay_rollout_value", labels | {"arm": "control"}) == each.control.mean
    assert value("longplay_rollout_users", {"policy": "new", "arm": "treatment"}) == report.look.users.treatment
    assert value("longplay_rollout_past_seconds", {"policy": "new"}) == approx(1.995 * 86_400, abs=0.005 * 86_400)


# The arms' shares of users


def without_some_treated_users(examples, one_in):
    return examples.where(~(is_treated(examples) & (examples.user_hashes % one_in == 0)))


def test_an_arm_that_lacks_a_tenth_of_its_users_holds_the_ramp_and_raises_one_alert():
    service = Service(users=200_000, daily=200_000)
    report = service.see(without_some_treated_users(service.shown(1.1, share=0.25), one_in=10))
    assert (service.evaluator.ramp(None), report.waiting_for) == ([], "shares")
    assert (service.kinds, report.look.users.mismatch) == (["sample_ratio_mismatch"], approx(-0.1, abs=0.02))
    assert f"new has had {report.look.users.treatment:,} users" in report.message
    assert active_critical_alerts([Raised(service.alerts[0], 0)], [], report, [], 0) == service.alerts


def test_so_does_a_control_that_lacks_them():
    service = Service(users=200_000, daily=200_000)
    examples = service.shown(1.1, share=0.25)
    report = service.see(examples.where(is_treated(examples) | (examples.user_hashes % 10 > 0)))
    assert (report.waiting_for, report.look.users.mismatch) == ("shares", approx(1 / 9, abs=0.02))


@pytest.mark.parametrize("next_step", [{"step": 1}, {"id": "b"}], ids=["by the ramp", "by a command"])
def test_users_whom_the_policy_drove_away_in_an_earlier_step_are_no_mismatch(next_step):
    service = Service(users=200_000, daily=400_000)
    service.run(0.2, share=0.4)
    examples = service.shown(1.1, **next_step)
    has_left = (buckets_of(examples.user_hashes, ASSIGNMENT.salt) < 4000) & (examples.user_hashes % 12 == 0)
    users = service.see(examples.where(~has_left)).look.users
    assert (service.kinds, users.mismatch, users.treatment < 0.95 * users.control) == ([], None, True)


def test_a_large_loss_is_found_even_if_no_user_is_new_to_the_treatment():
    service = Service(users=200_000, daily=200_000)
    service.run(0.2, ramp=False)
    assert service.see(without_some_treated_users(service.shown(1.1, id="b"), one_in=4)).waiting_for == "shares"


# Short shelves


@pytest.mark.parametrize("form", ["pages", "slates", "slates whose cards are logged one by one"])
def test_a_policy_that_shows_only_its_best_cards_gains_nothing(form):
    """The control shows four cards, of which the first two are played. The treatment shows only the first."""
    events = []
    users = [f"u{n}" for n in range(400)]
    for n, bucket in enumerate(buckets_of(id_hashes(users)[:, 0], ASSIGNMENT.salt)):
        arm, items = ("treatment", ["a"]) if bucket < 5000 else ("control", list("abcd"))
        time_ms = START_MS + n * HOUR_MS // 100
        rollout = msgspec.to_builtins(ASSIGNMENT) | {"arm": arm, "ramp": False}
        shown = {"time": time_ms, "user": users[n], "rollout": rollout}
        if form == "pages":
            events.append(shown | {"id": f"p{n}", "shelves": [{"name": "top", "items": items, "slots": 4}]})
        for position, item in enumerate(items, 1):
            id = f"p{n}-{position}"
            if form != "pages":
                card = {"id": id, "item": item, "position": position, "decision": f"p{n}"}
                events.append(shown | card | {"time": time_ms + position * (form != "slates")})
            if position <= 2:
                events.append({"id": 0, "impression": id, "time": time_ms + 1000, "ms_played": 40_000})
    found = run(events, SETTINGS).summary["rollout"]["metrics"]["streamed"]
    assert (found["treatment"]["mean"], found["control"]["mean"]) == approx((1 / 4, 2 / 4), abs=0.01)


@pytest.mark.slow
def test_a_loss_that_challengers_dilute_is_held_against_a_margin_that_is_as_much_narrower():
    """The policy loses 8% of streams where 5% are allowed. With half of the requests alike, the arms differ by 4%."""
    harmed = []
    for challengers in "", "serve.challengers.new = 0.5\n":
        service = Service(plan_of(challengers + SETTINGS), users=200_000, daily=1_000_000, streamed_lift=-0.04)
        service.run(0.5, share=0)
        harmed.append(service.run(4.1, ramp=False).harmed)
    assert harmed == [[], ["streamed"]]
