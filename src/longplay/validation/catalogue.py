"""Validates many records of the catalogue at once, and hashes their features into `CatalogueChanges`.

Features in the plain form are hashed from their text. Any other record goes to `Validator`, which knows every allowed
form and says what is wrong.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from longplay.features.scan import PLACE, SIZE, VectorShapes, candidate_words
from longplay.schemas.catalogue import FROM_THE_START_MS, CatalogueChanges, VectorShape
from longplay.schemas.columns import Array, Categories, Ints, id_hashes, lengths, objects
from longplay.schemas.events import MAX_EVENT_BYTES, MAX_ID_LENGTH, MAX_RECORD_BYTES, MAX_RECORD_FEATURES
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
        vectors=_shapes(scanned.vectors, len(ids)),
    )
    return changes, (scanned.rows[:, PLACE] >= 0) & (scanned.rows[:, SIZE] <= MAX_RECORD_FEATURES)


def _shapes(vectors: dict[int, VectorShapes], rows: int) -> Categories[tuple[VectorShape, ...]]:
    """Takes `ScannedRows.vectors`, and returns the column `CatalogueChanges.vectors`."""
    by_row: dict[int, list[VectorShape]] = {}
    for first_row, found in vectors.items():
        for row, name, size in zip(found.row.tolist(), found.name.tolist(), found.dimensions.tolist(), strict=True):
            by_row.setdefault(first_row + row, []).append(VectorShape(found.names[name], size))
    if not by_row:
        return Categories.absent(rows)
    return Categories.of([tuple(by_row[row]) if row in by_row else None for row in range(rows)])
