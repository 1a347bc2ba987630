"""Listening-time rewards, contextual bandits and shadow evaluation, on Kafka or on files.

What this module exports is public. Every module below it is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longplay.library.backtesting import backtest
    from longplay.library.coclusters import cocluster
    from longplay.library.estimating import estimate
    from longplay.library.rewarding import reward
    from longplay.library.studying import study
    from longplay.schemas.errors import InvalidEvent, LongplayError
    from longplay.serving.decider import Decider
    from longplay.streams.client import Client

__all__ = ["Client", "Decider", "InvalidEvent", "LongplayError", "backtest", "cocluster", "estimate", "reward", "study"]

_MODULES = {
    "Client": "streams.client",
    "Decider": "serving.decider",
    "InvalidEvent": "schemas.errors",
    "LongplayError": "schemas.errors",
    "backtest": "library.backtesting",
    "cocluster": "library.coclusters",
    "estimate": "library.estimating",
    "reward": "library.rewarding",
    "study": "library.studying",
}


def __getattr__(name: str) -> object:
    """Each name is imported when it is first used, so that a producer of events loads no numba or river."""
    if name not in _MODULES:
        raise AttributeError(f"module 'longplay' has no attribute {name!r}")
    return getattr(import_module(f"longplay.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
