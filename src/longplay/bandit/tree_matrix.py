"""The matrix that boosted trees are fitted to, and score. It has the uncrossed features, and some of their products."""

from typing import Any, NamedTuple

import numpy as np

from longplay.bandit.terms import BASE_SCORE, terms_of
from longplay.features.batch import FeatureBatch, Keys, Singles
from longplay.kernels.compiling import inlined, kernel
from longplay.kernels.searching import lower_bounds
from longplay.schemas.columns import Array, Floats, Ints

BASE_SCORE_COLUMN = 2 * BASE_SCORE + 1
NO_PAIRS = np.empty((2, 0), np.int64)
_UNKNOWN = -1


class SparseRows(NamedTuple):
    """A matrix in compressed rows: row `r` has `values` at `columns`, from `starts[r]` to `starts[r + 1]`."""

    columns: Array
    values: Singles
    starts: Array


def tree_columns(batch: FeatureBatch) -> SparseRows:
    """Returns a row for each impression's context and then one for each of its candidates, uncrossed.

    The columns have 24 bits, and are odd for a candidate. The position is in the context. A candidate ends in those of
    its terms that are not 0.
    """
    batch = batch.with_positions()
    terms = terms_of(batch)
    size = len(batch.keys) + np.count_nonzero(terms)
    rows = SparseRows(
        columns=np.empty(size, np.int64),
        values=np.empty(size, np.float32),
        starts=np.empty(len(batch.context) + len(batch.start) + 1, np.int64),
    )
    _fill_sides(batch.keys, batch.values, batch.context, batch.first, batch.start, batch.stop, terms, rows)
    return rows


def in_known_columns(rows: SparseRows, known: Ints) -> SparseRows:
    """Returns the rows with only the `known` columns, which are sorted, each under its place among them."""
    kept = SparseRows(np.empty_like(rows.columns), np.empty_like(rows.values), np.empty_like(rows.starts))
    _keep_known(rows, known, lower_bounds(known, rows.columns), kept)
    return kept


def tree_matrix(rows: SparseRows, width: int, pairs: Ints = NO_PAIRS, members: Ints | None = None) -> Any:
    """Returns a scipy matrix of rows that are `in_known_columns`, with one more column for each pair's product.

    Each row of `members` lists the rows that are joined into one. A feature that is 0 stays, since trees tell that
    from a missing value.
    """
    from scipy.sparse import csr_matrix

    if members is None:
        members = np.arange(len(rows.starts) - 1)[:, None].copy()
    size = int((rows.starts[members + 1] - rows.starts[members]).sum()) + len(members) * pairs.shape[1]
    joined = SparseRows(np.empty(size, np.int32), np.empty(size, np.float32), np.empty(len(members) + 1, np.int32))
    size = _join(rows, members, np.ascontiguousarray(pairs), np.full(width, _UNKNOWN), joined)
    shape = len(members), width + pairs.shape[1]
    return csr_matrix((joined.values[:size], joined.columns[:size], joined.starts), shape)


@inlined
def _add_features(keys: Keys, values: Floats, start: int, stop: int, side: int, rows: SparseRows, done: int) -> int:
    for n in range(start, stop):
        rows.columns[np.uint64(done)] = 2 * np.int64(keys[np.uint64(n)] >> 9) + side
        rows.values[np.uint64(done)] = values[np.uint64(n)]
        done += 1
    return done


@kernel
def _fill_sides(
    keys: Keys, values: Floats, context: Ints, first: Ints, start: Ints, stop: Ints, terms: Singles, rows: SparseRows
) -> None:
    done = 0
    for impression in range(len(context)):
        rows.starts[first[impression] + impression] = done
        done = _add_features(keys, values, context[impression], start[first[impression]], 0, rows, done)
        for candidate in range(first[impression], first[impression + 1]):
            rows.starts[candidate + impression + 1] = done
            done = _add_features(keys, values, start[candidate], stop[candidate], 1, rows, done)
            for term in range(terms.shape[1]):
                if terms[candidate, term]:
                    rows.columns[done] = 2 * term + 1
                    rows.values[done] = terms[candidate, term]
                    done += 1
    rows.starts[-1] = done


@kernel
def _keep_known(rows: SparseRows, known: Ints, places: Ints, kept: SparseRows) -> None:
    done = 0
    kept.starts[0] = 0
    for row in range(len(rows.starts) - 1):
        for n in range(np.uint64(rows.starts[row]), np.uint64(rows.starts[row + 1])):
            place = min(places[n], len(known) - 1)
            kept.columns[np.uint64(done)] = place
            kept.values[np.uint64(done)] = rows.values[n]
            done += known[np.uint64(place)] == rows.columns[n]
        kept.starts[row + 1] = done


@kernel
def _join(rows: SparseRows, members: Ints, pairs: Ints, last_entry: Ints, joined: SparseRows) -> int:
    """Fills in `joined`, and returns its number of entries. `last_entry` says where each column was last written."""
    done = 0
    joined.starts[0] = 0
    for row in range(len(members)):
        start = done
        for member in members[row]:
            for n in range(np.uint64(rows.starts[member]), np.uint64(rows.starts[member + 1])):
                column = np.uint64(rows.columns[n])
                if last_entry[column] >= start:  # features that collide add up
                    joined.values[last_entry[column]] += rows.values[n]
                    continue
                last_entry[column] = done
                joined.columns[np.uint64(done)] = column
                joined.values[np.uint64(done)] = rows.values[n]
                done += 1
        for pair in range(pairs.shape[1]):
            left = last_entry[np.uint64(pairs[0, pair])]
            right = last_entry[np.uint64(pairs[1, pair])]
            if min(left, right) >= start and joined.values[left] * joined.values[right]:
                joined.columns[done] = len(last_entry) + pair
                joined.values[done] = joined.values[left] * joined.values[right]
                done += 1
        joined.starts[row + 1] = done
    return done
