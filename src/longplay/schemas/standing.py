"""Alerts whose cause lasts. Each is raised once, when the cause begins, and is "standing" until that has gone."""

from collections.abc import Mapping

from msgspec import Struct

from longplay.schemas.alerts import KINDS, AlertKind, Kind

_LOSSES = [kind for kind in KINDS.values() if kind.loses_events]


class Latch(Struct, kw_only=True):
    """Remembers whether a cause is present, so that its alert is raised once. A detector may subclass it.

    >>> latch = Latch()
    >>> [latch.update(is_present) for is_present in (True, True, False, True)]
    [True, False, False, True]
    """

    standing: bool = False

    def update(self, is_present: bool) -> bool:
        """Records whether the cause is present now, and returns whether it has just begun."""
        has_begun = is_present and not self.standing
        self.standing = is_present
        return has_begun


class Standing(dict[Kind, bool]):
    """The kinds of alert that something watches for, and whether each is active.

    A processor or an agent combines those of its detectors. Summaries, heartbeats, probes and metrics all report that.

    >>> from longplay.schemas.alerts import DEAD_LETTERS, LATE_EVENTS
    >>> Standing.of({LATE_EVENTS: True, DEAD_LETTERS: False}, {LATE_EVENTS: False}).active
    ['late_events']
    """

    @classmethod
    def of(cls, *parts: Mapping[Kind, bool]) -> "Standing":
        """Combines several. A kind is active if it is active in any part."""
        combined = cls()
        for part in parts:
            for kind, is_active in part.items():
                combined[kind] = combined.get(kind, False) or is_active
        return combined

    @property
    def active(self) -> list[AlertKind]:
        return [kind.name for kind, is_active in self.items() if is_active]

    @property
    def losses(self) -> list[AlertKind]:
        """The active kinds which mean that whole events are being lost."""
        return [kind.name for kind in _LOSSES if self.get(kind)]
