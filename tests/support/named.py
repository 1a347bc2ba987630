"""Impressions as a model gets them."""

import msgspec
from msgspec import Raw

from harness.events import at
from longplay.schemas.columns import objects
from longplay.schemas.packed import ALL_NAMED
from longplay.validation.events import Validator


def examples_of(events):
    """The hashed features, and the named ones."""
    rows = [Validator(10**9, [ALL_NAMED]).impression(event, at(0)) for event in events]
    named = [bytes(msgspec.json.decode(row.raw_features, type=dict[str, Raw])[ALL_NAMED]) for row in rows]
    return objects([row.features for row in rows]), objects(named)
