"""This module reads a log's impressions and outcomes, as the service's own intake and join make them."""

import numpy as np
from msgspec import structs

from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.agents.embedded.warnings import BacktestWarnings
from longplay.config.plan import Plan
from longplay.features.hashing import shown_only, with_positions
from longplay.features.named import read_named
from longplay.files import Log
from longplay.schemas.columns import Columns, Floats, Ints, Objects, objects
from longplay.schemas.impressions import CandidateSets, FeatureName, FeatureValues
from longplay.schemas.lists import WordLists
from longplay.schemas.packed import Outcomes
from longplay.schemas.store_settings import HistorySettings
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
    shown: CandidateSets
    """The context and the shown item, with its scores. Other candidates would fill the memory, and are read again."""
    named: Objects
    """The same as a packed `NamedImpression`, if a policy asks for that."""

    @property
    def features(self) -> WordLists:
        """The features of the position, the context and the shown item."""
        return with_positions(self.shown, self.position)


class Reading:
    """A reading is one pass through a log, with no history. `names` gets those of the sample's features."""

    def __init__(self, log: Log, plan: Plan) -> None:
        bare = bare_plan(plan, groupings={}, rewards={"any": {"kind": "threshold"}})
        bare.settings = structs.replace(bare.settings, history=HistorySettings(plays=0))
        bare.wanted_columns = plan.wanted_columns
        self._log = log
        self.pipeline = Pipeline(bare, feature_names=True)
        self.run_warnings = BacktestWarnings(log, bare)
        self.names: dict[int, FeatureName] = {}

    def sample(self) -> Sample | None:
        parts = []
        for output in backtest(self._log, self.pipeline):
            self.run_warnings.add(output)
            if output.rewarded:
                self.names |= output.rewarded.outcomes.impressions.candidate_sets.names
                parts.append(_sample(output.rewarded.outcomes))
        return Sample.concat(parts) if parts else None


def _sample(outcomes: Outcomes) -> Sample:
    impressions = outcomes.impressions
    sets = impressions.candidate_sets
    shown = shown_only(sets.features_by_impression(), impressions.chosen)
    scores = sets.scores_by_impression().only(impressions.chosen)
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
        shown=CandidateSets(number=np.arange(len(outcomes)), features=shown.features, scores=scores),
        named=objects(list(map(_named_shown, impressions.named))) if any(impressions.named) else impressions.named,
    )


def _named_shown(packed: bytes) -> bytes:
    named = read_named(packed)
    return structs.replace(named, candidates=[named.candidates[named.chosen]], chosen=0).packed()
