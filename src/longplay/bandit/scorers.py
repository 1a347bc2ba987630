"""A model frozen at one moment. It scores candidates, and is plain data."""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from river import base

from longplay.bandit.crosses import ScoreMoments, moments, predict, vector
from longplay.bandit.pickles import ReadOnlyModel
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

    def score(self, batch: FeatureBatch, key: bytes = b"") -> Floats:
        return predict(self.weights, self.intercept, self.logistic, batch)


class PickledScorer(Struct, tag="pickled", dict=True):
    """Any river model. Unpickling runs code, so the bytes are signed."""

    signed: Array
    bits: int

    def score(self, batch: FeatureBatch, key: bytes) -> Floats:
        scores: list[float] = []
        loaded = _loaded(self, key)
        for impression in range(len(batch.context)):
            with loaded.seeded(0) as model:
                candidates = range(batch.first[impression], batch.first[impression + 1])
                scores += [predict_reward(model, river_features(batch, impression, n, self.bits)) for n in candidates]
        return np.array(scores, float)


class NamedScorer(Struct, tag="named", dict=True):
    """A river model or bandit on named features."""

    signed: Array

    def score(self, batch: FeatureBatch, key: bytes, named: Objects | None = None) -> Floats:
        """Scores each candidate by its named features.

        Candidates tie where an impression has no names, as those do that were read before a policy asked.
        """
        scores = np.zeros(len(batch.start))
        loaded = _loaded(self, key)
        if named is None:
            return scores
        for impression, text in enumerate(named):
            if text:
                asked = read_named(text)
                with loaded.seeded(asked.seed) as model:
                    scores[batch.first[impression] : batch.first[impression + 1]] = model.score(asked)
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

        score = self._moments(batch)
        return np.asarray(ndtr(score.mean / np.sqrt(1 + score.variance)))

    def belief(self, batch: FeatureBatch) -> tuple[Floats, Floats]:
        """Returns each probit score and its spread, without the context's variance, which moves all scores alike."""
        score = self._moments(batch)
        return score.mean, np.sqrt(np.maximum(score.variance - score.shared_variance, 0))

    def _moments(self, batch: FeatureBatch) -> ScoreMoments:
        bits = self.weights.shape[1].bit_length() - 1
        return moments(self.weights[0], self.weights[1], batch, bits)


class TreeScorer(Struct, tag="trees", dict=True):
    """Boosted trees on the uncrossed features."""

    booster: Array
    """The trees in XGBoost's own format, which holds no code."""
    columns: Ints
    """The columns of `tree_columns` that the trees know, sorted."""
    pairs: Ints
    """Two rows of places in `columns`. Each pair's product is one more column."""

    def score(self, batch: FeatureBatch, key: bytes = b"") -> Floats:
        import xgboost

        if "model" not in self.__dict__:
            self.__dict__["model"] = xgboost.Booster({"nthread": 1}, model_file=bytearray(self.booster))
        # A context is held once, and is copied to only a few of its candidates at a time.
        sides = tree_matrix(tree_columns(batch), self.columns)
        owner = np.repeat(np.arange(len(batch.context)), np.diff(batch.first))
        context_rows = batch.first[owner] + owner
        candidate_rows = np.arange(len(owner)) + owner + 1
        rows = np.column_stack([context_rows, candidate_rows])
        ends = np.cumsum(np.diff(sides.indptr)[rows].sum(axis=1) + self.pairs.shape[1])
        parts = np.split(rows, np.flatnonzero(np.diff(ends // _ENTRIES_AT_ONCE)) + 1)
        predict = self.__dict__["model"].inplace_predict
        return np.concatenate([predict(with_pairs(_joined(sides, part), self.pairs)) for part in parts], dtype=float)


Scorer = LinearScorer | PickledScorer | NamedScorer | ProbitScorer | TreeScorer


class SparseRows(NamedTuple):
    """A matrix in compressed rows: row `r` has `values` at `columns`, from `starts[r]` to `starts[r + 1]`."""

    columns: Ints
    values: Array
    starts: Ints


def tree_columns(batch: FeatureBatch) -> SparseRows:
    """Returns a row for each impression's context and then one for each of its candidates, uncrossed.

    The columns have 24 bits, and are odd for a candidate.
    """
    starts = np.insert(batch.start, batch.first[:-1], batch.context)
    is_candidate = np.insert(np.ones(len(batch.start), np.int64), batch.first[:-1], 0)
    starts = np.append(starts, len(batch.keys))
    columns = (batch.keys >> 9).astype(np.int64) * 2 + is_candidate.repeat(np.diff(starts))
    return SparseRows(columns=columns, values=batch.values, starts=starts)


def tree_matrix(rows: SparseRows, known: Ints) -> Any:
    """Returns a scipy matrix of the `known` columns alone."""
    from scipy.sparse import csr_matrix

    places = np.minimum(np.searchsorted(known, rows.columns), len(known) - 1)
    kept = known[places] == rows.columns
    starts = np.append(0, np.cumsum(kept))[rows.starts]
    matrix = csr_matrix((rows.values[kept].astype(np.float32), places[kept], starts), (len(starts) - 1, len(known)))
    matrix.sum_duplicates()
    return matrix


def _joined(sides: Any, rows: Ints) -> Any:
    """Joins each pair of `rows` into one. Adding them would drop their zeros, which trees tell from missing values."""
    from scipy.sparse import csr_matrix

    apart = sides[rows.ravel()]
    return csr_matrix((apart.data, apart.indices, apart.indptr[::2].copy()), (len(rows), sides.shape[1]))


def with_pairs(matrix: Any, pairs: Ints) -> Any:
    """Returns the matrix with one more column for the product of each pair of its columns."""
    from scipy.sparse import hstack

    if not pairs.size:
        return matrix
    products = matrix[:, pairs[0]].multiply(matrix[:, pairs[1]])
    return hstack([matrix, products], "csr")


def river_features(batch: FeatureBatch, impression: int, candidate: int, bits: int) -> dict[Any, float]:
    """Returns a candidate's vector as a dict by slot. The values of features that collide add up."""
    slots, values = vector(batch, impression, candidate, bits)
    features = dict(zip(slots.tolist(), values.tolist(), strict=True))
    if len(features) < len(slots):
        features = dict.fromkeys(features, 0.0)
        for slot, value in zip(slots.tolist(), values.tolist(), strict=True):
            features[slot] += value
    return features


def predict_reward(model: Any, features: dict[Any, float]) -> float:
    """Returns a river model's prediction: for a classifier the probability of True, if it gives probabilities."""
    if isinstance(model, base.Classifier):
        try:
            return float(model.predict_proba_one(features).get(True, 0.0))
        except NotImplementedError:
            pass
    prediction = model.predict_one(features)
    return math.nan if prediction is None else float(prediction)
