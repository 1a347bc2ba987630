"""What the maths needs to declare its own settings. `config` reads and checks them."""

import importlib
from typing import Annotated, Any

from msgspec import Meta

from longplay.schemas.errors import SettingsError, suggest

SettingsTable = dict[str, Any]
Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]


def import_name(name: str, place: str) -> Any:
    """Returns what "module:attribute" or "module.attribute" names. Only settings are ever passed here."""
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        found = importlib.import_module(module)
    except (ImportError, ValueError, TypeError, RecursionError) as error:
        raise SettingsError(
            f'{place} is "{name}", which cannot be imported: {error}. Give the full name, as in "package.module:name",'
            " of something that is installed or on PYTHONPATH."
        ) from None
    if not hasattr(found, attribute):
        public = [known for known in dir(found) if not known.startswith("_")]
        raise SettingsError(f'{place} is "{name}", but {module} has no {attribute}. {suggest(attribute, public)}')
    return getattr(found, attribute)
