"""Checks and hashes a context and its candidates, in the same way for an impression and for a request."""

import msgspec
from msgspec import Raw, Struct

from longplay.schemas import events
from longplay.schemas.columns import Ints
from longplay.schemas.events import SentScores, plain_json
from longplay.validation.candidates import (
    plain_candidates,
    plainly_escaped,
    read_scores,
    unknown_keys,
)
from longplay.validation.rejected import SHALLOW_BYTES, check_nesting

NULL = Raw(b"null")


class CandidateSet(Struct, gc=False, kw_only=True):
    """A context and its candidates, both as they were sent and hashed. It becomes one set of `CandidateSets`."""

    context: bytes
    candidates: bytes
    features: bytes
    size: int
    """How many features it has, with the ids of the candidates."""
    scores: SentScores
    place: int
    """The index of the item that was looked for. It is past the end if the item is not there."""
    ids: list[str] | Ints
    """Each candidate's id, or where that starts and stops in `scanned`."""
    has_unknown_keys: bool
    scanned: bytes = b""
    pairs_some: bool = False
    """Whether only some candidates pair with a vector of the context: see `PlainCandidates`."""

    def item(self, place: int) -> str:
        if isinstance(self.ids, list):
            return self.ids[place]
        return str(msgspec.json.decode(self.scanned[self.ids.item(place, 0) : self.ids.item(place, 1)]))


class CandidateSetReader:
    """Without `hashing` it makes the same checks, leaves the features empty, and loads no compiled code."""

    def __init__(self, hashing: bool = True) -> None:
        self._hashing = hashing
        self._must_load = hashing
        if hashing:
            from longplay.features.hashing import hash_plain, scan_one, scan_pairs
            from longplay.features.scan import PAIRS_SOME, UNKNOWN_KEYS

            self._scan = scan_one
            self._scan_pairs = scan_pairs
            self._hash_plain = hash_plain
            self._unknown_keys_flag = UNKNOWN_KEYS
            self._pairs_some_flag = PAIRS_SOME

    def load(self) -> None:
        """Call it outside `checked`, which would blame every event for a scanner that cannot be compiled or loaded."""
        if self._must_load:
            self._scan(b'{"":[0]}', b"[]", b'""', True)
            self._must_load = False

    def read(self, event: bytes, context: bytes, candidates: bytes, item: str = "") -> CandidateSet:
        """The plain form is hashed as it is. Any other is checked in full, and made plain first."""
        if not (context.isascii() and candidates.isascii()):
            (context + candidates).decode()  # msgspec does not look at the encoding of what it skips
        found = self._scanned(context, candidates, item) if self._hashing else None
        if found is None or len(event) - len(context) - len(candidates) > SHALLOW_BYTES:
            check_nesting(event)
        return found or self._checked_in_full(context, candidates, item)

    def read_many(self, contexts: list[bytes], candidates: list[bytes]) -> list[CandidateSet | None]:
        """Hashes several sets in one pass, and gives None for each that `read` must check. They have no `ids`."""
        if not self._hashing:
            return [None] * len(contexts)
        texts = [plainly_escaped(text) for pair in zip(contexts, candidates, strict=True) for text in pair]
        scanned = self._scan_pairs(texts)
        words = scanned.features.data
        sets: list[CandidateSet | None] = []
        start = 0
        scores_start = 0
        for row, (stop, place, _, flags, scores_stop, size) in enumerate(scanned.rows.tolist()):
            scores = read_scores(scanned.scores[scores_start:scores_stop]) if scores_start < scores_stop else ()
            found = None
            if place >= 0 and scores is not None:
                found = CandidateSet(
                    context=contexts[row],
                    candidates=candidates[row],
                    features=words[start:stop].tobytes(),
                    size=size,
                    scores=scores,
                    place=place,
                    ids=[],
                    has_unknown_keys=bool(flags & self._unknown_keys_flag),
                    pairs_some=bool(flags & self._pairs_some_flag),
                )
            sets.append(found)
            start = stop
            scores_start = scores_stop
        return sets

    def _scanned(self, context: bytes, candidates: bytes, item: str) -> CandidateSet | None:
        """Returns None for any form but the plain one."""
        text, scanned = self._scan(plainly_escaped(context), plainly_escaped(candidates), plain_json(item), False)
        [(stop, place, count, flags, scores_stop, size)] = scanned.rows.tolist()
        scores = read_scores(scanned.scores[:scores_stop]) if scores_stop else ()
        if place < 0 or size > events.MAX_EVENT_FEATURES or scores is None:
            return None
        return CandidateSet(
            context=context,
            candidates=candidates,
            features=scanned.features[:stop].tobytes(),
            size=size,
            scores=scores,
            place=place,
            ids=scanned.ids[:count],
            has_unknown_keys=bool(flags & self._unknown_keys_flag),
            scanned=text,
            pairs_some=bool(flags & self._pairs_some_flag),
        )

    def _checked_in_full(self, context: bytes, candidates: bytes, item: str) -> CandidateSet:
        plain = plain_candidates(context, candidates)
        return CandidateSet(
            context=context,
            candidates=candidates,
            features=self._hash_plain(plain.context, plain.candidates) if self._hashing else b"",
            size=plain.size,
            scores=plain.scores,
            place=[*plain.ids, item].index(item),
            ids=plain.ids,
            has_unknown_keys=bool(unknown_keys(candidates)),
            pairs_some=plain.pairs_some,
        )
