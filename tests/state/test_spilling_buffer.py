import pytest

from harness.events import end, impression, offered
from harness.running import run
from longplay.state import spilling_buffer as spill


@pytest.mark.slow
@pytest.mark.parametrize("memory_bytes", [0, 20_000])
def test_a_window_that_does_not_fit_in_memory_gives_the_same_answer(memory_bytes, monkeypatch):
    events = [impression(n, 200 * n, propensity=0.5, candidates=offered("a", n)) for n in range(400)]
    events += [end(n, 200 * n + 900 * (n % 23), n, signals={"saved": n % 2}) for n in range(0, 450, 3)]
    expected = run(events, batch_records=16)
    monkeypatch.setattr(spill, "MEMORY_BYTES", memory_bytes)
    spilled, unspied = [], spill.encode
    monkeypatch.setattr(spill, "encode", lambda rows: spilled.append(rows) or unspied(rows))
    found = run(events, batch_records=16)
    assert (found.records["rewards"], found.summary) == (expected.records["rewards"], expected.summary)
    assert [each["line"] for each in found.values("dead_letters")] == [
        each["line"] for each in expected.values("dead_letters")
    ]
    assert len(spilled) > 5
    assert expected.summary["dead_letters"] > 0
