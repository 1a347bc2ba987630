"""This module measures models on a part of the log that they were not trained on.

On a page, precision leaves out the cards that were pinned or not seen, and they tell nothing of their slots. In a
policy's value an unseen card earns 0, and a pinned one earns what it earned, under every policy. That value is of the
whole page, so the segment `shelf` has lifts in precision alone.
"""

from collections.abc import Container, Sequence

import numpy as np

from longplay.answer.head_to_head_sentence import gives_the_slot, is_missing
from longplay.schemas.columns import Array, Floats
from longplay.schemas.study import Evidence
from longplay.schemas.summary import LOGGED
from longplay.shadow.verdicts.rules import Claim
from longplay.studies.bootstrap import MIN_USERS, Bootstrap, Draws
from longplay.studies.counterfactual import Counterfactual
from longplay.studies.lists import RankedLists
from longplay.studies.ranking import Ranking
from longplay.studies.scoring import Scored
from longplay.studies.slots import SlotEffects

_MOST_MISSING = 0.01
"""The share of impressions that may lack a logged score. Those are ranked last, which counts against the score."""
_KINDS = "proportional", "greedy"
_ABOUT_POSITION = (
    "In the comparison of rewards, every item is scored as if it had the same position. But what it earned, it earned"
    " in its own slot, so precision favours the models that agree with a deterministic logger, which put its"
    " favourites where they are seen most."
)


class Evaluation:
    """An evaluation holds the models' scores on one part of the log, and gives their measures there.

    `LOGGED` is a model too. It ranks all of a list's impressions alike, and chooses as the logging policy did.
    With `corrects_slots`, the precision that `draws` gives is free of the slots' effects. No slot has an effect on the
    metrics in `exposures`, which depend on the item alone.
    """

    def __init__(
        self,
        scored: Scored,
        metrics: dict[str, Floats],
        *,
        corrects_slots: bool = False,
        exposures: Container[str] = (),
    ) -> None:
        part = scored.part
        self.part = part
        self.metrics = metrics
        self._bootstrap = Bootstrap(part.user)
        self.scores = dict(scored.scores) | {LOGGED: np.ones(len(part))}
        self.lists = RankedLists.of(part)
        self._lists = self.lists.number
        self.ranked_users = len(np.unique(part.user[self.lists.can_be_ranked]))
        self._evidence: dict[str, dict[str, Evidence]] = {}
        self._evaluable = part.propensity > 0
        self._probabilities = scored.take_probabilities()
        if self._probabilities:
            self._probabilities[LOGGED] = np.tile(part.propensity[self._evaluable], (len(_KINDS), 1))
        self.slots = None
        is_rankable = part.is_rankable
        if corrects_slots and len(np.unique(part.position[is_rankable])) > 1:
            self.slots = SlotEffects(part.position, self._lists, scored.scores, self._bootstrap, is_rankable)
        self._corrected = [name for name in metrics if name not in exposures] if self.slots else []
        self._effects: dict[str, Floats] = {}

    def evidence(self, model: str) -> dict[str, Evidence]:
        """Returns what the estimates of a model's two policies rest on. It is empty if there can be none."""
        if model not in self._evidence:
            kinds = _KINDS if self._probabilities else ()
            self._evidence[model] = {kind: self._policy([model], kind).evidence() for kind in kinds}
        return self._evidence[model]

    def measures(self, model: str) -> dict[str, dict[str, Draws]]:
        """Returns, by metric, every measure that the log allows."""
        found: dict[str, dict[str, Draws]] = {metric: {} for metric in self.metrics}
        if self.ranked_users >= MIN_USERS:
            ranking = Ranking(self._lists, self._bootstrap.users, self.scores[model])
            found = {metric: ranking.measures(values, self._bootstrap) for metric, values in self.metrics.items()}
        for kind, evidence in self.evidence(model).items():
            if evidence.reason:
                continue
            policy = self._policy([model], kind)
            for metric in self.metrics:
                snips = policy.snips(metric, self._bootstrap)
                if kind == "greedy":
                    found[metric]["greedy_snips"] = snips
                else:
                    found[metric] |= {"snips": snips, "replay": policy.replay(metric, self._bootstrap)}
        return found

    def deciding_measure(self, baseline: str) -> str | None:
        """Returns the key of the measure that names a winner, or None if the log allows none.

        That is the greedy policy's value where it is reliable: it is unbiased, and near to what the service would run.
        The proportional policy's never decides, since it also rises with the mere contrast of a model's predictions.
        """
        if self._probabilities and not self.evidence(baseline)["greedy"].reason:
            return "greedy_snips"
        return "precision_at_1" if self.ranked_users >= MIN_USERS else None

    def draws(self, model: str, measure: str, metrics: Sequence[str], rows: Array | None = None) -> list[Draws]:
        """Returns one deciding measure on each of these metrics, over all impressions or those in the mask `rows`."""
        rows = np.ones(len(self.part), bool) if rows is None else rows
        if measure == "precision_at_1":
            ranking = Ranking(self._lists[rows], self._bootstrap.users[rows], self.scores[model][rows])
            return [self._precision(ranking, name, rows) for name in metrics]
        policy = self._policy([model], "greedy", rows)
        return [policy.snips(name, self._bootstrap) for name in metrics]

    def used(self, measure: str) -> Array:
        """Returns a mask of the impressions that a deciding measure rests on."""
        return self._evaluable if measure == "greedy_snips" else self.lists.can_be_ranked

    def unreliable(self, model: str, measure: str) -> str | None:
        """Says why a deciding measure of a model cannot be relied on."""
        missing = float(np.isnan(self.scores[model]).mean())
        if missing > _MOST_MISSING:
            return is_missing(model, missing)
        if measure == "greedy_snips":
            return self.evidence(model)["greedy"].reason
        return gives_the_slot(model) if self.slots and model in self.slots.inseparable else None

    def slot_effects(self) -> dict[str, dict[str, float]]:
        """Returns the effects that precision is corrected for, by metric and position."""
        if not self.slots or len(self.slots.positions) == 1:
            return {}
        positions = list(map(str, self.slots.positions))
        effects = {metric: self._slot_effects(metric)[0].round(4).tolist() for metric in self._corrected}
        return {metric: dict(zip(positions, each, strict=True)) for metric, each in effects.items()}

    def doubt(self, model: str, baseline: str, measure: str, claim: Claim) -> str | None:
        """Says why a claim about a model's lift in a deciding measure is held back."""
        if measure == "greedy_snips":
            return self._policy([model, baseline], "greedy").doubt(claim)
        # Precision needs no propensities, but lost rows mislead it too, and only the propensities can show those.
        if not self._probabilities:
            return None
        return self._policy([model], "greedy").loss or self._policy([baseline], "greedy").loss

    def support(self, model: str, measure: str, rows: Array | None = None) -> float:
        """Returns how many impressions a deciding measure is worth: the effective sample size, or one for each list."""
        if measure == "greedy_snips":
            return self._policy([model], "greedy", rows).evidence().ess
        lists = self._lists if rows is None else self._lists[rows]
        return int(np.sum(np.bincount(lists) > 1))

    def notes(self, models: Sequence[str]) -> list[str]:
        """Says why some measures of these models are missing."""
        notes = [_ABOUT_POSITION] if (self.part.position >= 0).any() else []
        if self.ranked_users < MIN_USERS:
            notes.append(f"No precision or recall: fewer than {MIN_USERS} users have two test impressions to rank.")
        if not self._probabilities:
            lack = "have test impressions with propensities and candidates"
            return [*notes, f"No replay or SNIPS: fewer than {MIN_USERS} users {lack}."]
        evidence = list(map(self.evidence, models))
        for kind in _KINDS:
            if reasons := [each[kind].reason for each in evidence if each[kind].reason]:
                notes.append(f"No value for {len(reasons)} of the {kind} policies. For the first: {reasons[0]}")
        return notes

    def ties(self, models: Sequence[str], metrics: Sequence[str]) -> list[str]:
        """Says why all these models have the same value on these metrics."""
        constant = [name for name in metrics if not np.ptp(self.metrics[name])]
        notes = [f"Every lift on {name} is 0, since every test impression has the same {name}." for name in constant]
        if others := ", ".join(name for name in metrics if name not in constant):
            notes.append(f"Every lift on {others} is 0, since {self._cause_of_ties(models)}.")
        return notes

    def _precision(self, ranking: Ranking, metric: str, rows: Array) -> Draws:
        earned = self.metrics[metric][rows]
        if not self.slots or metric not in self._corrected:
            return ranking.measures(earned, self._bootstrap)["precision_at_1"]
        return ranking.precision_in_any_slot(earned, self.slots.slot[rows], self._slot_effects(metric), self._bootstrap)

    def _slot_effects(self, metric: str) -> Floats:
        assert self.slots
        if metric not in self._effects:
            self._effects[metric] = self.slots.of(self.metrics[metric])
        return self._effects[metric]

    def _cause_of_ties(self, models: Sequence[str]) -> str:
        scores = np.column_stack([self.scores[name] for name in models])
        distinct_rows = np.unique(np.column_stack([self._lists, scores]), axis=0)
        if len(distinct_rows) == len(np.unique(self._lists)):
            return (
                "no model tells one of a user's items from another. Too few impressions for each item, and no features"
                " that items share, leave nothing to learn. Use a longer log, or add item features with [log] items"
            )
        return (
            "all models rank each user's items alike. The rewards agree on this log, or the features are too"
            " few to show where they differ"
        )

    def _policy(self, models: Sequence[str], kind: str, rows: Array | None = None) -> Counterfactual:
        """Returns the estimates of the first model's policy of that kind. A second model is its baseline."""
        probabilities = np.zeros((len(models), len(self.part)))
        probabilities[:, self._evaluable] = [self._probabilities[model][_KINDS.index(kind)] for model in models]
        kept = slice(None) if rows is None else rows
        metrics = {name: values[kept] for name, values in self.metrics.items()}
        return Counterfactual(self.part[kept], self._bootstrap.users[kept], list(probabilities[:, kept]), metrics)
