"""Information-theoretic co-clustering (Dhillon, Mallela and Modha, 2003).

It looks for clusters of rows and of columns that lose the least of the mutual information between them.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Floats, Ints

MAX_CLUSTERS = 64
"""A side has at most so many clusters, so that a set of them is the bits of one word."""
_SETTLED = 1e-6
"""A round that gains fewer nats than this ends the descent."""
_TOGETHER = 16
"""So many descents share each pass over the matrix. A row's labels in all of them come from memory in one read."""
_UNSURE = -1
"""The entry of `moves` for a row whose fits must be computed in full."""


class Coclustering(NamedTuple):
    """The result of one descent: the cluster of each row and of each column."""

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
    """Returns the best of several descents over a sparse matrix of positive weights, whose repeated entries add up.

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
    descents = starts + 1 if previous else starts
    for first in range(0, descents, _TOGETHER):
        count = min(descents - first, _TOGETHER)
        row_labels, column_labels = _starting_labels(by_row, by_column, count, random, previous if first == 0 else None)
        all_losses = _descend(by_row, by_column, row_labels, column_labels, count, information, rounds)
        for descent, losses in enumerate(all_losses):
            if best is None or losses[-1] < best.losses[-1] - _SETTLED:
                best = Coclustering(
                    rows=row_labels[:, descent].astype(np.int64),
                    columns=column_labels[:, descent].astype(np.int64),
                    losses=losses,
                )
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


def _starting_labels(
    by_row: _Side, by_column: _Side, count: int, random: np.random.Generator, previous: tuple[Ints, Ints] | None
) -> tuple[Array, Array]:
    """Draws labels for the rows and for the columns, in each of `count` descents. The first starts from `previous`."""
    row_labels = np.zeros((len(by_row.starts) - 1, _TOGETHER), np.uint8)
    column_labels = np.zeros((len(by_column.starts) - 1, _TOGETHER), np.uint8)
    for descent in range(count):
        row_labels[:, descent] = _random_labels(by_row, random)
        column_labels[:, descent] = _random_labels(by_column, random)
    if previous:
        old_rows, old_columns = previous
        row_labels[:, 0] = np.where(old_rows >= 0, old_rows, row_labels[:, 0])
        column_labels[:, 0] = np.where(old_columns >= 0, old_columns, column_labels[:, 0])
    return row_labels, column_labels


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
        gains = np.array([losses[descent][-2] - losses[descent][-1] for descent in running])
        has_settled = gains < _SETTLED
        running = running[~has_settled]
        if not len(running):
            break
    return losses


def _entropy(mass: Array) -> float:
    mass = mass[mass > 0]
    return float(-np.sum(mass * np.log(mass)))


def _information(blocks: Floats) -> float:
    return _entropy(blocks.sum(axis=0)) + _entropy(blocks.sum(axis=1)) - _entropy(blocks)


def _blocks(side: _Side, labels: Array, other_labels: Array, count: int, other_clusters: int) -> Floats:
    """Returns the mass of each co-cluster, in each descent."""
    blocks = np.zeros((count, side.clusters, other_clusters))
    _add_to_blocks(side.starts, side.other, side.mass, labels, other_labels, blocks)
    return blocks


@kernel
def _add_to_blocks(starts: Ints, other: Ints, mass: Floats, labels: Array, other_labels: Array, blocks: Floats) -> None:
    for row in range(len(labels)):
        for entry in range(starts[row], starts[row + 1]):
            for descent in range(len(blocks)):
                blocks[descent, labels[row, descent], other_labels[other[entry], descent]] += mass[entry]


def _reassign(side: _Side, labels: Array, other_labels: Array, blocks: Floats, running: Ints) -> Floats:
    """Moves each row to the cluster nearest to it in KL divergence, and returns the new blocks.

    Of that divergence, only Σ p(row, column cluster) log p(column cluster | cluster) depends on the cluster.
    """
    count, clusters, other_clusters = blocks.shape
    padded_clusters = (clusters + 3) // 4 * 4  # `_move` sums the fits of four clusters at once
    log_shares = np.full((count, other_clusters, padded_clusters), -np.inf)
    moves = np.empty((count, other_clusters, clusters), np.int64)
    _find_log_shares(blocks, log_shares, moves)
    moved = np.zeros(blocks.shape)
    _move(
        starts=side.starts,
        others=side.other,
        mass=side.mass,
        labels=labels,
        other_labels=other_labels,
        words=other_labels.view(np.uint64),
        descents=running.astype(np.uint64),
        log_shares=log_shares,
        moves=moves,
        moved=moved,
        profile=np.zeros(other_clusters),
        touched=np.empty(other_clusters, np.uint64),
        fits=np.empty(padded_clusters),
    )
    return moved


@kernel
def _find_log_shares(blocks: Floats, log_shares: Floats, moves: Ints) -> None:
    """Fills two tables, each by descent, column cluster and cluster.

    `log_shares` gets log p(column cluster | cluster). `moves` gets the cluster to which a row of that cluster goes if
    all its mass is in that column cluster, or `_UNSURE` where the rounding of its fits might decide.
    """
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
                if fits[cluster] > fits[best]:
                    best = cluster
            for cluster in range(clusters):
                close |= fits[best] * (1 + 1e-12) <= fits[cluster] < fits[best]
            for cluster in range(clusters):
                if close:
                    moves[descent, other, cluster] = _UNSURE
                elif fits[best] > fits[cluster]:
                    moves[descent, other, cluster] = best
                else:
                    moves[descent, other, cluster] = cluster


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
    """Gives each row its best cluster in each of `descents`, and adds its mass to that cluster's blocks in `moved`.

    `words` is `other_labels`, eight descents at a time. The last three arrays are scratch space for one row: its mass
    in each column cluster, the column clusters in which it has any, and its fit to each cluster.
    """
    index = np.uint64  # a signed index would be checked for counting from the end
    for row in range(len(labels)):
        start = index(starts[row])
        stop = index(starts[row + 1])
        first = index(others[start])
        total = 0.0
        # These have a byte for each descent, which stays 0 if all the row's columns are in one cluster.
        low = index(0)
        high = index(0)
        for entry in range(start, stop):
            other = index(others[entry])
            total += mass[entry]
            low |= words[other, 0] ^ words[first, 0]
            high |= words[other, 1] ^ words[first, 1]
        for descent in descents:
            own = np.int64(labels[row, descent])
            only = other_labels[first, descent]
            move = moves[descent, only, index(own)]
            word = low if descent < index(8) else high
            is_mixed = (word >> (index(8) * (descent % index(8)))) & index(255)
            if not is_mixed and move != _UNSURE:
                labels[row, descent] = move
                moved[descent, index(move), only] += total
                continue

            bits = index(0)  # a bit for each column cluster that the row touches, which for most rows are few
            for entry in range(start, stop):
                label = other_labels[index(others[entry]), descent]
                profile[label] += mass[entry]
                bits |= index(1) << index(label)
            count = 0
            while bits:
                touched[index(count)] = trailing_zeros(bits)
                count += 1
                bits &= bits - index(1)  # clears the lowest bit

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
                best_fit = max(best_fit, max(max(a, b), max(c, d)))

            best = int(own)  # a tie leaves the row where it is
            if best_fit > fits[index(own)]:
                best = 0
                while fits[index(best)] < best_fit:
                    best += 1
            labels[row, descent] = best
            for n in range(count):
                moved[descent, index(best), touched[n]] += profile[touched[n]]
                profile[touched[n]] = 0
