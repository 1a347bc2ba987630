"""No one account decides a verdict or blinds a ramp. All is simulated."""

import numpy as np
import pytest
from pytest import approx

from harness import broken_logs as logs
from harness.events import end, impression, offered
from harness.ramp_worlds import Crowd, ramp
from harness.running import run
from longplay.schemas.packing import decode, encode
from longplay.shadow.verdicts.checks.accounts import Accounts


def limited(log, batch=10**9):
    made, accounts, rows, alerts = logs.examples_of(log), Accounts.empty(["saved", "streamed"]), [], []
    for start in range(0, len(made), batch):
        part, accounts = made.rows(start, start + batch), decode(encode(accounts), Accounts)
        ids = np.arange(start, start + len(part)).astype(str)
        own, raised = accounts.observe(ids, part.user_hashes, part.time_ms, part.listen_s, part.rewards)
        rows.append(own)
        alerts += raised
    return np.concatenate(rows), alerts


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.03, 0.4])
def test_the_verdict_is_that_of_the_people_and_the_alert_names_an_impression_of_the_farm(share):
    log = logs.with_farm(np.random.default_rng(0), share, lift=-0.3)
    look, people = logs.at_the_end(log), logs.at_the_end(log.where(log.user >= 0))
    assert (look.verdict.verdict, people.verdict.verdict) == ("reject", "reject")
    assert look.verdict.lifts["saved"].relative == approx(people.verdict.lifts["saved"].relative, abs=0.04)
    [alert] = look.alerts
    named, said = int(alert.message.split('"')[1][1:]), float(alert.message.split()[3].rstrip("%")) / 100
    assert (alert.kind, log.user[named], said) == ("dominant_account", -1, approx(share, rel=0.25))


def test_people_who_are_alike_lose_no_impression_and_a_farm_loses_nearly_all():
    for users in 1, 5, 100, 5000:
        assert not limited(logs.plain(np.random.default_rng(0), 50_000, 0.3, users=users, save_rates=0.1))[0].any()
    log = logs.with_farm(np.random.default_rng(0))
    rows, _ = limited(log)
    assert (rows[log.user >= 0].any(), np.sum(~rows[log.user < 0]) < 50_000**0.5 / 2) == (False, True)


def test_whether_an_impression_counts_owes_nothing_to_its_own_outcome_or_to_the_batch_size():
    log = logs.with_farm(np.random.default_rng(0), size=12_000)
    rows, alerts = limited(log)
    in_parts = limited(log, batch=77)
    assert (in_parts[0].tolist(), in_parts[1]) == (rows.tolist(), alerts)
    first = int(rows.argmax())
    changed = log._replace(saved=log.saved ^ (np.arange(12_000) >= first))
    assert limited(changed)[0][: first + 1].tolist() == rows[: first + 1].tolist()


def test_a_crawler_in_a_real_log_is_named_and_left_out_of_the_estimates_but_not_of_the_means():
    fields = {"propensity": 0.5, "candidates": offered("a", "b")}
    events = [impression(n, n, user="crawler" if n % 5 == 0 else f"u{n % 499}", **fields) for n in range(6000)]
    result = run([*events, *(end(n, n + 60, 60) for n in range(6000) if n % 5)])
    [alert] = (each for each in result.values("alerts") if each["kind"] == "dominant_account")
    assert alert["message"].startswith(
        'One account has 20.0% of recent impressions, and next to never plays. One of them is "1000".'
    )
    means = [result.summary[name]["stream_30s"]["mean"] for name in ("means", "logged")]
    assert means == [approx(0.8), approx(1, abs=0.01)]
    assert "left out: 19." in result.summary["checks"]["no_account_decides"]["message"]


@pytest.mark.parametrize("seed", range(3))
def test_a_ramp_decides_as_it_would_without_a_crawler_in_its_control(seed):
    plain, crawled = (ramp(seed, Crowd(50_000, 60_000), 8, share, streamed_lift=-1 / 3) for share in (0, 0.05))
    assert plain.state == "rolled_back"
    assert crawled == plain


@pytest.mark.slow
def test_an_account_that_is_no_busier_than_people_cannot_make_a_lift_and_a_real_one_among_so_few_ships():
    random = np.random.default_rng(0)
    look = logs.at_the_end(logs.with_farm(random, users=100, goal=logs.STREAMS))
    farmed = look.verdict
    assert look.summary.checks["no_account_decides"].state == "in_doubt"
    assert farmed.lifts["streamed"].lower > 0
    assert (farmed.verdict, farmed.reason.startswith("One account, or a few, gave")) == ("wait", True)
    assert logs.at_the_end(logs.plain(random, 50_000, [0.3, 0.34], users=100)).verdict.verdict == "ship"
