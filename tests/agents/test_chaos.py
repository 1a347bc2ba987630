import pytest

from tests.support.chaos import FAULTS, run_chaos

pytestmark = pytest.mark.kafka


@pytest.mark.timeout(1800)
def test_every_kind_of_fault_leaves_the_results_of_the_embedded_run(broker, tmp_path):
    # A worker lives for a second or two here, and must get to write checkpoints for the next to start from.
    variables = {"LONGPLAY_WORKER__CHECKPOINT_EVERY": "200ms"}
    repeats = run_chaos(broker, tmp_path, FAULTS, impressions=30_000, seed=1, variables=variables)
    assert repeats > 0, "no fault fell between an output and its checkpoint, so the run proves little"
