"""The arguments, warnings and results that `backtest` and `study` have in common."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec

from longplay.agents.embedded.warnings import WARNING
from longplay.config.loading import load_settings, read_settings
from longplay.config.plan import Plan
from longplay.files.files import LogFile
from longplay.files.frames import frame_file, is_frame
from longplay.library.arguments import without_numpy
from longplay.schemas.errors import LongplayError, SettingsError


class Frame(Protocol):
    """A data frame of pandas or polars, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


Logs = str | Path | Frame | Sequence[str | Path | Frame]
Config = str | Path | Mapping[str, Any] | None


def log_files(function: str, logs: Sequence[Logs]) -> list[Path | LogFile]:
    """Returns the logs that were passed to `function` as one list, with each data frame standing in for a file."""
    given: list[Any] = []
    for log in logs:
        if isinstance(log, list | tuple):
            given.extend(log)
        else:
            given.append(log)
    if not given or not all(isinstance(each, str | Path) or is_frame(each) for each in given):
        raise LongplayError(f"{function} takes one or more logs: paths, frames of pandas or polars, or Arrow tables.")
    names = ["the data frame"] if len(given) == 1 else [f"data frame {n}" for n in range(1, len(given) + 1)]
    return [
        Path(each) if isinstance(each, str | Path) else frame_file(each, name)
        for each, name in zip(given, names, strict=True)
    ]


def plan_of(config: Config) -> Plan:
    if isinstance(config, Mapping):
        return Plan(read_settings(without_numpy(config)))
    path = path_of("config", config)
    try:
        return Plan(load_settings(path, {}, {}))
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def path_of(name: str, given: object) -> Path | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise LongplayError(f"{name} is {given!r}. It must be a path.")
    return Path(given)


def warn(text: str) -> None:
    """Issues a warning that names the line of the first caller outside longplay."""
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("longplay."):
        level += 1
        frame = frame.f_back
    warnings.warn(text.removeprefix(WARNING), stacklevel=level)


def as_plain(result: object) -> dict[str, Any]:
    """Returns a result as the dicts and lists of its JSON."""
    found: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(result))
    return found
