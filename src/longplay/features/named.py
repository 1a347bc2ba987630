"""Some river models ask for the features under their own names, in place of the hashed ones."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct, structs
from xxhash import xxh3_64_intdigest

from longplay.features.vectors import dot_product
from longplay.schemas.events import LARGEST_FEATURE, Candidate, Features, clipped_feature, is_vector

_SEED = 0xBA2D17
"""Not 0: that hash of an id is the draw by which a server explores, and a bandit's own draw must not depend on it."""

NamedRow = dict[str, Any]


class NamedImpression(Struct, gc=False, omit_defaults=True):
    seed: int
    position: int | None
    context: Features
    candidates: list[Candidate]
    chosen: int = 0
    propensity: float = 0.0
    slots: int = 0
    """How many slots a page's shelf has. It is 0 for a single impression."""
    cards: list[int] = []
    """The places of such a shelf's cards."""

    @classmethod
    def of(cls, id: str, position: int | None, context: Features, candidates: Sequence[Candidate]) -> "NamedImpression":
        bare = [Candidate(str(each.id), each.features) for each in candidates]
        return cls(seed=xxh3_64_intdigest(id.encode(), _SEED), position=position, context=context, candidates=bare)

    def of_card(self, position: int, propensity: float) -> "NamedImpression":
        """Returns one card of this shelf, as an impression by itself."""
        chosen = self.cards[position - 1]
        return structs.replace(self, position=position, chosen=chosen, propensity=propensity, slots=0, cards=[])

    def packed(self) -> bytes:
        """Returns its cell in the column `named`. As Python objects, a window of them would not fit in memory."""
        return msgspec.msgpack.encode(self)

    def shared(self) -> NamedRow:
        """Returns what all candidates have in common. A column of `[log] users` has its prefix already."""
        row: NamedRow = {}
        _add_flat(row, "user.", {name.removeprefix("user."): value for name, value in self.context.items()})
        return row if self.position is None else row | {"position": str(self.position)}

    def own(self, candidate: Candidate) -> NamedRow:
        """Returns what is particular to one candidate.

        >>> shown = Candidate("a", {"tags": ["x"], "taste": [3.0, 4.0], "year": None})
        >>> NamedImpression(0, None, {"taste": [1.0, 2.0]}, []).own(shown)
        {'item': 'a', 'item.tags_x': True, 'item.taste_0': 3.0, 'item.taste_1': 4.0, 'dot.taste': 11.0}
        """
        return candidate_row(candidate) | self.products(candidate)

    def products(self, candidate: Candidate) -> NamedRow:
        """Returns the dot products of a candidate's vectors with the context's."""
        features: dict[str, Any] = candidate.features or {}
        context: dict[str, Any] = self.context
        paired = sorted(name for name, value in context.items() if type(value) is list and name in features)
        return {
            f"dot.{name}": dot_product(context[name], features[name])
            for name in paired
            if is_vector(context[name]) and is_vector(features[name])
        }


def candidate_row(candidate: Candidate) -> NamedRow:
    """Returns what a candidate has in any context."""
    row: NamedRow = {"item": candidate.id}
    _add_flat(row, "item.", candidate.features or {})
    return row


read_named = msgspec.msgpack.Decoder(NamedImpression).decode


def _add_flat(row: NamedRow, prefix: str, features: dict[str, Any]) -> None:
    """Adds features to the row, with a name for each member of a list.

    They are sorted, so that a producer's order changes no sum.
    """
    for name in sorted(features):
        value = features[name]
        if type(value) is str:
            row[prefix + name] = value
        elif type(value) is float:
            row[prefix + name] = value if -LARGEST_FEATURE <= value <= LARGEST_FEATURE else clipped_feature(value)
        elif is_vector(value):
            row.update(zip(_dimension_names(prefix + name, len(value)), map(clipped_feature, value), strict=True))
        elif isinstance(value, list):
            row.update({f"{prefix}{name}_{member}": True for member in sorted(value)})
        elif value is not None:
            row[prefix + name] = value


@lru_cache(64)
def _dimension_names(name: str, dimensions: int) -> list[str]:
    return [f"{name}_{place}" for place in range(dimensions)]
