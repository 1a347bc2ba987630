import numpy as np
from pytest import approx

from longplay.rewards.moments import UNKNOWN, MomentTable
from longplay.schemas.settings import MomentSettings
from longplay.schemas.times import Duration

SETTINGS = MomentSettings(half_life=Duration(1000), prior_streams=10)


def observe(table, rows):
    """Rows of (user cluster, item cluster, time, seconds)."""
    users, items, time_ms, listen_s = np.array(rows, float).T.copy()
    return table.observe(users.astype(np.int64), items.astype(np.int64), time_ms.astype(np.int64), listen_s, SETTINGS)


def test_the_moments_are_those_of_earlier_streams_weighed_by_their_age():
    random = np.random.default_rng(0)
    time_ms, listen_s = np.sort(random.integers(0, 5000, 200)), random.exponential(60, 200) * (random.random(200) < 0.5)
    listen_s[0] = 5
    moments = observe(MomentTable.empty(), [(UNKNOWN, UNKNOWN, *row) for row in zip(time_ms, listen_s, strict=True)])
    assert np.isnan(moments.mean_s[0])
    for n in range(1, 200):
        weights = 0.5 ** ((time_ms[n] - time_ms[:n]) / 1000) * (listen_s[:n] > 0)
        mean = np.average(listen_s[:n], weights=weights)
        std = np.sqrt(np.average((listen_s[:n] - mean) ** 2, weights=weights))
        assert (moments.mean_s[n], moments.std_s[n], moments.gamma[n]) == approx((mean, std, 1 / mean), abs=1e-9)


def test_a_thin_cell_is_pulled_toward_its_row_its_column_and_the_whole():
    table = MomentTable.empty(2, 2)
    observe(table, [(0, 0, 0, 1000)] * 10 + [(1, 1, 0, 100)] * 80)
    whole = (10 * 1000 + 80 * 100) / 90
    row = column = np.sqrt(whole * 1000)  # ten streams against a prior of ten
    cell = np.sqrt(row * column / whole * 1000)
    found = observe(table, [(UNKNOWN, UNKNOWN, 0, 0), (0, UNKNOWN, 0, 0), (UNKNOWN, 0, 0, 0), (0, 0, 0, 0)])
    assert found.mean_s == approx([whole, row, column, cell])


def test_a_silence_of_any_length_leaves_finite_moments():
    table = MomentTable.empty(1, 1)
    moments = observe(table, [(0, 0, 0, 10), (0, 0, 0, 30), (0, 0, 10**12, 50), (0, 0, 10**12, 0)])
    assert moments.mean_s[2:] == approx([20, 50])
