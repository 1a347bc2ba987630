"""`Client` and `Decider` run inside another program. They load their settings, and are closed, in the same way."""

import atexit
import os
from collections.abc import Callable
from pathlib import Path

from longplay.config.loading import load_settings
from longplay.config.settings import Settings
from longplay.config.tables import Override
from longplay.schemas.errors import LongplayError, SettingsError


def settings_for_program(config: str | Path | None, bootstrap_servers: str | None, namespace: str | None) -> Settings:
    """Loads the settings, with the constructor's arguments in the place of flags."""
    given = {("kafka", "bootstrap.servers"): bootstrap_servers, ("topics", "namespace"): namespace}
    overrides = {key: Override(value, "an argument") for key, value in given.items() if value is not None}
    if not isinstance(config, str | Path | None):
        raise LongplayError(f"config is a {type(config).__name__}. Give the path of a settings file, or None.")
    try:
        return load_settings(None if config is None else Path(config), os.environ, overrides)
    except SettingsError as error:
        raise SettingsError(f"{config or 'Settings'}: {error}") from None


class Lifetime:
    """This tracks whether an object that sends from a thread is usable. Its thread survives neither fork nor exit."""

    def __init__(self, name: str, close: Callable[[], None]) -> None:
        self._name = name
        self._close = close
        self._pid = os.getpid()
        self._ended = False
        atexit.register(self.end)

    def check(self) -> None:
        if self._ended:
            raise LongplayError(f"This {self._name} is closed, so nothing would be sent. Make a new one.")
        if os.getpid() != self._pid:
            raise LongplayError(
                f"This {self._name} was made before the process forked, so nothing would be sent. Make one in each"
                " process, after the fork."
            )

    def end(self) -> None:
        """Closes the object once, and only in the process that made it."""
        if not self._ended and os.getpid() == self._pid:
            self._ended = True
            atexit.unregister(self.end)
            self._close()
