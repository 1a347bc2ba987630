"""Information-theoretic co-clustering (Dhillon, Mallela and Modha, 2003).

It looks for clusters of rows and of columns that lose the least of the mutual information between them.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from longplay.kernel import kernel
from longplay.schemas.columns import Array, Floats, Ints

MAX_CLUSTERS = 64
"""Of each side. A set of them is the bits of one word."""
_SETTLED = 1e-6
"""A round that gains fewer nats than this ends the descent."""


class Coclustering(NamedTuple):
    rows: Ints
    columns: Ints
    losses: list[float]
    """The mutual information lost, in nats: at the start, and after each round."""


class _Side(NamedTuple):
    """A joint distribution in compressed rows: row `r` has `mass` at `other`, from `starts[r]` to `starts[r + 1]`."""

    starts: Ints
    other: Ints
    mass: Floats
    clusters: int


def cocluster(
    rows: Ints,
    columns: Ints,
    weights: Floats,
    clusters: tuple[int, int],
    *,
    starts: int = 10,
    rounds: int = 20,
    seed: int = 0,
    previous: tuple[Ints, Ints] | None = None,
) -> Coclustering:
    """The best of several descents over a sparse matrix of positive weights, whose repeated entries add up.

    Rows and columns are numbered from 0, with none left out. `previous` is one more start, with
    -1 for those that are new. It wins ties, so that clusters do not move for nothing.
    """
    width = int(columns.max()) + 1
    entries, entry = np.unique(rows * width + columns, return_inverse=True)
    mass = np.bincount(entry, weights) / weights.sum()
    rows, columns = np.divmod(entries, width)
    by_row, by_column = _side(rows, columns, mass, clusters[0]), _side(columns, rows, mass, clusters[1])
    information = _entropy(np.bincount(rows, mass)) + _entropy(np.bincount(columns, mass)) - _entropy(mass)

    random = np.random.default_rng(seed)
    best = None
    for start in range(-1 if previous else 0, starts):
        labels = _random_labels(by_row, random), _random_labels(by_column, random)
        if previous and start < 0:
            for drawn, old in zip(labels, previous, strict=True):
                np.copyto(drawn, old, where=old >= 0)
        result = _descend(by_row, by_column, labels, information, rounds)
        if best is None or result.losses[-1] < best.losses[-1] - _SETTLED:
            best = result
    if best is None:
        raise ValueError("co-clustering needs a start: set starts to 1 or more")
    return best


def _side(own: Ints, other: Ints, mass: Floats, clusters: int) -> _Side:
    order = np.argsort(own, kind="stable")
    return _Side(np.concatenate([[0], np.cumsum(np.bincount(own))]), other[order], mass[order], clusters)


def _random_labels(side: _Side, random: np.random.Generator) -> Ints:
    return random.permutation(len(side.starts) - 1) % side.clusters


def _descend(
    by_row: _Side, by_column: _Side, labels: tuple[Ints, Ints], information: float, rounds: int
) -> Coclustering:
    rows, columns = labels
    blocks = _blocks(by_row, rows, columns, by_column.clusters)
    losses = [information - _information(blocks)]
    for _ in range(rounds):
        blocks = _reassign(by_row, rows, columns, blocks)
        blocks = _reassign(by_column, columns, rows, blocks.T.copy()).T.copy()
        losses.append(information - _information(blocks))
        if losses[-2] - losses[-1] < _SETTLED:
            break
    return Coclustering(rows, columns, losses)


def _entropy(mass: Array) -> float:
    mass = mass[mass > 0]
    return float(-np.sum(mass * np.log(mass)))


def _information(blocks: Floats) -> float:
    return _entropy(blocks.sum(axis=0)) + _entropy(blocks.sum(axis=1)) - _entropy(blocks)


@kernel
def _blocks(side: _Side, labels: Ints, other_labels: Ints, other_clusters: int) -> Floats:
    """The mass of each co-cluster."""
    blocks = np.zeros((side.clusters, other_clusters))
    for row in range(len(labels)):
        for entry in range(side.starts[row], side.starts[row + 1]):
            blocks[labels[row], other_labels[side.other[entry]]] += side.mass[entry]
    return blocks


@kernel
def _reassign(side: _Side, labels: Ints, other_labels: Ints, blocks: Floats) -> Floats:
    """Move each row to the cluster nearest to it in KL divergence, and return the new blocks.

    Of that divergence, only Σ p(row, column cluster) log p(column cluster | cluster) depends on the cluster.
    """
    clusters, other_clusters = blocks.shape
    log_shares = np.full((other_clusters, clusters), -np.inf)
    for cluster in range(clusters):
        total = blocks[cluster].sum()
        for other in range(other_clusters):
            if blocks[cluster, other] > 0:
                log_shares[other, cluster] = np.log(blocks[cluster, other] / total)

    # Indexes are unsigned, since numba would check a signed one for counting from the end.
    moved, profile = np.zeros_like(blocks), np.zeros(other_clusters)
    (starts, others, mass, _), touched, index = side, np.empty(other_clusters, np.uint64), np.uint64
    for row in range(len(labels)):
        bits, count = index(0), 0  # a bit for each cluster that the row touches, which for most rows are few
        for entry in range(index(starts[row]), index(starts[row + 1])):
            label = index(other_labels[index(others[entry])])
            profile[label] += mass[entry]
            bits |= index(1) << label
        while bits:
            touched[index(count)], count, bits = trailing_zeros(bits), count + 1, bits & (bits - index(1))
        best, best_fit, own_fit = 0, -np.inf, 0.0
        for cluster in range(clusters):
            fit = 0.0
            for n in range(count):
                fit += profile[touched[n]] * log_shares[touched[n], cluster]
            own_fit = fit if cluster == labels[row] else own_fit
            best, best_fit = (cluster, fit) if fit > best_fit else (best, best_fit)
        best = labels[row] = best if best_fit > own_fit else labels[row]
        for n in range(count):
            moved[index(best), touched[n]] += profile[touched[n]]
            profile[touched[n]] = 0
    return moved
