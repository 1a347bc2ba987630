"""What is packed comes back as it was, however it is coded and cut."""

import numpy as np
import pytest

from longplay.schemas.columns import Objects, objects
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.lists import WordLists
from longplay.schemas.packed import Examples
from longplay.schemas.packing import PACK_BYTES, decode, encode, pack_in_parts, unpack
from tests.support.examples import examples


def rows(count, entries, different, seed=0):
    random = np.random.default_rng(seed)
    pool = np.append(random.integers(0, 2**63, different), 0)
    return [random.choice(pool, random.integers(0, 2 * entries)).tobytes() for _ in range(count)]


@pytest.mark.parametrize("different", [1, 1000, 30_000, 65_000, 70_000, 10**6])
@pytest.mark.parametrize("count", [5, 32, 2000])
def test_a_column_of_features_comes_back_whatever_share_of_them_repeats(count, different):
    column = rows(count, 200, different)
    data = encode(WordLists.of(column))
    assert decode(data, WordLists).as_bytes() == column
    assert len(data) <= sum(map(len, column)) + 8 * count + 70
    if count == 2000 and different <= 30_000:
        assert len(data) < sum(map(len, column)) / 2


@pytest.mark.parametrize("odd", [None, "text", b"seven b", b""])
def test_a_column_with_other_values_among_its_bytes_comes_back(odd):
    column = [*rows(100, 200, 10), odd]
    assert decode(encode(objects(column)), Objects).tolist() == column


@pytest.mark.parametrize("first", [0, 2000], ids=["short rows first", "long rows first"])
def test_the_parts_of_a_batch_each_fit_in_kafka_and_hold_its_rows_in_order(first):
    batch, column = examples(3000), rows(2000, 2, 10) + rows(1000, 400, 10**6)
    column = column[first:] + column[:first]
    batch.candidate_sets = CandidateSets.of(column)
    records = list(pack_in_parts(batch))
    parts = [unpack(record, Examples, "It") for record in records]
    assert max(map(len, records)) < PACK_BYTES + 1000
    assert [row for part in parts for row in part.candidate_sets.features.as_bytes()] == column
    assert [part.first for part in parts] == np.cumsum([0, *map(len, parts[:-1])]).tolist()
    assert [part.progress is not None for part in parts] == [False] * (len(parts) - 1) + [True]


def test_rows_that_compress_well_share_a_record_up_to_eight_times_its_size():
    batch = examples(3000)
    batch.named = objects([bytes(10_000)] * 3000)
    parts = [unpack(record, Examples, "It") for record in pack_in_parts(batch)]
    assert (len(parts), sum(map(len, parts))) == (5, 3000)
    assert 6 * PACK_BYTES < max(len(encode(part)) for part in parts) <= 8 * PACK_BYTES
