"""Replay (Li et al. 2011) and bootstrapped replay (Mary et al. 2014), for uniformly random logs.

Shadow evaluation values a policy that has learned from the whole log. Replay values it as if it
had been serving, and had seen the outcomes of its own choices alone. So it retrains, and is offline only.
"""

from collections.abc import Callable, Iterator, Mapping
from secrets import token_bytes

import numpy as np
from msgspec import structs

from longplay.bandit.learner import Learner, LearnerState
from longplay.bandit.policy import PolicyDefinition, Schedule
from longplay.bandit.reward_model import Predictions
from longplay.features.batch import FeatureBatch
from longplay.features.offers import Offers
from longplay.features.scan import MAGNITUDE
from longplay.schemas.columns import Array, Floats, Ints, concatenated
from longplay.schemas.errors import LongplayError
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.packed import Examples
from longplay.schemas.summary import Replayed
from longplay.schemas.times import rfc3339
from longplay.shadow.estimates.estimators import snips
from longplay.shadow.estimates.propensities import is_uneven
from longplay.shadow.estimates.sums import Sums, add_weighted

MAX_BOOTSTRAP_BYTES = 2**29
"""The limit on the features and scores that a bootstrap keeps in memory."""
_NOISE = 0.1
"""The size of the bootstrap's noise, in standard deviations of each numeric feature of the context."""
_CHUNK = 4096


class Replay:
    """Replays one policy on one log."""

    def __init__(self, learner: Learner, metrics: list[str], seed: int) -> None:
        self._learner = learner
        self._metrics = metrics
        self._random = _random(seed, 0)
        [self._policy] = learner.policies.values()
        self._sums = np.zeros((len(metrics), len(Sums._fields)))

    def add(self, examples: Examples, features: Callable[[Examples], FeatureBatch]) -> None:
        """Keeps the examples whose logged item the policy draws too, and learns from those alone."""
        start = 0
        while start < len(examples):
            time_ms = int(examples.time_ms[start])
            _, changes_ms = self._learner.advance(time_ms)
            stop = int(np.searchsorted(examples.time_ms, min(changes_ms)))
            part = examples.where(slice(start, stop))
            start = stop
            batch = features(part)
            predictions = Predictions(batch, self._learner.key, part.named)
            if part.slots is not None:  # the slots of a slate share the exploration
                predictions.offers = Offers(part)
            probabilities = self._policy.probabilities(predictions)
            # The policy's draw was the logged item.
            keeps = self._random.random(len(part)) < probabilities[batch.first[:-1] + part.chosen]
            if not keeps.any():
                continue
            kept = part.where(keeps)
            # One of K candidates is kept 1 time in K. Weighing by K keeps short lists from counting for more.
            sizes = np.diff(batch.first)[keeps].astype(float)
            metrics = np.array([kept.rewards[name] for name in self._metrics]).reshape(-1, len(kept))
            add_weighted(self._sums[None, None], np.zeros(len(kept), np.int64), sizes[None], metrics)
            self._learn(kept, features, time_ms)

    def sums(self) -> list[Sums]:
        return [Sums.of(entry) for entry in self._sums]

    def _learn(self, kept: Examples, features: Callable[[Examples], FeatureBatch], time_ms: int) -> None:
        definition = self._policy.definition
        if kept.is_unseen is not None:
            kept = kept.where(~kept.is_unseen)
        if definition.learn_from == "streams":
            kept = kept.where(kept.listen_s > 0)
        if definition.blend and len(kept):
            shown = features(kept).only(kept.chosen)
            self._learner.learn(shown, kept.rewards, kept.listen_s > 0, time_ms, np.ones(len(kept)), named=kept.named)


class Replays:
    """Replays every policy on the log as it comes, and afterwards on `resamples` resamples of it."""

    def __init__(
        self, policies: Mapping[str, PolicyDefinition], schedule: Schedule, metrics: list[str], resamples: int
    ) -> None:
        self._definitions = policies
        self._schedule = schedule
        self._metrics = metrics
        self.resamples = resamples
        self._plain = self._start(seed=0)
        self._log: list[Examples] = []
        self._impressions = 0
        self._candidates = 0
        self._bytes = 0

    def add(self, examples: Examples) -> None:
        examples = examples.where(examples.propensity > 0)
        if not len(examples):
            return
        _check_no_pages(examples)
        sizes = np.diff(FeatureBatch.of_rows(examples).first)
        _check_uniform(examples, sizes)
        self._impressions += len(sizes)
        self._candidates += int(sizes.sum())
        for replay in self._plain.values():
            replay.add(examples, FeatureBatch.of_rows)
        if self.resamples:
            self._log.append(examples)
            self._bytes += examples.candidate_sets.size_bytes + 200 * len(examples)
            if self._bytes > MAX_BOOTSTRAP_BYTES:
                raise LongplayError(
                    f"--bootstrap holds the log in memory, and {self._impressions:,} impressions have filled its"
                    f" {MAX_BOOTSTRAP_BYTES >> 20} MB. Give it a shorter log, or use --replay, which has no limit."
                )

    def results(self, progress: Callable[[int], None] = lambda done: None) -> dict[str, dict[str, Replayed]]:
        """Runs the bootstrap, and returns the results by policy and metric."""
        if not self._impressions:
            raise LongplayError("Replay needs impressions with a propensity and candidates, and this log has none.")
        resampled = []
        for done, replays in enumerate(self._bootstrap(), 1):
            resampled.append({name: [snips(sums) for sums in replay.sums()] for name, replay in replays.items()})
            progress(done)
        results: dict[str, dict[str, Replayed]] = {}
        for name, replay in self._plain.items():
            results[name] = {}
            for m, sums in enumerate(replay.sums()):
                results[name][self._metrics[m]] = _replayed(sums, [each[name][m] for each in resampled])
        return results

    def _start(self, seed: int) -> dict[str, Replay]:
        return {
            name: Replay(
                Learner({name: definition}, self._schedule, token_bytes(), LearnerState()), self._metrics, seed
            )
            for name, definition in self._definitions.items()
        }

    def _bootstrap(self) -> Iterator[dict[str, Replay]]:
        """Yields the replays of each resample.

        A resample is K times as long as the log and spans the same time, so a replay keeps about a log's worth.
        """
        if not self.resamples:
            return
        log = _joined(self._log)
        length = self._candidates
        keys, spreads = _spreads(FeatureBatch.of_rows(log.where(slice(None, None, 1 + len(log) // _CHUNK))))
        for seed in range(1, self.resamples + 1):
            replays = self._start(seed)
            random = _random(seed, 1)
            noises = {name: _Noise(keys, spreads, _random(seed, 2)) for name in replays}
            for start in range(0, length, _CHUNK):
                places = np.arange(start, min(start + _CHUNK, length)) * len(log) // length
                drawn = log.where(random.integers(len(log), size=len(places)))
                drawn.time_ms = log.time_ms[places]
                for name, replay in replays.items():
                    replay.add(drawn, noises[name])
            yield replays


class _Noise:
    """Adds a little noise to the numeric context, so that a model cannot learn repeated rows by heart."""

    def __init__(self, keys: Array, spreads: Floats, random: np.random.Generator) -> None:
        self._keys = keys
        self._spreads = spreads
        self._random = random

    def __call__(self, examples: Examples) -> FeatureBatch:
        batch = FeatureBatch.of_rows(examples)
        if len(self._keys):
            places = _numeric_context(batch)
            places = places[np.isin(batch.keys[places], self._keys)]
            spreads = self._spreads[np.searchsorted(self._keys, batch.keys[places])]
            batch.values[places] += _NOISE * spreads * self._random.standard_normal(len(places))
        return batch


def _random(seed: int, use: int) -> np.random.Generator:
    """Returns a generator whose stream no small seed gives, since a simulated log may have used such a seed."""
    return np.random.default_rng([seed, use, *b"replay"])


def _numeric_context(batch: FeatureBatch) -> Ints:
    """Returns the indexes of the features that are numbers of a context."""
    places = np.flatnonzero(batch.keys & MAGNITUDE)
    impressions = np.searchsorted(batch.context, places, side="right") - 1
    return places[places < batch.start[batch.first[impressions]]]


def _spreads(batch: FeatureBatch) -> tuple[Array, Floats]:
    """Returns the keys of the numeric context, sorted, and the standard deviation of each."""
    places = _numeric_context(batch)
    keys, numbers, counts = np.unique(batch.keys[places], return_inverse=True, return_counts=True)
    gaps = batch.values[places] - (np.bincount(numbers, batch.values[places]) / counts)[numbers]
    return keys, np.sqrt(np.bincount(numbers, gaps * gaps) / counts)


def _joined(parts: list[Examples]) -> Examples:
    """Returns the arrays, the sets and the rewards of all parts. No replay reads the other columns."""
    arrays = {name for part in parts for name, value in structs.asdict(part).items() if isinstance(value, np.ndarray)}
    sizes = list(map(len, parts))
    columns = {name: concatenated([getattr(part, name) for part in parts], sizes) for name in arrays}
    rewards = {name: np.concatenate([part.rewards[name] for part in parts]) for name in parts[0].rewards}
    sets = CandidateSets.concat([part.candidate_sets for part in parts])
    return Examples(first=0, **columns, candidate_sets=sets, rewards=rewards, cells={})


def _check_no_pages(examples: Examples) -> None:
    is_card = examples.candidate_sets.is_card
    if is_card.any():
        raise LongplayError(
            f"Replay cannot use the page at {rfc3339(examples.time_ms[is_card.argmax()])}. It keeps only what the"
            " policy would have shown too, and that is almost never a whole page. Leave out --replay and --bootstrap:"
            " the other estimates allow for pages and their rules."
        )


def _check_uniform(examples: Examples, sizes: Ints) -> None:
    uneven = is_uneven(examples.propensity, sizes)
    if uneven.any():
        row = uneven.argmax()
        raise LongplayError(
            f"Replay needs a uniformly random log, but the impression at {rfc3339(examples.time_ms[row])} has a"
            f" propensity of {examples.propensity[row]:.3g} among {sizes[row]} candidates. Leave out --replay and"
            " --bootstrap: the other estimates allow for any propensities."
        )


def _replayed(sums: Sums, resampled: list[float | None]) -> Replayed:
    means = np.array([mean for mean in resampled if mean is not None])
    replayed = Replayed(kept=int(sums.n), mean=snips(sums), se=sums.se if sums.n > 1 else None)
    if len(means) > 1:
        replayed.bootstrap_mean = float(means.mean())
        replayed.bootstrap_std = float(means.std(ddof=1))
    return replayed
