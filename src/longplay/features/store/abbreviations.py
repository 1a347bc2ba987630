"""The names of features are most of a record's JSON text, and are alike in all records. So each is held as one byte."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import inlined, kernel, number_at
from longplay.schemas.columns import Array, Ints, lengths, offsets_of
from longplay.schemas.lists import WORD_BYTES

_END = b"\0"
_CODES = [bytes([code]) for code in range(1, 32) if code not in b"\t\n\r"]
"""JSON allows these bytes nowhere, not even in a string. The same holds for `_END`."""
_NAME = re.compile(rb'[{,] *"[^"\\\x00-\x1f]{1,100}" *: *"?')


class Abbreviations(Struct):
    r"""The first 28 names that some texts have had. Any further name stays as it is written.

    >>> Abbreviations().shorten([b'{"genre":"folk","bpm":96}', b'{"genre":"pop"}'])
    [b'\x01folk"\x0296}\x00\x00\x00\x00\x00\x00', b'\x01pop"}\x00\x00']
    """

    names: tuple[bytes, ...] = ()
    """Each name with the punctuation around it. Its place gives its code, and never changes."""

    def shorten(self, texts: Sequence[bytes]) -> list[bytes]:
        """Returns the short forms of JSON texts, and notes new names. One or more zeros end each at a whole word."""
        if not texts:
            return []
        joined = _END.join(texts)
        for name, code in zip(self.names, _CODES, strict=False):
            joined = joined.replace(name, code)
        while len(self.names) < len(_CODES) and (new := _NAME.search(joined)):
            joined = joined.replace(new.group(), _CODES[len(self.names)])
            self.names += (new.group(),)
        return [text + _END * (WORD_BYTES - len(text) % WORD_BYTES) for text in joined.split(_END)]

    def expand(self, addresses: Ints) -> list[bytes]:
        """Returns the very texts whose short forms are at these addresses."""
        spellings, starts = _spellings(self.names)
        joined = np.zeros(_expanded_size(addresses, starts), np.uint8)
        _expand(addresses, spellings, starts, joined)
        return joined.tobytes().split(_END)[:-1]


@lru_cache(16)
def _spellings(names: tuple[bytes, ...]) -> tuple[Array, Ints]:
    """Returns what each of the 256 bytes stands for, end to end, and then where each of those starts."""
    meanings = dict(zip(_CODES, names, strict=False))
    spellings = [meanings.get(bytes([byte]), bytes([byte])) for byte in range(256)]
    return np.frombuffer(b"".join(spellings), np.uint8), offsets_of(lengths(spellings))


@inlined
def _byte_at(address: int, place: int) -> int:
    """Reads from whole words only, and so never past a text's last."""
    return number_at(address + (place & -WORD_BYTES)) >> 8 * (place & (WORD_BYTES - 1)) & 255


@kernel
def _expanded_size(addresses: Ints, starts: Ints) -> int:
    """Counts the bytes of the texts, with one for the end of each."""
    size = len(addresses)
    for address in addresses:
        place = 0
        byte = _byte_at(address, place)
        while byte:
            size += starts[byte + 1] - starts[byte]
            place += 1
            byte = _byte_at(address, place)
    return size


@kernel
def _expand(addresses: Ints, spellings: Array, starts: Ints, joined: Array) -> None:
    """Writes the texts in turn, and leaves one byte after each as it is."""
    done = 0
    for address in addresses:
        place = 0
        byte = _byte_at(address, place)
        while byte:
            for at in range(starts[byte], starts[byte + 1]):
                joined[np.uint64(done)] = spellings[np.uint64(at)]
                done += 1
            place += 1
            byte = _byte_at(address, place)
        done += 1
