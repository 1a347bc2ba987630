"""No verdict is false on a log that breaks what it assumes, and an honest log is left in peace. All is simulated."""

import numpy as np
import pytest
from pytest import approx

from harness import broken_logs as logs
from longplay.schemas.packing import decode, encode
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from tests.support.examples import feed

BROKEN = {
    "users assigned once": (logs.assigned_once, {}, "repeated_draws", "fresh_draws", "sticky A/B test"),
    "a cached shelf": (logs.cached, {}, "repeated_draws", "fresh_draws", "cached shelf"),
    "played rows lost": (logs.losing_rows, {"size": 20_000}, "lost_rows", "whole_log", "rows are lost"),
    "first slots lost": (logs.losing_slots, {"count": 5000}, "missing_slots", "whole_log", "lack a slot"),
    "last slots lost": (logs.losing_slots, {"position": 2, "lost": 1}, "missing_slots", "whole_log", "depends on"),
    "a turn": (logs.turning, {"size": 20_000}, "stale_verdict", "still_true", "surely fails"),
    "propensities stop": (logs.propensities_stopping, {"size": 8000}, "stale_verdict", "still_true", "is stale"),
}
ALSO = {logs.losing_slots: "lost_rows", logs.propensities_stopping: "missing_propensities"}


def world(make, seed=0, **keys):
    return make(np.random.default_rng(seed), **keys)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "keys", "kind", "check", "words"), BROKEN.values(), ids=BROKEN)
def test_a_broken_assumption_gives_no_verdict_and_names_its_cause_in_an_alert(make, keys, kind, check, words):
    look = logs.at_the_end(world(make, **keys))
    summary = look.summary
    assert (look.verdict.verdict, summary.goal.recommended, look.verdict.more_impressions) == ("wait", None, None)
    assert words in look.verdict.reason
    assert look.verdict.reason in summary.goal.message
    # Lost slots are lost rows too.
    assert {kind} <= {alert.kind for alert in look.alerts} <= {kind, ALSO.get(make)}
    assert kind in summary.standing
    assert [name for name, each in summary.checks.items() if each.state == "failed"] == [check]
    assert "better" not in {each.verdict for each in summary.comparisons if each.policy == "new"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (logs.losing_rows, {"size": 15_000, "lost": 0.15}),
        pytest.param(logs.losing_rows, {"size": 15_000, "lost": 0.15, "loser": 1}, marks=pytest.mark.long),
        pytest.param(logs.losing_rows, {"size": 15_000, "lost": 0.15, "played": False}, marks=pytest.mark.long),
        (logs.turning, {"size": 20_000, "streams": -0.1}),
        pytest.param(logs.turning, {"size": 20_000, "day": 26}, marks=pytest.mark.long),
    ],
)
def test_a_fault_that_is_too_weak_to_prove_still_holds_its_false_verdict_back(make, keys):
    runs = [(log, logs.at_the_end(log).verdict) for log in (world(make, seed, **keys) for seed in range(20))]
    assert sum(found.verdict in log.false for log, found in runs) <= 1
    assert sum(found.reason is not None for _, found in runs) >= 10, "so the checks did it, and not a want of traffic"


@pytest.mark.long
@pytest.mark.parametrize("name", logs.HONEST)
def test_an_honest_log_raises_no_alert_and_gets_no_false_verdict(name):
    for seed in range(3):
        *_, last = looks = list(logs.watch(world(logs.HONEST[name], seed), 7))
        assert (last.alerts, {look.verdict.verdict for look in looks}) == ([], {"wait"})


@pytest.mark.slow
@pytest.mark.parametrize("users", [1, 3, 5000])
def test_a_real_lift_ships_with_any_number_of_users_and_a_check_that_cannot_run_says_so(users):
    look = logs.at_the_end(world(logs.plain, size=10_000, rates=[0.3, 0.4], users=users))
    assert (look.verdict.verdict, look.verdict.n, look.alerts) == ("ship", 10_000, [])
    states = {name: each.state for name, each in look.summary.checks.items()}
    of_users = dict.fromkeys(["fresh_draws", "no_account_decides"], "passed" if users > 3 else "not_run")
    assert states == {"whole_log": "passed", "still_true": "passed"} | of_users


@pytest.mark.slow
def test_rounded_propensities_hold_no_real_lift_back():
    log = world(logs.plain, size=100_000, rates=[0.3, 0.32, 0.3], logging=(1 / 3,) * 3)
    look = logs.at_the_end(log._replace(propensity=log.propensity.round(2)))
    assert (look.verdict.verdict, look.summary.policies["new"]["streamed"].mean_weight) == (
        "ship",
        approx(1.01, abs=0.01),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("first_rate", "verdict"), [(0.3, "ship"), (0.05, "wait")])
def test_a_policy_that_has_only_got_better_raises_no_alert_and_is_not_rejected(first_rate, verdict):
    log = world(logs.plain, size=20_000, rates=[0.3, first_rate])
    later = np.random.default_rng(1).random(20_000) < np.where(log.item == 1, 0.6, 0.3)
    look = logs.at_the_end(log._replace(streamed=np.where(log.day < 21, log.streamed, later)))
    assert (look.verdict.verdict, look.alerts) == (verdict, [])


@pytest.mark.slow
def test_a_verdict_and_its_alert_come_back_and_end_when_the_propensities_do():
    log = world(logs.plain, size=14_000, rates=[0.3, 0.5])
    log = log._replace(propensity=log.propensity * ((log.day < 7) | (log.day > 14)))
    weeks = [(look.verdict.verdict, sorted(look.summary.standing)) for look in logs.watch(log, 4)]
    assert weeks == [("ship", []), ("wait", ["missing_propensities", "stale_verdict"]), ("ship", []), ("ship", [])]


@pytest.mark.slow
@pytest.mark.parametrize("make", [logs.assigned_once, logs.turning, logs.losing_slots])
def test_no_check_depends_on_the_batch_size_or_on_a_restart(make):
    log = world(make)
    log = log.where(np.arange(len(log.day)) // 2 % 5 == 0)
    made, whole, broken, alerts = logs.examples_of(log), logs.learner_for(log), logs.learner_for(log), []
    expected = [alert for output in feed(whole, made) for alert in output.alerts]
    for start in range(0, len(made), 1001):
        broken = LearnProcessor(broken._plan, "learn", b"", decode(encode(broken.save()), LearnProcessorState))
        outputs = feed(broken, made, 91, start, min(start + 1001, len(made)))
        alerts += [alert for output in outputs for alert in output.alerts]
        broken.summary()
    assert alerts == expected != []
    assert broken.summary() == whole.summary()


@pytest.mark.slow
def test_one_low_propensity_does_not_hide_repeated_draws():
    log = world(logs.assigned_once)
    log.propensity[0] = 0.001
    log.item[0] = 2
    log.offered[0] = 7
    assert {alert.kind for alert in logs.at_the_end(log).alerts} == {"repeated_draws"}
