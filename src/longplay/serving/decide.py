"""Turns validated requests into complete impression events, by the choices of one snapshot."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from longplay.bandit.snapshot import Snapshot
from longplay.features.hashing import hash_plain, hash_position, without_candidate
from longplay.features.named import NamedImpression
from longplay.schemas.columns import objects
from longplay.schemas.events import SentScores
from longplay.schemas.history import History
from longplay.schemas.rollout import Assignment
from longplay.schemas.times import rfc3339
from longplay.serving.choosing import choose
from longplay.validation.candidate_sets import CandidateSet
from longplay.validation.candidates import plain_candidates, read_candidate, read_context, split_candidates
from longplay.validation.requests import Request

_encode = msgspec.json.Encoder().encode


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
    """The candidates of this slot. The slots of a slate share the request's text, so none holds a copy."""
    rollout: Assignment | None = None


class Decision(Struct, gc=False):
    """A validated request and, once it is decided, the impression of each slot."""

    request: Request
    time_ms: int = 0
    served: list[ServedImpression] = []
    places: list[int] = []
    """The index of each slot's item among that slot's candidates."""
    history: History | None = None
    """What the user had listened to. It is of one impression, with a row for each candidate of the request."""

    @property
    def impressions(self) -> list[bytes]:
        return list(map(_encode, self.served))


class _RemainingCandidates(Struct, gc=False):
    """The candidates that a later slot chooses from. They are cut out of the candidate set, which is not read again."""

    features: bytes
    scores: SentScores
    candidates: list[Raw]
    numbers: list[int]
    """The index of each candidate in the original candidate set."""


def decide(decisions: Sequence[Decision], snapshot: Snapshot, key: bytes, rollout: Assignment | None = None) -> None:
    """Fills in each decision's slots in turn. Each is scored just as shadow evaluation will score its impression.

    The requests stay as they are, so after an error they can be decided again.
    """
    position = 1
    snapshot_id = snapshot.id
    needs_names = snapshot.needs_names
    choices: Sequence[CandidateSet | _RemainingCandidates] = [decision.request.candidate_set for decision in decisions]
    for decision in decisions:
        decision.served = []
        decision.places = []
    while decisions:
        position_feature = hash_position(position)
        ids = [f"{decision.request.id}-{position}" for decision in decisions]
        # The id is the only source of randomness, so a retry draws the same.
        draws = [xxh3_64_intdigest(id.encode()) / 2**64 for id in ids]
        scores = [each.scores for each in choices] if snapshot.rule.sent_score else None
        named = objects(list(map(_named, decisions, choices, ids))) if needs_names else None
        features = [position_feature + each.features for each in choices]
        chosen = choose(snapshot, features, draws, key, scores, named)
        unfinished: list[Decision] = []
        next_choices: list[_RemainingCandidates] = []
        for decision, left, id, (place, propensity) in zip(decisions, choices, ids, chosen, strict=True):
            request = decision.request
            candidate_set = request.candidate_set
            candidates: Raw | list[Raw]
            if isinstance(left, _RemainingCandidates):
                item = candidate_set.item(left.numbers[place])
                candidates = left.candidates
            else:
                item = candidate_set.item(place)
                candidates = Raw(candidate_set.candidates)
            served = ServedImpression(
                id=id,
                time=rfc3339(decision.time_ms),
                user=request.user,
                item=item,
                propensity=propensity,
                position=position,
                policy=snapshot.policy,
                snapshot=snapshot_id,
                decision=request.id,
                context=Raw(candidate_set.context),
                candidates=candidates,
                rollout=rollout,
            )
            decision.served.append(served)
            decision.places.append(place)
            if position < request.slots:
                remaining = _without(left, place)
                if candidate_set.pairs_some:
                    _hash_again(remaining, candidate_set.context)
                unfinished.append(decision)
                next_choices.append(remaining)
        decisions = unfinished
        choices = next_choices
        position += 1


def _named(decision: Decision, left: CandidateSet | _RemainingCandidates, id: str) -> bytes:
    """Returns the next slot's features by name, for a policy that cannot use hashed ones."""
    listed = left.candidates if isinstance(left, _RemainingCandidates) else split_candidates(left.candidates)
    context = read_context(decision.request.candidate_set.context)
    position = len(decision.served) + 1
    return NamedImpression.of(id, position, context, [read_candidate(bytes(text)) for text in listed]).packed()


def _hash_again(left: _RemainingCandidates, context: bytes) -> None:
    """Hashes the remaining candidates anew, since which of the context's vectors are paired depends on them."""
    plain = plain_candidates(context, _encode(left.candidates))
    left.features = hash_plain(plain.context, plain.candidates, plain.vectors)


def _without(left: CandidateSet | _RemainingCandidates, place: int) -> _RemainingCandidates:
    """Returns the candidates that are left once the one at `place` has been shown."""
    if isinstance(left, _RemainingCandidates):
        candidates = left.candidates.copy()
        numbers = left.numbers.copy()
    else:
        candidates = split_candidates(left.candidates)
        numbers = list(range(len(left.ids)))
    del candidates[place]
    del numbers[place]
    return _RemainingCandidates(
        features=without_candidate(left.features, place),
        scores=[*left.scores[:place], *left.scores[place + 1 :]],
        candidates=candidates,
        numbers=numbers,
    )
