import numpy as np
import pytest

from longplay.kernels.searching import lower_bounds


@pytest.mark.parametrize("size", [0, 1, 2, 3, 8, 1000])
@pytest.mark.parametrize("keys", [0, 1, 2500])
@pytest.mark.parametrize("largest", [20, 2**63 - 1])
def test_it_finds_the_places_that_numpy_does(size, keys, largest):
    draw = np.random.default_rng(size)
    table = np.sort(draw.integers(-largest, largest, (size, 2)), axis=0)
    wanted = draw.permutation(np.append(draw.integers(-largest, largest, keys), table[:keys, 0]))
    for members in table[:, 0], table[:, 0].copy():
        assert lower_bounds(members, wanted).tolist() == np.searchsorted(members, wanted).tolist()
