"""A tuned challenger on the pages of `home`, beside a ranker that does not explore, and what it is truly worth."""

from typing import NamedTuple

import numpy as np

from harness.running import plan_of
from longplay.schemas.goal import PolicyVerdict
from longplay.schemas.records import Form
from longplay.simulation.home.loop import PageLoop
from longplay.simulation.home.traffic import HomeTraffic
from longplay.simulation.home.world import CARDS

DAY_MS = 86_400_000
MARGIN = 0.1
SETTINGS = f"""
goal = {{metric = "small_artists", guardrails = {{stream_30s = {MARGIN}}}, baseline = "ranker"}}
serve = {{live = "ranker", challengers = {{tuned = 0.1}}}}
learn.snapshot_every = "4h"
rewards.stream_30s.kind = "threshold"
rewards.small_artists = {{kind = "shown", feature = "artist_size", value = "small"}}
policies.ranker = {{scores = "production", epsilon = 0}}
policies.tuned.blend = "auto"
"""


class Run(NamedTuple):
    shipped_after: float
    """The pages until the first `ship`, or infinity."""
    lifts_then: np.ndarray
    """The true lifts on exposure and on streams, up to that verdict or else to the end."""
    last_day: np.ndarray
    """The same on the last day alone, which is what a promotion would serve."""
    verdict: PolicyVerdict


def run(pages: int, days: int, seed: int, settings: str = SETTINGS) -> Run:
    """The verdict is read once a day. The truth compares the challenger's pages with the ranker's for those visits."""
    loop = PageLoop(plan_of(settings), HomeTraffic(seed), "ranker")
    worth = np.zeros((days, 2, 2))
    shipped_after = np.inf
    shipped_on = days
    served = 0
    today = 0
    for step in loop.run(pages * CARDS, days * DAY_MS):
        if step.pages is None:
            break
        offers = step.pages.offers
        day = int(offers.age[0] * days)
        if day > today:
            today = day
            verdict = loop.pipeline.summary().goal.policies["tuned"]
            if verdict.verdict == "ship" and served < shipped_after:
                shipped_after = served
                shipped_on = day
        served += len(offers)
        own = np.array([b'"policy":"tuned","snap' in value for form, value in step.events if form is Form.IMPRESSION])
        visits = offers.visits[own]
        for row, places in enumerate([step.pages.places[own], visits.best_pages(offers.scores[own])]):
            worth[day, row] += visits.expected_exposure(places).sum(), visits.expected_streams(places).sum()
    verdict = loop.pipeline.summary().goal.policies["tuned"]
    if verdict.verdict == "ship":
        shipped_after = min(shipped_after, served)
    own, rankers = worth[:shipped_on].sum(axis=0)
    return Run(shipped_after, own / rankers - 1, worth[-1, 0] / worth[-1, 1] - 1, verdict)
