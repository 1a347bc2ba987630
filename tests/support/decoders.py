"""Decoders as a user would write them."""

import json


def play(value):
    """One record holds a whole play, or a heartbeat, which is of no interest."""
    record = json.loads(value)
    if record["type"] == "heartbeat":
        return None
    shown = {"id": record["play"], "time": record["at"], "user": "u", "item": record["track"]}
    return [shown, {"id": 1, "impression": record["play"], "time": record["at"], "ms_played": record["ms"]}]
