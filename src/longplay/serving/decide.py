"""Turns validated requests into complete impression events, by the choices of the live policy or a challenger."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Raw, Struct, structs

from longplay.bandit.snapshot import Snapshot
from longplay.features.hashing import hash_plain, without_candidate
from longplay.features.named import NamedImpression
from longplay.schemas.history import History
from longplay.schemas.mixture import Mixture
from longplay.schemas.pages import card_ids
from longplay.schemas.rollout import Assignment
from longplay.schemas.times import rfc3339
from longplay.serving.asked import Asked
from longplay.serving.challengers import Share, drawn_policy, mixed, shares_of
from longplay.serving.choosing import choose
from longplay.serving.draws import Choice, uniform_draws
from longplay.serving.filled import FilledRequest
from longplay.validation.candidates import plain_candidates, read_candidates, read_context, split_candidates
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
    mixture: Mixture = ()
    behind: bool = False


class Decision(Struct, gc=False):
    """A validated request and, once it is decided, the impression of each slot."""

    request: Request
    time_ms: int = 0
    served: list[ServedImpression] = []
    places: list[int] = []
    """The index of each slot's item among that slot's candidates."""
    history: History | None = None
    """What the user had listened to. It is of one impression, with a row for each candidate of the request."""
    filled: FilledRequest | None = None
    """The request's features with the catalogue's. It is None while the server has no feature store."""
    is_behind: bool = False
    """Whether the server's feature store was not complete up to `time_ms`."""

    @property
    def impressions(self) -> list[bytes]:
        return list(map(_encode, self.served))


def decide(
    decisions: Sequence[Decision],
    snapshot: Snapshot,
    key: bytes,
    rollout: Assignment | None = None,
    challengers: Sequence[Share] = (),
) -> None:
    """Fills in each decision's slots. With no challengers, each gets the probability that shadow evaluation will give.

    The requests stay as they are, so after an error they can be decided again.
    """
    if challengers and len(shares := shares_of(snapshot, challengers)) > 1:
        _decide_mixed(decisions, shares, key, rollout)
        return
    for row, chosen in enumerate(_choose(decisions, snapshot, key)):
        _serve(decisions[row], chosen, snapshot, rollout)


def _decide_mixed(decisions: Sequence[Decision], shares: list[Share], key: bytes, rollout: Assignment | None) -> None:
    """Lets one policy make each decision, and asks the others how likely they were to make the same."""
    by_policy: dict[int, list[Decision]] = {}
    for decision in decisions:
        by_policy.setdefault(drawn_policy(shares, decision.request.id), []).append(decision)
    for drawn, own in by_policy.items():
        snapshot = shares[drawn].snapshot
        made = _choose(own, snapshot, key)
        shown = [[place for place, _ in chosen] for chosen in made]
        of_all = [made if each.snapshot is snapshot else _choose(own, each.snapshot, key, shown) for each in shares]
        for row, decision in enumerate(own):
            draw = mixed(shares, [[probability for _, probability in chosen[row]] for chosen in of_all])
            _serve(decision, list(zip(shown[row], draw.propensities, strict=True)), snapshot, rollout, draw.mixture)


def _choose(
    decisions: Sequence[Decision], snapshot: Snapshot, key: bytes, shown: list[list[int]] | None = None
) -> list[list[Choice]]:
    """Returns a snapshot's choice for each slot of each decision, or its probability of the places that are `shown`."""
    asked = []
    unfinished = []
    for row, decision in enumerate(decisions):
        first = _asked(decision, [], snapshot, shown[row] if shown else None)
        asked.append(first)
        if len(first.draws) < first.slots:
            unfinished.append(row)
    chosen = choose(snapshot, asked, key)
    while unfinished:  # the candidates that are left must be scored again
        asked = [_asked(decisions[row], chosen[row], snapshot, shown[row] if shown else None) for row in unfinished]
        for row, more in zip(unfinished, choose(snapshot, asked, key), strict=True):
            chosen[row] += more
        unfinished = [row for row in unfinished if len(chosen[row]) < decisions[row].request.slots]
    return chosen


def _asked(decision: Decision, chosen: list[Choice], snapshot: Snapshot, shown: list[int] | None) -> Asked:
    """Returns what is needed to fill the slots after the `chosen`: all of them, or the next alone."""
    request = decision.request
    candidate_set = request.candidate_set
    position = len(chosen) + 1
    filled = decision.filled
    pairs_some = False
    last = position
    if request.slots > 1:
        # Which of the context's vectors are paired may depend on the candidates that are left.
        pairs_some = candidate_set.pairs_some or (filled is not None and filled.may_unpair(request.slots))
        last = position if snapshot.scores_each_slot or pairs_some else request.slots
    asked = Asked(
        features=candidate_set.features if filled is None else filled.features,
        draws=uniform_draws(card_ids(request.id, position, last + 1 - position)),
        slots=request.slots,
        position=position,
        scores=candidate_set.scores,
        history=decision.history,
        shown=shown and shown[len(chosen) :],
    )
    if not (chosen or snapshot.needs_names):
        return asked
    listed = split_candidates(candidate_set.candidates)
    for place, _ in chosen:
        del listed[place]
        _remove(asked, place)
    if chosen and pairs_some:
        plain = plain_candidates(candidate_set.context, _encode(listed))
        sent = hash_plain(plain.context, plain.candidates)
        asked.features = sent if filled is None else filled.of_slot(sent, len(listed))
    if snapshot.needs_names:
        asked.named = _named(decision, listed, position).packed()
    return asked


def _remove(asked: Asked, place: int) -> None:
    """Takes out the candidate that has been shown."""
    asked.features = without_candidate(asked.features, place)
    asked.scores = [*asked.scores[:place], *asked.scores[place + 1 :]]
    if asked.history is not None:
        values = np.delete(asked.history.values, place, axis=0)
        asked.history = structs.replace(asked.history, values=values, first=np.array([0, len(values)]))


def _named(decision: Decision, listed: list[Raw], position: int) -> NamedImpression:
    """Returns a slot's features by name, for a policy that cannot use hashed ones."""
    request = decision.request
    context = read_context(request.candidate_set.context)
    candidates = read_candidates(_encode(listed))
    named = NamedImpression.of(f"{request.id}-{position}", position, context, candidates)
    return named if decision.filled is None else decision.filled.named(named)


def _serve(
    decision: Decision, chosen: list[Choice], snapshot: Snapshot, rollout: Assignment | None, mixture: Mixture = ()
) -> None:
    """Makes the impression of each slot, which lists the candidates that were left for it."""
    request = decision.request
    candidate_set = request.candidate_set
    time = rfc3339(decision.time_ms)
    snapshot_id = snapshot.id
    context = Raw(candidate_set.context)
    candidates: Raw | list[Raw] = Raw(candidate_set.candidates)
    listed = split_candidates(candidate_set.candidates) if len(chosen) > 1 else []
    numbers = list(range(len(listed))) if listed else []
    decision.served = []
    decision.places = []
    for position, (place, propensity) in enumerate(chosen, 1):
        served = ServedImpression(
            id=f"{request.id}-{position}",
            time=time,
            user=request.user,
            item=candidate_set.item(numbers.pop(place) if numbers else place),
            propensity=propensity,
            position=position,
            policy=snapshot.policy,
            snapshot=snapshot_id,
            decision=request.id,
            context=context,
            candidates=candidates,
            rollout=rollout,
            mixture=mixture,
            behind=decision.is_behind,
        )
        decision.served.append(served)
        decision.places.append(place)
        if listed:
            listed = listed[:place] + listed[place + 1 :]
            candidates = listed
