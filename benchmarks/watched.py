"""How often the intervals miss and the verdicts are wrong, when they are looked at again and again.

python -m benchmarks.watched
"""

import numpy as np

from harness.known_truth import EQUAL, UNEQUAL, misses_alone, watch


def main(runs: int = 500, impressions: int = 50_000, looks: int = 50) -> None:
    print(f"{runs:,} runs of each world, of {impressions:,} impressions and {looks} looks. The share of runs with:")
    print(f"{'':30} {'a value missed':>14} {'a lift missed':>14} {'a wrong verdict':>16} {'± 1.96 s.e. missed':>19}")
    for name, world in (EQUAL | UNEQUAL).items():
        done = [watch(world, impressions, looks, seed) for seed in range(runs)]
        value, lift, wrong, plain = np.mean([run[:4] for run in done], axis=0)
        print(f"{name:30} {value:14.1%} {lift:14.1%} {wrong:16.1%} {plain:19.1%}")
        if name in UNEQUAL:
            found = [run.found_at for run in done if run.found_at]
            print(f"    found in {len(found) / runs:.1%}, after a median of {np.median(found):,.0f} impressions")
    print(f"One lift with all of alpha to itself missed in {np.mean(list(map(misses_alone, range(runs)))):.1%}")


if __name__ == "__main__":
    main()
