"""What the default model gains from embeddings, in a simulated world: `python -m benchmarks.embeddings`."""

import numpy as np

from harness.embedding_world import true_values

IMPRESSIONS = 20_000
SEEDS = range(3)

if __name__ == "__main__":
    for dimensions in 16, 128, 1024:
        runs = [true_values(dimensions, IMPRESSIONS, seed) for seed in SEEDS]
        columns = {name: [run[name] for run in runs] for name in runs[0]}
        shown = (f"{name} {np.mean(each):.3f} ({min(each):.3f} to {max(each):.3f})" for name, each in columns.items())
        print(f"{dimensions} dimensions, simulated:", "; ".join(shown), flush=True)
