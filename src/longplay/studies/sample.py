"""This module reads a log's impressions and outcomes, as the service's own intake and join make them."""

import numpy as np
from msgspec import structs

from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.agents.embedded.warnings import BacktestWarnings
from longplay.config.plan import Plan
from longplay.features.hashing import shown_only, with_positions
from longplay.features.named import read_named
from longplay.features.offers import Offers, named_by_impression
from longplay.files import Log
from longplay.schemas.columns import Array, Columns, Floats, Ints, Objects, objects
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import MAX_CANDIDATES
from longplay.schemas.impressions import CandidateSets, FeatureName, FeatureValues
from longplay.schemas.lists import WordLists
from longplay.schemas.packed import Examples, Outcomes
from longplay.schemas.shelves import KIND_BITS, PIN, SUBJECT_SHIFT, Cards
from longplay.schemas.store_settings import HistorySettings
from longplay.studies.design import bare_plan

MAX_EVENTS = 20_000_000


class Sample(Columns):
    """A sample holds impressions and their outcomes, in order of time."""

    time_ms: Ints
    user: Ints
    item: Ints
    decision: Ints
    position: Ints
    propensity: Floats
    candidates: Ints
    """How many candidates the impression was chosen from. For a card, those are what its shelf's rules left."""
    listen_s: Floats
    signals: Objects
    feature_values: FeatureValues
    shown: CandidateSets
    """The context and the shown item, with its scores. Other candidates would fill the memory, and are read again."""
    named: Objects
    """The same as a packed `NamedImpression`, if a policy asks for that."""
    cards: Cards | None = None
    is_unseen: Array | None = None
    is_pinned: Array | None = None

    @property
    def is_seen(self) -> Array:
        return np.ones(len(self), bool) if self.is_unseen is None else ~self.is_unseen

    @property
    def is_rankable(self) -> Array:
        """Whether each impression says something of a ranker. None does that was pinned, or never scrolled to."""
        return self.is_seen if self.is_pinned is None else self.is_seen & ~self.is_pinned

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
        size = 0
        for output in backtest(self._log, self.pipeline):
            self.run_warnings.add(output)
            if output.rewarded and output.examples:
                self.names |= output.rewarded.outcomes.impressions.candidate_sets.names
                parts.append(_sample(output.rewarded.outcomes, output.examples))
                size += len(parts[-1])
            if size > MAX_EVENTS:
                raise LongplayError(
                    f"The log's pages have over {MAX_EVENTS:,} cards, which is the most that a study holds in memory."
                    " Keep some of its users with all their events."
                )
        return Sample.concat(parts) if parts else None


def _sample(outcomes: Outcomes, examples: Examples) -> Sample:
    """The `examples` are those of the same impressions."""
    impressions = outcomes.impressions
    sets = impressions.candidate_sets
    shown = shown_only(sets.features, impressions.chosen, sets.number)
    scores = sets.scores_by_impression().only(impressions.chosen)
    named = named_by_impression(impressions)
    assert named is not None
    return Sample(
        time_ms=impressions.time_ms,
        user=impressions.user_hash,
        item=impressions.item_hash,
        decision=impressions.decision,
        position=impressions.position,
        propensity=np.where(examples.evaluable, impressions.propensity, 0.0),
        candidates=shown.candidates if sets.shelves is None else np.diff(Offers(examples).offered.first),
        listen_s=outcomes.listen_s,
        signals=outcomes.signals,
        feature_values=impressions.feature_values,
        shown=CandidateSets(number=np.arange(len(outcomes)), features=shown.features, scores=scores),
        named=objects(list(map(_named_shown, named))) if any(named) else named,
        cards=impressions.cards,
        is_unseen=outcomes.is_unseen,
        is_pinned=_pinned(sets, impressions.chosen),
    )


def _pinned(sets: CandidateSets, chosen: Ints) -> Array | None:
    """Returns whether a rule of its shelf pins each impression's item."""
    if sets.shelves is None:
        return None
    rules = sets.shelves.rules
    is_pin = rules.words & np.uint64((1 << KIND_BITS) - 1) == PIN
    shelf = np.repeat(np.arange(len(rules)), rules.sizes)[is_pin]
    place = (rules.words[is_pin] >> np.uint64(SUBJECT_SHIFT)).astype(np.int64)
    return np.isin(sets.number * MAX_CANDIDATES + chosen, shelf * MAX_CANDIDATES + place)


def _named_shown(packed: bytes) -> bytes:
    named = read_named(packed)
    return structs.replace(named, candidates=[named.candidates[named.chosen]], chosen=0).packed()
