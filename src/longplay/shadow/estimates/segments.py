"""Each policy's value and lift among the impressions that share the value of one feature.

Each interval has the level of the same lift on all traffic, so among many segments a few miss.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Categories, Ints, Objects
from longplay.schemas.impressions import FeatureValues
from longplay.schemas.labels import NONE
from longplay.schemas.named_arrays import NamedArray
from longplay.shadow.estimates.intervals import PAIRED_SHAPE

MAX_VALUES = 20
"""How many values of a feature get a segment of their own. The first to come do."""
MAX_TABLES = 150
"""The limit on features × policies × metrics, which keeps a summary within a Kafka record."""
OTHER = "(other)"


def segment_column(name: str) -> str:
    """Returns the column of `Impressions.feature_values` that a segment reads."""
    return f"context.{name}"


def segment_labels(feature_values: FeatureValues, name: str, rows: int) -> Objects:
    """Returns each impression's value of a feature of the context, as text. It is "" if intake was not asked for it.

    >>> from longplay.schemas.labels import FeatureValue
    >>> ages = Categories.of([FeatureValue.of(3.0), FeatureValue.of(None), None])
    >>> segment_labels({"context.age": ages}, "age", rows=3).tolist()
    ['3', '(none)', '']
    """
    values = feature_values.get(segment_column(name)) or Categories.absent(rows)
    return values.mapped(lambda value: value.label, "")


class SegmentValues(Struct):
    """The values of one feature that have a segment."""

    values: list[str] = []

    def places(self, labels: Objects) -> Ints:
        """Returns the index in `names` of each impression's segment, or -1. New values get one while there is room."""
        new = [label for label in dict.fromkeys(labels) if label not in ("", NONE, OTHER, *self.values)]
        self.values += new[: MAX_VALUES - len(self.values)]
        places = {name: place for place, name in enumerate(self.names)} | {"": -1}
        return np.fromiter((places.get(label, 0) for label in labels), np.int64, len(labels))

    @property
    def names(self) -> list[str]:
        return [OTHER, NONE, *self.values]

    def in_order(self) -> list[tuple[str, int]]:
        """Returns each name with its index: first the values in order, and then the two pooled segments."""
        places = {name: place for place, name in enumerate(self.names)}
        return [(name, places[name]) for name in [*sorted(self.values), OTHER, NONE]]


class SegmentSums(Struct):
    """The comparisons of each policy with the baseline, in each segment of one feature."""

    sums: NamedArray
    """The tables of `add_paired`, by segment, compared policy and metric."""

    @classmethod
    def empty(cls, policies: Sequence[str], metrics: Sequence[str]) -> Self:
        segments = SegmentValues().names
        return cls(NamedArray.zeros(PAIRED_SHAPE, segment=segments, compared_policy=policies, metric=metrics))

    @property
    def segments(self) -> SegmentValues:
        _other, _none, *values = self.sums.labels("segment")
        return SegmentValues(values)

    def places(self, labels: Objects) -> Ints:
        """Returns the index of each impression's segment, or -1. New values get a segment while there is room."""
        segments = self.segments
        places = segments.places(labels)
        if segments.names != self.sums.labels("segment"):
            self.sums.follow({"segment": segments.names})
        return places
