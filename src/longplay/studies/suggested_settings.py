"""This module writes the settings that would run a study's winners in shadow."""

import json
import re
from collections.abc import Iterable

from longplay.bandit.snapshot import Blend
from longplay.config.tables import Override
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.study import BASELINE
from longplay.studies.design import OWN_REWARD, Design, unused_name


def settings_for(design: Design, winners: Iterable[str]) -> str:
    """Returns the sections to add to the settings, under names that are free there."""
    settings = design.declared.settings
    ours = design.plan.settings
    declared = {"groupings": settings.groupings, "rewards": settings.rewards, "policies": settings.policies}
    # Declaring anything removes the defaults, so they are written out where the user has declared nothing.
    defaults = settings.has_default_definitions
    added = {section: dict(tables) if defaults else {} for section, tables in declared.items()}

    def add(section: str, name: str, table: SettingsTable) -> str:
        """Returns the name of this definition, which it adds unless there is one like it."""
        for known, other in (declared[section] | added[section]).items():
            if other == table:
                return known
        name = unused_name(name, declared[section] | added[section])
        added[section][name] = table
        return name

    for name in dict.fromkeys([BASELINE, *winners]):
        reward = name.removeprefix(OWN_REWARD)
        table = ours.rewards[name]
        if reward == name:  # it is one of the paper's
            if grouping := table.get("grouping"):
                table = table | {"grouping": add("groupings", grouping, ours.groupings[grouping])}
            reward = _declared_as(design, name) or add("rewards", name, table)
        add("policies", reward, {"reward": reward})
    sections = []
    for section, tables in added.items():
        sections += [_section(section, name, table) for name, table in tables.items()]
    return "\n".join(sections)


def settings_for_blend(design: Design, policy: str, blend: Blend) -> str:
    """Returns the section of a policy with these weights, to run beside a tuned one."""
    table = design.declared.settings.policies[policy]
    kept = {key: value for key, value in table.items() if key != "among"}
    return _section("policies", unused_name(f"{policy}_fixed", design.declared.policies), kept | {"blend": blend})


def _declared_as(design: Design, name: str) -> str | None:
    """Returns the user's name for a reward, if the settings declare one that means the same."""
    meaning = design.meaning(name)
    return next((own for own in design.declared.rewards if design.meaning(OWN_REWARD + own) == meaning), None)


def _section(section: str, name: str, table: SettingsTable) -> str:
    lines = [f"[{section}.{_toml_key(name)}]\n"]
    lines += [f"{setting} = {_toml_value(value)}\n" for setting, value in table.items()]
    return "".join(lines)


def _toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml_value(name)


def _toml_value(value: object) -> str:
    if isinstance(value, dict):
        members = ", ".join(f"{_toml_key(name)} = {_toml_value(member)}" for name, member in value.items())
        return f"{{ {members} }}"
    return json.dumps(value.value() if isinstance(value, Override) else value, ensure_ascii=False)
