"""Settings from their three places: flags beat variables, which beat the file."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from msgspec import structs

from longplay.config.intake_settings import ImpressionPaths, StreamEndPaths
from longplay.config.log_settings import PlaySettings
from longplay.config.settings import DEFAULT_DEFINITIONS, Settings
from longplay.config.tables import Override, parse_toml, read_table, read_value, typed
from longplay.schemas.errors import SettingsError, suggest
from longplay.schemas.setting_types import SettingsTable
from longplay.shadow.verdicts.goal import GoalSettings

_SECTIONS = {field.name: field.type for field in structs.fields(Settings)} | {"goal": GoalSettings}
_KEYS = {
    name: {field.encode_name: field.type for field in structs.fields(kind)}
    for name, kind in _SECTIONS.items()
    if name not in DEFAULT_DEFINITIONS
}


def load_settings(
    path: Path | None, variables: Mapping[str, str], flags: Mapping[tuple[str, str], Override]
) -> Settings:
    document = _read_file(path) if path else {}
    for variable, text in sorted(variables.items()):
        # Kubernetes injects names such as LONGPLAY_PORT, which have no double underscore.
        if variable.startswith("LONGPLAY_") and "__" in variable:
            section, *keys = variable.removeprefix("LONGPLAY_").lower().split("__")
            if section not in _SECTIONS:
                raise SettingsError(f"{variable} names no section of the settings. {suggest(section, _SECTIONS)}")
            keys = [".".join(keys).replace("_", ".")] if section == "kafka" else keys
            _override(document, [section, *keys], Override(text, variable))
    for keys_of_flag, value in flags.items():
        _override(document, list(keys_of_flag), value)
    return read_settings(document)


def read_settings(document: SettingsTable) -> Settings:
    """Check a whole document, as `tomllib` gives it."""
    for name, table in document.items():
        if name not in _SECTIONS:
            homes = [f"[{section}]" for section, keys in _KEYS.items() if name in keys]
            cure = f"Put it under {' or '.join(homes)}." if homes else suggest(name, _SECTIONS)
            raise SettingsError(f'"{name}" is not a section of the settings. {cure}')
        if not isinstance(table, dict):
            raise SettingsError(f'"{name}" must be a section. Start it with the line [{name}].')
    if not any(document.get(name) for name in DEFAULT_DEFINITIONS):
        document = document | DEFAULT_DEFINITIONS
    if "log" in document:
        document = document | {"log": _with_inner_tables(document["log"])}
    if "intake" in document:
        document = document | {"intake": _with_paths(document["intake"])}
    if "guardrails" in document.get("goal", ()):
        document = document | {"goal": document["goal"] | {"guardrails": typed(document["goal"]["guardrails"])}}
    sections: dict[str, Any] = {
        name: read_table(table, _SECTIONS[name], name) if name in _KEYS else _definitions(table, name)
        for name, table in document.items()
    }
    return Settings(**sections)


def _with_inner_tables(log: SettingsTable) -> SettingsTable:
    """They are read first, so that a mistake in one is named by its own place."""
    log = dict(log)
    if isinstance(log.get("plays"), dict):
        log["plays"] = read_table(log["plays"], PlaySettings, "log.plays")
    elif "plays" in log:
        raise SettingsError('[log] plays must be a section. Start it with the lines [log.plays] and file = "PATH".')
    if isinstance(columns := log.get("columns"), dict):
        log["columns"] = {name: read_value(sql, str, f"[log.columns] {name}") for name, sql in columns.items()}
    if isinstance(candidates := log.get("candidates"), Override) and candidates.text.isdecimal():
        log["candidates"] = candidates.value()  # as text it would be a column's name
    return log


def _with_paths(intake: SettingsTable) -> SettingsTable:
    intake = dict(intake)
    for key, kind in ("impressions", ImpressionPaths), ("stream_ends", StreamEndPaths):
        if isinstance(table := intake.get(key), dict):
            flat = {name: dict(_dotted(each)) for name, each in typed(table).items() if isinstance(each, dict)}
            intake[key] = read_table(table | flat, kind, f"intake.{key}")
    return intake


def _definitions(tables: SettingsTable, section: str) -> SettingsTable:
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise SettingsError(f'[{section}] has the setting "{name}" but no name. Write [{section}.NAME].')
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise SettingsError(f'[{section}."{name}"] has a bad name. Use up to 64 letters, digits, "_" and "-".')
    return tables


def _read_file(path: Path) -> SettingsTable:
    try:
        document = parse_toml(text := path.read_text(encoding="utf-8-sig"), "The file")
    except OSError as error:
        raise SettingsError(f"The file cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SettingsError("The file is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"The file is not valid TOML: {error}. {_toml_cure(text, str(error))}") from None
    if isinstance(document.get("kafka"), dict):
        document["kafka"] = dict(_dotted(document["kafka"]))
    for section, keys in _KEYS.items():
        _anchor(document.get(section), [key for key, kind in keys.items() if Path in (kind, *get_args(kind))], path)
    if isinstance(document.get("log"), dict):
        _anchor(document["log"].get("plays"), ["file"], path)
    return document


def _toml_cure(text: str, error: str) -> str:
    """The line itself stays out of the message, since it may hold a password."""
    found = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(found[1]) - 1 if found else -1]
    if re.search(r"[^\S \t]|[\u200b\ufeff]", line):
        return "That line has a no-break space or another invisible character. Type it again."
    if "\\" in line:
        return "A path with backslashes needs single quotes, as in 'C:\\logs\\items.csv'."
    if re.search("overwrite|twice", error):
        return "That is set twice. Keep one."
    return 'Text needs straight quotes, as in "4h".'


def _anchor(table: object, keys: list[str], file: Path) -> None:
    """A path in the file is relative to the file."""
    for key in keys:
        if isinstance(table, dict) and isinstance(table.get(key), str):
            try:
                table[key] = str(file.parent / Path(table[key]).expanduser())
            except (RuntimeError, ValueError):
                raise SettingsError(f'{key} is "{table[key]}", whose "~" is no known home. Write it out.') from None


def _dotted(table: SettingsTable, prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads `sasl.username` as a nested table, and `"sasl.username"` as one key. Both are meant alike."""
    for key, value in table.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _override(document: SettingsTable, keys: list[str], value: Override) -> None:
    table = document
    for depth, key in enumerate(keys):
        key = next((known for known in table if known.lower().replace("-", "_") == key), key)
        if depth == len(keys) - 1:
            table[key] = value
        elif not isinstance(table := table.setdefault(key, {}), dict):
            raise SettingsError(f'{value.origin} goes inside "{key}", which is not a table. Check its name.')
