"""The first live day of a simulated service, with and without history, by the world's own truth."""

import tempfile
from pathlib import Path

import numpy as np

from harness.running import plan_of
from longplay.agents.embedded.backfill import learn_history
from longplay.files import open_log
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import START_MS, Traffic

DAY_MS = 86_400_000
SETTINGS = """
join = {clock = "replay"}
shadow = {reward_models = false}
rewards.stream_30s = {kind = "threshold"}
policies.live = {reward = "stream_30s"}
"""


def first_day(seed, daily, history_days):
    """The true rate of 30 s streams on that day: at random, from a cold start, and after a backfill of a random log."""
    plan = plan_of(SETTINGS)
    after_ms = (history_days + 1) * DAY_MS
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "history.jsonl")
        with path.open("wb") as file:
            for step in Loop(plan, Traffic("music", seed), None).run(daily * history_days, history_days * DAY_MS):
                file.writelines(value + b"\n" for _, value in step.events)
        with open_log([path], plan, START_MS + after_ms) as log:
            learned = learn_history(log, plan, b"").state
    for live, start in (None, None), ("live", None), ("live", learned):
        traffic = Traffic("music", seed)
        total = 0.0
        traffic.times_ms(1, 1)  # so that the visits are not the history's first ones again
        for step in Loop(plan, traffic, live, start).run(daily, DAY_MS, after_ms):
            truth = traffic.world.truth(step.visits).probability_of_at_least(30)
            total += truth[np.arange(len(step.chosen)), step.chosen].sum()
        rates.append(total / daily)
    return rates
