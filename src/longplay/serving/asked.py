"""What a snapshot is asked, in order to fill the slots of one decision."""

from msgspec import Struct

from longplay.schemas.events import SentScores
from longplay.schemas.history import History
from longplay.serving.draws import UNDRAWN


class Asked(Struct, gc=False):
    """What a snapshot needs to fill some slots of one decision."""

    features: bytes
    """The hashed context and candidates."""
    draws: list[float]
    """A number between 0 and 1 for each slot. There is only one if the snapshot `scores_each_slot`."""
    slots: int = 1
    """How many slots the whole decision has. They share ε."""
    position: int = 1
    """The position of the first of those slots."""
    scores: SentScores = ()
    history: History | None = None
    named: bytes = b""
    """The packed `NamedImpression`, if the snapshot `needs_names`."""
    shown: list[int] | None = None
    """The place that another policy has drawn in each of those slots. Only their probabilities are then wanted."""

    def shown_in(self, slot: int) -> int:
        return UNDRAWN if self.shown is None else self.shown[slot]
