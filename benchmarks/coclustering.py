"""Co-clustering at the size of Dragone et al., against plain scipy.sparse: `python -m benchmarks.coclustering`.

The matrix is simulated. Both make one descent from the same start, each in a process of its own, and must end
with the same label for every row and column. Peak memory is the whole process's, the input included.
The time includes building the matrix from the entries. The service makes `starts` such descents, on one matrix.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import sparse

from longplay.groups.itcc import cocluster

USERS = 800_000
ITEMS = 900_000
ENTRIES = 9_000_000
CLUSTERS = 15
ROUNDS = 20
REPEATS = 3
MAX_GB = 1.5


def simulate(path, scale=1):
    """Everyone has an entry. The others favour a few items, and half of them the user's own kind."""
    random = np.random.default_rng(0)
    users = USERS // scale
    items = ITEMS // scale
    entries = ENTRIES // scale
    rows = random.permutation(np.concatenate([np.arange(users), random.integers(0, users, entries - users)]))
    columns = (items * random.random(entries) ** 3).astype(np.int64)
    columns = np.where(random.random(entries) < 0.5, columns - columns % CLUSTERS + rows % CLUSTERS, columns)
    columns[:items] = np.arange(items)
    rows = random.permutation(users)[rows]
    columns = random.permutation(items)[columns]
    np.savez(path, rows=rows, columns=columns, seconds=random.exponential(1425, entries))


def compiled(rows, columns, seconds):
    found = cocluster(rows, columns, seconds, (CLUSTERS, CLUSTERS), starts=1, rounds=ROUNDS)
    return found.rows, found.columns, len(found.losses) - 1


def plain(rows, columns, seconds):
    by_row = sparse.csr_array((seconds / seconds.sum(), (rows, columns)))
    random, sides = np.random.default_rng(0), (by_row, by_row.T.tocsr())
    labels = [random.permutation(size) % CLUSTERS for size in by_row.shape]

    def members(side):
        size = len(labels[side])
        return sparse.csr_array((np.ones(size), labels[side], np.arange(size + 1)), (size, CLUSTERS))

    for _ in range(ROUNDS):
        for side, matrix in enumerate(sides):
            profiles = matrix @ members(1 - side)
            blocks = (members(side).T @ profiles).toarray()
            with np.errstate(divide="ignore"):
                labels[side] = (profiles @ np.log(blocks / blocks.sum(axis=1, keepdims=True)).T).argmax(axis=1)
    return *labels, ROUNDS


def measured(version, path):
    version(*np.load(path.with_name("small.npz")).values())  # loads the compiled code
    entries = list(np.load(path).values())
    start = time.process_time()
    result = version(*entries)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def main():
    seconds = {compiled: [], plain: []}
    peaks = {compiled: [], plain: []}
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        path = Path(folder) / "entries.npz"
        pool.apply(simulate, (path,))
        simulate(path.with_name("small.npz"), scale=1000)
        for _ in range(REPEATS):
            results = []
            for version in compiled, plain:
                result, took, peak = pool.apply(measured, (version, path))
                results.append(result)
                seconds[version].append(took)
                peaks[version].append(peak)
            if not all(map(np.array_equal, *results)):
                sys.exit("The two versions differ in their labels or their number of rounds.")

    print(
        f"{USERS:,} × {ITEMS:,}, {ENTRIES:,} entries, {CLUSTERS} × {CLUSTERS}, {ROUNDS} rounds. The labels are equal."
    )
    for name, version in ("longplay", compiled), ("scipy.sparse", plain):
        print(f"{name:14}{statistics.median(seconds[version]):6.1f} s of CPU{max(peaks[version]):7.2f} GB at the peak")
    ratio = statistics.median(seconds[plain]) / statistics.median(seconds[compiled])
    print(f"longplay is {ratio:.1f} times as fast, by the medians of {REPEATS} runs.")
    if ratio <= 1 or max(peaks[compiled]) >= MAX_GB:
        sys.exit(f"That misses the aim: faster, in under {MAX_GB} GB.")


if __name__ == "__main__":
    main()
