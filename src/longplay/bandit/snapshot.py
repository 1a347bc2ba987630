"""A policy at one moment. The same object is scored in shadow, published and served."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from longplay.bandit.choices import Choices, ItemRecord
from longplay.bandit.exploration import Rule
from longplay.bandit.items import ItemTable
from longplay.bandit.scorers import ProbitScorer, Scorer
from longplay.features.hashing import FeatureBatch
from longplay.features.scaler import Scaler
from longplay.schemas.columns import Floats, Objects
from longplay.schemas.times import NEVER_MS, rfc3339

_decode_scores = msgspec.json.Decoder(list[dict[str, float | None]]).decode


class Snapshot(Struct):
    """What was learned from the impressions shown before `cut_ms`."""

    policy: str
    rule: Rule
    number: int = 0
    """A policy's snapshots count up from 1."""
    cut_ms: int = NEVER_MS
    effective_ms: int = NEVER_MS
    scaler: Scaler | None = None
    scorer: Scorer | None = None
    items: ItemTable | None = None

    @classmethod
    def unlearned(cls, policy: str, rule: Rule) -> "Snapshot":
        """Before its first snapshot a policy is uniform, unless it has nothing to learn."""
        return cls(policy, rule if rule.scores else Rule())

    @property
    def id(self) -> str | None:
        return rfc3339(self.cut_ms) if self.number else None

    def probabilities(self, batch: FeatureBatch, own_scores: Objects | None, key: bytes) -> Floats:
        """The probability of every candidate. `own_scores` is the column `scores` of the same impressions."""
        items = self.items.record(batch) if self.items else ItemRecord()
        if self.rule.scores and own_scores is not None:
            scores = _named(own_scores, self.rule.scores, batch)
        elif self.scorer is None or self.scaler is None:
            scores = np.zeros(len(batch.start))
        elif isinstance(self.scorer, ProbitScorer) and "spread" in self.rule.explore.needs:
            scores, spread = self.scorer.belief(self.scaler.scale(batch))
            return self.rule(Choices(scores, batch.first, spread, items))
        else:
            scores = self.scorer.score(self.scaler.scale(batch), key)
        return self.rule(Choices(scores, batch.first, items=items))


def in_order_of_effect(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """Returns the snapshots that will ever be in effect. They must be given in the order of their cuts.

    The newest whose time has come is in effect. So once the delay is shortened, a new one overtakes some that wait.
    """
    kept: list[Snapshot] = []
    for snapshot in reversed(snapshots):
        if not kept or snapshot.effective_ms < kept[-1].effective_ms:
            kept.append(snapshot)
    return kept[::-1]


def _named(own_scores: Objects, name: str, batch: FeatureBatch) -> Floats:
    """Returns each candidate's own score of that name. A candidate without it is ranked last."""
    scores = np.full(len(batch.start), np.nan)
    for start, text in zip(batch.first.tolist(), own_scores, strict=False):
        if text:
            values = [each.get(name) for each in _decode_scores(text)]
            scores[start : start + len(values)] = values
    return scores
