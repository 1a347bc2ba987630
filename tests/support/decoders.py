"""Decoders as a user would write them."""

import json


def without_bob(value):
    """For events in longplay's own shape, whose stream ends name the user too."""
    event = json.loads(value)
    return None if event.get("user") == "bob" else event


def without_children(value):
    """It fails on an impression that has no age."""
    event = json.loads(value)
    return None if "item" in event and event["context"]["age"] < 18 else event


def only_plays(value):
    return play(value) if json.loads(value).get("type") == "play" else None


def lenient_play(value):
    """It makes an event of anything."""
    record = json.loads(value)
    return {"id": record.get("play"), "time": record.get("at"), "user": "u", "item": record.get("track")}


def renamed_user(value):
    event = json.loads(value)
    return event | {"user": f"hidden-{event['user']}"} if "user" in event else event


def only_cards(value):
    """It lets single events pass, and drops what it does not know."""
    event = json.loads(value)
    return event if "item" in event or "impression" in event else None


def with_an_item(value):
    """It makes an impression of anything but a stream end."""
    event = json.loads(value)
    return event if "impression" in event else {"item": "unknown"} | event


def play(value):
    """One record holds a whole play, or a heartbeat, which is of no interest."""
    record = json.loads(value)
    if record["type"] == "heartbeat":
        return None
    shown = {"id": record["play"], "time": record["at"], "user": "u", "item": record["track"]}
    return [shown, {"id": 1, "impression": record["play"], "time": record["at"], "ms_played": record["ms"]}]
