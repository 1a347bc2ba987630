"""The scaler on dirty data, against the known mean and spread of the clean data."""

import numpy as np
import pytest
from msgspec import Struct
from pytest import approx

from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.features.scaler import Scaler
from longplay.schemas.columns import Floats
from longplay.schemas.packing import decode, encode

ITEM = hash_candidate("a", {})
KEY = np.frombuffer(hash_features({"x": 1.0}), np.uint32)[0]
MEAN, SPREAD = 200, 50


class TableAlone(Struct):
    """A scaler as release 0.1 writes and reads it."""

    table: Floats


def batch_of(contexts):
    return FeatureBatch.of([hash_features(context) + ITEM for context in contexts])


def column(values):
    """An impression for each value of x."""
    entries = np.zeros(len(values), [("key", np.uint32), ("value", np.float32)])
    entries["key"], entries["value"] = KEY, values
    return FeatureBatch.of([entry.tobytes() + ITEM for entry in entries])


def taught(values, scaler=None):
    scaler = scaler or Scaler.empty()
    scaler.learn_and_scale(column(values))
    return scaler


def scaled(scaler, *values):
    return scaler.scale(column(values)).values[::2]


def ordinary(count, seed=0):
    return np.random.default_rng(seed).normal(MEAN, SPREAD, count)


def assert_standardises(scaler, mean=MEAN, spread=SPREAD):
    assert scaled(scaler, mean - spread, mean, mean + spread) == approx([-1, 0, 1], abs=0.3)


def clipped_moments(values):
    """The rule of release 0.1 in plain Python: each scaled value, and the last count, mean and variance."""
    count, mean, variance, found = 0, 0.0, 0.0, []
    for value in np.float32(values).tolist():
        reach = 6 * variance**0.5 if count >= 10 and variance else np.inf
        gap, count = min(max(value - mean, -reach), reach), min(count + 1, 10_000)
        mean, variance = mean + gap / count, (1 - 1 / count) * (variance + gap * gap / count)
        found.append(min(max((value - mean) / variance**0.5, -6), 6) if variance else 0)
    return found, (count, mean, variance)


def stored_alone(values):
    table = np.zeros((4096, 4))
    table[(KEY >> 2) % 4096] = KEY, *clipped_moments(values)[1]
    return decode(encode(TableAlone(table)), Scaler)


def junk(count, name, repeats=1):
    """Impressions with 1,000 numeric names each."""
    return [{f"{name}-{row // repeats}-{n}": row + n for n in range(1000)} for row in range(count)]


CLEAN = {
    "normal": lambda draw, step: draw.normal(size=len(step)),
    "skewed": lambda draw, step: draw.lognormal(0, 0.6, len(step)),
    "count": lambda draw, step: draw.poisson(0.3, len(step)),
    "mostly 0": lambda draw, step: (draw.random(len(step)) < 0.01) * draw.uniform(1, 10, len(step)),
    "in runs": lambda draw, step: draw.normal(size=len(step))[step // 50],
    "timestamp": lambda draw, step: step + draw.random(len(step)),
    "hour": lambda draw, step: step // 400 % 24,
    "slow wave": lambda draw, step: np.sin(step / 5000) + draw.normal(0, 0.01, len(step)),
    "random walk": lambda draw, step: draw.normal(size=len(step)).cumsum(),
}


@pytest.mark.parametrize("kind", CLEAN)
def test_clean_data_is_scaled_by_its_clipped_running_moments_alone(kind):
    values = CLEAN[kind](np.random.default_rng(0), np.arange(40_000))
    found = Scaler.empty().learn_and_scale(column(values)).values[::2]
    np.testing.assert_allclose(found, clipped_moments(values)[0], atol=1e-9)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("sigma", [1.2, 2, 3])
def test_a_long_tailed_number_is_scaled_as_its_logarithm_in_any_unit(unit, sigma):
    logarithms = np.random.default_rng(0).normal(size=20_000)
    values = unit * np.exp(sigma * logarithms)
    found = scaled(taught(values).copy(), *values)
    assert np.corrcoef(found, logarithms)[0, 1] > 0.96
    assert (found.mean(), found.std()) == approx((0, 1), abs=0.1)


def test_a_number_with_long_tails_on_both_sides_keeps_its_order_far_out():
    draw = np.random.default_rng(0)
    scaler = taught(draw.choice([-1, 1], 20_000) * draw.lognormal(0, 2.5, 20_000))
    assert (np.diff(scaled(scaler, -1e4, -1e3, -10, -1, 0, 1, 10, 1e3, 1e4)) > 0.3).all()


@pytest.mark.parametrize("size", [1e5, 2147483647, 3e38])
@pytest.mark.parametrize("factors", [[1], [-1], [1, 1], [1, -1], [1, 0.5, 1], [-1, -0.1, -0.01], [1, -1, 1e-3]])
def test_outliers_among_the_first_values_are_forgotten(size, factors):
    for start in range(10):
        for step in 1, 2, 3:
            values = ordinary(1000, start)
            values[start + step * np.arange(len(factors))] = size * np.array(factors)
            assert scaled(taught(values), MEAN - SPREAD, MEAN + SPREAD) == approx([-1, 1], abs=0.6)


@pytest.mark.parametrize("constant", [0, MEAN])
@pytest.mark.parametrize("outlier", [2147483647, -3e38])
@pytest.mark.parametrize("constant_after", [0, 5000])
def test_an_outlier_after_a_long_constant_run_is_forgotten(constant, outlier, constant_after):
    assert_standardises(taught([*[constant] * 20_000, outlier, *[constant] * constant_after, *ordinary(500)]))


@pytest.mark.parametrize("share", [0.01, 0.05, 0.1])
@pytest.mark.parametrize("sentinel", [2147483647, -3e38])
def test_a_sentinel_that_keeps_coming_leaves_the_other_values_their_scale(share, sentinel):
    values = np.where(np.random.default_rng(1).random(60_000) < share, sentinel, ordinary(60_000))
    scaler = taught([sentinel, *values])
    assert_standardises(scaler)
    assert scaled(scaler, sentinel) == 6 * np.sign(sentinel)


@pytest.mark.parametrize("first", [0, 2147483647])
@pytest.mark.parametrize("share", [0.05, 0.01, 0.002])
def test_the_rare_values_of_a_feature_that_is_mostly_0_stand_out(first, share):
    rare = np.random.default_rng(1).random(60_000) < share
    found = taught([first]).learn_and_scale(column(rare * ordinary(60_000))).values[::2][20_000:]
    assert np.median(found[rare[20_000:]]) > 3
    assert abs(found[~rare[20_000:]]).max() < 0.3


@pytest.mark.parametrize("factor", [1e-9, 1e-3, 1 / 60, 1e3, 1e9])
def test_it_follows_a_lasting_change_of_unit(factor):
    """Far from 0, the way from the old mean to the new one widens the spread whichever way the unit changes."""
    before, after = column(ordinary(12_000) + 10_000), column((ordinary(20_000, 1) + 10_000) * factor)
    for more in range(0, 1100, 50):  # the change may fall anywhere in a sample
        scaler = Scaler.empty()
        for batch in before, column(ordinary(more, 2) + 10_000), after:
            scaler.learn_and_scale(batch)
        assert_standardises(scaler, (MEAN + 10_000) * factor, SPREAD * factor)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_a_feature_is_usable_10_000_values_after_a_change_of_unit(factor):
    scaler = taught([*ordinary(15_000), *ordinary(10_000, 1) * factor])
    low, high = scaled(scaler, (MEAN - SPREAD) * factor, (MEAN + SPREAD) * factor)
    assert 0.8 < high - low < 2.4


def test_a_short_quiet_spell_leaves_the_scale_alone():
    assert_standardises(taught([*ordinary(15_000), *MEAN + ordinary(2500, 1) / 1000, *ordinary(100, 2)]))


@pytest.mark.parametrize("repeats", [1, 10])
def test_a_feature_finds_room_after_a_flood_of_names(repeats):
    scaler = Scaler.empty()
    scaler.learn_and_scale(batch_of(junk(8 * repeats, "early", repeats)))
    assert scaler.table[:, 0].all()
    assert_standardises(taught(ordinary(500), scaler))


@pytest.mark.slow
def test_a_flood_of_names_neither_evicts_a_feature_in_use_nor_locks_out_a_new_one():
    values, scaler = ordinary(2000).tolist(), Scaler.empty()
    rows = [{}] * 1000 + junk(1000, "flood")
    for n, value in enumerate(values):
        rows[n] = rows[n] | {f"old{k}": value for k in range(n % 50, 200, 50)}
        if n > 1020:
            rows[n] |= {f"new{k}": value for k in range(n % 5, 20, 5)}
    scaler.learn_and_scale(batch_of(rows))
    counts = dict(scaler.table[:, :2].tolist())

    def count(name):
        return counts.get(int(batch_of([{name: 1}]).keys[0]), 0)

    assert {count(f"old{k}") for k in range(200)} == {40}
    assert min(count(f"new{k}") for k in range(20)) > 50  # of 195
    assert len(encode(scaler)) == approx(len(encode(taught([1]))), abs=8)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_neither_the_batch_size_nor_a_restart_changes_anything(size):
    values = [3e38, *ordinary(1000), *ordinary(4000, 1) * 1e-9]
    rows = junk(6, "early") + [{"x": value, f"name{n}": n} for n, value in enumerate(values)]
    whole, parts, found = Scaler.empty(), Scaler.empty(), []
    expected = whole.learn_and_scale(batch_of(rows)).values
    for start in range(0, len(rows), size):
        found += parts.learn_and_scale(batch_of(rows[start : start + size])).values.tolist()
        if start % (100 * size) == 0:
            parts = decode(encode(parts), Scaler)
    assert found == expected.tolist()
    assert encode(parts) == encode(whole)
    assert_standardises(whole, MEAN * 1e-9, SPREAD * 1e-9)


def test_a_table_that_was_stored_alone_scores_as_it_did_and_goes_on():
    values = np.arange(6000.0)  # so its next few values look narrow
    scaler, (_, mean, variance) = stored_alone(values[:5000]), clipped_moments(values[:5000])[1]
    assert scaled(scaler, 7, 1e9).tolist() == [(7 - mean) / np.sqrt(variance), 6]
    assert scaler.learn_and_scale(column(values[5000:])).values[::2] == approx(clipped_moments(values)[0][5000:])


@pytest.mark.parametrize("outlier", [2147483647, -3e38])
@pytest.mark.parametrize("learned", [5, 20_000])
def test_a_stored_table_that_an_outlier_ruined_recovers(outlier, learned):
    scaler = stored_alone([outlier, *ordinary(learned)])
    assert np.ptp(scaled(scaler, MEAN - SPREAD, MEAN + SPREAD)) < 1e-4
    assert_standardises(taught(ordinary(5000, 1), scaler))


@pytest.mark.parametrize("kind", [kind for kind in CLEAN if kind != "timestamp"])  # whose scaled value is constant
def test_a_ruined_table_recovers_whatever_the_kind_of_feature(kind):
    values = CLEAN[kind](np.random.default_rng(0), np.arange(40_000))
    found = stored_alone([2147483647, *values[:5000]]).learn_and_scale(column(values[5000:])).values[::2]
    assert found[-15_000:].std() == approx(np.std(clipped_moments(values)[0][-15_000:]), rel=0.3)


def test_a_stored_table_that_is_full_of_old_names_recovers():
    flooded = Scaler.empty()
    flooded.learn_and_scale(batch_of(junk(8, "early")))
    assert_standardises(taught(ordinary(500), decode(encode(TableAlone(flooded.table)), Scaler)))


def test_a_snapshots_scaler_is_the_table_alone_which_an_older_server_reads():
    scaler = taught([3e38, *ordinary(500)])
    assert encode(scaler.copy()) == encode(TableAlone(scaler.table))
    assert scaler.table[(KEY >> 2) % 4096, [0, 2, 3]] == approx([KEY, MEAN, SPREAD**2], rel=0.15)
