"""A log's impressions and outcomes, as the service's own intake and join make them."""

from collections.abc import Iterator

import numpy as np

from longplay.agents.backtest_warnings import BacktestWarnings
from longplay.agents.embedded import Pipeline, backtest
from longplay.config.plan import Plan
from longplay.features.hashing import FeatureBatch
from longplay.files import Log
from longplay.rewards.outcomes import Outcomes
from longplay.schemas.columns import Columns, Floats, Ints, Objects, id_hashes, objects
from longplay.study.design import bare_plan

_ENTRY = np.dtype([("key", "<u4"), ("value", "<f4")])


class Sample(Columns):
    """Impressions in order of time."""

    time_ms: Ints
    user: Ints
    item: Ints
    propensity: Floats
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
        self._log, self.pipeline = log, Pipeline(bare)
        self.run_warnings = BacktestWarnings(log)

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
    batch = FeatureBatch.of(shown.features).only(shown.chosen)
    entries = np.empty(len(batch.keys), _ENTRY)
    entries["key"], entries["value"] = batch.keys, batch.values
    features = objects([entries[start:stop].tobytes() for start, stop in zip(batch.context, batch.stop, strict=True)])
    users, items = id_hashes(shown.user)[:, 0], id_hashes(shown.item)[:, 0]
    return Sample(
        shown.time_ms, users, items, shown.propensity, outcomes.listen_s, outcomes.signals, shown.raw_features, features
    )
