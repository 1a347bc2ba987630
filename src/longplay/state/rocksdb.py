"""This module handles the errors of the RocksDB tables in an agent's folder, which are copies of what Kafka holds."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rocksdict import Rdict

from longplay.schemas.errors import LongplayError

PURGE_EVERY_S = 3600
_DAMAGED_KEPT_S = 86_400


class DamagedFolder(LongplayError):
    """A table in an agent's folder cannot be read. Set the folder aside, and it is rebuilt from Kafka."""

    def __init__(self, folder: Path, cause: object) -> None:
        super().__init__(f"The state folder {folder} is damaged ({str(cause)[:300]}).")
        self.folder = folder

    def set_aside(self) -> Path:
        """Renames the folder, and returns its new path. Only the last damaged folder of an agent is kept."""
        aside = _aside(self.folder)
        shutil.rmtree(aside, ignore_errors=True)
        self.folder.rename(aside).touch()
        return aside


def delete_old_damaged(folder: Path) -> None:
    """Deletes a folder that was set aside over a day ago. It may hold users who have been forgotten since."""
    aside = _aside(folder)
    if aside.exists() and time.time() - aside.stat().st_mtime > _DAMAGED_KEPT_S:
        shutil.rmtree(aside, ignore_errors=True)


def _aside(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.damaged")


@contextmanager
def table_errors(folder: Path) -> Iterator[None]:
    """Translates the errors of RocksDB, which have no types of their own."""
    try:
        yield
    except Exception as error:
        if str(error).startswith("IO error") and "No such file" not in str(error):
            cure = "Check that its disk is sound and writable and has room, or name another with --state-dir."
            raise LongplayError(f"The state folder {folder} cannot be used ({error}). {cure}") from None
        raise DamagedFolder(folder, error) from None


def purge_table(table: Rdict, folder: Path) -> None:
    """Has RocksDB compact a table's files in the background. A quiet table would keep deleted values in them."""
    with table_errors(folder):
        table.set_options({"ttl": str(PURGE_EVERY_S)})
        table.flush(False)


def table_keys(table: Rdict) -> list[bytes]:
    """Lists the keys, or raises at a damaged block, where RocksDB's own listing would end silently."""
    keys = []
    cursor = table.iter()
    cursor.seek_to_first()
    while cursor.valid():
        keys.append(cursor.key())
        cursor.next()
    cursor.status()
    return keys
