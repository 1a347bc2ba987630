"""Workers on a real broker give what the embedded run gives."""

import pytest

from harness.cluster import without_repeats
from harness.events import write_log
from harness.running import run_files
from tests.stages.test_pages import LEARNING, traffic
from tests.support.planted import PlantedWorld
from tests.support.settings import EVERYTHING

pytestmark = pytest.mark.kafka


@pytest.mark.long
def test_kuairand_gives_exactly_the_rewards_of_the_backtest(namespace, shared):
    log = shared / "data/kuairand/log.csv"
    space = namespace(shared / "examples/kuairand.toml", LONGPLAY_JOIN__CLOCK="replay").create()
    assert len(space.ends("impressions")) == len(space.ends("stream-ends")) == 4
    space.worker()
    space.do("publish", log)
    expected = run_files([log], space.plan)

    assert space.wait_for_status(time=expected.summary["time"]) == expected.summary
    space.wait_for_rewards()
    rewards = without_repeats(space.read("rewards"))
    assert len(rewards) == 91_805
    assert rewards == dict(expected.records["rewards"])


def test_published_pages_give_exactly_the_rewards_of_the_backtest(namespace, tmp_path):
    log = write_log(tmp_path / "log.jsonl", traffic())
    space = namespace(LEARNING).create()
    space.worker()
    space.do("publish", log)
    expected = run_files([log], space.plan)

    assert space.wait_for_status(time=expected.summary["time"])["policies"] == expected.summary["policies"]
    space.wait_for_rewards()
    assert without_repeats(space.read("rewards")) == dict(expected.records["rewards"])
    assert len(expected.records["rewards"]) == 6 * 150


GOAL = """
[goal]
metric = "depth"
guardrails.stream_30s = 0.1
[rewards.likely]
kind = "calibrated"
target = "depth"
grouping = "taste"
[policies.tuned]
blend = "auto"
"""


@pytest.mark.long
def test_estimates_and_models_are_the_same_through_a_restart_and_over_worker_groups(namespace, tmp_path):
    events = sorted(PlantedWorld(impressions=6000, days=3).events(), key=lambda event: event["time"])
    logs = [write_log(tmp_path / "early.jsonl", events[:4000]), write_log(tmp_path / "late.jsonl", events[4000:])]
    stock = '[policies.stock]\nreward = "depth"\nmodel = "river.linear_model.LinearRegression"\ngroup = "slow"'
    stock += '\n[policies.arms]\nreward = "depth"\nmodel = "river.bandit.ThompsonSampling"\ngroup = "slow"'
    space = namespace(EVERYTHING + stock + GOAL).create()
    expected = run_files(logs, space.plan)

    space.do("publish", logs[0], "--more")
    first = space.worker()
    space.wait(lambda: space.status().get("open_impressions"), "open impressions")
    assert first.end() == 0
    assert "ERROR" not in first.log

    space.do("publish", logs[1])
    workers = space.worker("intake", "match", "reward", "emit", "learn"), space.worker("learn-slow")
    space.wait(lambda: space.status() == expected.summary, f"the summary {expected.summary}")
    space.wait_for_rewards()
    assert [worker.end() for worker in workers] == [0, 0]
    assert space.do("status").stdout.splitlines()[0] == expected.summary["goal"]["message"]
    assert len(expected.summary["goal"]["policies"]["tuned"]["tuning"]["tried"]) > 20
    assert expected.summary["policies"]["stock"]["depth"]["n"] == 6000
    assert sorted(space.read("rewards")) == sorted(expected.records["rewards"]), "a clean stop repeats nothing"
    # A pickle holds the key that signed it, so river's models are compared through their estimates alone.
    pickled = {"stock": None, "arms": None}
    assert space.models() | pickled == expected.models | pickled

    def final(records):
        return {value for _, value in records if b'"final":true' in value}

    assert final(space.read("monitor")) == final(expected.records["monitor"]) != set()
    kinds = {record["kind"] for record in space.values("monitor")}
    assert kinds == {"estimate", "summary", "groups", "listening", "health"}
