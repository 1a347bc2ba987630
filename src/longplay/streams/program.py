"""The settings of a program that uses longplay as a library."""

import os
from pathlib import Path

from longplay.schemas.loading import load_settings
from longplay.schemas.settings import Settings
from longplay.schemas.tables import Override


def settings_for_program(config: str | Path | None, bootstrap_servers: str | None, namespace: str | None) -> Settings:
    """Arguments take the place of flags."""
    given = {("kafka", "bootstrap.servers"): bootstrap_servers, ("topics", "namespace"): namespace}
    overrides = {key: Override(value, "an argument") for key, value in given.items() if value is not None}
    return load_settings(None if config is None else Path(config), os.environ, overrides)
