"""Settings from their three places: flags beat variables, which beat the file."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from msgspec import structs

from longplay.config.intake_settings import ImpressionPaths, ItemPaths, RecordPaths, StreamEndPaths, UserPaths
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
_PATH_SECTIONS: dict[str, type[RecordPaths]] = {
    "impressions": ImpressionPaths,
    "stream_ends": StreamEndPaths,
    "items": ItemPaths,
    "users": UserPaths,
}
_TABLES_OF_NUMBERS = ("goal", "guardrails"), ("rollout", "guardrails"), ("serve", "challengers")
"""A variable may set one entry of these."""


def load_settings(
    path: Path | None, variables: Mapping[str, str], flags: Mapping[tuple[str, str], Override]
) -> Settings:
    """Reads the file, overrides it with the environment's variables and then the flags, and checks the result."""
    document = _read_file(path) if path else {}
    for variable, text in sorted(variables.items()):
        # Kubernetes injects names such as LONGPLAY_PORT, which have no double underscore.
        if variable.startswith("LONGPLAY_") and "__" in variable:
            _override(document, _keys_of_variable(variable), Override(text, variable))
    for keys_of_flag, value in flags.items():
        _override(document, list(keys_of_flag), value)
    return read_settings(document)


def _keys_of_variable(variable: str) -> list[str]:
    """Returns the section and the keys that a variable names.

    >>> _keys_of_variable("LONGPLAY_JOIN__WINDOW"), _keys_of_variable("LONGPLAY_KAFKA__SASL_USERNAME")
    (['join', 'window'], ['kafka', 'sasl.username'])
    """
    section, *keys = variable.removeprefix("LONGPLAY_").lower().split("__")
    if section not in _SECTIONS:
        raise SettingsError(f"{variable} names no section of the settings. {suggest(section, _SECTIONS)}")
    if section == "kafka":
        return [section, ".".join(keys).replace("_", ".")]
    return [section, *keys]


def read_settings(document: SettingsTable) -> Settings:
    """Checks a whole document, as `tomllib` gives it, and builds the settings from it."""
    _check_sections(document)
    if not any(document.get(name) for name in DEFAULT_DEFINITIONS):
        document = document | DEFAULT_DEFINITIONS
    if "log" in document:
        document = document | {"log": _with_inner_tables(document["log"])}
    if "intake" in document:
        document = document | {"intake": _with_paths(document["intake"])}
    for name, key in _TABLES_OF_NUMBERS:
        if key in document.get(name, ()):
            document = document | {name: document[name] | {key: typed(document[name][key])}}
    sections: dict[str, Any] = {}
    for name, table in document.items():
        if name in DEFAULT_DEFINITIONS:
            _check_named_tables(table, name)
            sections[name] = table
        else:
            sections[name] = read_table(table, _SECTIONS[name], name)
    return Settings(**sections)


def _check_sections(document: SettingsTable) -> None:
    for name, table in document.items():
        if name not in _SECTIONS:
            homes = [f"[{section}]" for section, keys in _KEYS.items() if name in keys]
            cure = f"Put it under {' or '.join(homes)}." if homes else suggest(name, _SECTIONS)
            raise SettingsError(f'"{name}" is not a section of the settings. {cure}')
        if not isinstance(table, dict):
            raise SettingsError(f'"{name}" must be a section. Start it with the line [{name}].')


def _with_inner_tables(log: SettingsTable) -> SettingsTable:
    """Returns `[log]` with its inner tables read. That comes first, so that a mistake is named by its own place."""
    log = dict(log)
    if isinstance(log.get("plays"), dict):
        log["plays"] = read_table(log["plays"], PlaySettings, "log.plays")
    elif "plays" in log:
        raise SettingsError('[log] plays must be a section. Start it with the lines [log.plays] and file = "PATH".')
    columns = log.get("columns")
    if isinstance(columns, dict):
        log["columns"] = {name: read_value(sql, str, f"[log.columns] {name}") for name, sql in columns.items()}
    candidates = log.get("candidates")
    if isinstance(candidates, Override) and candidates.text.isdecimal():
        log["candidates"] = candidates.value()  # as text it would be a column's name
    return log


def _with_paths(intake: SettingsTable) -> SettingsTable:
    """Returns `[intake]` with its tables of paths read."""
    intake = dict(intake)
    for key, kind in _PATH_SECTIONS.items():
        table = intake.get(key)
        if isinstance(table, dict):
            flat = {name: dict(_dotted(each)) for name, each in typed(table).items() if isinstance(each, dict)}
            intake[key] = read_table(table | flat, kind, f"intake.{key}")
    return intake


def _check_named_tables(tables: SettingsTable, section: str) -> None:
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise SettingsError(f'[{section}] has the setting "{name}" but no name. Write [{section}.NAME].')
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise SettingsError(f'[{section}."{name}"] has a bad name. Use up to 64 letters, digits, "_" and "-".')


def _read_file(path: Path) -> SettingsTable:
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = parse_toml(text, "The file")
    except OSError as error:
        raise SettingsError(f"The file cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SettingsError("The file is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"The file is not valid TOML: {error}. {_toml_cure(text, str(error))}") from None
    if isinstance(document.get("kafka"), dict):
        document["kafka"] = dict(_dotted(document["kafka"]))
    for section, keys in _KEYS.items():
        path_keys = [key for key, kind in keys.items() if Path in (kind, *get_args(kind))]
        _resolve_paths(document.get(section), path_keys, path)
    if isinstance(document.get("log"), dict):
        _resolve_paths(document["log"].get("plays"), ["file"], path)
    return document


def _toml_cure(text: str, error: str) -> str:
    """Returns the likely cure of a TOML error. The line itself stays out of it, since it may hold a password."""
    found = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(found[1]) - 1 if found else -1]
    if re.search(r"[^\S \t]|[\u200b\ufeff]", line):
        return "That line has a no-break space or another invisible character. Type it again."
    if "\\" in line:
        return "A path with backslashes needs single quotes, as in 'C:\\logs\\items.csv'."
    if re.search("overwrite|twice", error):
        return "That is set twice. Keep one."
    return 'Text needs straight quotes, as in "4h".'


def _resolve_paths(table: object, keys: list[str], file: Path) -> None:
    """Rewrites the paths under these keys in place, since a path in the file is relative to the file."""
    if not isinstance(table, dict):
        return
    for key in keys:
        if isinstance(table.get(key), str):
            try:
                table[key] = str(file.parent / Path(table[key]).expanduser())
            except (RuntimeError, ValueError):
                raise SettingsError(f'{key} is "{table[key]}", whose "~" is no known home. Write it out.') from None


def _dotted(table: SettingsTable, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields each value of a nested table under its dotted key.

    TOML reads `sasl.username` as a nested table, and `"sasl.username"` as one key. Both are meant alike.
    """
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _override(document: SettingsTable, keys: list[str], value: Override) -> None:
    """Puts a value at this path of keys, and makes the tables on the way."""
    *outer_keys, last_key = keys
    table = document
    for key in outer_keys:
        key = _as_spelled_in(table, key)
        table = table.setdefault(key, {})
        if not isinstance(table, dict):
            raise SettingsError(f'{value.origin} goes inside "{key}", which is not a table. Check its name.')
    table[_as_spelled_in(table, last_key)] = value


def _as_spelled_in(table: SettingsTable, key: str) -> str:
    """Returns the table's own spelling of a key, if it has one. A variable's name keeps neither case nor hyphens."""
    for known in table:
        if known.lower().replace("-", "_") == key:
            return known
    return key
