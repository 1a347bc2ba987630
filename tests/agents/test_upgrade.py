"""Release 0.1 itself runs a namespace half way on a real broker, and today's code finishes it."""

import json
import signal

import pytest

from harness.cluster import without_repeats
from harness.events import write_log
from harness.release import NO_HISTORY, kept_release
from harness.running import plan_of, run_files
from longplay.schemas.results import Counts
from tests.support.planted import PlantedWorld
from tests.support.settings import EVERYTHING

pytestmark = [pytest.mark.kafka, pytest.mark.long]
IN_PLACE_OF = {"intake": ["intake"], "join": ["match", "reward", "emit"], "learn": ["learn"]}
"""Today's agents for each of release 0.1."""
SETTINGS = (
    EVERYTHING.replace('\nreward = "', '\nmodel = "river.linear_model.LogisticRegression"\nreward = "')
    + '[policies.built_in]\nreward = "engaged"\n'
)
"""River's models learn as they did in 0.1. The built-in one goes on by today's rule, so its estimates are only near."""


@pytest.fixture(scope="module")
def release():
    """`tests/state/test_old_state.py` needs no history, and covers the same format."""
    return kept_release("0.1") or pytest.skip(NO_HISTORY)


def test_a_namespace_of_release_0_1_goes_on_to_the_results_of_an_unbroken_run(namespace, release, tmp_path):
    events = sorted(PlantedWorld(impressions=3000, days=3).events(), key=lambda event: event["time"])
    parts = events[:1200], events[1200:2500], events[2500:]
    logs = [write_log(tmp_path / f"{n}.jsonl", part) for n, part in enumerate(parts)]
    space = namespace(SETTINGS, PYTHONPATH=str(release))
    expected = run_files(logs, plan_of(f"{SETTINGS}[history]\nplays = 0"))  # 0.1 kept none

    space.do_in_a_process("topics", "create")
    old = {agent: space.worker(agent, home=agent) for agent in ("intake", "join", "learn")}
    space.do_in_a_process("publish", logs[0], "--more")
    learned = space.wait(lambda: space.status().get("impressions"), "the first impressions")
    assert old["learn"].end() == 0
    space.do_in_a_process("publish", logs[1], "--more")
    space.wait(lambda: old["join"].metric("longplay_closed_impressions_total") > learned + 500, "the join")
    assert old["join"].metric("longplay_open_impressions") > 0
    assert (old["intake"].end(), old["join"].end(signal.SIGKILL)) == (0, -signal.SIGKILL)
    assert {value[:3] for _, value in space.read("internal.journal.learn") if value} == {b"LP\1"}

    del space.variables["PYTHONPATH"]
    space.variables["LONGPLAY_HISTORY__PLAYS"] = "0"
    too_soon = space.worker(*IN_PLACE_OF["join"], home="join")
    assert (too_soon.end(None), "run `longplay topics create`" in too_soon.log) == (1, True)
    space.variables["LONGPLAY_TOPICS__SHARDS"] = "4"
    assert "was made with shards = 1, which stays" in space.do("topics", "create").stderr
    space.do("publish", logs[2])
    new = [space.worker(*IN_PLACE_OF[agent], home=agent) for agent in old]  # on the same disks
    found = space.wait_for_status(time=expected.summary["time"])
    space.wait_for_rewards()
    assert [worker.end() for worker in new] == [0, 0, 0]
    assert "records of open impressions back from" in new[1].log, "the event buffer is filled again from Kafka"
    assert len(list(new[1].state_dir.glob("join-*/shelf"))) == 1, "the changelog says to remove the old one there"
    assert without_repeats(space.read("rewards")) == dict(expected.records["rewards"])
    built_in, unbroken = (each["cells"]["taste"].pop("built_in")["engaged"] for each in (found, expected.summary))
    assert built_in["n"] == list(unbroken["n"])
    for name in *Counts.__struct_fields__, "listen_s", "logged", "cells":
        assert found[name] == json.loads(json.dumps(expected.summary[name]))
    for each, unbroken in zip(found["comparisons"], expected.summary["comparisons"], strict=True):
        if "built_in" in (each["policy"], each["against"]):
            assert each["n"] == unbroken["n"]
            assert unbroken["lower"] < each["lift"] < unbroken["upper"]
            continue
        # What 0.1 had summed lacks the models' predictions, so an interval may be wider.
        assert each == unbroken | {name: each[name] for name in ("lower", "upper", "verdict", "reason")}
        assert each["lower"] < each["lift"] < each["upper"]
        assert each["verdict"] in (unbroken["verdict"], "undecided")
    assert not [alert for alert in space.values("alerts") if alert["kind"] == "data_lost"]
