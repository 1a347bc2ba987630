"""Validates many records of the catalogue at once, and hashes their features into `CatalogueChanges`.

Features in the plain form are hashed from their text. Any other record, such as one with a vector, goes to `Validator`,
which knows every allowed form and says what is wrong.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from longplay.features.scan import PLACE, candidate_words
from longplay.features.vectors import vector_words
from longplay.schemas.catalogue import FROM_THE_START_MS, CatalogueChanges, VectorShape
from longplay.schemas.columns import Array, Categories, Ints, id_hashes, lengths, objects, offsets_of
from longplay.schemas.events import MAX_EVENT_BYTES, MAX_ID_LENGTH, MAX_RECORD_BYTES, Vectors
from longplay.schemas.lists import WordLists, indexes_in
from longplay.schemas.records import Form
from longplay.validation.building import scanned_rows
from longplay.validation.candidate_sets import NULL
from longplay.validation.events import CheckedChange, RawChange, Validator, decode_item, decode_user
from longplay.validation.impression_batches import has_plain_time, times_ms
from longplay.validation.rejected import SHALLOW_BYTES, Rejected, quoted

_UNREAD = RawChange(id="", time=-1, features=NULL)
"""What stands for a record that could not be decoded."""


class ValidatedChanges(NamedTuple):
    changes: CatalogueChanges
    rows: Ints
    """The number of each change among the records that were given."""
    rejected: dict[int, Rejected]
    """What is wrong with each of the other records, by its number."""


def validate_changes(
    validator: Validator, values: Sequence[bytes], is_user: Array, stamps_ms: Ints
) -> ValidatedChanges:
    """Validates records in JSON. `is_user` says of each whether it is a user's or an item's."""
    if not values:
        return ValidatedChanges(changes=CatalogueChanges.none(), rows=np.empty(0, np.int64), rejected={})
    records = list(map(_decoded, values, is_user.tolist()))
    time_ms = times_ms([record.time for record in records])
    texts = [b"" if record.features == NULL else bytes(record.features) for record in records]
    ids = [str(record.id) for record in records]
    changes, is_plain = _hashed(ids, is_user, time_ms, texts, scanned_texts=texts)
    is_plain &= has_plain_time(time_ms, stamps_ms + validator.window_ms) & _is_within_limits(values, ids, texts)
    if is_plain.all():
        return ValidatedChanges(changes=changes, rows=np.arange(len(values)), rejected={})

    checked: dict[int, CheckedChange] = {}
    rejected: dict[int, Rejected] = {}
    for row in np.flatnonzero(~is_plain).tolist():
        check = validator.user if is_user[row] else validator.item
        try:
            checked[row] = check(values[row], int(stamps_ms[row]))
        except Rejected as fault:
            rejected[row] = fault
    checked_rows = np.array(list(checked), np.int64)
    rows = np.concatenate([np.flatnonzero(is_plain), checked_rows])
    changes = CatalogueChanges.concat([changes[is_plain], changes_of(list(checked.values()), is_user[checked_rows])])
    return ValidatedChanges(changes=changes[np.argsort(rows)], rows=np.sort(rows), rejected=rejected)


def removal(form: Form, key: bytes | None, is_own: bool) -> bytes:
    """Returns the record that a tombstone stands for. `is_own` says that longplay wrote it, so its key is an id.

    A key in another encoding would be taken for an id that nobody has, and the tombstone would remove nothing.
    """
    field = form.value.decode()
    try:
        id = (key or b"").decode()
    except UnicodeDecodeError:
        id = ""
    if not id or (id.startswith(("\0", "{", '"')) and not is_own):
        message = (
            f"The tombstone's key is {quoted((key or b'').decode(errors='replace'))}, so it removes nothing. Write the"
            f' id of the {field} as plain text in UTF-8, or send a record with "features": null.'
        )
        raise Rejected("invalid_field", field, message)
    return msgspec.json.encode({field: id, "time": FROM_THE_START_MS, "features": None})


def changes_of(checked: Sequence[CheckedChange], is_user: Array) -> CatalogueChanges:
    """Hashes records that were validated in full."""
    if not checked:
        return CatalogueChanges.none()
    changes, _ = _hashed(
        [each.id for each in checked],
        is_user,
        np.array([each.time_ms for each in checked], np.int64),
        [each.features.text if each.features else b"" for each in checked],
        scanned_texts=[each.features.plain if each.features else b"" for each in checked],
    )
    _add_vectors(changes, [each.features.vectors if each.features else {} for each in checked])
    return changes


def _decoded(value: bytes, is_user: bool) -> RawChange:
    try:
        if not value.isascii():
            value.decode()  # msgspec does not look at the encoding of what it skips
        return decode_user(value) if is_user else decode_item(value)
    except (ValueError, RecursionError):
        return _UNREAD


def _is_within_limits(values: Sequence[bytes], ids: list[str], texts: list[bytes]) -> Array:
    """Returns which records are sure to be within the limits. The scanner takes no features that are nested."""
    sizes = lengths(values)
    text_bytes = lengths(texts)
    is_shallow = sizes - text_bytes <= SHALLOW_BYTES
    return is_shallow & (sizes <= MAX_EVENT_BYTES) & (text_bytes <= MAX_RECORD_BYTES) & (lengths(ids) <= MAX_ID_LENGTH)


def _hashed(
    ids: list[str], is_user: Array, time_ms: Ints, texts: list[bytes], scanned_texts: list[bytes]
) -> tuple[CatalogueChanges, Array]:
    """Returns the changes, and which of them were in the plain form. The others' rows mean nothing."""
    features: list[bytes | Raw] = [text or b"null" for text in scanned_texts]
    scanned = scanned_rows(features, [b"[]"] * len(ids), ids)
    key = np.empty(len(ids), np.int64)
    id_column = objects(ids)
    key[is_user] = id_hashes(id_column[is_user])[:, 0]
    key[~is_user] = candidate_words(id_column[~is_user].tolist()).view(np.int64)
    changes = CatalogueChanges(
        time_ms=time_ms,
        is_user=is_user,
        key=key,
        features=scanned.features,
        text=objects(texts),
        vectors=Categories.absent(len(ids)),
    )
    return changes, scanned.rows[:, PLACE] >= 0


def _add_vectors(changes: CatalogueChanges, vectors: list[Vectors]) -> None:
    """Puts each row's vectors after its other features, by name. Rows whose vectors have one shape go together."""
    shapes = [tuple(VectorShape(name, len(own[name])) for name in sorted(own)) or None for own in vectors]
    changes.vectors = Categories.of(shapes)
    others = changes.features
    dimensions = changes.vectors.mapped(lambda shape: sum(each.dimensions for each in shape), 0, np.int64)
    offsets = offsets_of(others.sizes + dimensions)
    words = np.empty(offsets[-1], np.uint64)
    vectors_start = offsets[:-1] + others.sizes
    words[indexes_in(offsets[:-1], vectors_start)] = others.words
    for code, shape in enumerate(changes.vectors.values):
        rows = np.flatnonzero(changes.vectors.codes == code)
        own = np.hstack([vector_words(each.name, [vectors[row][each.name] for row in rows.tolist()]) for each in shape])
        words[vectors_start[rows, None] + np.arange(own.shape[1])] = own
    changes.features = WordLists(words=words, offsets=offsets)
