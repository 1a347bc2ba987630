import json

import pytest

from harness.broker import Broker
from harness.network import Network
from harness.running import run
from tests.support.chaos import SHARDED, WORKER_FAULTS, run_chaos
from tests.support.mixed_log import write_days
from tests.support.settings import EVERYTHING


@pytest.mark.kafka
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_every_kind_of_fault_leaves_the_results_of_the_embedded_run(java, tmp_path):
    faults = *WORKER_FAULTS, "kill_broker"
    with Network() as network, Broker(tmp_path, network=network) as broker:
        repeats = run_chaos(broker, tmp_path, faults, impressions=30_000, seed=1, variables=SHARDED)
    assert repeats > 0, "no fault fell between an output and its checkpoint, so the run proves little"


@pytest.mark.slow
def test_the_compared_models_depend_on_history_and_on_each_kind_of_catalogue_record(tmp_path):
    days = write_days(tmp_path, impressions=1000, days=2, seed=1)
    events = [json.loads(line) for day in days for line in day.path.read_bytes().splitlines()]

    def models(events, settings=""):
        result = run(events, EVERYTHING + settings)
        assert result.summary["impressions"] == 1000
        return result.models["baseline"], result.models["engaged"]

    def without(side, is_removal):
        def is_lost(event):
            is_change = "features" in event and side in event and event["time"] > 0
            return is_change and (event["features"] is None) == is_removal

        return [event for event in events if not is_lost(event)]

    whole = models(events)
    assert models(events, "[history]\nplays = 127") == whole, "no user has so many plays, so nothing may change"
    others = [models(without(side, is_removal)) for side in ("item", "user") for is_removal in (False, True)]
    others.append(models(events, "[history]\nplays = 1"))
    for other in others:
        assert other[0] != whole[0]
        assert other[1] != whole[1]
