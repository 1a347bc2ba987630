"""A log's impressions and outcomes, as the service's own intake and join make them."""

from collections.abc import Iterator

import numpy as np

from longplay.agents.embedded import Pipeline, backtest
from longplay.agents.remarks import Remarks
from longplay.bandit.features import FeatureBatch
from longplay.lab.study.design import bare_plan
from longplay.schemas.columns import Columns, Floats, Ints, Objects, id_hashes, objects
from longplay.stages.fold import Outcomes
from longplay.stages.plan import Plan
from longplay.streams.logs import Log

_ENTRY = np.dtype([("key", "<u4"), ("value", "<f4")])


class Sample(Columns):
    """Impressions in order of time."""

    time_ms: Ints
    user: Ints
    item: Ints
    propensity: Floats
    listen_s: Floats
    signals: Objects
    traits: Objects
    features: Objects
    """Of the context and the shown item. The other candidates would fill the memory, so they are read again."""


class Reading:
    """One pass through a log."""

    def __init__(self, log: Log, plan: Plan) -> None:
        bare = bare_plan(plan, {}, {"any": {"kind": "threshold"}})
        bare.traits = plan.traits
        self._log, self.pipeline = log, Pipeline(bare)
        self.remarks = Remarks(log)

    def outcomes(self) -> Iterator[Outcomes]:
        for output in backtest(self._log, self.pipeline):
            self.remarks.add(output)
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
        shown.time_ms, users, items, shown.propensity, outcomes.listen_s, outcomes.signals, shown.traits, features
    )
