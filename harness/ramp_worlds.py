"""Simulated users who differ widely, a few of them very heavy, and ramps on them through the real evaluator.

Each user has an activity, a stream rate, and a rate of saves for a stream, which last for the whole ramp. The new
policy multiplies each user's rates by a factor of their own. The factors are then scaled, so that the true lift over
all impressions is exactly the one that was asked for.

The new policy may also make people come back less, from the day after it first served them. They then stay away on a
share of their days, or they still come on the same days and skip a share of their visits, which is harder to see.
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
from longplay.schemas.rollout import salt_of
from longplay.shadow.drift.served import ServedDrift
from longplay.shadow.rollouts.buckets import buckets_of, treated_buckets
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
PER_USER_GUARDRAILS = "rollout.guardrails = {listen_s_per_user = 0.02, days_per_user = 0.02}"


class Crowd(NamedTuple):
    users: int
    daily_impressions: int


class Population:
    """Activity is lognormal with σ = 1.5, and one user in a thousand is 30 times as active again."""

    def __init__(self, random, users, streamed_lift=0.0, saved_lift=0.0, days_lost=0.0, visits_lost=0.0):
        self.random = random
        self.hashes = random.integers(-(2**63), 2**63, users)
        activity = random.lognormal(0, 1.5, users) * np.where(random.random(users) < 0.001, 30, 1)
        self.activity = activity / activity.sum()
        streamed = 0.7 * random.beta(2, 3, users)
        saved = streamed * 0.3 * random.beta(1, 3, users)
        self.rates = np.array(
            [[streamed, saved], [self._lifted(streamed, streamed_lift), self._lifted(saved, saved_lift)]]
        )
        self.days_lost = days_lost
        self.visits_lost = visits_lost
        self.first_treated_day = np.full(users, np.inf)
        self.is_away = {}
        """By day, whether each user would stay away on it for having had the new policy."""

    def _lifted(self, rates, lift):
        changed = rates * (1 + lift * self.random.uniform(0, 2, len(rates)))
        return changed * (1 + lift) * (self.activity @ rates) / (self.activity @ changed)

    def _comes(self, users, time_ms, is_treated):
        """Returns which of the visits that people would have made are still made."""
        days = time_ms // DAY_MS
        np.minimum.at(self.first_treated_day, users[is_treated], days[is_treated])
        is_lost = self.random.random(len(users)) < self.visits_lost
        for day in np.unique(days):
            if day not in self.is_away:
                self.is_away[day] = self.random.random(len(self.hashes)) < self.days_lost
            is_lost |= (days == day) & self.is_away[day][users]
        return ~(is_lost & (days > self.first_treated_day[users]))

    def examples(self, start_ms, stop_ms, count, assignment):
        """`assignment` is the treatment's."""
        random = self.random
        users = random.permutation(np.repeat(np.arange(len(self.hashes)), random.multinomial(count, self.activity)))
        time_ms = np.sort(random.integers(start_ms, stop_ms, count))
        is_treated = are_treated(self.hashes[users], assignment)
        streamed, saved = (random.random(count) < self.rates[is_treated.astype(int), :, users].T).astype(float)
        rewards = {"saved": saved, "streamed": streamed}
        made = examples_of(time_ms, self.hashes[users], 600 * streamed, rewards, assignment)
        if self.days_lost or self.visits_lost:
            return made.where(self._comes(users, time_ms, is_treated))
        return made


def are_treated(user_hashes, assignment):
    return buckets_of(user_hashes, assignment.salt) < treated_buckets(assignment.share)


def examples_of(time_ms, user_hashes, listen_s, rewards, assignment):
    """Returns lone impressions that log their users' arms. `assignment` is the treatment's."""
    made = Examples.none(0, None)
    made.time_ms = time_ms
    made.user_hashes = user_hashes
    made.listen_s = listen_s
    made.rewards = rewards
    arms = are_treated(user_hashes, assignment).astype(int)
    logged = [msgspec.structs.replace(assignment, arm=arm) for arm in ("control", "treatment")]
    made.assignments = Categories.of(logged)[arms]
    made.policy = objects([assignment.control, assignment.policy])[arms]
    made.candidate_sets = CandidateSets.of([b""])[np.zeros(len(made), np.int64)]
    for name, column in msgspec.structs.asdict(made).items():  # those that say nothing here
        if isinstance(column, np.ndarray) and not len(column):
            setattr(made, name, np.broadcast_to(0, len(made)))
    return made


class Ramp(NamedTuple):
    state: str
    highest_share: float
    days: float
    waited_for: set[str | None]


def new_ramp(name, share=0.01, ramp=True):
    return [Promotion(1, "new", Rule(), None, Split(name, salt_of(name), Served(0, "old", Rule(), None), share, ramp))]


def evaluator_of(plan, state=None):
    """The input is never in doubt."""
    return RolloutEvaluator(plan, "learn", state or EvaluateState(), InputDoubts(plan, ServedDrift()))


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


def ramp(
    seed,
    crowd,
    days=28,
    crawler_share=0.0,
    change=lambda examples: examples,
    days_before=0,
    history_days=0,
    settings="",
    watches_input=True,
    **effects,
):
    """Results come one window of 4 hours after their impressions, and servers change at those times too.

    `change` alters the examples. In the `days_before` the ramp, every user has the control. So they do in the
    `history_days` before those, which give only the users' past, as a backfill does. Unless it `watches_input`, no fall
    of the control holds the ramp, and a run takes a quarter of the time.
    """
    plan = plan_of(SETTINGS + settings)
    population = Population(np.random.default_rng(seed), crowd.users, **effects)
    accounts = Accounts.empty(["saved", "streamed"])
    doubts = InputDoubts(plan, ServedDrift())
    evaluator = RolloutEvaluator(plan, "learn", EvaluateState(), doubts)
    promotions = new_ramp(f"salt-{seed}")
    first = in_force(promotions, []).assignment

    def shown(start_ms, hours, assignment):
        count = crowd.daily_impressions * hours // 24
        examples = population.examples(
            start_ms, start_ms + hours * HOUR_MS, count, assignment or msgspec.structs.replace(first, share=0)
        )
        if crawler_share:
            examples = with_crawler(examples, crawler_share, assignment or first)
        if assignment is None:
            examples.assignments = None
        examples = change(examples)
        ids = np.broadcast_to("an impression", len(examples))
        columns = examples.user_hashes, examples.time_ms, examples.listen_s, examples.rewards
        examples.limited, _ = accounts.observe(ids, *columns)
        return examples

    for day in range(-days_before - history_days, -days_before):
        observe(evaluator, shown(START_MS + day * DAY_MS, 24, None))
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
        if still_open is not None and watches_input:
            for end_ms in range(start_ms - 3 * HOUR_MS, start_ms + 1, HOUR_MS):
                closed = still_open.where(slice(*np.searchsorted(still_open.time_ms, [end_ms - HOUR_MS, end_ms])))
                doubts.observe(closed)
                steps += observe(evaluator, closed).ramp_steps
                doubts.close_period(end_ms)
        elif still_open is not None:
            steps += observe(evaluator, still_open).ramp_steps
        steps += evaluator.ramp(None)
        waited.add(evaluator.report() and evaluator.report().waiting_for)
        still_open = shown(start_ms, 4, rollout.assignment if window >= 0 else None)
    return Ramp("ramping", highest, days, waited)
