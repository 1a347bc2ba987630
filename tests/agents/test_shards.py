"""Shards on a real broker: placed by the consumer group, moved between workers, and watched."""

import re
import signal

import pytest

from harness.cluster import samples, without_repeats
from harness.events import write_log
from harness.running import plan_of, run_files
from tests.support.planted import PlantedWorld
from tests.support.settings import EVERYTHING
from tests.support.tools import promtool

pytestmark = pytest.mark.kafka


def logs_of(folder, count):
    events = sorted(PlantedWorld(impressions=6000, days=3).events(), key=lambda event: event["time"])
    size = len(events) // count + 1
    return [write_log(folder / f"{n}.jsonl", events[n * size : (n + 1) * size]) for n in range(count)]


def owned(worker):
    found = samples(worker)
    return {int(key[1]): count for key, count in found.items() if key[0] == "longplay_shard_open_impressions"}


@pytest.mark.long
def test_eight_shards_move_between_two_and_three_workers_and_give_the_backtests_results(namespace, tmp_path):
    space, logs = namespace(EVERYTHING + "[shadow]\nsample = 0.3\n[topics]\nshards = 8").create(), logs_of(tmp_path, 3)
    expected, unsampled = run_files(logs, space.plan), run_files(logs, plan_of(EVERYTHING))
    del space.variables["LONGPLAY_WORKER__CHECKPOINT_EVERY"]
    space.worker("intake", "reward", "learn", home="others")
    workers = [space.worker("match", "emit", home=home) for home in "ab"]

    def publish_and_wait(number):
        space.do("publish", logs[number], "--more")
        shown = sum(path.read_text().count('"user"') for path in logs[: number + 1])

        def placed():
            status, shards = space.status(), [owned(worker.wait_until_ready()) for worker in workers]
            counts = [status.get("open_impressions", 0), sum(sum(each.values()) for each in shards)]
            spread = all(shards) and sorted(shard for each in shards for shard in each) == list(range(8))
            return spread and counts == [shown - status.get("impressions", 0)] * 2

        space.wait(placed, "every shard to have one owner, and all impressions")

    publish_and_wait(0)
    assert [len(owned(worker)) for worker in workers] == [4, 4]
    workers.append(space.worker("match", "emit", home="c"))
    publish_and_wait(1)
    assert workers.pop(0).end() == 0
    space.do("publish", logs[2])

    assert space.wait_for_status(time=expected.summary["time"]) == expected.summary
    space.wait_for_rewards()
    assert [worker.end() for worker in space.processes if worker.expected_to_run] == [0, 0, 0]
    assert without_repeats(space.read("rewards")) == dict(unsampled.records["rewards"])
    assert space.models() == unsampled.models
    assert all(end > 0 for end in space.ends("internal.rewarded").values())


@pytest.mark.long
def test_status_and_the_metrics_show_the_shard_that_holds_the_watermark_back(namespace, tmp_path):
    space = namespace(EVERYTHING, LONGPLAY_TOPICS__SHARDS="2", LONGPLAY_KAFKA__SESSION_TIMEOUT_MS="120000").create()
    logs, others = logs_of(tmp_path, 2), space.worker("intake", "reward", "emit", "learn", home="others")
    workers = [space.worker("match", home=home) for home in "ab"]
    space.wait(lambda: [len(owned(worker.wait_until_ready())) for worker in workers] == [1, 1], "a shard for each")
    space.do("publish", logs[0], "--more")
    shown = logs[0].read_text().count('"user"')
    space.wait(lambda: sum(map(space.status().get, ["impressions", "open_impressions"], [0, 0])) == shown, "the log")
    space.wait(lambda: "holds the watermark back" not in space.do("status").stdout, "the shards to be level")

    [frozen], [running] = map(owned, workers)
    workers[0].process.send_signal(signal.SIGSTOP)
    space.do("publish", logs[1])
    space.wait(lambda: owned(workers[1]) == {running: 0}, "the other shard to finish")
    text = space.do("status").stdout
    assert f"Shard {frozen} holds the watermark back, " in text
    assert re.search(rf"Shard {running}: watermark 2026-01-04\S+, 0 open impressions, 0 records of lag", text)
    assert re.search(rf"Shard {frozen}: watermark 2026-01-02\S+, [1-9]\d* open impressions, [1-9]\d* records", text)
    lags = {key[1:] for key in samples(others) if key[0] == "longplay_shard_lag_records"}
    assert lags == {(input, shard) for input in ("outcomes", "rewarded") for shard in "01"}
    promtool("check", "metrics", text=workers[1].get("/metrics")[1])

    workers[0].process.send_signal(signal.SIGCONT)
    space.wait_for_status(impressions=6000)
    assert "holds the watermark back" not in space.do("status").stdout
