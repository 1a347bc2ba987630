"""Checks and hashes a context and its candidates, in the same way for an impression and for a request."""

import msgspec
from msgspec import Raw, Struct

from longplay.schemas import events
from longplay.schemas.columns import Ints
from longplay.schemas.events import plain_json
from longplay.validation.candidates import (
    plain_candidates,
    plainly_escaped,
    read_scores,
    unknown_keys,
)
from longplay.validation.rejected import SHALLOW_BYTES, check_nesting

NULL = Raw(b"null")


class CandidateSet(Struct, gc=False):
    """A context and its candidates: as they were sent, and hashed."""

    context: bytes
    candidates: bytes
    features: bytes
    scores: bytes
    place: int
    """The index of the item that was looked for. It is past the end if it is not there."""
    ids: list[str] | Ints
    """Each candidate's id, or where it starts and stops in `scanned`."""
    has_unknown_keys: bool
    scanned: bytes = b""
    pairs_some: bool = False
    """See `PlainCandidates`."""

    def item(self, place: int) -> str:
        if isinstance(self.ids, list):
            return self.ids[place]
        return str(msgspec.json.decode(self.scanned[self.ids.item(place, 0) : self.ids.item(place, 1)]))


class CandidateSetReader:
    """Without `hashing` it makes the same checks, leaves the features empty, and loads no compiled code."""

    def __init__(self, hashing: bool = True) -> None:
        self._hashing = self._must_load = hashing
        if hashing:
            from longplay.features.hashing import hash_plain
            from longplay.features.scan import SCORES, UNKNOWN_KEYS, scan_one

            self._scan = scan_one
            self._hash_plain = hash_plain
            self._has_scores = SCORES
            self._has_unknown_keys = UNKNOWN_KEYS

    def load(self) -> None:
        """Call it outside `checked`, which would blame every event for a scanner that cannot be compiled or loaded."""
        if self._must_load:
            self._scan(b"null", b"[]", b'""', True)
            self._must_load = False

    def read(self, event: bytes, context: bytes, candidates: bytes, item: str = "") -> CandidateSet:
        """The plain form is hashed as it is. Any other is checked in full, and made plain first."""
        if not (context.isascii() and candidates.isascii()):
            (context + candidates).decode()  # msgspec does not look at the encoding of what it skips
        if self._hashing:
            scanned, (words, rows, ids) = self._scan(
                plainly_escaped(context), plainly_escaped(candidates), plain_json(item), False
            )
            [(size, place, count, others)] = rows.tolist()
            scores = read_scores(candidates) if others & self._has_scores else b""
            if place >= 0 and size <= events.MAX_EVENT_FEATURES and scores is not None:
                if len(event) - len(context) - len(candidates) > SHALLOW_BYTES:
                    check_nesting(event)
                features = words[:size].tobytes()
                unknown = bool(others & self._has_unknown_keys)
                return CandidateSet(
                    context=context,
                    candidates=candidates,
                    features=features,
                    scores=scores,
                    place=place,
                    ids=ids[:count],
                    has_unknown_keys=unknown,
                    scanned=scanned,
                )
        check_nesting(event)
        plain = plain_candidates(context, candidates)
        hashed = self._hash_plain(plain.context, plain.candidates, plain.vectors) if self._hashing else b""
        place = [*plain.ids, item].index(item)
        unknown = bool(unknown_keys(candidates))
        return CandidateSet(
            context=context,
            candidates=candidates,
            features=hashed,
            scores=plain.scores,
            place=place,
            ids=plain.ids,
            has_unknown_keys=unknown,
            scanned=b"",
            pairs_some=plain.pairs_some,
        )
