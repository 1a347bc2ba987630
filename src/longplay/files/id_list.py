"""Reads a text file with one id on each line."""

import re
from pathlib import Path

from longplay.schemas.errors import LongplayError
from longplay.schemas.events import MAX_ID_LENGTH

MAX_IDS = 10_000_000
_HEADERS = "user", "users", "user_id", "userid", "user id", "id"


def read_ids(path: Path) -> list[str]:
    """Returns the ids in a file.

    What might be a table, or JSON, is refused: an id that is misread is one that is silently not forgotten.
    """
    ids: list[str] = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                id = line.strip()
                if not id:
                    continue
                if problem := _problem(id, is_first=not ids):
                    cure = "Write one id on each line, and nothing else. If this is an id, give it as an argument."
                    raise LongplayError(f"{path}, line {number}: {problem}. {cure}")
                ids.append(id)
                if len(ids) > MAX_IDS:
                    raise LongplayError(f"{path} has over {MAX_IDS:,} ids. Split it.")
    except UnicodeDecodeError:
        raise LongplayError(f"{path} is not UTF-8 text. Save it as UTF-8, with one id on each line.") from None
    if not ids:
        raise LongplayError(f"{path} has no ids. Write one on each line.")
    return ids


def _problem(id: str, is_first: bool) -> str | None:
    if len(id) > MAX_ID_LENGTH:
        return f"it has over {MAX_ID_LENGTH} characters"
    if any(mark in id for mark in ",;\t"):
        return "it has a comma, a semicolon or a tab, as a row of a table has"
    if not id.isprintable():
        return "it has a character that cannot be seen"
    if id[0] in "\"'[{#":
        return f"it starts with {id[0]}"
    if is_first and id.lower() in _HEADERS:
        return f'"{id}" looks like the name of a column'
    if re.fullmatch(r"\d+\.0+|\d(\.\d+)?E\+\d+", id, re.IGNORECASE):
        return f"{id} looks like a number that a spreadsheet has rewritten"
    return None
