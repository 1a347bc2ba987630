"""Stock river models as signed pickles, and how one is loaded so that scoring never changes it."""

import hashlib
import hmac
import io
import pickle
import random
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import river

from longplay.schemas.columns import Array
from longplay.schemas.errors import FormatError

_SIGNATURE_BYTES = 32
_VERSION_MARK = b"river "
"""A line with river's version comes before the pickle. No pickle starts like this."""
_UNMARKED_VERSION = "0.27"
"""Formats 1 and 2 have no such line, and their releases required this version."""


def pickle_signed(model: object, key: bytes) -> Array:
    data = b"%b%b\n%b" % (_VERSION_MARK, _river_version().encode(), pickle.dumps(model, protocol=5))
    return np.frombuffer(hmac.digest(key, data, hashlib.sha256) + data, np.uint8)


def unpickle_signed(signed: Array, key: bytes) -> Any:
    return pickle.loads(_verified(signed, key))


def _verified(signed: Array, key: bytes) -> bytes:
    """Returns the pickle if its signature is right. An empty key is refused, since anyone could sign with that."""
    signature = signed[:_SIGNATURE_BYTES].tobytes()
    data = signed[_SIGNATURE_BYTES:].tobytes()
    if not (key and hmac.compare_digest(signature, hmac.digest(key, data, hashlib.sha256))):
        raise FormatError(
            "A stored river model was not signed with this process's key, so it was not loaded. Set [worker]"
            " signing_key to the key of the worker that stored it, or give the policy a new name to start afresh."
        )
    return _of_this_river(data)


def _of_this_river(data: bytes) -> bytes:
    """Returns the pickle if this version of river made it. Another's may load, and then fail or score wrongly."""
    version = _UNMARKED_VERSION
    if data.startswith(_VERSION_MARK):
        line, _, data = data.partition(b"\n")
        version = line.removeprefix(_VERSION_MARK).decode()
    if version != _river_version():
        raise FormatError(
            f"A stored river model was made by river {version}, and this process has river {_river_version()}, so it"
            f" was not loaded. Run `pip install 'river=={version}.*'`, or give the policy a new name to start afresh."
        )
    return data


def _river_version() -> str:
    version: str = river.__version__  # type: ignore[attr-defined]
    return ".".join(version.split(".")[:2])


class ReadOnlyModel:
    """A copy of a river model that scoring does not change.

    River's models add what they have not seen to their tables, and draw from generators of their own. In this copy a
    table adds nothing, an unseen feature's weights are the mean of their initializer, and all generators are one,
    which each impression seeds.
    """

    def __init__(self, signed: Array, key: bytes) -> None:
        self._random = random.Random()
        self._lock = threading.Lock()
        unpickler = _ReadOnlyUnpickler(_verified(signed, key), self._random)
        self._model = unpickler.load()
        self.generators = unpickler.generators
        """How many generators the model had."""

    @contextmanager
    def seeded(self, seed: int) -> Iterator[Any]:
        with self._lock:
            self._random.seed(seed)
            yield self._model

    def seed(self, seed: int) -> None:
        """Seeds it again within `seeded`, so that what it drew for one candidate does not affect the next."""
        self._random.seed(seed)


class _ReadOnlyUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, generator: random.Random) -> None:
        super().__init__(io.BytesIO(data))
        self._generator = generator
        self.generators = 0

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is random.Random:
            return self._shared_generator
        if (module, name) == ("river.optim.initializers", "Normal"):
            return _MeanInitializer
        return _UnchangedTable if found is defaultdict else found

    def _shared_generator(self, *_: object) -> random.Random:
        self.generators += 1
        return self._generator


class _UnchangedTable(defaultdict[Any, Any]):
    """A `defaultdict` that does not store its defaults."""

    def __missing__(self, key: Any) -> Any:
        if self.default_factory is None:
            raise KeyError(key)
        return self.default_factory()


class _MeanInitializer:
    """A stand-in for river's `Normal` initializer, which gives the mean in place of a draw."""

    mu: float

    def __call__(self, shape: int = 1) -> Any:
        return float(self.mu) if shape == 1 else np.full(shape, float(self.mu))
