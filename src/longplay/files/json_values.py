"""Reads the values of a JSON array or of JSON Lines a few at a time, so that neither need fit in memory."""

import codecs
import io
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from longplay.files.files import Format, LogFile, is_gzipped, opened
from longplay.schemas.columns import Ints, lengths, offsets_of
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import MAX_EVENT_BYTES

_LONGEST = 2 * MAX_EVENT_BYTES
_BLOCK_BYTES = _LONGEST
_DEEPEST = 10
_CARRIAGE_RETURN_BETWEEN_OBJECTS = re.compile(rb"}[ \t]*\r\s*{")
_SPACE = re.compile(r"\s*")


class JsonBlock(NamedTuple):
    """Some consecutive values of a file. One far over the limit of an event is cut short."""

    lines: Ints
    starts: Ints | None
    """The offset of each in the file's bytes. The members of an array have none."""
    texts: list[bytes]


def json_blocks(file: LogFile) -> Iterator[JsonBlock]:
    return _blocks_of_members(file.path) if file.format is Format.JSON_ARRAY else _blocks_of_lines(file.path)


def json_values(file: LogFile) -> Iterator[tuple[int, bytes]]:
    """Yields the line and the text of each value. An array is read no further than its values are taken."""
    if file.format is Format.JSON_ARRAY:
        yield from _members(file.path)
        return
    for block in _blocks_of_lines(file.path):
        yield from zip(block.lines.tolist(), block.texts, strict=True)


def _blocks_of_lines(path: Path) -> Iterator[JsonBlock]:
    with opened(path) as file:
        has_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
        start = len(codecs.BOM_UTF8) if has_mark else 0
        file.seek(start)
        _check_line_ends(file, path)
        file.seek(start)
        first_line = 1
        while lines := io.BytesIO(file.read(_BLOCK_BYTES)).readlines():
            if not lines[-1].endswith(b"\n"):
                lines[-1] += file.readline(_LONGEST - len(lines[-1]))
            rest = lines[-1]
            while rest and not rest.endswith(b"\n"):  # skips the rest of a line that was cut short
                rest = file.readline(_LONGEST)
            kept = np.flatnonzero(~np.fromiter(map(bytes.isspace, lines), bool, len(lines)))
            if len(kept):
                starts = start + offsets_of(lengths(lines))[kept]
                texts = [lines[row].rstrip(b"\r\n") for row in kept.tolist()]
                yield JsonBlock(lines=first_line + kept, starts=starts, texts=texts)
            first_line += len(lines)
            start = file.tell()


def _blocks_of_members(path: Path) -> Iterator[JsonBlock]:
    lines = []
    texts = []
    size = 0
    for line, text in _members(path):
        lines.append(line)
        texts.append(text)
        size += len(text)
        if size >= _BLOCK_BYTES:
            yield JsonBlock(lines=np.array(lines), starts=None, texts=texts)
            lines = []
            texts = []
            size = 0
    if texts:
        yield JsonBlock(lines=np.array(lines), starts=None, texts=texts)


def _check_line_ends(file: BinaryIO, path: Path) -> None:
    """Raises an error if the objects stand between carriage returns, which makes all of them one line."""
    first = file.readline(_LONGEST)
    has_more_lines = first.endswith(b"\n") and file.read(1)
    if not has_more_lines and _CARRIAGE_RETURN_BETWEEN_OBJECTS.search(first):
        raise LongplayError(
            f"{path} ends its lines with a carriage return alone, and JSON Lines needs a line feed. Save it with Unix"
            " line ends, or convert it with `tr '\\r' '\\n'`."
        )


def _members(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the members of a file's arrays, and the objects that stand outside any array."""
    # Only the end of each value is needed, so numbers are not converted.
    skim = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode
    with opened(path) as binary, io.TextIOWrapper(binary, "utf-8-sig") as file:
        text = ""
        at = 0
        line = 1
        ended = False
        expected = "["  # outside an array; inside one it is "value" or ", or ]"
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
                pass  # white space
            elif not mark and expected == "[":
                return
            elif (mark == "[" and expected == "[") or (mark == "," and expected == ", or ]"):
                end = at + 1
                expected = "value"
            elif mark == "]" and expected != "[":
                end = at + 1
                expected = "["  # another array may follow, as when files are joined
            elif expected != "value" and not (mark == "{" and expected == "["):
                raise _damaged(path, line, f"Expecting {expected}")
            else:
                try:
                    _, end = skim(text, at)
                    expected = ", or ]" if expected == "value" else "["
                except json.JSONDecodeError as error:
                    raise _damaged(path, line + text.count("\n", at, error.pos), error.msg) from None
                except RecursionError:
                    raise _damaged(path, line, "Nested too deep") from None
                yield line, text[at:end].encode()
            line += text.count("\n", at, end)
            at = end


def unwrapping_cure(path: Path) -> str | None:
    """Returns advice on how to get at the rows, if a file starts with an array of objects inside an object.

    An API's answer has that form. For any other file it returns None. It is for a file that is too long to be parsed.
    """
    with opened(path) as file:
        start = file.read(2**16).removeprefix(codecs.BOM_UTF8)
    if not start.lstrip().startswith(b"{"):
        return None
    array = re.search(rb'"\s*:\s*\[(?=\s*{)', start)
    if not array:
        return None
    # The text up to the array is valid JSON once it is closed with the right number of braces.
    for depth in range(1, _DEEPEST):
        with suppress(ValueError, RecursionError):
            value = json.loads(start[: array.end()] + b"]" + b"}" * depth)
            keys = []
            while isinstance(value, dict):
                key, value = value.popitem()
                keys.append(key)
            return taking_out(keys, path)
    return None


def taking_out(keys: Sequence[str], path: Path, keeps_outer: bool = False) -> str:
    """Returns advice on how to make rows of the list under these keys. `keeps_outer` gives each the keys around it."""
    steps = "".join(f".{key}" if key.isidentifier() and key.isascii() else f".{json.dumps(key)}" for key in keys)
    program = f"del({steps}) + {steps}[]?" if keeps_outer else f"{steps}[]"
    with opened(path) as file:
        if file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            program = f".[] | {program}"
    command = shlex.join(["jq", "-c", program, str(path)])
    if is_gzipped(path):
        command = f"{shlex.join(['gzip', '-dc', str(path)])} | {shlex.join(['jq', '-c', program])}"
    return f'If the rows are inside "{".".join(keys)}", take them out, as with `{command} > rows.jsonl`.'


def _damaged(path: Path, line: int, problem: str) -> LongplayError:
    return LongplayError(
        f"{path}, line {line}: this is not a valid JSON array. {problem}. Check that the file is whole, and that no"
        f" member has over {_LONGEST:,} characters. {unwrapping_cure(path) or ''}".strip()
    )
