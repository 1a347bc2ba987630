import numpy as np
import pytest

from longplay.stages.sorted_index import SortedIndex


@pytest.mark.parametrize("size", [1, 2, 3, 8, 100, 1000])
def test_a_search_finds_the_rows_that_a_scan_does(size):
    draw = np.random.default_rng(size)
    rows = draw.integers(-20, 20, (size, 3))
    index = SortedIndex(columns=3, keys=2)
    for part in np.array_split(rows, [size // 2, size * 9 // 10]):
        index.add(part)
    low = draw.integers(-23, 23, (300, 2))
    high = low + np.column_stack([draw.choice([0, 0, 2], 300), draw.integers(-2, 15, 300)])
    pairs = zip(low.tolist(), high.tolist(), strict=True)
    scanned = [sorted(row for row in rows.tolist() if least <= row[:2] <= most) for least, most in pairs]
    found, owners = index.between(low, high)
    assert [sorted(found[owners == pair].tolist()) for pair in range(300)] == scanned
    assert index.has(low, high).tolist() == list(map(bool, scanned))
