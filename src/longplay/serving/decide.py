"""Deciding: from checked requests and a snapshot to complete impression events."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.features.hashing import FEATURE_BYTES, FeatureBatch, hash_plain, hash_position
from longplay.features.named import NamedImpression
from longplay.kernel import kernel
from longplay.schemas.columns import Floats, Ints, objects
from longplay.schemas.rollout import Assignment
from longplay.schemas.times import rfc3339
from longplay.stages.intake.candidates import plain_candidates, read_candidate, read_context, split_candidates
from longplay.stages.intake.validation import CandidateSet, Request

_encode = msgspec.json.Encoder().encode
_split_scores = msgspec.json.Decoder(list[Raw]).decode


class ServedImpression(Struct, gc=False, omit_defaults=True):
    """The impression of one slot, as it is returned to the caller and logged to Kafka."""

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
    candidates: Raw | list[Raw]
    """The slots of a slate share the request's text, so none holds a copy."""
    rollout: Assignment | None = None


class Decision(Struct, gc=False):
    """A validated request and, once it is decided, the impression of each slot."""

    request: Request
    time_ms: int = 0
    served: list[ServedImpression] = []
    places: list[int] = []
    """The index of each slot's item among that slot's candidates."""

    @property
    def impressions(self) -> list[bytes]:
        return list(map(_encode, self.served))


class _RemainingCandidates(Struct, gc=False):
    """The candidates that a later slot chooses from. They are cut out of the candidate set, which is not read again."""

    features: bytes
    scores: bytes
    candidates: list[Raw]
    numbers: list[int]
    """The index of each in the original candidate set."""


def decide(decisions: Sequence[Decision], snapshot: Snapshot, key: bytes, rollout: Assignment | None = None) -> None:
    """Fill slot after slot. Each is scored just as shadow evaluation will score its impression.

    The requests stay as they are, so after an error they can be decided again.
    """
    position, snapshot_id = 1, snapshot.id
    choices: Sequence[CandidateSet | _RemainingCandidates] = [decision.request.candidate_set for decision in decisions]
    for decision in decisions:
        decision.served, decision.places = [], []
    while decisions:
        place = hash_position(position)
        batch = FeatureBatch.of([place + each.features for each in choices])
        scores = objects([each.scores for each in choices]) if snapshot.rule.scores else None
        ids = [f"{decision.request.id}-{position}" for decision in decisions]
        named = objects(list(map(_named, decisions, choices, ids))) if snapshot.needs_names else None
        probabilities = snapshot.probabilities(Predictions(batch, key, named), scores)
        unfinished, next_choices = [], list[_RemainingCandidates]()
        for row, (decision, left) in enumerate(zip(decisions, choices, strict=True)):
            # The id is the only source of randomness, so a retry draws the same.
            n, propensity = _draw(probabilities, batch.first, row, xxh3_64_intdigest(ids[row].encode()) / 2**64)
            request, candidate_set = decision.request, decision.request.candidate_set
            candidates: Raw | list[Raw]
            if isinstance(left, _RemainingCandidates):
                item, candidates = candidate_set.item(left.numbers[n]), left.candidates
            else:
                item, candidates = candidate_set.item(n), Raw(candidate_set.candidates)
            shown = ids[row], rfc3339(decision.time_ms), request.user, item, propensity, position
            stamps = snapshot.policy, snapshot_id, request.id
            decision.served.append(ServedImpression(*shown, *stamps, Raw(candidate_set.context), candidates, rollout))
            decision.places.append(n)
            if position < request.slots:
                chosen, origin = batch.first[row] + n, batch.context[row] + len(place) // FEATURE_BYTES
                start, stop = batch.start[chosen] - origin, batch.stop[chosen] - origin
                unfinished.append(decision)
                next_choices.append(_without(left, n, start, stop, scores is not None))
                if candidate_set.pairs_some:
                    _hash_again(next_choices[-1], candidate_set.context)
        decisions, choices, position = unfinished, next_choices, position + 1


def _named(decision: Decision, left: CandidateSet | _RemainingCandidates, id: str) -> bytes:
    listed = left.candidates if isinstance(left, _RemainingCandidates) else split_candidates(left.candidates)
    context, position = read_context(decision.request.candidate_set.context), len(decision.served) + 1
    return _encode(NamedImpression.of(id, position, context, [read_candidate(bytes(text)) for text in listed]))


def _hash_again(left: _RemainingCandidates, context: bytes) -> None:
    plain = plain_candidates(context, _encode(left.candidates))
    left.features = hash_plain(plain.context, plain.candidates, plain.vectors)


def _without(
    left: CandidateSet | _RemainingCandidates, n: int, start: int, stop: int, scored: bool
) -> _RemainingCandidates:
    """Returns the remaining candidates without candidate `n`, whose features lie from `start` to `stop`."""
    if isinstance(left, _RemainingCandidates):
        candidates, numbers = left.candidates.copy(), left.numbers.copy()
    else:
        candidates, numbers = split_candidates(left.candidates), list(range(len(left.ids)))
    del candidates[n], numbers[n]
    scores = _split_scores(left.scores) if scored and left.scores else []
    del scores[n : n + 1]
    features = left.features[: start * FEATURE_BYTES] + left.features[stop * FEATURE_BYTES :]
    return _RemainingCandidates(features, _encode(scores) if scores else b"", candidates, numbers)


@kernel
def _draw(probabilities: Floats, first: Ints, decision: int, left: float) -> tuple[int, float]:
    """The choice for a uniform draw, and its probability, which rounding can make neither 0 nor more than 1."""
    start, stop, place, propensity = first[decision], first[decision + 1], 0, 1.0
    for n in range(start, stop):
        if probabilities[n] > 0 and left >= 0 and stop - start > 1:
            place, propensity = n - start, probabilities[n] if probabilities[n] < 1 else 1.0
        left -= probabilities[n]
    return place, propensity
