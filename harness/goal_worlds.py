"""Policies that chase a goal in the simulated worlds, and what they are truly worth."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness.running import plan_of
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.schemas.columns import Categories, id_hashes, objects
from longplay.schemas.goal import Goal
from longplay.schemas.impressions import CandidateSets, Impressions
from longplay.schemas.packed import Outcomes
from longplay.simulation.traffic import CANDIDATES, START_MS, Traffic
from longplay.simulation.worlds import Truth
from longplay.stages.learn_processor import LearnProcessor
from longplay.stages.reward.stage import RewardStage, RewardState

DAY_MS = 86_400_000
PERIOD_MS = 7_200_000
COMMON = """
join.window = "8h"
learn.snapshot_every = "2h"
shadow = {period = "12h", min_propensity = 0.1, metrics = []}
rewards.stream_30s.kind = "threshold"
rewards.saved = {kind = "signal", signal = "saved"}
policies.baseline.reward = "stream_30s"
"""
TUNED = """
goal = {metric = "saved", guardrails = {stream_30s = 0.05}, baseline = "baseline"}
policies.tuned.blend = "auto"
"""
CALIBRATED = """
groupings.taste = {users = 6, items = 6, every = "2d"}
rewards.likely_saved = {kind = "calibrated", target = "saved", grouping = "taste"}
policies.rare.reward = "saved"
policies.calibrated.reward = "likely_saved"
"""
_EVERY = 4
"""The truth is worked out for one visit in so many."""


class Period(NamedTuple):
    day: float
    truth: Truth
    predictions: Predictions
    snapshots: dict[str, Snapshot]
    """Those that are in effect."""
    processor: LearnProcessor

    def worth(self, snapshot: Snapshot, *tables) -> np.ndarray:
        """What the snapshot truly earns from these visits, for each table by visit and candidate."""
        probabilities = snapshot.probabilities(self.predictions)
        return np.array([probabilities @ table.ravel() for table in tables])


def periods(settings: str, world: str, impressions: int, days: int, seed: int) -> Iterator[Period]:
    """A uniformly random log goes through the reward, evaluate and learn stages. It needs no intake and no join."""
    plan = plan_of(COMMON + settings)
    traffic = Traffic(world, seed)
    random = np.random.default_rng([seed, 6])
    state = RewardState()
    rewards = RewardStage(plan, lambda job: job, {}, state)
    processor = LearnProcessor(plan, "learn", b"")
    items = list(map(hash_candidate, traffic.playlists, traffic.features))
    contexts = {}
    times_ms = traffic.times_ms(impressions, days * DAY_MS)
    for time_ms in np.split(times_ms, np.flatnonzero(np.diff(times_ms // PERIOD_MS)) + 1):
        visits = traffic.visits(time_ms, (time_ms - START_MS) / (days * DAY_MS))
        size = len(time_ms)
        features = objects(
            [
                (contexts.get(key := tuple(each.values())) or contexts.setdefault(key, hash_features(each)))
                + b"".join([items[n] for n in row])
                for each, row in zip(traffic.contexts(visits), visits.candidates.tolist(), strict=True)
            ]
        )
        chosen = random.integers(CANDIDATES, size=size)
        playlists = visits.candidates[np.arange(size), chosen]
        listen_s, satisfied = traffic.listen(visits, chosen)
        saved = satisfied & (random.random(size) < traffic.world.save[playlists])
        users = objects([str(user) for user in visits.users.tolist()])
        shown = objects([str(playlist) for playlist in playlists.tolist()])
        impressions = Impressions(
            id=objects([""] * size),
            user=users,
            item=shown,
            user_hash=id_hashes(users)[:, 0].copy(),
            item_hash=id_hashes(shown)[:, 0].copy(),
            time_ms=time_ms,
            propensity=np.full(size, 1 / CANDIDATES),
            policy=objects([""] * size),
            decision=np.zeros(size, np.int64),
            position=np.full(size, -1),
            candidate_sets=CandidateSets.of(features),
            chosen=chosen,
            dropped_candidates=np.zeros(size, np.int64),
            assignment=Categories.absent(size),
            feature_values={},
            named=objects([b""] * size),
        )
        signals = objects([{"saved": 1.0} if each else None for each in saved])
        judged = impressions[np.arange(0, size, _EVERY)]
        hashed = judged.candidate_sets.features_by_impression()
        history = state.features.store.look_up(hashed, judged.user_hash, judged.time_ms).history
        predictions = Predictions(FeatureBatch.of_lists(hashed)._replace(history=history), b"")
        for output in rewards.step(Outcomes(impressions, listen_s, signals), False):
            list(processor.step(output.examples))
        snapshots = {name: each.serving for name, each in processor.state.learn.policies.items()}
        truth = traffic.world.truth(visits._make(column[::_EVERY] for column in visits))
        yield Period((time_ms[0] - START_MS) / DAY_MS, truth, predictions, snapshots, processor)


FIXED = np.geomspace(0.05, 50, 61)
"""The weights of `saved` that are compared in hindsight, beside a weight of 1 for `stream_30s`."""


class Tuned(NamedTuple):
    """True relative lifts over the baseline."""

    gain: float
    loss: float
    best_gain: float
    """Of the best fixed blend of the same models whose loss is within the guardrail."""


class TunedRun(NamedTuple):
    whole: Tuned
    newest: Tuned
    """The last weights that it chose, on the last day. A promotion would serve those."""
    shipped_after: float
    """The impressions until the first `ship`, or infinity. The verdict is read once a day."""
    goal: Goal


def tune(world: str, impressions: int, days: int, seed: int, margin: float = 0.05) -> TunedRun:
    whole = np.zeros((2 + len(FIXED), 2))
    last_day = []
    shipped_after = np.inf
    today = 0
    for period in periods(TUNED.replace("0.05", str(margin)), world, impressions, days, seed):
        whole += _worth(period, period.snapshots["tuned"])
        if period.day >= days - 1:
            last_day.append(period)
        if int(period.day + 1 / 12) > today and shipped_after == np.inf:
            today += 1
            if period.processor.summary().goal.recommended:
                shipped_after = period.processor.state.examples
    goal = period.processor.summary().goal
    if goal.recommended:
        shipped_after = min(shipped_after, impressions)
    blend = goal.policies["tuned"].blend
    newest = sum(_worth(each, each.snapshots["tuned"].with_weights(blend)) for each in last_day)

    def result(worth):
        (gain, change), *fixed = worth[1:] / worth[0] - 1
        return Tuned(gain, -change, max([own for own, streams in fixed if streams >= -margin], default=0))

    return TunedRun(result(whole), result(newest), shipped_after, goal)


def _worth(period: Period, tuned: Snapshot) -> np.ndarray:
    """The true saves and streams of the baseline, of the tuned policy, and of each fixed blend of its models."""
    tables = period.truth.saved, period.truth.probability_of_at_least(30)
    fixed = [tuned.with_weights({"stream_30s": 1, "saved": each}) if tuned.models else tuned for each in FIXED]
    return np.array([period.worth(each, *tables) for each in (period.snapshots["baseline"], tuned, *fixed)])


def satisfaction(impressions: int, days: int, seed: int) -> dict[str, float]:
    """By policy, the true share of satisfying plays in the last week of the world `music`."""
    earned = {"baseline": 0.0, "rare": 0.0, "calibrated": 0.0}
    visits = 0
    for period in periods(CALIBRATED, "music", impressions, days, seed):
        if period.day >= days - 7:
            visits += len(period.truth.tap)
            for name in earned:
                earned[name] += period.worth(period.snapshots[name], period.truth.tap * period.truth.satisfy)[0]
    return {name: total / visits for name, total in earned.items()}
