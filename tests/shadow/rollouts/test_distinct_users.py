"""The sketches of users, against exact counts."""

import numpy as np
import pytest
from pytest import approx

from longplay.shadow.rollouts.buckets import fixed_buckets_of
from longplay.shadow.rollouts.distinct_users import DistinctUsers


@pytest.mark.parametrize(("users", "tolerance"), [(50, 0.001), (5000, 0.005), (200_000, 0.005), (3_000_000, 0.005)])
def test_it_counts_each_user_once_at_any_size(users, tolerance):
    hashes = np.random.default_rng(0).integers(-(2**63), 2**63, users)
    sketch = DistinctUsers.empty(key=20_000)
    assert sketch.add(fixed_buckets_of(hashes), hashes).sum() == approx(users, rel=tolerance)
    assert not sketch.add(fixed_buckets_of(hashes[::-1]), hashes[::-1]).any()


def test_a_full_bucket_is_off_by_about_15_percent_and_anew_under_each_key():
    hashes = np.random.default_rng(1).integers(-(2**63), 2**63, 1_000_000)
    buckets = np.arange(len(hashes)) % 1000
    errors = [np.bincount(buckets, DistinctUsers.empty(key).add(buckets, hashes)) / 1000 - 1 for key in (1, 2)]
    assert np.std(errors) == approx(0.15, abs=0.015)
    assert abs(np.corrcoef(errors)[0, 1]) < 0.1
