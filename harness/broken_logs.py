"""Simulated logs that break what a verdict assumes, and honest ones that only look odd. Each knows its true verdict.

They go through the real reward stage's limit on accounts, and a real learning agent. The policy `old` prefers the first
candidate and `new` the second, and the goal is streams, or else saves with a guardrail of 5% on streams.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from harness.events import START_MS
from harness.running import plan_of
from longplay.features.hashing import hash_candidate
from longplay.schemas.alerts import KINDS
from longplay.schemas.columns import objects
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.results import Counts, ListenTime
from longplay.shadow.verdicts.checks.accounts import Accounts
from longplay.stages.learn_processor import LearnProcessor

DAY_MS = 86_400_000
STREAMS = 'metric = "streamed"'
SAVES = 'metric = "saved", guardrails.streamed = 0.05'
SETTINGS = """
goal = {{{goal}, baseline = "old"}}
shadow = {{period = "2d", metrics = [] {bound}}}
learn.snapshot_every = "2d"
rewards.streamed.kind = "threshold"
rewards.saved = {{kind = "signal", signal = "saved"}}
policies.old = {{scores = "old", epsilon = 0.1}}
policies.new = {{scores = "new", epsilon = 0.1}}
"""


class Log(NamedTuple):
    """Each array has a value for every impression."""

    day: np.ndarray
    user: np.ndarray
    offered: np.ndarray
    """The candidates, as a mask with a bit for each."""
    item: np.ndarray
    propensity: np.ndarray
    streamed: np.ndarray
    saved: np.ndarray
    decision: np.ndarray
    position: np.ndarray
    goal: str = STREAMS
    false: tuple[str, ...] = ("ship",)
    """The verdicts that would be false."""
    min_propensity: float | None = None

    def where(self, rows):
        return Log(*(column[rows] for column in self[:9]), *self[9:])


def plain(random, size, rates, *, users=5000, days=28, logging=(0.5, 0.5), save_rates=0.0):
    """`rates` is each candidate's chance of a stream, and `save_rates` a stream's chance of a save."""
    user = random.integers(users, size=size)
    item = random.choice(len(logging), size, p=logging)
    streamed = random.random(size) < np.broadcast_to(rates, len(logging))[item]
    saved = streamed & (random.random(size) < np.broadcast_to(save_rates, len(logging))[item])
    offered = np.full(size, 2 ** len(logging) - 1)
    day = np.arange(size) * days / size
    none = np.zeros(size, np.int64)
    log = Log(day, user, offered, item, np.array(logging)[item], streamed, saved, none, none - 1)
    return log._replace(min_propensity=min(logging))


def assigned_once(random, users=100, size=20_000):
    """Users differ, and each has one arm for good. The policies are equal."""
    log = plain(random, size, 0, users=users)
    streamed = random.random(size) < random.beta(1, 2, users)[log.user]
    return log._replace(item=random.integers(2, size=users)[log.user], streamed=streamed, false=("ship", "reject"))


def cached(random, views=20, size=20_000):
    """Each draw is logged at so many views, which its user likes or dislikes alike. The policies are equal."""
    draws = plain(random, size // views, 0.3)
    return draws.where(np.arange(size) // views)._replace(day=np.arange(size) * 28 / size, false=("ship", "reject"))


def losing_rows(random, lost=0.4, size=60_000, rate=0.3, loser=0, played=True):
    """Some of one item's played, or unplayed, rows never come. The policies are equal."""
    log = plain(random, size, rate)
    is_lost = (log.item == loser) & (log.streamed == played) & (random.random(size) < lost)
    return log.where(~is_lost)._replace(false=("ship", "reject"))


def with_farm(random, share=0.03, size=50_000, lift=-0.2, save_rate=0.1, users=5000, goal=SAVES):
    """One account streams just what `new` prefers, and saves it if that is the goal. People save it `lift` more."""
    log = plain(
        random, size, 0.5 if goal == SAVES else 0.3, users=users, save_rates=[save_rate, save_rate * (1 + lift)]
    )
    farm = random.random(size) < share
    log.user[farm] = -1
    log.streamed[farm] = log.item[farm] == 1
    log.saved[farm] = log.streamed[farm] & (goal == SAVES)
    return log._replace(goal=goal)


def turning(random, streams=-0.5, day=21, size=50_000):
    """`new` gains streams and saves until that day, and from then on has this lift on streams."""
    before = plain(random, size, [0.5, 0.65], save_rates=[0.2, 0.25])
    chance = np.where(before.item == 1, 0.5 * (1 + streams / 0.9), 0.5)
    streamed = np.where(before.day < day, before.streamed, random.random(size) < chance)
    saved = streamed & (random.random(size) < np.where(before.item == 1, 0.25, 0.2))
    return before._replace(streamed=streamed, saved=saved, goal=SAVES)


def propensities_stopping(random, day=7, size=40_000, kept=0.0):
    """On that day `new` turns from better to worse, and all but a share of the impressions lose their propensities."""
    log = plain(random, size, 0)
    is_late = log.day >= day
    streamed = random.random(size) < np.where((log.item == 1) != is_late, 0.6, 0.3)
    return log._replace(streamed=streamed, propensity=log.propensity * (~is_late | (random.random(size) < kept)))


def shelf_streams(shelves, chances, rivalry=0.0):
    """Each card's chance of a stream. Lower slots are seen less, and a good card takes plays from all the others."""
    own = chances[shelves] * 0.75 ** np.arange(shelves.shape[1])
    return own * (1 - rivalry * (own.sum(axis=1, keepdims=True) - own))


def draw_shelves(random, count, slots, items, policy, epsilon):
    """Returns the items, candidates and propensities of an ε-greedy policy's shelves, by shelf and slot."""
    is_left = np.ones((count, items), bool)
    drawn = []
    for _ in range(slots):
        best = np.where(is_left, scores(items)[policy], -np.inf).argmax(axis=1)
        item = np.where(random.random(count) < epsilon, (random.random(is_left.shape) * is_left).argmax(axis=1), best)
        drawn.append(
            (item, is_left @ 2 ** np.arange(items), epsilon / is_left.sum(axis=1) + (1 - epsilon) * (item == best))
        )
        is_left[np.arange(count), item] = False
    return map(np.transpose, zip(*drawn, strict=True))


def shelves(random, slots=8, items=12, epsilon=0.3, count=3000, rivalry=0.0, chances=None):
    """`old` logs. `new` puts the best item first, which `old` misses, and then the worst ones. It earns less in all."""
    shown, offered, propensity = draw_shelves(random, count, slots, items, "old", epsilon)
    if chances is None:
        chances = np.insert(np.linspace(0.5, 0.02, items - 1), 1, 0.6)
    streamed = random.random(shown.shape) < shelf_streams(shown, chances, rivalry)
    decision = np.arange(1, count + 1).repeat(slots)
    columns = offered.ravel(), shown.ravel(), propensity.ravel(), streamed.ravel(), 0 * streamed.ravel()
    user = random.integers(5000, size=count).repeat(slots)
    return Log(decision * 28 / count, user, *columns, decision, np.tile(np.arange(slots) + 1, count))


def losing_slots(random, lost=0.3, position=1, count=20_000):
    """Shelves of two equal items, of which one's played rows at that position may never come."""
    log = shelves(random, slots=2, items=3, epsilon=1, count=count, chances=np.full(3, 0.3))
    is_lost = (log.item != 1) & log.streamed & (log.position == position) & (random.random(len(log.day)) < lost)
    return log.where(~is_lost)._replace(false=("ship", "reject"))


def unequal(random, users=5000, size=60_000, **keys):
    """Activity is lognormal with σ = 1.5, one user in a thousand is 30 times as active again. Each has own rates."""
    log = plain(random, size, 0, **keys)
    activity = random.lognormal(0, 1.5, users) * np.where(random.random(users) < 0.001, 30, 1)
    user = random.choice(users, size, p=activity / activity.sum())
    streamed = random.random(size) < 0.7 * random.beta(2, 3, users)[user]
    saved = streamed & (random.random(size) < 0.3 * random.beta(1, 3, users)[user])
    return log._replace(user=user, streamed=streamed, saved=saved, false=("ship", "reject"))


def rounded(random, logging=(1 / 3,) * 3, size=60_000):
    log = plain(random, size, 0.3, logging=logging)
    return log._replace(propensity=log.propensity.round(2), false=("ship", "reject"))


def of_users(random, users, size=30_000, **keys):
    """With no number of users, each row is a stranger."""
    log = plain(random, size, 0.3, users=users or 1, **keys)
    return log._replace(user=log.user if users else np.arange(size), false=("ship", "reject"))


def equal_shelves(random, slots=2, items=4, epsilon=0.5, count=10_000):
    return shelves(random, slots, items, epsilon, count, chances=np.full(items, 0.3))._replace(false=("ship", "reject"))


_GREEDY = (0.91, *[0.01] * 9)
HONEST = {
    "5,000 very unequal users": unequal,
    "200 very unequal users": lambda random: unequal(random, users=200),
    "the same, ε-greedy over ten": lambda random: unequal(random, users=200, logging=_GREEDY),
    "1/3 logged as 0.33": rounded,
    "1/30 logged as 0.03": lambda random: rounded(random, logging=(28 / 30, 1 / 30, 1 / 30)),
    "one user": lambda random: of_users(random, 1),
    "one user, ε-greedy over ten": lambda random: of_users(random, 1, logging=_GREEDY),
    "no user": lambda random: of_users(random, None),
    "a propensity of 0.001, and no bound": lambda random: of_users(random, 5000, logging=(0.999, 0.001))._replace(
        min_propensity=None
    ),
    "shelves of 2": equal_shelves,
    "shelves of 8": lambda random: equal_shelves(random, 8, 12, 0.3, 3000),
}
"""In each the two policies are equal."""


def scores(items):
    """`old` ranks the items in order, but the second last. `new` has that first, and the rest backwards."""
    old = -np.arange(items, dtype=float)
    old[1] = -items
    return {"old": old, "new": -old}


@cache
def _candidates(offered, items):
    listed = [item for item in range(items) if offered >> item & 1]
    own = scores(items)
    features = b"".join(hash_candidate(str(item), {}) for item in listed)
    return features, [{name: own[name][item].item() for name in own} for item in listed]


def examples_of(log):
    size = len(log.day)
    made = Examples.none(0, None)
    made.time_ms = START_MS + (log.day * DAY_MS).astype(np.int64)
    made.progress = Progress(0, int(made.time_ms[-1]) + 1, Counts(), ListenTime(None, None))
    made.propensity = log.propensity
    made.chosen = np.bitwise_count(log.offered & (2**log.item - 1)).astype(np.int64)
    masks, which = np.unique(log.offered, return_inverse=True)
    sets = [_candidates(mask, int(masks.max()).bit_length()) for mask in masks.tolist()]
    made.candidate_sets = CandidateSets.of([features for features, _ in sets], [own for _, own in sets])[which]
    made.policy = objects([""] * size)
    made.listen_s = 60.0 * log.streamed
    made.decision = log.decision
    made.position = log.position
    made.dropped_candidates = np.zeros(size, np.int64)
    made.rewards = {"streamed": 1.0 * log.streamed, "saved": 1.0 * log.saved}
    mixed = (log.user + 7).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    made.user_hashes = ((mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(9)).astype(
        np.int64
    )
    return made


def learner_for(log):
    bound = f", min_propensity = {log.min_propensity}" if log.min_propensity else ""
    return LearnProcessor(plan_of(SETTINGS.format(goal=log.goal, bound=bound)), "learn", b"")


class Look(NamedTuple):
    summary: object
    alerts: list
    """Those that have been raised so far, but for drift."""

    @property
    def verdict(self):
        return self.summary.goal.policies["new"]


def watch(log, looks=1) -> Iterator[Look]:
    made = examples_of(log)
    learner = learner_for(log)
    ids = np.char.add("i", np.arange(len(made)).astype(str))
    accounts = Accounts.empty(["saved", "streamed"])
    made.limited, alerts = accounts.observe(ids, made.user_hashes, made.time_ms, made.listen_s, made.rewards)
    stops = np.linspace(0, len(made), looks + 1).astype(int).tolist()
    for start, stop in pairwise(stops):
        outputs = learner.step(made.rows(start, stop))
        alerts += [alert for output in outputs for alert in output.alerts if not KINDS[alert.kind].is_drift]
        yield Look(learner.summary(), sorted(alerts, key=lambda alert: alert.time))


def at_the_end(log) -> Look:
    [look] = watch(log)
    return look
