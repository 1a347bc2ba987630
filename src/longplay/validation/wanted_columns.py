"""Fills the columns that are made only on request, for which an impression's features are decoded as Python values."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from longplay.features.named import NamedImpression
from longplay.schemas.columns import Categories
from longplay.schemas.events import Features, is_vector
from longplay.schemas.impressions import FeatureValues
from longplay.schemas.labels import FeatureValue
from longplay.validation.candidates import read_candidate, read_candidates, read_context, split_candidates

_Value = str | bool | float | list[str | float] | None


def features_of_shown(context: bytes, candidates: bytes, chosen: int) -> list[Features]:
    """Returns the features of the context, and those of the shown item."""
    return [read_context(context), _features_of_item(candidates, chosen)]


def packed_named(
    *, id: str, position: int | None, propensity: float, context: bytes, candidates: bytes, chosen: int
) -> bytes:
    """Returns an impression's cell of `Impressions.named`."""
    named = NamedImpression.of(id, position, read_context(context), read_candidates(candidates))
    named.chosen = chosen
    named.propensity = propensity
    return named.packed()


def feature_values(
    columns: Sequence[str], contexts: list[bytes | Raw], candidates: list[bytes | Raw], chosen: list[int]
) -> FeatureValues:
    """Returns `Impressions.feature_values` for impressions that have passed validation."""
    value_of = FeatureValueCache()
    names = tuple(column.removeprefix("context.") for column in columns if column.startswith("context."))
    of_contexts = _context_values(names, contexts) if names else {}
    items = list(map(_features_of_item, candidates, chosen)) if len(names) < len(columns) else []
    found = {}
    for column in columns:
        side, _, name = column.partition(".")
        values = of_contexts[name] if side == "context" else [item.get(name) for item in items]
        found[column] = value_of.column(values)
    return found


def _features_of_item(candidates: bytes | Raw, chosen: int) -> Features:
    return read_candidate(bytes(split_candidates(bytes(candidates))[chosen])).features or {}


def _context_values(names: tuple[str, ...], contexts: list[bytes | Raw]) -> dict[str, list[Any]]:
    """Returns each context's value under each name. It decodes all at once, and makes no object of any other value."""
    try:
        empty, decoder = _reader_of(names)
        decoded = [each or empty for each in decoder.decode(b"[%b]" % b",".join(contexts))]
        return {name: list(map(attrgetter(f"value_{n}"), decoded)) for n, name in enumerate(names)}
    except ValueError:  # a number is out of range, or a name has a character that a struct's field may not
        whole = [read_context(bytes(text)) for text in contexts]
        return {name: [context.get(name) for context in whole] for name in names}


@cache
def _reader_of(names: tuple[str, ...]) -> tuple[Any, msgspec.json.Decoder[Any]]:
    """Returns a context that has none of the features of these names, and a decoder of a list of contexts."""
    rename = {f"value_{n}": name for n, name in enumerate(names)}
    kind: Any = msgspec.defstruct("Context", [(field, _Value, None) for field in rename], rename=rename, gc=False)
    return kind(), msgspec.json.Decoder(list[kind | None])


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

    def column(self, values: list[Any]) -> Categories[FeatureValue]:
        """Returns the cells of some values. Most columns have only categories, and then no row needs a call."""
        if not set(map(type, values)) <= {str, type(None)}:
            return Categories.of(list(map(self, values)))
        different = list(dict.fromkeys(values))
        cells = Categories.of(list(map(self, different)))
        code_of = dict(zip(different, cells.codes.tolist(), strict=True))
        return Categories(np.fromiter(map(code_of.__getitem__, values), np.int32, len(values)), cells.values)
