"""Release 0.1 itself runs a namespace half way on a real broker, and today's code finishes it."""

import json
import subprocess

import pytest

from harness.cluster import ROOT, without_repeats
from harness.events import write_log
from harness.running import run_files
from tests.support.planted import PlantedWorld
from tests.support.settings import EVERYTHING

pytestmark = pytest.mark.kafka

RELEASE = "0c388e3"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its source. `tests/state/test_old_state.py` needs no history, and covers the same format."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This checkout lacks the commit {RELEASE}. Run git fetch --unshallow.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def test_a_namespace_of_release_0_1_goes_on_to_the_results_of_an_unbroken_run(namespace, release, tmp_path):
    events = sorted(PlantedWorld(impressions=3000, days=3).events(), key=lambda event: event["time"])
    logs = [write_log(tmp_path / "early.jsonl", events[:2500]), write_log(tmp_path / "late.jsonl", events[2500:])]
    space = namespace(EVERYTHING).create()
    expected = run_files(logs, space.plan)

    space.do("publish", logs[0], "--more")
    space.variables["PYTHONPATH"] = str(release)
    old = space.worker()
    del space.variables["PYTHONPATH"]
    space.wait(lambda: space.status().get("impressions", 0) > 1000, "half of the impressions")
    assert old.end() == 0
    assert {value[:3] for _, value in space.read("internal.journal.learn") if value} == {b"LP\1"}

    space.do("publish", logs[1])
    new = space.worker()  # on the same disk
    found = space.wait_for_status(time=expected.summary["time"])
    assert new.end() == 0
    assert without_repeats(space.read("rewards")) == dict(expected.records["rewards"])
    for name in "impressions", "streams", "logged", "comparisons", "cells":
        assert found[name] == json.loads(json.dumps(expected.summary[name]))
