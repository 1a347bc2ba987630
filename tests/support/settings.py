"""Settings that several tests share."""

EVERYTHING = """
[join]
window = "1h"
clock = "replay"

[learn]
snapshot_every = "2h"

[groupings.taste]
users = 3
items = 4
every = "12h"
starts = 3

[rewards.stream_30s]
kind = "threshold"

[rewards.engaged]
kind = "mean"
grouping = "taste"

[rewards.depth]
kind = "cumulative"
grouping = "taste"

[policies.uniform]
explore = "uniform"

[policies.baseline]
reward = "stream_30s"

[policies.engaged]
reward = "engaged"
explore = "squarecb"
"""
"""Every stage has work to do, on a planted world of a few days."""
