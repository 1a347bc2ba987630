"""Information-theoretic co-clustering (Dhillon, Mallela and Modha, 2003).

It looks for clusters of rows and of columns that lose the least of the mutual information between them.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Floats, Ints

MAX_CLUSTERS = 64
"""Of each side. A set of them is the bits of one word."""
_SETTLED = 1e-6
"""A round that gains fewer nats than this ends the descent."""
_TOGETHER = 16
"""Descents that share each pass over the matrix. A row's labels in all of them come from memory in one read."""
_UNSURE = -1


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
    by_row = _side(rows, columns, mass, clusters[0])
    by_column = _side(columns, rows, mass, clusters[1])
    information = _entropy(np.bincount(rows, mass)) + _entropy(np.bincount(columns, mass)) - _entropy(mass)

    random = np.random.default_rng(seed)
    best = None
    for first in range(-1 if previous else 0, starts, _TOGETHER):
        row_labels, column_labels = (
            np.zeros((len(each.starts) - 1, _TOGETHER), np.uint8) for each in (by_row, by_column)
        )
        count = min(starts - first, _TOGETHER)
        for descent in range(count):
            labels = _random_labels(by_row, random), _random_labels(by_column, random)
            if previous and first + descent < 0:
                for drawn, old in zip(labels, previous, strict=True):
                    np.copyto(drawn, old, where=old >= 0)
            row_labels[:, descent], column_labels[:, descent] = labels
        all_losses = _descend(by_row, by_column, row_labels, column_labels, count, information, rounds)
        for losses, own_rows, own_columns in zip(all_losses, row_labels.T, column_labels.T, strict=False):
            if best is None or losses[-1] < best.losses[-1] - _SETTLED:
                best = Coclustering(own_rows.astype(np.int64), own_columns.astype(np.int64), losses)
    if best is None:
        raise ValueError("co-clustering needs a start: set starts to 1 or more")
    return best


def _side(own: Ints, other: Ints, mass: Floats, clusters: int) -> _Side:
    order = np.argsort(own, kind="stable")
    return _Side(
        starts=np.concatenate([[0], np.cumsum(np.bincount(own))]),
        other=other[order],
        mass=mass[order],
        clusters=clusters,
    )


def _random_labels(side: _Side, random: np.random.Generator) -> Ints:
    return random.permutation(len(side.starts) - 1) % side.clusters


def _descend(
    by_row: _Side, by_column: _Side, rows: Array, columns: Array, count: int, information: float, rounds: int
) -> list[list[float]]:
    """Improves the labels in place, and returns the losses of each descent."""
    running = np.arange(count)
    blocks = _blocks(by_row, rows, columns, count, by_column.clusters)
    losses = [[information - _information(each)] for each in blocks]
    for _ in range(rounds):
        blocks = _reassign(by_row, rows, columns, blocks, running).transpose(0, 2, 1).copy()
        blocks = _reassign(by_column, columns, rows, blocks, running).transpose(0, 2, 1).copy()
        for descent in running:
            losses[descent].append(information - _information(blocks[descent]))
        running = running[[not losses[each][-2] - losses[each][-1] < _SETTLED for each in running]]
        if not len(running):
            break
    return losses


def _entropy(mass: Array) -> float:
    mass = mass[mass > 0]
    return float(-np.sum(mass * np.log(mass)))


def _information(blocks: Floats) -> float:
    return _entropy(blocks.sum(axis=0)) + _entropy(blocks.sum(axis=1)) - _entropy(blocks)


def _blocks(side: _Side, labels: Array, other_labels: Array, count: int, other_clusters: int) -> Floats:
    """The mass of each co-cluster, in each descent."""
    _add_to_blocks(*side[:3], labels, other_labels, blocks := np.zeros((count, side.clusters, other_clusters)))
    return blocks


@kernel
def _add_to_blocks(starts: Ints, other: Ints, mass: Floats, labels: Array, other_labels: Array, blocks: Floats) -> None:
    for row in range(len(labels)):
        for entry in range(starts[row], starts[row + 1]):
            for descent in range(len(blocks)):
                blocks[descent, labels[row, descent], other_labels[other[entry], descent]] += mass[entry]


def _reassign(side: _Side, labels: Array, other_labels: Array, blocks: Floats, running: Ints) -> Floats:
    """Move each row to the cluster nearest to it in KL divergence, and return the new blocks.

    Of that divergence, only Σ p(row, column cluster) log p(column cluster | cluster) depends on the cluster.
    """
    count, clusters, other_clusters = blocks.shape
    moved = np.zeros(blocks.shape)
    log_shares = np.full((count, other_clusters, (clusters + 3) // 4 * 4), -np.inf)
    _find_log_shares(blocks, log_shares, moves := np.empty((count, other_clusters, clusters), np.int64))
    profile = np.zeros(other_clusters)
    touched = np.empty(other_clusters, np.uint64)
    fits = np.empty(log_shares.shape[2])
    words = other_labels.view(np.uint64)
    descents = running.astype(np.uint64)
    _move(*side[:3], labels, other_labels, words, descents, log_shares, moves, moved, profile, touched, fits)
    return moved


@kernel
def _find_log_shares(blocks: Floats, log_shares: Floats, moves: Ints) -> None:
    """By descent, column cluster and cluster: log p(column cluster | cluster), and where a row of that cluster goes
    if all its mass is in that column cluster. That is `_UNSURE` where the rounding of its fits might decide."""
    count, clusters, other_clusters = blocks.shape
    for descent in range(count):
        for cluster in range(clusters):
            total = 0.0
            for other in range(other_clusters):
                total += blocks[descent, cluster, other]
            for other in range(other_clusters):
                if blocks[descent, cluster, other] > 0:
                    log_shares[descent, other, cluster] = np.log(blocks[descent, cluster, other] / total)
        for other in range(other_clusters):
            fits = log_shares[descent, other]
            best = 0
            close = False
            for cluster in range(clusters):
                best = cluster if fits[cluster] > fits[best] else best
            for cluster in range(clusters):
                close |= fits[best] * (1 + 1e-12) <= fits[cluster] < fits[best]
            for cluster in range(clusters):
                moves[descent, other, cluster] = _UNSURE if close else best if fits[best] > fits[cluster] else cluster


@kernel
def _move(
    starts: Ints,
    others: Ints,
    mass: Floats,
    labels: Array,
    other_labels: Array,
    words: Array,
    descents: Array,
    log_shares: Floats,
    moves: Ints,
    moved: Floats,
    profile: Floats,
    touched: Array,
    fits: Floats,
) -> None:
    """`words` is `other_labels`, eight descents at a time."""
    clusters = moved.shape[1]
    index = np.uint64  # a signed index would be checked for counting from the end
    for row in range(len(labels)):
        start = index(starts[row])
        stop = index(starts[row + 1])
        first = index(others[start])
        total = 0.0
        low = index(0)
        high = index(0)
        for entry in range(start, stop):
            other = index(others[entry])
            total = total + mass[entry]
            low = low | words[other, 0] ^ words[first, 0]
            high = high | words[other, 1] ^ words[first, 1]
        for descent in descents:
            own = np.int64(labels[row, descent])
            only = other_labels[first, descent]
            move = moves[descent, only, index(own)]
            is_mixed = (low if descent < index(8) else high) >> index(8) * (descent % index(8)) & index(255)
            if not is_mixed and move != _UNSURE:
                labels[row, descent] = move
                moved[descent, index(move), only] += total
                continue
            bits = index(0)
            count = 0  # a bit for each cluster that the row touches, which for most rows are few
            for entry in range(start, stop):
                label = other_labels[index(others[entry]), descent]
                profile[label] += mass[entry]
                bits |= index(1) << index(label)
            while bits:
                touched[index(count)], count, bits = trailing_zeros(bits), count + 1, bits & (bits - index(1))
            best = 0
            best_fit = -np.inf
            for four in range(len(fits) // 4):  # four sums at once, which the processor overlaps
                at = index(4 * four)
                a = 0.0
                b = 0.0
                c = 0.0
                d = 0.0
                for n in range(count):
                    other = touched[n]
                    a += profile[other] * log_shares[descent, other, at]
                    b += profile[other] * log_shares[descent, other, at + index(1)]
                    c += profile[other] * log_shares[descent, other, at + index(2)]
                    d += profile[other] * log_shares[descent, other, at + index(3)]
                fits[at] = a
                fits[at + index(1)] = b
                fits[at + index(2)] = c
                fits[at + index(3)] = d
            for cluster in range(clusters):
                best, best_fit = (cluster, fits[cluster]) if fits[cluster] > best_fit else (best, best_fit)
            best = labels[row, descent] = best if best_fit > fits[index(own)] else int(own)
            for n in range(count):
                moved[descent, index(best), touched[n]] += profile[touched[n]]
                profile[touched[n]] = 0
