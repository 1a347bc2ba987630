"""A plain twin of the feature store, and a driver that gives the reward stage a catalogue and closed impressions."""

import json
import math
import random
from collections import defaultdict

import numpy as np

from longplay.schemas.catalogue import NumberedChanges
from longplay.schemas.columns import objects
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.packed import JoinCounters, Outcomes, ShardOutcomes
from longplay.stages.reward_processor import RewardProcessor
from longplay.validation.catalogue import validate_changes
from longplay.validation.events import Validator
from tests.support.rows import batch_of

START_MS = 1_772_323_200_000
MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
FAR_MS = 2 * START_MS


def shown(n, time_ms, user, item, candidates, listen_s=0.0, **fields):
    event = {"id": f"imp-{n:06}", "time": time_ms, "user": user, "item": item, "candidates": candidates}
    return event | {"propensity": 1 / len(candidates), "listen_s": listen_s} | fields


def is_change(event):
    return "features" in event


def drawn_events(seed, count=1500, users=12, items=25, step_ms=4 * MINUTE_MS):
    """Impressions among changes of the catalogue, in order of time. Some ids are never in it."""
    draw = random.Random(seed)

    def item_record(item, time_ms):
        tags = draw.sample(["calm", "loud", "live", "new"], draw.randrange(3))
        features = {"genre": f"g{draw.randrange(4)}", "tags": tags, "energy": draw.randrange(9)}
        return {"item": f"i{item}", "time": time_ms, "features": None if draw.random() < 0.1 else features}

    events = [item_record(item, 0) for item in range(items // 2)]
    time_ms = START_MS
    for n in range(count):
        time_ms += draw.choice([0, draw.randrange(2 * step_ms), draw.randrange(2 * step_ms)])
        user = f"u{draw.randrange(users)}"
        if draw.random() < 0.15:
            events.append(item_record(draw.randrange(items - 2), time_ms))
        if draw.random() < 0.05:
            features = None if draw.random() < 0.2 else {"country": draw.choice("AB"), "age": draw.randrange(9)}
            events.append({"user": user, "time": time_ms, "features": features})
        ids = [f"i{item}" for item in draw.sample(range(items), 4)]
        candidates = [{"id": id, "features": {"genre": "g0", "slot": 1}} if draw.random() < 0.1 else id for id in ids]
        listen_s = draw.choice([0, draw.uniform(0.1, 900)])
        context = {"country": "C"} if draw.random() < 0.2 else {}
        events.append(shown(n, time_ms, user, draw.choice(ids), candidates, listen_s, context=context))
    return events


class Driver:
    """Stands in for one shard of the join, whose watermark it moves."""

    def __init__(self, plan, state=None):
        self.plan = plan
        self.processor = RewardProcessor(plan, 1, lambda job: job, {}, state)
        self.changes_sent = 0
        self.impressions_sent = 0
        self.outputs = []

    def run_until(self, events, watermark_ms):
        changes = [event for event in events if is_change(event) and event["time"] < watermark_ms]
        if new := changes[self.changes_sent :]:
            self.step(ShardOutcomes.changing(NumberedChanges(self.changes_sent, changes_of(new))))
        self.changes_sent = len(changes)
        until_ms = watermark_ms - self.plan.settings.join.window
        closed = [event for event in events if not is_change(event) and event["time"] < until_ms]
        self.step(ShardOutcomes(outcomes_of(closed[self.impressions_sent :], self.plan), until_ms, JoinCounters()))
        self.impressions_sent = len(closed)
        self.outputs += self.processor.flush()
        return self

    def run(self, events, step_ms=None):
        last_ms = events[-1]["time"] + self.plan.settings.join.window + 1
        for watermark_ms in [*(range(START_MS, last_ms, step_ms) if step_ms else ()), last_ms]:
            self.run_until(events, watermark_ms)
        return self

    def step(self, record):
        self.outputs += self.processor.step(0, record)

    @property
    def examples(self):
        return [output.examples for output in self.outputs if output.examples]

    @property
    def alerts(self):
        return [alert for output in self.outputs for alert in output.alerts]

    def features(self):
        """For each impression, the set of words of each part, and the history of each candidate by name."""
        found = []
        for examples in self.examples:
            found += as_rows(
                examples.candidate_sets.features_by_impression(), examples.candidate_sets.history_by_impression()
            )
        return found


def as_rows(features, history):
    return [(parts_of(words), history_of(history, row)) for row, words in enumerate(features.as_bytes())]


def parts_of(hashed):
    parts = [[]]
    for word in np.frombuffer(hashed, np.uint64).tolist():
        parts += [[]] * bool(word & 2)
        parts[-1] = sorted([*parts[-1], word])
    return parts


def history_of(history, row):
    if history is None:
        return None
    own = history.values[history.first[row] : history.first[row + 1]].tolist()
    return [{name: value for name, value in zip(history.names, each, strict=True) if value} for each in own]


def changes_of(records):
    values = [json.dumps(record).encode() for record in records]
    is_user = np.array(["user" in record for record in records])
    found = validate_changes(Validator(HOUR_MS), values, is_user, np.full(len(values), FAR_MS))
    assert not found.rejected
    return found.changes


def outcomes_of(events, plan=None):
    if not events:
        return Outcomes.none()
    wanted = plan.wanted_columns if plan else WantedColumns()
    impressions = batch_of([json.dumps(event).encode() for event in events], FAR_MS, wanted)
    return Outcomes(
        impressions, np.array([float(event["listen_s"]) for event in events]), objects([None] * len(events))
    )


def id_of(candidate):
    return candidate["id"] if isinstance(candidate, dict) else candidate


class Twin:
    """What docs/personalising.md says, worked out from all the events for each impression. It knows no clusters."""

    def __init__(self, events, plan, by):
        self.events = events
        self.by = by
        self.history = plan.settings.history
        self.play_lag_ms = plan.schedule.lag_ms
        self.change_lag_ms = plan.schedule.lag_ms - plan.settings.join.window
        self.changes = defaultdict(list)
        for event in filter(is_change, events):
            self.changes[event.get("user") or event["item"]].append(event)

    def catalogue(self, id, time_ms):
        in_effect = [each for each in self.changes[id] if each["time"] + self.change_lag_ms <= time_ms]
        return (in_effect[-1]["features"] if in_effect else None) or {}

    def inline(self, event):
        """The same impression, with the catalogue's features written into it."""
        time_ms = event["time"]
        candidates = []
        for candidate in event["candidates"]:
            own = candidate["features"] if isinstance(candidate, dict) else {}
            candidates.append({"id": id_of(candidate), "features": self.catalogue(id_of(candidate), time_ms) | own})
        context = self.catalogue(event["user"], time_ms) | event.get("context", {})
        return event | {"context": context, "candidates": candidates}

    def plays(self, user, time_ms):
        own = [each for each in self.events if each.get("user") == user and each.get("listen_s")]
        counted = [each for each in own if 0 <= time_ms - each["time"] - self.play_lag_ms < self.history.keep]
        return counted[-self.history.plays :]

    def affinities(self, event):
        time_ms = event["time"]
        plays = self.plays(event["user"], time_ms)

        def listened(has):
            """Returns the plays and the seconds, each in all and of late, in the order that breaks ties."""
            capped = 0
            recent_capped = 0
            seconds = 0
            recent = 0
            for play in filter(has, plays):
                weight = 0.5 ** ((time_ms - play["time"] - self.play_lag_ms) / (self.history.keep / 14))
                capped += min(math.ceil(play["listen_s"]), 60)
                recent_capped += min(math.ceil(play["listen_s"]), 60) * weight
                seconds += math.ceil(play["listen_s"])
                recent += math.ceil(play["listen_s"]) * weight
            return capped, recent_capped, seconds, recent

        def values(features, name):
            value = features.get(name, [])
            return value if isinstance(value, list) else [value]

        def of_value(name, value):
            return listened(lambda play: value in values(self.catalogue(play["item"], time_ms), name))

        total = listened(lambda play: True)
        found = []
        for candidate in self.inline(event)["candidates"]:
            sums = {
                "all": total,
                "item": listened(lambda play, c=candidate: play["item"] == c["id"]),
            }
            for name in self.by:
                sums[name] = max(
                    (of_value(name, each) for each in values(candidate["features"], name)), default=(0, 0, 0, 0)
                )
            found.append({})
            for group, (capped, recent_capped, seconds, recent) in sums.items():
                if seconds:
                    found[-1] |= {
                        f"history.{group}.time": math.log1p(seconds / 60),
                        f"history.{group}.share": capped / total[0],
                        f"history.{group}.recent_time": math.log1p(recent / 60),
                        f"history.{group}.recent_share": recent_capped / total[1],
                        f"history.{group}.plays": math.log1p(capped / 60),
                    }
        return found
