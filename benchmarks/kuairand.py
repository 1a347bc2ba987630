"""How well models rank the videos that one user of KuaiRand saw in one day, by the AUC on streams of 30 s.

    python -m benchmarks.kuairand [--reported] [--policy TOML] [--data DIR]

Every model learns from the log in order of time. A list is scored with the snapshot, the history and the counts of its
first impression's time: what moves within a list carries its earlier labels, and ranks it backwards. Work on a model
with the development days, which are the default. The reported days are for the manual's figures alone.
"""

import argparse
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import xgboost
from scipy import sparse

from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.features.batch import FeatureBatch
from longplay.files import open_log
from longplay.schemas.history import History
from longplay.schemas.impressions import Impressions

DAY_MS = 86_400_000
START_MS = 1_650_812_400_000
"""The time at which the log's own column `date` begins."""
DEVELOPMENT_DAYS = range(1, 3)
REPORTED_DAYS = range(3, 6)
RESAMPLES = 2000

_PRIOR_IMPRESSIONS = 3
_TREE_FEATURES = 500

_SETTINGS = """
join.window = "30m"
learn.snapshot_every = "1h"
rewards.stream_30s.kind = "threshold"
[log]
user = "user_id"
item = "video_id"
time = "time_ms"
ms_played = "play_time_ms"
context = ["tab"]
categorical = ["tab", "author_id", "music_id", "music_type", "is_live_streamer", "onehot_feat*"]
lists = ["tag"]
"""


class Run(NamedTuple):
    """What the pipeline made of the log. Each impression has its shown video as its only candidate."""

    plan: Plan
    key: bytes
    impressions: Impressions
    labels: np.ndarray
    history: History | None
    """The history from which each impression is learned."""
    list_start_ms: np.ndarray
    list_history: History | None
    """The history by which each is scored: that of its list's start."""
    snapshots: list[Snapshot]

    @property
    def days(self) -> np.ndarray:
        return (self.impressions.time_ms - START_MS) // DAY_MS


def run_log(data: Path, policies: dict[str, str], days: range) -> Run:
    settings = tomllib.loads(_SETTINGS)
    settings["log"] |= {"users": str(data / "users.csv"), "items": str(data / "videos.csv")}
    settings["policies"] = {name: {"reward": "stream_30s"} | tomllib.loads(keys) for name, keys in policies.items()}
    plan = Plan(read_settings(settings))
    pipeline = Pipeline(plan)
    until_ms = START_MS + days.stop * DAY_MS + plan.settings.join.window
    starts = {}
    parts = []
    start_ms = []
    list_histories = []
    snapshots = []
    with open_log([data / "log.csv"], plan, int(time.time() * 1000)) as log:
        for output in backtest(log, pipeline, until_ms=until_ms):
            snapshots += [snapshot for snapshot, _ in output.snapshots]
            if output.rewarded is None:
                continue
            shown = output.rewarded.outcomes.impressions
            rows = zip(shown.user_hash.tolist(), shown.time_ms.tolist(), strict=True)
            start_ms.append(np.array([starts.setdefault((user, (ms - START_MS) // DAY_MS), ms) for user, ms in rows]))
            parts.append(output.rewarded)
            if shown.candidate_sets.history is not None:
                features = shown.candidate_sets.features[shown.candidate_sets.number]
                list_histories.append(pipeline.feature_store.look_up(features, shown.user_hash, start_ms[-1]).history)
    impressions = Impressions.concat([part.outcomes.impressions for part in parts])
    return Run(
        plan=plan,
        key=pipeline.key,
        impressions=impressions,
        labels=np.concatenate([part.rewards["stream_30s"] for part in parts]),
        history=impressions.candidate_sets.history_by_impression(),
        list_start_ms=np.concatenate(start_ms),
        list_history=History.concat(list_histories) if list_histories else None,
        snapshots=snapshots,
    )


def of_policy(run: Run, policy: str, days: range) -> np.ndarray:
    snapshots = [snapshot for snapshot in run.snapshots if snapshot.policy == policy]
    in_effect = np.searchsorted([snapshot.effective_ms for snapshot in snapshots], run.list_start_ms, "right") - 1
    is_scored = np.isin(run.days, days)
    scores = np.zeros(len(run.labels))
    for number in np.unique(in_effect[is_scored]):
        rows = np.flatnonzero(is_scored & (in_effect == number))
        history = None if run.list_history is None else run.list_history[rows]
        batch = FeatureBatch.of_rows(run.impressions[rows], history)
        scores[rows] = snapshots[number].scores(Predictions(batch, run.key, run.impressions.named[rows]))
    return scores


def running_means(run: Run, time_ms: np.ndarray, prior: float = _PRIOR_IMPRESSIONS) -> np.ndarray:
    """Returns each video's mean, shrunk toward that of all, and its count, from what a snapshot at that time knew."""
    every_ms, lag_ms = run.plan.schedule
    known = np.searchsorted(run.impressions.time_ms, (time_ms - lag_ms) // every_ms * every_ms)
    _, videos = np.unique(run.impressions.item_hash, return_inverse=True)
    columns = np.zeros((len(videos), 2))
    for count in np.unique(known):
        rows = np.flatnonzero(known == count)
        shown = np.bincount(videos[:count], minlength=videos.max() + 1)[videos[rows]]
        streams = np.bincount(videos[:count], run.labels[:count], minlength=videos.max() + 1)[videos[rows]]
        overall = (run.labels[:count].sum() + 0.2) / (count + 1)
        columns[rows] = np.column_stack([(streams + prior * overall) / (shown + prior), shown])
    return columns


def of_trees(run: Run, days: range, depth: int = 4, rounds: int = 150) -> np.ndarray:
    """XGBoost is refitted daily, on the commonest features, history, and the running mean in place of the id."""
    batch = FeatureBatch.of_rows(run.impressions)
    _, columns = np.unique(batch.keys, return_inverse=True)
    hashed = sparse.csr_array((batch.values, columns, np.append(batch.context, len(columns))))

    def features(common: np.ndarray, history: History | None, time_ms: np.ndarray) -> sparse.csr_array:
        dense = [running_means(run, time_ms)] + ([] if history is None else [history.values])
        return sparse.hstack([hashed[:, common], *map(sparse.csr_array, dense)], format="csr")

    params = {"objective": "binary:logistic", "max_depth": depth, "eta": 0.1, "min_child_weight": 20, "nthread": 1}
    scores = np.zeros(len(run.labels))
    for day in days:
        known = np.searchsorted(run.impressions.time_ms, START_MS + day * DAY_MS - run.plan.schedule.lag_ms)
        common = np.argsort(-np.bincount(hashed[:known].indices), kind="stable")[:_TREE_FEATURES]
        learned = features(common, run.history, run.impressions.time_ms)[:known]
        booster = xgboost.train(params, xgboost.DMatrix(learned, run.labels[:known]), rounds)
        rows = np.flatnonzero(run.days == day)
        scores[rows] = booster.predict(xgboost.DMatrix(features(common, run.list_history, run.list_start_ms)[rows]))
    return scores


def auc_by_user(run: Run, scores: np.ndarray, days: range) -> np.ndarray:
    """Returns for each user the sum of their lists' AUCs, and their number. A list needs a stream and a miss."""
    table = pl.DataFrame({"user": run.impressions.user_hash, "day": run.days, "label": run.labels, "score": scores})
    streams = pl.col("label").sum()
    misses = pl.len() - streams
    ranks = (pl.col("score").rank() * pl.col("label")).sum()
    auc = (ranks - streams * (streams + 1) / 2) / (streams * misses)
    lists = table.filter(pl.col("day").is_in(days)).group_by("user", "day").agg(auc=auc, pairs=streams * misses)
    users = lists.filter(pl.col("pairs") > 0).group_by("user").agg(pl.col("auc").sum(), pl.len())
    return users.sort("user").drop("user").to_numpy()


def interval(differences: np.ndarray, lists: np.ndarray) -> str:
    """Returns the mean difference over all lists, with a 95% interval from resampling the users."""
    random = np.random.default_rng(0)
    resamples = (random.integers(0, len(lists), len(lists)) for _ in range(RESAMPLES))
    low, high = np.quantile([differences[users].sum() / lists[users].sum() for users in resamples], [0.025, 0.975])
    return f"{differences.sum() / lists.sum():+.4f} ({low:+.4f}, {high:+.4f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reported", action="store_true", help="Score the reported days.")
    parser.add_argument("--policy", metavar="TOML", action="append", default=[], help="The keys of one more policy.")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/kuairand", metavar="DIR")
    args = parser.parse_args()
    days = REPORTED_DAYS if args.reported else DEVELOPMENT_DAYS
    policies = {"default": ""} | {f"policy_{n}": keys for n, keys in enumerate(args.policy, 1)}
    run = run_log(args.data, policies, days)
    scores = {"running mean": running_means(run, run.list_start_ms)[:, 0], "XGBoost": of_trees(run, days)}
    scores |= {policy: of_policy(run, policy, days) for policy in policies}
    by_user = {name: auc_by_user(run, each, days) for name, each in scores.items()}
    lists = by_user["default"][:, 1]
    print(f"Days {days.start + 1} to {days.stop} of 6: {lists.sum():,.0f} lists of {len(lists):,} users.")
    print(f"{'':14}{'AUC':>7}{'less the running mean':>29}{'less XGBoost':>29}")
    for name, each in by_user.items():
        cells = [interval(each[:, 0] - by_user[peer][:, 0], lists) for peer in ("running mean", "XGBoost")]
        print(f"{name:14}{each[:, 0].sum() / lists.sum():7.4f}", *(f"{cell:>28}" for cell in cells))
    print(f"It took {time.process_time():.0f} s of CPU.")


if __name__ == "__main__":
    main()
