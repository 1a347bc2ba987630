"""Builds an event from a record of the user's own shape, by the paths that the settings give."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from msgspec import structs

from longplay.config.intake_settings import ANY_VALUE, FieldPaths, ImpressionPaths, RecordPaths
from longplay.decoding.declared_defaults import DeclaredDefault, with_defaults
from longplay.decoding.unread_paths import UnreadPaths
from longplay.schemas.catalogue import FROM_THE_START_MS
from longplay.schemas.events import LOOKS_LIKE_SECONDS
from longplay.schemas.times import LAST_MS
from longplay.validation.rejected import Rejected, quoted

_REQUIRED = "id", "time", "user", "item", "impression", "ms_played", "seconds_played"
_NOT_EVENT_FIELDS = "filter", "time_unit", "candidate_id", "candidate_features", "candidate_scores"
_MAY_BE_RARE = "signals", "unseen", "mixture"
"""A signal may be sent only when it is 1, and the others only when they list something. So absence says nothing."""
_ABSENT = object()
_PER_MS = {"us": 1000, "ns": 1_000_000}


def find(record: Any, path: str, absent: Any = None) -> Any:
    """Returns the value at a dotted path, or `absent` if there is none. A name may itself have dots.

    >>> find({"a": [{"b.c": 7}]}, "a.0.b.c"), find({"a": 1}, "a.b")
    (7, None)
    """
    while True:
        if isinstance(record, dict) and path in record:
            return record[path]
        name, _, path = path.partition(".")
        if isinstance(record, dict) and name in record:
            record = record[name]
        elif isinstance(record, list) and name.isdecimal() and int(name) < len(record):
            record = record[int(name)]
        else:
            return absent
        if not path:
            return record


def _find_in_each(records: list[Any], path: str) -> list[Any]:
    """Returns what `find` does for each record. A path of one name is a single look-up."""
    if "." in path or path.isdecimal():
        return [find(record, path) for record in records]
    return [record.get(path) if type(record) is dict else None for record in records]


class EventBuilder:
    """A builder of one kind of event or record, by the paths of its section, such as `[intake.impressions]`."""

    def __init__(self, section: str, paths: RecordPaths, zero_is_unset: bool, of_files: bool) -> None:
        self._zero_is_unset = zero_is_unset
        """Whether records are Protobuf, whose plain fields are never absent, and whose others may have defaults."""
        self._section = section
        self._paths = paths
        self._fields = {
            name: path for name, path in structs.asdict(paths).items() if path and name not in _NOT_EVENT_FIELDS
        }
        self._filter = {path: each if isinstance(each, list) else [each] for path, each in (paths.filter or {}).items()}
        self._found: dict[str, bool] = {}
        """Whether the record that is being built has something at each path."""
        self.unread = UnreadPaths(section, of_files)

    def takes(self, record: Mapping[str, Any]) -> bool:
        """Returns whether the record passes the section's filter."""
        is_taken = all(self._matches(find(record, path), wanted) for path, wanted in self._filter.items())
        self.unread.add_filtered(is_taken)
        return is_taken

    def has_its_shape(self, record: Mapping[str, Any]) -> bool:
        """Returns whether the paths find what an event is about: its item, its impression, or timed unseen cards."""
        names = self._fields.keys() & {"item", "impression", "unseen", "time"}
        found = with_defaults({name: self._at(record, self._fields[name], watch=False) for name in names})
        has = {name for name, value in found.items() if value not in (None, [])}
        return bool(has & {"item", "impression"}) or has >= {"time", "unseen"}

    @staticmethod
    def _has_only_unseen(event: Mapping[str, Any]) -> bool:
        """With a playing time and no impression, it is a broken stream end."""
        is_played = event.get("ms_played") or event.get("seconds_played")
        return bool(event.get("unseen")) and event["impression"] is None and not is_played

    def _matches(self, value: object, wanted: list[object]) -> bool:
        if isinstance(value, DeclaredDefault):
            return value.value in wanted
        is_set = bool(value) if self._zero_is_unset else value not in (None, [], {})
        return value in wanted or (is_set and ANY_VALUE in wanted)

    def build(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the event that the paths find in a record. Raises `Rejected` if it lacks a required field."""
        self._found = {}
        event = {name: self._at(record, path, watch=name not in _MAY_BE_RARE) for name, path in self._fields.items()}
        if self._zero_is_unset:
            event = with_defaults(event)
            if "time" in event:
                event["time"] = event["time"] or None
        event.setdefault("time", FROM_THE_START_MS)  # only a section of the catalogue can do without the path
        if self._has_only_unseen(event):
            event = {"time": event["time"], "unseen": event["unseen"]}
            self._found = {}  # it has none of the paths of a stream end
        for name in _REQUIRED:
            if name in event and event[name] is None:
                raise self._missing(name)
        if "features" in event and self._lacks_features(record):
            raise self._missing("features")
        paths = self._paths
        if paths.time_unit != "ms" and _is_number(event["time"]):
            event["time"] = self._in_ms(event["time"])
        if "seconds_played" in event:
            seconds = event.pop("seconds_played")
            event["ms_played"] = seconds * 1000 if _is_number(seconds) else seconds  # a Duration knows its unit
        listed = event.get("candidates")
        if isinstance(paths, ImpressionPaths) and listed is not None:
            members = listed if isinstance(listed, list) else [listed]
            event["candidates"] = self._candidates(members, paths)
        if event.get("features", _ABSENT) is not None:  # a removal says nothing of the paths
            self.unread.add_record(self._found)
        return {name: value for name, value in event.items() if value is not None or name == "features"}

    def _lacks_features(self, record: Mapping[str, Any]) -> bool:
        """Only a null that stands in the record removes an item or a user. A path that leads nowhere must not."""
        path = self._fields["features"]
        return isinstance(path, str) and find(record, path, absent=_ABSENT) is _ABSENT

    def _missing(self, name: str) -> Rejected:
        message = f"The record has nothing at {quoted(self._fields[name])}. Check {self._section} {name}."
        return Rejected("missing_field", name.replace("seconds", "ms"), message)

    def _candidates(self, members: list[Any], paths: ImpressionPaths) -> list[dict[str, Any]]:
        ids = _find_in_each(members, paths.candidate_id)
        ids = [id if type(member) is dict else member for id, member in zip(ids, members, strict=True)]
        if None in ids or DeclaredDefault in map(type, ids):
            message = f"A candidate has nothing at {quoted(paths.candidate_id)}. Check {self._section} candidate_id."
            raise Rejected("missing_field", "candidates", message)
        features = self._of_each(members, paths.candidate_features, "features")
        scores = self._of_each(members, paths.candidate_scores, "scores")
        return [
            {"id": id, "features": own_features, "scores": own_scores}
            for id, own_features, own_scores in zip(ids, features, scores, strict=True)
        ]

    def _of_each(self, members: list[Any], paths: FieldPaths | None, default_path: str) -> list[Any]:
        """Returns what `_at` would for each member. Only the paths that the settings give are watched."""
        if not paths:
            return _find_in_each(members, default_path)
        if isinstance(paths, str):
            return self._watched_in_each(members, paths)
        columns = [self._watched_in_each(members, path) for path in paths.values()]
        return [dict(zip(paths, row, strict=True)) for row in zip(*columns, strict=True)]

    def _watched_in_each(self, members: list[Any], path: str) -> list[Any]:
        values = _find_in_each(members, path)
        if values:
            self._watch(path, values.count(None) < len(values))
        return values

    def _at(self, record: Any, paths: FieldPaths, watch: bool = True) -> Any:
        """Returns the value at a path, or those at a table of paths. With `watch`, `unread` learns if one is absent."""
        if not isinstance(paths, str):
            return {name: self._at(record, path, watch) for name, path in paths.items()}
        value = find(record, paths)
        if watch:
            self._watch(paths, value is not None)
        return value

    def _watch(self, path: str, is_found: bool) -> None:
        self._found[path] = is_found or self._found.get(path, False)

    def _in_ms(self, time: Any) -> Any:
        unit = self._paths.time_unit
        time_ms = time * 1000 if unit == "s" else time // _PER_MS[unit]
        if time_ms > LAST_MS or LOOKS_LIKE_SECONDS.start <= time_ms < LOOKS_LIKE_SECONDS.stop:
            message = f'time is {time}, which is no recent time in "{unit}". Check {self._section} time_unit.'
            raise Rejected("invalid_field", "time", message)
        return time_ms


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)
