"""This module gathers the evidence on challengers from the examples, and raises the alert on one that is rejected."""

from collections.abc import Callable, Mapping

import numpy as np
from msgspec import structs

from longplay.answer.goal_sentence import rejected_challenger
from longplay.bandit.policy import Policy
from longplay.schemas.alerts import CHALLENGER_REJECTED, Alert
from longplay.schemas.columns import Floats
from longplay.schemas.goal import Challenger, Goal
from longplay.schemas.packed import Examples
from longplay.schemas.times import HOUR_MS
from longplay.shadow.estimates.mixture_weights import MixtureWeights
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.sums import SumColumns
from longplay.shadow.verdicts.challengers import MixtureEvidence
from longplay.stages.evaluate.scoring import ScoredExamples, earlier_means, place_in_log, place_in_segments
from longplay.stages.evaluate.state import EvaluateState

_PRIOR_ZEROS = 100
"""A metric is predicted by its mean so far, with so many zeros added. One early success then makes no high bound."""
_STILL_SERVED_MS = HOUR_MS
"""A challenger is taken to be served until so long a span of traffic has not named it."""


class ChallengerEvaluator:
    """Follows the mixtures that an agent's policies are part of. All that it knows is what the impressions logged."""

    def __init__(self, policies: Mapping[str, Policy], state: EvaluateState) -> None:
        self._policies = policies
        self._state = state

    @property
    def judged(self) -> list[str]:
        """The policies that are judged on their own share of the traffic."""
        return self._state.mixtures.policies if self._state.mixtures else []

    def highest_weight(self, policy: str) -> float | None:
        """Returns the bound on a policy's weights, if it is judged so."""
        bounds = self._state.mixtures.evidence.mixture_bounds if self._state.mixtures else None
        return bounds.weight(policy) if bounds and policy in self.judged else None

    def observe(self, examples: Examples, metrics: Floats, mixtures: MixtureWeights | None) -> None:
        """Adds the examples whose mixture holds one of the policies, before `state.closed` has them.

        They need no candidates, so those outside `[shadow] sample` count too.
        """
        state = self._state
        if mixtures is not None:
            is_own = np.asarray(mixtures.is_mixed.any(axis=1))
            if is_own.any():
                earlier = SumColumns.of(state.closed.array)
                means = earlier_means(metrics, counts=earlier.n + _PRIOR_ZEROS, totals=earlier.r)
                own = examples if is_own.all() else examples.where(is_own)
                self._add(own, metrics[is_own], means[is_own], mixtures.where(is_own))
        if state.mixtures:
            state.mixtures.latest_ms = int(examples.time_ms[-1])

    def observe_scored(self, scored: ScoredExamples, metrics: list[str]) -> None:
        """Adds what the models expect of each challenger, with its exploration and without it."""
        if scored.mixtures is None or self._state.mixtures is None:
            return
        starts = scored.offered.first[:-1]
        for place, (name, policy) in enumerate(self._policies.items()):
            rows = scored.mixtures.is_challenger[:, place]
            exploring = scored.probabilities[place]
            if not rows.any() or "scores" not in policy.serving.acting_rule.explore.needs or np.isnan(exploring[0]):
                continue
            greedy = policy.serving.without_exploration().probabilities(scored.predictions)
            for metric in scored.predicted.keys() & metrics:
                expected = [np.add.reduceat(each * scored.predicted[metric], starts) for each in (exploring, greedy)]
                self._state.mixtures.add_exploration(name, metric, *(each[rows] for each in expected))

    def as_served(self, slots: Observations, mixtures: MixtureWeights | None, judged: list[str]) -> Observations:
        """Returns single slots in which each mixed policy has the weight of the whole decision.

        Those that are `judged` so have none where no mixture holds them. The log says nothing of them there.
        """
        if mixtures is None and not judged:
            return slots
        logged = np.full(slots.weights.shape, np.nan) if mixtures is None else mixtures.weights
        is_replaced = np.isin(list(self._policies), judged) | ~np.isnan(logged)
        weights = np.where(is_replaced, logged, slots.weights)
        expected = np.where(is_replaced[..., None], np.nan, slots.expected)
        return structs.replace(slots, weights=weights, expected=expected)

    def report(self, policy: str, metrics: list[str]) -> Challenger | None:
        mixtures = self._state.mixtures
        if mixtures is None or policy not in mixtures.challenges or policy not in mixtures.policies:
            return None
        costs = {metric: mixtures.exploration_cost(policy, metric) for metric in metrics}
        known = {metric: cost for metric, cost in costs.items() if cost is not None}
        return Challenger(share=mixtures.challenges[policy].share, exploration_cost=known)

    def check(self, goal_of: Callable[[list[str]], Goal | None], time_ms: int) -> list[Alert]:
        """Returns an alert for each challenger that has newly been rejected. `goal_of` judges the given policies."""
        state = self._state
        if state.mixtures and not state.mixtures.policies:
            state.mixtures = None
        served = self._served()
        goal = goal_of(served) if served else None
        verdicts = goal.policies if goal else {}
        # A rejection that is held back for a while raises no second alert.
        rejected = [
            name
            for name, each in verdicts.items()
            if each.verdict == "reject" or (each.verdict == "wait" and name in state.rejected_challengers)
        ]
        new = [name for name in rejected if name not in state.rejected_challengers]
        state.rejected_challengers = rejected
        return [CHALLENGER_REJECTED.alert(time_ms, rejected_challenger(goal, name), about=name) for name in new if goal]

    def _served(self) -> list[str]:
        mixtures = self._state.mixtures
        if mixtures is None:
            return []
        since_ms = mixtures.latest_ms - _STILL_SERVED_MS
        return sorted(name for name, challenge in mixtures.challenges.items() if challenge.time_ms > since_ms)

    def _add(self, examples: Examples, metrics: Floats, means: Floats, mixtures: MixtureWeights) -> None:
        state = self._state
        if state.mixtures is None:
            shadow = state.evidence.comparisons
            state.mixtures = MixtureEvidence.empty(shadow.policies, shadow.metrics, shadow.baseline, [*shadow.segments])
        comparisons = state.mixtures.evidence.comparisons
        rows = Observations.of_weights(mixtures.weights, metrics, len(comparisons.pairs))
        place_in_log(rows, examples)
        place_in_segments(rows, examples, comparisons)
        # A model would need the served snapshot's probability of every candidate, and a server's may have been late.
        rows.means = means
        rows.predict_by_means(slice(None))
        state.mixtures.add(rows, mixtures)
