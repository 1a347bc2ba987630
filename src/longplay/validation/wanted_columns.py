"""Fills the columns that are made only on request, for which an impression's features are decoded as Python values."""

from longplay.features.named import NamedImpression
from longplay.schemas.columns import Categories, Objects, objects
from longplay.schemas.events import Features, is_vector
from longplay.schemas.impressions import FeatureValues, WantedColumns
from longplay.schemas.labels import FeatureValue
from longplay.validation.candidates import read_candidate, read_candidates, read_context, split_candidates


def features_of_shown(
    context: bytes, candidates: bytes, chosen: int, sides: tuple[str, ...] = ("context", "item")
) -> dict[str, Features]:
    """Returns the features of the "context", of the shown "item", or of both."""
    found = {}
    if "context" in sides:
        found["context"] = read_context(context)
    if "item" in sides:
        found["item"] = read_candidate(bytes(split_candidates(candidates)[chosen])).features or {}
    return found


class WantedCells:
    """The cells of `Impressions.feature_values` and `Impressions.named`, for one batch."""

    def __init__(self, wanted: WantedColumns, rows: int) -> None:
        self.are_wanted = wanted.named or bool(wanted.feature_values)
        self._is_named = wanted.named
        self._sides = tuple({column.partition(".")[0] for column in wanted.feature_values})
        self._values: dict[str, list[FeatureValue | None]] = {column: [None] * rows for column in wanted.feature_values}
        self._named = [b""] * rows
        self._value_of = FeatureValueCache()

    def fill(
        self,
        row: int,
        *,
        id: str,
        position: int | None,
        propensity: float,
        context: bytes,
        candidates: bytes,
        chosen: int,
    ) -> None:
        shown = features_of_shown(context, candidates, chosen, self._sides)
        for column, values in self._values.items():
            side, _, name = column.partition(".")
            values[row] = self._value_of(shown[side].get(name))
        if self._is_named:
            named = NamedImpression.of(id, position, read_context(context), read_candidates(candidates))
            named.chosen = chosen
            named.propensity = propensity
            self._named[row] = named.packed()

    def feature_values(self) -> FeatureValues:
        return {column: Categories.of(values) for column, values in self._values.items()}

    def named(self) -> Objects:
        return objects(self._named)


class FeatureValueCache:
    """Makes a feature's value into a cell. It keeps the categories that have come, so that each is hashed once."""

    def __init__(self) -> None:
        self._categories: dict[str, FeatureValue] = {}

    def __call__(self, value: object) -> FeatureValue:
        if not isinstance(value, str):
            return FeatureValue.of(None if is_vector(value) else value)
        if value not in self._categories:
            self._categories[value] = FeatureValue.of(value)
        return self._categories[value]
