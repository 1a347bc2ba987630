"""Reads a table of users or of items as records of the catalogue, which are in effect from the start."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NoReturn

import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.files import files_in
from longplay.files.json_events import holds_catalogue_records
from longplay.files.records import ITEM, USER, Records
from longplay.files.tables.features import Features, is_named
from longplay.files.tables.header import Wanted, folded
from longplay.files.tables.reading import read_table
from longplay.files.tables.table import PLACE, ReadContext, Table, as_json
from longplay.schemas.catalogue import FROM_THE_START_MS
from longplay.schemas.errors import LongplayError
from longplay.validation.rejected import Rejected

Side = Literal["user", "item"]


class FeatureTable:
    """A table with one row for each user or each item. Reading it adds a record for each row to `records`."""

    def __init__(self, side: Side, path: Path, log: LogSettings, records: Records, stack: ExitStack) -> None:
        self.side = side
        self.path = path
        self.key = log.item if side == "item" else log.user or "user"
        self.ids: dict[str, None] = {}
        """The id of each row, in order."""
        self._records = records

        def refuse(place: int, rejected: Rejected, value: bytes) -> NoReturn:
            raise LongplayError(f"{records.places.named(place)}: {rejected}")

        def is_label(name: str) -> bool:
            return name == self.key or is_named(name, log.lists + log.vectors + log.categorical)

        files = files_in(path)
        if any(map(holds_catalogue_records, files)):
            records.warnings.append(
                f'{path} is read as a table, whose features have names such as "features.genre". If it holds records'
                f" of the catalogue, give it as one more log, and not as [log] {side}s."
            )
        self.reading = ReadContext(
            places=records.places, reject=refuse, warnings=records.warnings, decimal=log.decimal, quoting=log.quoting
        )
        self.table = read_table(files, Wanted([self.key], others=True), is_label, self.reading, stack)
        self.names = [name for name in self.table.columns if name != self.key]
        features = Features(self.names, log, records.places, "user." if side == "user" else "")
        for chunk in self.table:
            features.observe(chunk)
        features.settle()
        for chunk in self.table:
            self._add_records(chunk, features)

    def column(self, name: str) -> str | None:
        """Returns the column that SQL calls `name`, with or without "user." or "item." before it, if there is one."""
        bare = re.sub(rf"(?i)^{self.side}s?\.", "", name)
        if bare in self.names:
            return bare
        return next((own for own in self.names if folded(own) == folded(bare)), None)

    def check_overlap(self, table: Table) -> None:
        """Raises an error if the log has ids, and this table has none of them."""
        first = None
        for chunk in table:
            ids = chunk.get_column(self.key).drop_nulls()
            if any(id in self.ids for id in ids):
                return
            first = first or next(iter(ids), None)
        if first:
            raise LongplayError(
                f'{self.path} has no {self.key} of the log, such as "{first[:100]}". Write ids alike in both.'
            )

    def _add_records(self, chunk: pl.DataFrame, features: Features) -> None:
        ids = chunk.get_column(self.key)
        members = features.members(list(map(chunk.get_column, self.names)), len(chunk))
        texts = f'{{"{self.side}":' + as_json(ids) + f',"time":{FROM_THE_START_MS},"features":{{' + members + "}}"
        form = ITEM if self.side == "item" else USER
        for id, place, text in zip(ids.to_list(), chunk[PLACE].to_list(), texts.cast(pl.Binary).to_list(), strict=True):
            if id is None or id in self.ids:
                problem = "is empty" if id is None else f'"{id}" is there for the second time'
                raise LongplayError(
                    f"{self._records.places.named(place)}: {self.key} {problem}. Keep one row for each."
                )
            self.ids[id] = None
            self._records.add_event(FROM_THE_START_MS, place, form, text)


def read_feature_tables(log: LogSettings, records: Records, stack: ExitStack) -> dict[Side, FeatureTable]:
    """Reads those of `[log] users` and `[log] items` that are set."""
    paths: dict[Side, Path | None] = {"user": log.users, "item": log.items}
    return {side: FeatureTable(side, path, log, records, stack) for side, path in paths.items() if path}
