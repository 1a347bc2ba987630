"""The values of a JSON array or of JSON Lines, one at a time, so that neither need fit in memory."""

import codecs
import io
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from longplay.files.files import Format, LogFile, opened
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import MAX_EVENT_BYTES

_LONGEST = 2 * MAX_EVENT_BYTES
_DEEPEST = 10
_SPACE = re.compile(r"\s*")


def json_values(file: LogFile) -> Iterator[tuple[int, int, bytes]]:
    """Each value's line, its offset (in JSON Lines) and its text. One far over the limit of an event is cut short."""
    return _members(file.path) if file.format is Format.JSON_ARRAY else _lines(file.path)


def _lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    with opened(path) as file:
        start = 3 if file.read(3) == codecs.BOM_UTF8 else file.seek(0)
        lines = iter(partial(file.readline, _LONGEST), b"")
        for number, line in enumerate(lines, 1):
            if not line.isspace():
                yield number, start, line.rstrip(b"\r\n")
            start += len(line)
            while len(line) == _LONGEST and not line.endswith(b"\n"):
                start += len(line := next(lines, b""))


def _members(path: Path) -> Iterator[tuple[int, int, bytes]]:
    skim = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode
    with opened(path) as binary, io.TextIOWrapper(binary, "utf-8-sig") as file:
        text = ""
        at = 0
        line = 1
        ended = False
        expected = "["
        while True:
            if len(text) - at < _LONGEST and not ended:
                more = file.read(_LONGEST)
                text = text[at:] + more
                at = 0
                ended = not more
                continue
            end = _SPACE.match(text, at).end()  # type: ignore[union-attr]
            mark = text[end : end + 1]
            if end > at:
                pass
            elif not mark and expected == "[":
                return
            elif mark == "[" == expected or (mark == "," and expected == ", or ]"):
                end = at + 1
                expected = "value"
            elif mark == "]" and expected != "[":
                end = at + 1
                expected = "["  # another array may follow, as when files are joined
            elif expected != "value" and (expected, mark) != ("[", "{"):
                raise _damaged(path, line, f"Expecting {expected}")
            else:
                try:
                    end = skim(text, at)[1]
                    expected = ", or ]" if expected == "value" else "["
                except json.JSONDecodeError as error:
                    raise _damaged(path, line + text.count("\n", at, error.pos), error.msg) from None
                except RecursionError:
                    raise _damaged(path, line, "Nested too deep") from None
                yield line, 0, text[at:end].encode()
            line = line + text.count("\n", at, end)
            at = end


def unwrapping_cure(path: Path) -> str | None:
    """How to get at the rows, if the file starts as an API's answer does: with an array of objects in an object."""
    with opened(path) as file:
        start = file.read(2**16).removeprefix(codecs.BOM_UTF8)
    if not (start.lstrip().startswith(b"{") and (array := re.search(rb'"\s*:\s*\[(?=\s*{)', start))):
        return None
    for depth in range(1, _DEEPEST):
        with suppress(ValueError, RecursionError):
            value = json.loads(start[: array.end()] + b"]" + b"}" * depth)
            keys = []
            while isinstance(value, dict):
                key, value = value.popitem()
                keys.append(key)
            steps = "".join(
                f".{key}" if key.isidentifier() and key.isascii() else f".{json.dumps(key)}" for key in keys
            )
            command = shlex.join(["jq", "-c", f"{steps}[]", str(path)])
            return f'If the rows are inside "{".".join(keys)}", take them out, as with `{command} > rows.jsonl`.'
    return None


def _damaged(path: Path, line: int, problem: str) -> LongplayError:
    return LongplayError(
        f"{path}, line {line}: this is not a valid JSON array. {problem}. Check that the file is whole, and that no"
        f" member has over {_LONGEST:,} characters. {unwrapping_cure(path) or ''}".strip()
    )
