"""A page is several shelves that are decided together. These are its request, its answer, its record and its limits."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from longplay.schemas.events import (
    BEHIND,
    MAX_CANDIDATES,
    MAX_CARDS,
    MAX_ID_LENGTH,
    MAX_SHELVES,
    MAX_SLOTS,
    MIXTURE,
    ROLLOUT,
    Candidate,
    Features,
    Id,
    Propensity,
    Time,
)
from longplay.schemas.rollout import Assignment

SHELF_FEATURE = "shelf"
"""Each shelf's context is that of its page, and the shelf's name under this one."""
MAX_PAGE_CANDIDATES = 10_000
MAX_PAGE_ID_BYTES = 200
"""The limit on a page's id, its user and its policy. Every card repeats them."""
MAX_LIMITS = 8
"""The limit on the features that one shelf's `max_per` names."""

Name = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
Slot = Annotated[int, Meta(ge=1, le=MAX_SLOTS)]
Candidates = Annotated[list[Candidate | Id], Meta(max_length=MAX_CANDIDATES)]
Pins = Annotated[dict[str, Slot], Meta(description="The slot of each of these items, counted from 1.")]
Limits = Annotated[
    dict[Name, Annotated[int, Meta(ge=1, le=MAX_CARDS)]],
    Meta(max_length=MAX_LIMITS, description="How many of the shelf's cards may have the same value of each feature."),
]


class ShelfRequestFields(Struct, kw_only=True, gc=False, forbid_unknown_fields=True):
    """The fields of a requested shelf other than its candidates."""

    name: Name
    slots: Slot
    pin: Pins | None = None
    max_per: Limits | None = None


class ShelfRequest(ShelfRequestFields, kw_only=True):
    """One shelf to fill. It comes back short if it runs out of allowed candidates."""

    candidates: Candidates


class PageRequestFields(Struct, kw_only=True, gc=False, forbid_unknown_fields=True):
    """The fields of a request for a page other than its context and shelves."""

    user: Id
    explain: bool = False
    log: bool = True
    id: Id | None = None


class PageRequest(PageRequestFields, kw_only=True):
    """Shelves are filled in order, and no item is on the page twice. A retry with the same `id` is safe."""

    context: Features | None = None
    shelves: Annotated[list[ShelfRequest], Meta(min_length=1, max_length=MAX_SHELVES)]


class ShelfFields(Struct, kw_only=True, gc=False):
    """The fields of a logged shelf other than its candidates."""

    name: Name
    items: Annotated[list[Id], Meta(max_length=MAX_SLOTS, description="What was shown, from the first slot on.")] = []
    propensities: Annotated[
        list[Propensity] | None, Meta(description="The probability of each item, given all the cards before it.")
    ] = None
    impressions: Annotated[
        list[Id] | None, Meta(description="The id of each card. By default the page's nth card is ID-n.")
    ] = None
    slots: Annotated[int, Meta(ge=0, le=MAX_SLOTS, description="How many cards were asked for.")] | None = None
    pin: Pins | None = None
    max_per: Limits | None = None


class Shelf(ShelfFields, kw_only=True):
    """A shelf that was shown. Without `propensities` and `candidates` it trains policies, but cannot evaluate them."""

    candidates: Candidates | None = None


class PageFields(Struct, kw_only=True, gc=False):
    """The fields of a logged page other than its context and shelves."""

    id: Id
    time: Time
    user: Id
    policy: Id | None = None
    snapshot: Id | None = None


class Page(PageFields, kw_only=True):
    """A page that was shown. Each of its cards is an impression, and all are one decision."""

    context: Features | None = None
    shelves: Annotated[list[Shelf], Meta(min_length=1, max_length=MAX_SHELVES)]
    rollout: Annotated[Any, Meta(description=ROLLOUT)] = None
    mixture: Annotated[Any, Meta(description=MIXTURE)] = None
    behind: Annotated[bool | None, Meta(description=BEHIND)] = None


class Unseen(Struct, gc=False):
    """Impressions that the user never scrolled to. They earn 0 and train nothing, unless they are played after all."""

    time: Time
    unseen: Annotated[list[Id], Meta(max_length=MAX_CARDS)]


_SCORE = "With `explain`, the number that the policy ranked by. It is null if the card lacks the score for that."
_PARTS = "With `explain`, each blended model's part of the score, by its reward. They add up to the score."
_REASONS = "With `explain`, the features that moved the score most, then `other` and `baseline`. They add up to it too."


class Card(Struct, gc=False, omit_defaults=True):
    """One item of a shelf. Stream ends name its `impression`."""

    impression: str
    item: str
    propensity: float
    score: Annotated[float | UnsetType | None, Meta(description=_SCORE)] = UNSET
    parts: Annotated[dict[str, float] | UnsetType, Meta(description=_PARTS)] = UNSET
    reasons: Annotated[dict[str, float] | UnsetType, Meta(description=_REASONS)] = UNSET


class AnsweredShelf(Struct, gc=False):
    name: str
    items: list[Card]


class PageAnswer(Struct, gc=False, omit_defaults=True):
    """The shelves of a page, in the order of its request."""

    decision: str
    policy: str
    snapshot: str | None
    logged: bool
    shelves: list[AnsweredShelf]
    rollout: Assignment | None = None
    behind: bool = False
    record: Annotated[Any, Meta(description="With `log` false, this is the page to publish if it is shown.")] = None


def card_ids(page: str, first: int, count: int) -> list[str]:
    """Returns the ids of so many of a page's cards. They count from 1, through all shelves.

    >>> card_ids("9f2c", first=9, count=2)
    ['9f2c-9', '9f2c-10']
    """
    return [page + ending for ending in _ENDINGS[first : first + count]]


_ENDINGS = [f"-{number}" for number in range(MAX_CARDS + 1)]
