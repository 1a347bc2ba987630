import pytest

from longplay.monitor.critical_alerts import Raised, active_critical_alerts
from longplay.schemas.alerts import Alert
from longplay.schemas.rollout import Rollout

DAY_MS = 86_400_000


def raised(id, written_ms=0):
    return Raised(Alert(id, "2026-03-01T00:00:00Z", id.partition("/")[0], "critical", ""), written_ms)


def rollout(state, id="a", harmed=()):
    return Rollout(id=id, policy="new", control="old", share=0.5, state=state, step=0, harmed=list(harmed))


def active(alerts, standing=(), rollout=None, served=(), now_ms=0):
    return [alert.id for alert in active_critical_alerts(alerts, standing, rollout, served, now_ms)]


def test_a_loss_is_active_for_a_day_and_the_latest_stands_for_all():
    losses = [raised("data_lost/x", 0), raised("data_lost/y", 5)]
    assert [active(losses, now_ms=DAY_MS + passed_ms) for passed_ms in (-9, 4, 5)] == [["data_lost/y"]] * 2 + [[]]


def test_one_whose_cause_lasts_is_active_for_just_so_long_even_if_its_record_has_expired():
    stall = [raised("stream_ends_stalled/1")]
    assert active(stall) == []
    assert active(stall, ["stream_ends_stalled", "late_events"], now_ms=9 * DAY_MS) == ["stream_ends_stalled/1"]
    assert active([], ["registry_down"]) == ["registry_down"]


@pytest.mark.parametrize(
    ("in_force", "expected"),
    [
        (rollout("holding", harmed=["saved"]), ["rollout_harms/a/1", "wrong_arm/a/1"]),
        (rollout("ramping"), ["wrong_arm/a/1"]),
        (rollout("rolled_back"), ["rolled_back/a/1"]),
        (rollout("done"), []),
        (rollout("holding", id="b"), []),
        (None, []),
    ],
)
def test_those_of_a_rollout_are_active_while_that_is_in_force(in_force, expected):
    alerts = [raised(f"{kind}/a/1") for kind in ("wrong_arm", "rolled_back", "rollout_harms")]
    assert active(alerts, rollout=in_force) == expected


def test_harm_that_a_rebuild_found_is_active_while_the_policy_is_served():
    alerts = [raised("rollout_harms/new/1")]
    assert [active(alerts, served=[policy]) for policy in ("new", "old")] == [["rollout_harms/new/1"], []]
