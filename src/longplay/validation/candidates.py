"""Checks a context and its candidates in full, in any allowed form, and writes them in the scanner's plain form."""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Raw

from longplay.schemas.events import (
    LARGEST_FEATURE,
    MAX_CANDIDATES,
    MAX_CROSSES,
    MAX_DIMENSIONS,
    MAX_EVENT_FEATURES,
    MAX_FEATURES,
    MAX_RECORD_FEATURES,
    RULES,
    Candidate,
    Features,
    Id,
    SentScores,
    Vectors,
    clipped_feature,
    is_vector,
    plain_json,
)
from longplay.validation.rejected import Rejected, check_numbers, checked_id, parse_json, quoted

T = TypeVar("T")


_ESCAPE = rb"\\(?:u[dD][89abAB]..\\u....|u....|.)"
"""Matches the escape of one character, which may take a pair of surrogates."""
_BACKSLASH = ord("\\")
_ESCAPES = re.compile(rb"%b(?:%b){0,31}" % (_ESCAPE, _ESCAPE))
_decode_scores = msgspec.json.Decoder(list[dict[str, float | None] | None]).decode
_decode_list = msgspec.json.Decoder(Annotated[list[Raw], Meta(max_length=MAX_CANDIDATES)] | None).decode
_decode_keys = msgspec.json.Decoder(list[dict[str, Raw] | str | int] | None).decode
_decode_candidate = msgspec.json.Decoder(Candidate | Id).decode
_decode_candidates = msgspec.json.Decoder(Annotated[list[Candidate | Id], Meta(max_length=MAX_CANDIDATES)]).decode
_decode_features = msgspec.json.Decoder(Features).decode
_decode_context = msgspec.json.Decoder(Features | None).decode


class PlainCandidates(NamedTuple):
    context: bytes
    candidates: bytes
    ids: list[str]
    size: int
    scores: SentScores
    pairs_some: bool
    """Whether only some candidates pair with a vector of the context. Its hash then depends on which are left."""


def plain_candidates(context_text: bytes, candidates_text: bytes) -> PlainCandidates:
    context = read_context(context_text)
    candidates = read_candidates(candidates_text)
    ids = [checked_id(candidate.id, "candidates") for candidate in candidates]
    sets = [(context, "context"), *((each.features or {}, "candidates") for each in candidates)]
    vectors = [_take_vectors(features, field) for features, field in sets]
    sizes = []
    for (features, field), own_vectors in zip(sets, vectors, strict=True):
        sizes.append(_tidy(features, field) + sum(map(len, own_vectors.values())))
    if any(vectors):
        _check_pairs(vectors[0], vectors[1:], ids, sizes)
    if len(set(ids)) < len(ids):
        [(twice, _)] = Counter(ids).most_common(1)
        raise Rejected("invalid_field", "candidates", f"candidates has {quoted(twice)} twice. List each item once.")
    if sum(sizes) + len(candidates) > MAX_EVENT_FEATURES:
        message = f"There are over {MAX_EVENT_FEATURES} features in all. Send fewer candidates or features."
        raise Rejected("too_large", "candidates", message)
    for (features, _), own_vectors in zip(sets, vectors, strict=True):
        features.update(_in_range(own_vectors))
    plain = [{"id": id, "features": candidate.features} for id, candidate in zip(ids, candidates, strict=True)]
    return PlainCandidates(
        context=plain_json(context),
        candidates=plain_json(plain),
        ids=ids,
        size=sum(sizes) + len(candidates),
        scores=_sent_scores([candidate.scores for candidate in candidates]),
        pairs_some=any(len({name in own for own in vectors[1:]}) > 1 for name in vectors[0]),
    )


class PlainFeatures(NamedTuple):
    text: bytes
    """All of them, as JSON in which every number is finite."""
    plain: bytes
    """The same in the plain form."""


def plain_features(text: bytes) -> PlainFeatures:
    """Checks the features of one record of the catalogue."""
    try:
        features = _decode_features(text)
    except msgspec.ValidationError:
        features = _part(_decode_features, text, "features")
        text = msgspec.json.encode(features)
    vectors = _take_vectors(features, "features")
    if _tidy(features, "features") + sum(map(len, vectors.values())) > MAX_RECORD_FEATURES:
        message = f"features has over {MAX_RECORD_FEATURES:,} values in all. Send fewer or shorter vectors."
        raise Rejected("too_large", "features", message)
    return PlainFeatures(text=text, plain=plain_json(features | _in_range(vectors)))


def _take_vectors(features: Features, field: str) -> Vectors:
    """Removes the vectors from the features, and returns them."""
    vectors: dict[str, Any] = {}
    for name, value in features.items():
        if type(value) is list and len(set(map(type, value))) > 1:
            message = f"{field} has both text and numbers in {quoted(name)}. Send a list of one kind."
            raise Rejected("invalid_field", field, message)
        if is_vector(value):
            vectors[name] = value
    for name, vector in vectors.items():
        del features[name]
        if len(vector) > MAX_DIMENSIONS:
            message = f"{field} has {len(vector):,} numbers in {quoted(name)}. Send at most {MAX_DIMENSIONS:,}."
            raise Rejected("too_large", field, message)
    return vectors


def _in_range(vectors: Vectors) -> dict[str, Any]:
    return {name: list(map(clipped_feature, vector)) for name, vector in vectors.items()}


def _check_pairs(context: Vectors, candidates: list[Vectors], ids: list[str], sizes: list[int]) -> None:
    paired = set()
    for id, own in zip(ids, candidates, strict=True):
        for name in filter(context.__contains__, own):
            paired.add(name)
            if len(own[name]) != len(context[name]):
                message = (
                    f"{quoted(name)} has {len(context[name])} numbers in the context and {len(own[name])} in candidate"
                    f" {quoted(id)}, so they have no dot product. Send them at one length, or under two names."
                )
                raise Rejected("invalid_field", "candidates", message)
    if (sizes[0] - sum(len(context[name]) for name in paired)) * max(sizes[1:], default=0) > MAX_CROSSES:
        message = f"The context and a candidate make over {MAX_CROSSES:,} crosses. Send fewer or shorter vectors."
        raise Rejected("too_large", "candidates", message)


def plainly_escaped(text: bytes) -> bytes:
    """Rewrites valid JSON with the escapes of `plain_json`. Python's own writer escapes every letter outside ASCII."""
    return _ESCAPES.sub(lambda found: _rewritten(found[0]), text) if _BACKSLASH in text else text


@lru_cache(4096)
def _rewritten(escapes: bytes) -> bytes:
    return plain_json(msgspec.json.decode(b'"%b"' % escapes))[1:-1]


def read_scores(text: Any) -> SentScores | None:
    """Decodes a list from `Scanned.scores`. Returns None if something is wrong, which `plain_candidates` will name."""
    try:
        return _sent_scores(_decode_scores(text))
    except msgspec.ValidationError:
        return None


def _sent_scores(scores: list[Any]) -> SentScores:
    if not any(scores):
        return ()
    return scores if all(scores) else [each or {} for each in scores]


def unknown_keys(candidates_text: bytes) -> list[str]:
    """Returns the keys that are ignored, in candidates that have passed validation."""
    candidates = [each for each in _decode_keys(candidates_text) or () if isinstance(each, dict)]
    keys = dict.fromkeys(key for candidate in candidates for key in candidate)
    return [key for key in keys if key not in Candidate.__struct_fields__]


def read_context(text: bytes) -> Features:
    return _part(_decode_context, text, "context") or {}


def read_candidate(text: bytes) -> Candidate:
    """A bare id is a candidate with no features of its own."""
    candidate = _part(_decode_candidate, text, "candidates")
    return candidate if isinstance(candidate, Candidate) else Candidate(candidate)


def read_candidates(text: bytes) -> list[Candidate]:
    try:
        return [each if isinstance(each, Candidate) else Candidate(each) for each in _decode_candidates(text)]
    except msgspec.ValidationError:  # read one at a time, each is mended or named in the error
        return [read_candidate(bytes(each)) for each in split_candidates(text)]


def split_candidates(text: bytes) -> list[Raw]:
    return _part(_decode_list, text, "candidates") or []


def _tidy(features: Features, field: str) -> int:
    """Drops the repeats in lists, and brings numbers into range. Returns how many features there are."""
    count = len(features)
    for name, value in features.items():
        if type(value) is str:
            continue
        if type(value) is float and abs(value) > LARGEST_FEATURE:
            features[name] = clipped_feature(value)
        elif type(value) is list:
            members = list(set(value))
            features[name] = members
            count += len(members) - 1
        elif value is None:
            count -= 1
    if count > MAX_FEATURES:
        raise Rejected("too_large", field, f"{field} has over {MAX_FEATURES} features in one set. Send fewer.")
    return count


def _part(decode: Callable[[bytes], T], text: bytes, field: str) -> T:
    """Decodes a part of an event, or says what is wrong with it."""
    try:
        return decode(text)
    except msgspec.ValidationError as error:
        given = parse_json(text)
        inner = re.search(r"at `\$\.(\w+)", str(error))
        if "out of range" in str(error):
            strict = msgspec.json.encode(given)
            if strict != text:  # 1e999 is Infinity, and so absent
                return _part(decode, strict, field)
            check_numbers(given[inner[1]] if inner else given, field)
        rule = f"Its {inner[1]}: {RULES[inner[1]]}" if inner else RULES[field]
        raise Rejected("invalid_field", field, f"{field} holds {quoted(given)}. {rule}") from None
