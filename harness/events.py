"""Events for tests. Times are seconds after `START_MS`."""

import json

START_MS = 1_772_323_200_000  # 2026-03-01T00:00:00Z
HOUR = 3600
DAY = 24 * HOUR


def at(seconds):
    return START_MS + round(seconds * 1000)


def impression(id, seconds=0, **fields):
    return {"id": id, "time": at(seconds), "user": "u", "item": "a"} | fields


def end(impression, seconds, played_s, **fields):
    return {"id": "end", "impression": impression, "time": at(seconds), "ms_played": played_s * 1000} | fields


def stream(id, seconds, played_s, **fields):
    return [impression(id, seconds, **fields), end(id, seconds, played_s)]


def item(id, seconds, features):
    return {"item": id, "time": at(seconds), "features": features}


def user(id, seconds, features):
    return {"user": id, "time": at(seconds), "features": features}


def offered(*items):
    return [{"id": item} for item in items]


def encoded(event):
    return event if isinstance(event, bytes) else json.dumps(event).encode()


def write_log(path, events):
    path.write_bytes(b"".join(encoded(event) + b"\n" for event in events))
    return path
