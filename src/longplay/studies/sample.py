"""A log's impressions and outcomes, as the service's own intake and join make them."""

from collections.abc import Iterator

import numpy as np

from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.agents.embedded.warnings import BacktestWarnings
from longplay.config.plan import Plan
from longplay.features.hashing import shown_only
from longplay.files import Log
from longplay.schemas.columns import Columns, Floats, Ints, Objects, id_hashes, objects
from longplay.schemas.packed import Outcomes
from longplay.studies.design import bare_plan


class Sample(Columns):
    """Impressions in order of time."""

    time_ms: Ints
    user: Ints
    item: Ints
    decision: Ints
    position: Ints
    propensity: Floats
    candidates: Ints
    listen_s: Floats
    signals: Objects
    raw_features: Objects
    features: Objects
    """The features of the context and the shown item. Other candidates would fill the memory, and are read again."""


class Reading:
    """One pass through a log."""

    def __init__(self, log: Log, plan: Plan) -> None:
        bare = bare_plan(plan, {}, {"any": {"kind": "threshold"}})
        bare.raw_features = plan.raw_features
        self._log = log
        self.pipeline = Pipeline(bare)
        self.run_warnings = BacktestWarnings(log, bare)

    def outcomes(self) -> Iterator[Outcomes]:
        for output in backtest(self._log, self.pipeline):
            self.run_warnings.add(output)
            if output.rewarded:
                yield output.rewarded.outcomes

    def sample(self) -> Sample | None:
        parts = list(map(_sample, self.outcomes()))
        return Sample.concat(parts) if parts else None


def _sample(outcomes: Outcomes) -> Sample:
    shown = outcomes.impressions
    kept = list(map(shown_only, shown.features, shown.chosen.tolist()))
    return Sample(
        time_ms=shown.time_ms,
        user=id_hashes(shown.user)[:, 0],
        item=id_hashes(shown.item)[:, 0],
        decision=shown.decision,
        position=shown.position,
        propensity=shown.propensity,
        candidates=np.array([count for _, count in kept], np.int64),
        listen_s=outcomes.listen_s,
        signals=outcomes.signals,
        raw_features=shown.raw_features,
        features=objects([features for features, _ in kept]),
    )
