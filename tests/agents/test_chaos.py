import pytest

from tests.support.chaos import SHARDED, WORKER_FAULTS, run_chaos

pytestmark = pytest.mark.kafka


@pytest.mark.timeout(1800)
def test_every_kind_of_fault_leaves_the_results_of_the_embedded_run(broker, tmp_path):
    faults = *WORKER_FAULTS, "kill_broker"
    repeats = run_chaos(broker, tmp_path, faults, impressions=30_000, seed=1, variables=SHARDED)
    assert repeats > 0, "no fault fell between an output and its checkpoint, so the run proves little"
