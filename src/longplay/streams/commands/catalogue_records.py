"""Makes the catalogue records of a log into keyed records for the topics `items` and `users`.

They are validated here, and not only at intake. Those topics are compacted, so an invalid record would in time delete
the valid one before it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from longplay.files import Log
from longplay.files.records import LogRecord
from longplay.schemas.records import CATALOGUE_FORMS, Form
from longplay.schemas.results import DeadLetter
from longplay.validation.catalogue import validate_changes
from longplay.validation.events import Validator, decode_item, decode_user
from longplay.validation.rejected import checked


class KeyedChange(NamedTuple):
    """A valid record of the catalogue."""

    position: int
    form: Form
    key: bytes
    value: bytes


class CheckedRecords(NamedTuple):
    changes: list[KeyedChange]
    letters: dict[int, DeadLetter]
    """The dead letter of each invalid record, by its position."""


def key_of(form: Form, value: bytes) -> bytes:
    """Returns the key of a record in JSON, which is its id as text. Raises `Rejected` if it cannot be read.

    >>> key_of(Form.USER, b'{"user": 7, "time": 0, "features": null}')
    b'7'
    """
    decode = decode_user if form is Form.USER else decode_item
    return checked(lambda text, _: str(decode(text).id).encode(), value, 0)


def check_records(log: Log, records: Iterable[tuple[int, LogRecord]], window_ms: int) -> CheckedRecords:
    """Validates the catalogue's among these records, each of which comes with its position."""
    found = [(position, form, value or b"") for position, (form, value) in records if form in CATALOGUE_FORMS]
    values = [value for _, _, value in found]
    is_user = np.array([form is Form.USER for _, form, _ in found], bool)
    rejected = validate_changes(Validator(window_ms), values, is_user, np.full(len(found), log.now_ms)).rejected
    changes = []
    letters = {}
    for row, (position, form, value) in enumerate(found):
        if row in rejected:
            letter = rejected[row].letter(value)
            letter.file, letter.line = log.place(position)
            letters[position] = letter
        else:
            changes.append(KeyedChange(position=position, form=form, key=key_of(form, value), value=value))
    return CheckedRecords(changes=changes, letters=letters)
