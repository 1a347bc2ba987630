"""Deciding: from checked requests and a snapshot to complete impression events."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from longplay.bandit.features import FeatureBatch, hash_position
from longplay.bandit.snapshot import Snapshot
from longplay.kernel import kernel
from longplay.schemas.columns import Floats, Ints, objects
from longplay.schemas.times import rfc3339
from longplay.stages.door import Door, Request

_DOOR = Door(0)
_encode = msgspec.json.Encoder().encode


class Served(Struct, gc=False):
    """An impression."""

    id: str
    time: str
    user: str
    item: str
    propensity: float
    position: int
    policy: str
    snapshot: str | None
    decision: str
    context: Raw
    candidates: Raw


class Decision(Struct, gc=False):
    """A request on its way to an answer. Its offer shrinks to the candidates that are still left."""

    request: Request
    time_ms: int = 0
    served: list[Served] = []
    places: list[int] = []
    """Of each slot's item, among that slot's candidates."""

    @property
    def impressions(self) -> list[bytes]:
        return list(map(_encode, self.served))


def decide(decisions: Sequence[Decision], snapshot: Snapshot, key: bytes) -> None:
    """Fill slot after slot. Each is scored just as shadow evaluation will score its impression."""
    position, snapshot_id = 1, snapshot.id
    while decisions:
        offers, place = [decision.request.offer for decision in decisions], hash_position(position)
        batch = FeatureBatch.of([place + offer.features for offer in offers])
        scores = objects([offer.scores for offer in offers]) if snapshot.rule.scores else None
        chances = snapshot.probabilities(batch, scores, key)
        ids = [f"{decision.request.id}-{position}" for decision in decisions]
        # The id is the only source of chance, so a retry draws the same.
        uniform = np.array([xxh3_64_intdigest(id.encode()) / 2**64 for id in ids])
        for decision, id, (n, propensity) in zip(decisions, ids, _draw(chances, batch.first, uniform), strict=True):
            request, offer = decision.request, decision.request.offer
            shown = id, rfc3339(decision.time_ms), request.user, offer.item(n), propensity, position
            stamps = snapshot.policy, snapshot_id, request.id
            decision.served.append(Served(*shown, *stamps, Raw(offer.context), Raw(offer.candidates)))
            decision.places.append(n)
            if position < request.slots:
                request.offer = _DOOR.without(offer, n)
        decisions, position = [decision for decision in decisions if position < decision.request.slots], position + 1


@kernel
def _draw(chances: Floats, first: Ints, uniform: Floats) -> list[tuple[int, float]]:
    """Each decision's choice and its chance. Rounding can neither pick a candidate of chance 0 nor give one above 1."""
    drawn = [(0, 1.0)] * len(uniform)
    for decision, left in enumerate(uniform):
        start, stop = first[decision], first[decision + 1]
        for n in range(start, stop):
            if chances[n] > 0 and left >= 0 and stop - start > 1:
                drawn[decision] = n - start, min(chances[n], 1.0)
            left -= chances[n]
    return drawn
