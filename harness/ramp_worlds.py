"""Simulated users who differ widely, a few of them very heavy, and ramps on them through the real evaluator.

Each user has an activity, a stream rate, and a rate of saves for a stream, which last for the whole ramp. The new
policy multiplies each user's rates by a factor of their own. The factors are then scaled, so that the true lift over
all impressions is exactly the one that was asked for.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from harness.events import START_MS
from harness.running import plan_of
from longplay.bandit.exploration import Rule
from longplay.schemas.columns import Categories, objects
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.packed import Examples
from longplay.shadow.drift.served import ServedDrift
from longplay.shadow.rollouts.arms import buckets_of, treated_buckets
from longplay.shadow.verdicts.checks.accounts import Accounts
from longplay.stages.evaluate.input_doubts import InputDoubts
from longplay.stages.evaluate.rollouts import RolloutEvaluator
from longplay.stages.evaluate.state import EvaluateState
from longplay.stages.processor import Output
from longplay.state.promotions import Promotion, Served, Split, in_force

HOUR_MS = 3_600_000
DAY_MS = 86_400_000
MARGIN = 0.05
SETTINGS = f"""
goal = {{metric = "saved", guardrails = {{streamed = {MARGIN}}}}}
rewards.saved = {{kind = "signal", signal = "saved"}}
rewards.streamed = {{kind = "threshold"}}
policies.old = {{explore = "uniform"}}
policies.new = {{explore = "uniform"}}
"""


class Crowd(NamedTuple):
    users: int
    daily_impressions: int


class Population:
    """Activity is lognormal with σ = 1.5, and one user in a thousand is 30 times as active again."""

    def __init__(self, random, users, streamed_lift=0.0, saved_lift=0.0):
        self.random = random
        self.hashes = random.integers(-(2**63), 2**63, users)
        activity = random.lognormal(0, 1.5, users) * np.where(random.random(users) < 0.001, 30, 1)
        self.activity = activity / activity.sum()
        streamed = 0.7 * random.beta(2, 3, users)
        saved = streamed * 0.3 * random.beta(1, 3, users)
        self.rates = np.array(
            [[streamed, saved], [self._lifted(streamed, streamed_lift), self._lifted(saved, saved_lift)]]
        )

    def _lifted(self, rates, lift):
        changed = rates * (1 + lift * self.random.uniform(0, 2, len(rates)))
        return changed * (1 + lift) * (self.activity @ rates) / (self.activity @ changed)

    def examples(self, start_ms, stop_ms, count, assignment):
        """`assignment` is the treatment's."""
        random = self.random
        made = Examples.none(0, None)
        users = random.permutation(np.repeat(np.arange(len(self.hashes)), random.multinomial(count, self.activity)))
        made.time_ms = np.sort(random.integers(start_ms, stop_ms, count))
        made.user_hashes = self.hashes[users]
        arms = (buckets_of(made.user_hashes, assignment.salt) < treated_buckets(assignment.share)).astype(int)
        streamed, saved = (random.random(count) < self.rates[arms, :, users].T).astype(float)
        made.rewards = {"saved": saved, "streamed": streamed}
        made.listen_s = 600 * streamed
        logged = [msgspec.structs.replace(assignment, arm=arm) for arm in ("control", "treatment")]
        made.assignments = Categories.of(logged)[arms]
        made.policy = objects([assignment.control, assignment.policy])[arms]
        made.candidate_sets = CandidateSets.of([b""])[np.zeros(count, np.int64)]
        for name, column in msgspec.structs.asdict(made).items():  # those that a rollout does not read
            if isinstance(column, np.ndarray) and not len(column):
                setattr(made, name, np.broadcast_to(0, count))
        return made


class Ramp(NamedTuple):
    state: str
    highest_share: float
    days: float
    waited_for: set[str | None]


def new_ramp(salt, share=0.01, ramp=True):
    return [Promotion(1, "new", Rule(), None, Split(salt, salt, Served(0, "old", Rule(), None), share, ramp))]


def evaluator_of(plan, experiments=None):
    """The input is never in doubt."""
    return RolloutEvaluator(
        plan,
        "learn",
        EvaluateState(experiments={} if experiments is None else experiments),
        InputDoubts(plan, ServedDrift()),
    )


def observe(evaluator, examples):
    output = Output()
    evaluator.observe(examples, np.array([examples.rewards["saved"], examples.rewards["streamed"]]), output)
    return output


def with_crawler(examples, share, assignment):
    """Adds an account that never plays. Its bucket is the last, which is the control's to the end."""
    count = round(len(examples) * share / (1 - share))
    hashes = np.arange(1, 200_000) << 32
    crawler = hashes[buckets_of(hashes, assignment.salt).argmax()]
    rows = np.sort(np.append(np.arange(len(examples)), np.linspace(0, len(examples) - 1, count).astype(int)))
    is_crawler = np.diff(rows, prepend=-1) == 0
    examples = examples.where(rows)
    examples.user_hashes[is_crawler] = crawler
    assignments = examples.assignments.mapped(lambda each: each, None)
    assignments[is_crawler] = msgspec.structs.replace(assignment, arm="control")
    examples.assignments = Categories.of(assignments)
    examples.policy[is_crawler] = assignment.control
    for column in examples.listen_s, *examples.rewards.values():
        column[is_crawler] = 0
    return examples


def with_harm_on_one_platform(examples, lost_ms):
    """Three users in ten are on a platform where the new policy earns nothing. `lost_ms` is when its plays are lost."""
    is_on_platform = examples.user_hashes % 10 < 3
    is_lost = (lost_ms[0] <= examples.time_ms) & (examples.time_ms < lost_ms[1])
    for column in examples.listen_s, *examples.rewards.values():
        column[is_on_platform & (is_lost | (examples.policy == "new"))] = 0
    return examples


def ramp(seed, crowd, days=28, crawler_share=0.0, change=lambda examples: examples, days_before=0, **lifts):
    """Results come one window of 4 hours after their impressions, and servers change at those times too.

    `change` alters the examples. In the `days_before` the ramp, every user has the control.
    """
    plan = plan_of(SETTINGS)
    population = Population(np.random.default_rng(seed), crowd.users, **lifts)
    accounts = Accounts.empty(["saved", "streamed"])
    doubts = InputDoubts(plan, ServedDrift())
    evaluator = RolloutEvaluator(plan, "learn", EvaluateState(), doubts)
    promotions = new_ramp(f"salt-{seed}")
    steps = []
    highest = 0
    still_open = None
    waited = set()
    for window in range(-6 * days_before, 6 * days):
        start_ms = START_MS + 4 * HOUR_MS * window
        rollout = in_force(promotions, steps)
        highest = max(highest, rollout.share)
        if not rollout.assignment:
            return Ramp(rollout.state, highest, window / 6, waited)
        for hour in range(-4, 0) if still_open is not None else ():
            end_ms = start_ms + (hour + 1) * HOUR_MS
            closed = still_open.where(slice(*np.searchsorted(still_open.time_ms, [end_ms - HOUR_MS, end_ms])))
            doubts.observe(closed)
            steps += observe(evaluator, closed).ramp_steps
            doubts.close_period(end_ms)
        steps += evaluator.ramp(None)
        waited.add(evaluator.report() and evaluator.report().waiting_for)
        assignment = rollout.assignment if window >= 0 else msgspec.structs.replace(rollout.assignment, share=0)
        still_open = population.examples(start_ms, start_ms + 4 * HOUR_MS, crowd.daily_impressions // 6, assignment)
        if crawler_share:
            still_open = with_crawler(still_open, crawler_share, rollout.assignment)
        if window < 0:
            still_open.assignments = None
        still_open = change(still_open)
        ids = np.broadcast_to("an impression", len(still_open))
        columns = still_open.user_hashes, still_open.time_ms, still_open.listen_s, still_open.rewards
        still_open.limited, _ = accounts.observe(ids, *columns)
    return Ramp("ramping", highest, days, waited)
