"""The ways to read a column's name: whole, without its type and its path, or as a part with other words around it."""

import re
from collections.abc import Iterator

from longplay.files.tables.header import folded

ID = "id|ids|identifier|key|hash|uid|uuid|guid|uri|url|idnumber|number|no|code"
PEOPLE = "user|listener|viewer|customer|member|subscriber|account|profile|visitor|person"
ITEMS = "item|track|song|recording|video|episode|chapter|content|movie|film|media|asset|article|clip"
PARENTS = "album|release|podcast|show|series|audiobook|book|channel"
"""Words for a collection that an item belongs to. A playlist is none, since an item may be played from many."""
COLLECTIONS = f"playlist|station|product|{PARENTS}"
CREATORS = "artist|author|creator|performer|uploader|owner"
OTHER_PLAY = "prev|previous|prior|last|next|seed|source|parent|referrer|referring"
"""Words that show a column to be about another play than its row's."""

_OTHERS = f"({COLLECTIONS}|{CREATORS}|{OTHER_PLAY}|ad)s?"
"""Words that show a value to be about something other than the row's own user, item and play."""
_OWNERS = f"{_OTHERS}|({PEOPLE}|{ITEMS}|device|session)s?"
"""Words that say whose a value is. `track.id` is not the row's id, as `properties.id` is."""
_TYPES = r"str|string|text|varchar|token|u?int(eger)?|bigint|float|double|bool(ean)?|flag|idx|hashed|raw"
_TYPE = re.compile(rf"(?<=\w):\s*[\w<>\[\]]+$|[\s_.(\[-]+({_TYPES})\d*[)\]]?$", re.IGNORECASE)
_MOST_WORDS = 12


def letters(name: str) -> str:
    """Returns a name in small letters, with nothing between its words."""
    return re.sub(r"\W", "", folded(name))


def words(name: str) -> list[str]:
    """Splits a column's name into words, in small letters.

    >>> words("msPlayed"), words("Play time (MS)")
    (['ms', 'played'], ['play', 'time', 'ms'])
    """
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def spellings(name: str) -> list[str]:
    """Returns the `letters` of a name, and of the shorter names that mean the same.

    >>> spellings("properties.liked:float"), spellings("track.id")
    (['propertieslikedfloat', 'propertiesliked', 'liked'], ['trackid'])
    """
    bare = _TYPE.sub("", name)
    found = [name, bare]
    steps = re.split(r"[./]|__", bare)
    while len(steps) > 1 and not _has_word(words(steps.pop(0)), _OWNERS):
        found.append("".join(steps))
    return list(dict.fromkeys(map(letters, found)))


def parts(name: str) -> Iterator[tuple[str, bool]]:
    """Yields each run of a name's words, and whether it ends the name, unless the other words make it another's.

    >>> list(parts("ev_liked")), list(parts("artist_liked"))
    ([('ev', False), ('evliked', True), ('liked', True)], [('artist', False), ('artistliked', True)])
    """
    found = words(_TYPE.sub("", name))[-_MOST_WORDS:]
    for start in range(len(found)):
        for stop in range(start + 1, len(found) + 1):
            if not _has_word(found[:start] + found[stop:], _OTHERS):
                yield "".join(found[start:stop]), stop == len(found)


def _has_word(found: list[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in found)
