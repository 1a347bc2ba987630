"""A model frozen at one moment. It scores candidates, and is plain data."""

from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct, field

from longplay.bandit.additive import add_uncrossed
from longplay.bandit.crosses import predict, vector
from longplay.bandit.pickles import ReadOnlyModel
from longplay.bandit.posterior import moments
from longplay.bandit.river_predictions import predict_reward
from longplay.bandit.terms import (
    BASE_SCORE,
    BASE_WEIGHT,
    FIRST_POSITION,
    POSITIONS,
    Inputs,
    NamedTerms,
    position_terms,
    terms_of,
)
from longplay.bandit.tree_matrix import in_known_columns, tree_columns, tree_matrix
from longplay.features.batch import FeatureBatch
from longplay.features.named import read_named
from longplay.schemas.columns import Array, Floats, Ints, Objects

_ENTRIES_AT_ONCE = 2**20
"""The trees score about so many values of a matrix in one call."""


class LinearScorer(Struct, tag="linear"):
    """A linear or logistic model on the hashed crosses."""

    weights: Array
    intercept: float
    logistic: bool
    main_effects: Array = field(default_factory=lambda: np.empty(0, np.float32))
    """The weights of the uncrossed features, if the model has any."""
    terms: Floats = field(default_factory=lambda: np.empty(0))
    """The weight of each term, by its number. It is empty in a snapshot of formats 1 and 2."""

    @property
    def bits(self) -> int:
        return len(self.weights).bit_length() - 1

    def score(self, batch: FeatureBatch, key: bytes = b"") -> Floats:
        scores = predict(self.weights, self.intercept, batch)
        terms = terms_of(batch)
        add_uncrossed(
            self.main_effects,
            self.bits,
            self.terms,
            terms.shape[1],
            batch.keys,
            batch.values,
            batch.context,
            batch.first,
            batch.start,
            batch.stop,
            terms,
            position_terms(batch),
            self.logistic,
            scores,
        )
        return scores


class PickledScorer(Struct, tag="pickled", dict=True):
    """Any river model. Unpickling runs code, so the bytes are signed."""

    signed: Array
    bits: int

    def score(self, batch: FeatureBatch, key: bytes) -> Floats:
        scores: list[float] = []
        loaded = _loaded(self, key)
        for impression in range(len(batch.context)):
            with loaded.seeded(0) as model:
                for candidate in range(batch.first[impression], batch.first[impression + 1]):
                    scores.append(predict_reward(model, river_features(batch, impression, candidate, self.bits)))
                    if loaded.generators and batch.terms is not None:  # a snapshot of formats 1 and 2 has none
                        loaded.seed(0)
        return np.array(scores, float)


class NamedScorer(Struct, tag="named", dict=True):
    """A river model or bandit on named features."""

    signed: Array
    is_bandit: bool = False

    def holds_bandit(self, key: bytes) -> bool:
        """Asks the model itself, since a snapshot of format 2 lacks `is_bandit`."""
        from longplay.bandit.named_models import NamedBandit

        with _loaded(self, key).seeded(0) as model:
            return isinstance(model, NamedBandit)

    def score(
        self, batch: FeatureBatch, key: bytes, named: Objects | None = None, inputs: Inputs | None = None
    ) -> Floats:
        """Scores each candidate by its named features.

        Candidates tie where an impression has no names, as those do that were read before a policy asked.
        """
        scores = np.zeros(len(batch.start))
        loaded = _loaded(self, key)
        if named is None:
            return scores
        # Seeding costs more than a linear model's prediction. One generator is the adapter's, and draws only labels.
        may_draw = loaded.generators > 1
        for impression, text in enumerate(named):
            if text:
                asked = read_named(text)
                added = NamedTerms()
                if inputs is not None:
                    asked.position = inputs.position if inputs.position >= 0 else None
                    added = inputs.by_name(batch, impression)
                is_apart = inputs is not None and not self.is_bandit
                with loaded.seeded(0 if is_apart else asked.seed) as model:
                    for candidate, score in enumerate(model.score(asked, added), batch.first[impression]):
                        scores[candidate] = score
                        if is_apart and may_draw:
                            loaded.seed(0)
        return scores


def _loaded(scorer: PickledScorer | NamedScorer, key: bytes) -> ReadOnlyModel:
    """Returns the scorer's model. It is unpickled once, and kept outside the fields that are stored."""
    if "model" not in scorer.__dict__:
        scorer.__dict__["model"] = ReadOnlyModel(scorer.signed, key)
    model: ReadOnlyModel = scorer.__dict__["model"]
    return model


class ProbitScorer(Struct, tag="probit"):
    """A Bayesian probit model on the hashed crosses."""

    weights: Floats
    """A row of means and a row of variances."""

    def score(self, batch: FeatureBatch, key: bytes = b"") -> Floats:
        from scipy.special import ndtr

        score = moments(self.weights, batch)
        return np.asarray(ndtr(score.mean / np.sqrt(1 + score.variance)))

    def belief(self, batch: FeatureBatch) -> tuple[Floats, Floats]:
        """Returns each probit score and its spread, without the context's variance, which moves all scores alike."""
        score = moments(self.weights, batch)
        return score.mean, np.sqrt(np.maximum(score.variance - score.shared_variance, 0))


class TreeScorer(Struct, tag="trees", dict=True):
    """Boosted trees on the uncrossed features."""

    booster: Array
    """The trees in XGBoost's own format, which holds no code."""
    columns: Ints
    """The columns of `tree_columns` that the trees know, sorted."""
    pairs: Ints
    """Two rows of places in `columns`. Each pair's product is one more column."""
    margin: float | None = None
    """The log odds that the trees start from, beside those of the base score. It is None without a base score."""

    def score(self, batch: FeatureBatch, key: bytes = b"") -> Floats:
        import xgboost

        if "model" not in self.__dict__:
            self.__dict__["model"] = xgboost.Booster({"nthread": 1}, model_file=bytearray(self.booster))
        # A context is held once, and is copied to only a few of its candidates at a time.
        sides = in_known_columns(tree_columns(batch), self.columns)
        owner = np.repeat(np.arange(len(batch.context)), np.diff(batch.first))
        context_rows = batch.first[owner] + owner
        candidate_rows = np.arange(len(owner)) + owner + 1
        rows = np.column_stack([context_rows, candidate_rows])
        ends = np.cumsum(np.diff(sides.starts)[rows].sum(axis=1) + self.pairs.shape[1])
        cuts = [0, *(np.flatnonzero(np.diff(ends // _ENTRIES_AT_ONCE)) + 1).tolist(), len(rows)]
        margins = None if self.margin is None else self.margin + BASE_WEIGHT * terms_of(batch)[:, BASE_SCORE]
        scores = []
        for start, stop in pairwise(cuts):
            matrix = tree_matrix(sides, len(self.columns), self.pairs, members=rows[start:stop])
            margin = None if margins is None else margins[start:stop]
            scores.append(self.__dict__["model"].inplace_predict(matrix, base_margin=margin))
        return np.concatenate(scores, dtype=float)


Scorer = LinearScorer | PickledScorer | NamedScorer | ProbitScorer | TreeScorer


def river_features(batch: FeatureBatch, impression: int, candidate: int, bits: int) -> dict[Any, float]:
    """Returns a candidate's vector as a dict by slot, and then its terms. The values of crosses that collide add up."""
    slots, values = vector(batch, impression, candidate, bits)
    features = dict(zip(slots.tolist(), values.tolist(), strict=True))
    if len(features) < len(slots):
        features = dict.fromkeys(features, 0.0)
        for slot, value in zip(slots.tolist(), values.tolist(), strict=True):
            features[slot] += value
    if batch.terms is not None:
        features |= {2**bits + term: value for term, value in enumerate(batch.terms[candidate].tolist()) if value}
    if batch.position is not None and batch.position[impression] >= 0:
        features[2**bits + FIRST_POSITION + min(batch.position.item(impression), POSITIONS - 1)] = 1.0
    return features
