"""This module reads a log's impressions and outcomes, as the service's own intake and join make them."""

from collections.abc import Iterator

from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.agents.embedded.warnings import BacktestWarnings
from longplay.config.plan import Plan
from longplay.features.hashing import shown_only, with_positions
from longplay.files import Log
from longplay.schemas.columns import Columns, Floats, Ints, Objects
from longplay.schemas.impressions import FeatureName, FeatureValues
from longplay.schemas.lists import WordLists
from longplay.schemas.packed import Outcomes
from longplay.studies.design import bare_plan


class Sample(Columns):
    """A sample holds impressions and their outcomes, in order of time."""

    time_ms: Ints
    user: Ints
    item: Ints
    decision: Ints
    position: Ints
    propensity: Floats
    candidates: Ints
    listen_s: Floats
    signals: Objects
    feature_values: FeatureValues
    features: WordLists
    """The features of the context and the shown item. Other candidates would fill the memory, and are read again."""


class Reading:
    """A reading is one pass through a log. With `feature_names`, `names` gets those of the sample's features."""

    def __init__(self, log: Log, plan: Plan, *, feature_names: bool = False) -> None:
        bare = bare_plan(plan, groupings={}, rewards={"any": {"kind": "threshold"}})
        bare.wanted_columns = plan.wanted_columns
        self._log = log
        self.pipeline = Pipeline(bare, feature_names=feature_names)
        self.run_warnings = BacktestWarnings(log, bare)
        self.names: dict[int, FeatureName] = {}

    def outcomes(self) -> Iterator[Outcomes]:
        for output in backtest(self._log, self.pipeline):
            self.run_warnings.add(output)
            if output.rewarded:
                self.names |= output.rewarded.outcomes.impressions.candidate_sets.names
                yield output.rewarded.outcomes

    def sample(self) -> Sample | None:
        parts = list(map(_sample, self.outcomes()))
        return Sample.concat(parts) if parts else None


def _sample(outcomes: Outcomes) -> Sample:
    impressions = outcomes.impressions
    shown = shown_only(with_positions(impressions.candidate_sets, impressions.position), impressions.chosen)
    return Sample(
        time_ms=impressions.time_ms,
        user=impressions.user_hash,
        item=impressions.item_hash,
        decision=impressions.decision,
        position=impressions.position,
        propensity=impressions.propensity,
        candidates=shown.candidates,
        listen_s=outcomes.listen_s,
        signals=outcomes.signals,
        feature_values=impressions.feature_values,
        features=shown.features,
    )
