import numpy as np
import pytest
from pytest import approx
from scipy.stats import percentileofscore

from longplay.config.settings import MomentSettings
from longplay.rewards.moments import UNKNOWN, MomentTable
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


@pytest.mark.parametrize("shape", [0.5, 2])
def test_the_rank_is_scipys_percentile_among_earlier_streams_of_the_cell(shape):
    random = np.random.default_rng(0)
    kinds = np.arange(6000) % 2
    listen_s = random.lognormal(3 + 2 * kinds, shape)
    ranks = observe(MomentTable.empty(2, 1), [(kind, 0, 0, s) for kind, s in zip(kinds, listen_s, strict=True)]).rank
    exact = [percentileofscore(listen_s[n % 2 : n : 2], listen_s[n], "mean") / 100 for n in range(5800, 6000)]
    # A bin is 9% wide, which at the peak of the narrower distribution holds 7% of the streams.
    assert ranks[5800:] == approx(exact, abs=0.02 / shape + 0.005)


def test_ranks_forget_and_equal_streams_rank_in_the_middle():
    rows = [(0, 0, 0, 10), (0, 0, 1000, 90), (0, 0, 1000, 30), *[(0, 0, 10**6, 30)] * 3]
    assert observe(MomentTable.empty(1, 1), rows).rank[[1, 2, -1]] == approx([1, 1 / 3, 0.5])


def test_looking_up_gives_what_observing_would_and_changes_nothing():
    table, one = MomentTable.empty(2, 2), np.ones(1, np.int64)
    observe(table, [(0, 0, 0, 10), (1, 1, 5, 30), (1, 0, 9, 70)])
    before, found = table.cells.copy(), table.look_up(one, one, 20, np.array([40.0]), SETTINGS)
    assert np.array_equal(table.cells, before)
    assert np.array_equal(found, observe(table, [(1, 1, 20, 40)]))


@pytest.mark.parametrize("users", [1, 3])
def test_a_cluster_that_stays_keeps_its_moments_and_ranks_when_the_table_changes_size(users):
    table, fitted = MomentTable.empty(2, 1), MomentTable.empty(users, 1)
    observe(table, [(0, 0, 0, 10), (0, 0, 0, 30), (1, 0, 0, 500)] * 20)
    observe(fitted, [(user, 0, 0, 77) for user in range(users)])
    before, kept = table.look_up(np.array([0]), np.array([0]), 0, np.array([20.0]), SETTINGS), np.ones((users + 1, 2))
    kept[1:-1] = 0
    table.regroup(fitted, kept, True, 0, SETTINGS)
    assert np.array_equal(observe(table, [(0, 0, 0, 20)]), before)
    assert table.streams(0, SETTINGS)[1:-1, 0].tolist() == [1] * (users - 1)
