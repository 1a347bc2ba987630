"""A ranker that never shows a new item, since it has no plays, beside a policy that learns. All rates are known.

Each request has 15 of 60 old items, and 5 of 20 new ones. A quarter of the new ones are better than any old one.
"""

from typing import NamedTuple

import numpy as np

from harness.events import START_MS, encoded
from harness.running import plan_of
from longplay.schemas.records import Form
from longplay.schemas.summary import Summary
from longplay.serving.decide import Decision, decide
from longplay.simulation.followed_pipeline import FollowedPipeline
from longplay.validation.requests import validate_request

OLD = 60
RATES = np.concatenate([np.linspace(0.1, 0.3, OLD), np.full(15, 0.1), np.full(5, 0.5)])
HOUR_MS = 3_600_000
SETTINGS = """
goal = {metric = "streamed", baseline = "ranker"}
history.plays = 0
learn.snapshot_every = "4h"
rewards.streamed.kind = "threshold"
policies.ranker = {scores = "plays", epsilon = 0}
policies.learner.reward = "streamed"
serve.live = "ranker"
"""


class Found(NamedTuple):
    good_new: float
    """The share of the last requests for which the learner's first choice is a good new item."""
    lift: float
    """Its true lift over the ranker on those, with no exploration."""
    summary: Summary


def _decisions(random, hour, count):
    decisions = []
    for n in range(count):
        items = [*random.choice(OLD, 15, replace=False), *(OLD + random.choice(20, 5, replace=False))]
        candidates = [{"id": str(each), "scores": {"plays": RATES[each] * (each < OLD)}} for each in items]
        request = {"id": f"{hour}-{n}", "user": int(random.integers(5000)), "candidates": candidates}
        decisions.append(Decision(validate_request(encoded(request)), START_MS + hour * HOUR_MS + n))
    return decisions


def _rates(decisions):
    return RATES[[int(each.served[0].item) for each in decisions]]


def run(share: float, per_hour: int, days: int, seed: int) -> Found:
    """With a share of 0 the learner is in shadow alone."""
    plan = plan_of(SETTINGS + f"serve.challengers.learner = {share}" * bool(share))
    random = np.random.default_rng(seed)
    followed = FollowedPipeline(plan)
    for hour in range(24 * days):
        now_ms = START_MS + hour * HOUR_MS
        followed.advance(now_ms)
        decisions = _decisions(random, hour, per_hour)
        decide(decisions, followed.in_effect("ranker"), b"", None, followed.challengers())
        events = [(Form.IMPRESSION, each.impressions[0]) for each in decisions]
        for each, is_streamed in zip(decisions, random.random(per_hour) < _rates(decisions), strict=True):
            end = {"id": 1, "impression": each.served[0].id, "time": each.time_ms, "ms_played": 60_000}
            events += [(Form.STREAM_END, encoded(end))] * int(is_streamed)
        followed.feed(events, now_ms + HOUR_MS)
    decisions = _decisions(random, 24 * days, 2000)
    rates = {}
    for name in plan.policies:
        decide(decisions, followed.in_effect(name).without_exploration(), b"")
        rates[name] = _rates(decisions)
    lift = rates["learner"].mean() / rates["ranker"].mean() - 1
    return Found(float(np.mean(rates["learner"] == RATES.max())), float(lift), followed.pipeline.summary())
