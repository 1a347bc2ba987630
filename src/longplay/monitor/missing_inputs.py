"""Alerts for a policy, a goal or a segment that does not get what it needs from the examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from longplay.config.plan import Plan
from longplay.monitor.absence import Absence
from longplay.monitor.input_alerts import RecentShare
from longplay.schemas.alerts import (
    MISSING_GOAL,
    MISSING_NAMES,
    MISSING_PROPENSITIES,
    MISSING_REWARD,
    MISSING_SCORES,
    MISSING_SEGMENT,
    Alert,
    Kind,
)
from longplay.schemas.columns import Array, Ints
from longplay.schemas.errors import suggest
from longplay.schemas.events import SentScores
from longplay.schemas.impressions import ScoreLists
from longplay.schemas.labels import NONE
from longplay.schemas.packed import Examples
from longplay.schemas.standing import Standing
from longplay.schemas.times import NEVER_MS

_PATIENCE = {
    MISSING_GOAL: 5000,
    MISSING_PROPENSITIES: 1000,
    MISSING_SEGMENT: 1000,
    MISSING_NAMES: 1000,
}
"""How many examples in a row may come without something before that raises an alert. A goal may be rare."""


class _Expected(NamedTuple):
    """Something that the settings need at least some examples to have."""

    kind: Kind
    subject: str
    seen: Callable[[Examples], Array]
    message: str
    is_needed: bool = True
    """If this is false, its absence raises an alert only after it has come at least once."""

    @property
    def key(self) -> str:
        return f"{self.kind.name}/{self.subject}"


class MissingScores(Struct):
    """The recent share of decisions in which no candidate has the score that one policy ranks by."""

    share: RecentShare = field(default_factory=RecentShare)
    checked_ms: int = NEVER_MS

    def observe(self, policy: str, name: str, scores: Sequence[SentScores], time_ms: int) -> str | None:
        """Counts a server's decisions that have several candidates, and returns a message if the alert begins."""
        lacking = [each for each in scores if all(candidate.get(name) is None for candidate in each)]
        if not self._rises(len(lacking), len(scores), time_ms):
            return None
        return self._message(policy, name, sent=chain.from_iterable(lacking[-1]) if lacking else ())

    def observe_logged(self, policy: str, name: str, scores: ScoreLists, time_ms: int) -> str | None:
        """Does the same for logged impressions."""
        has_score = scores.has(name)
        lacking = np.flatnonzero(~has_score)
        if not self._rises(len(lacking), len(has_score), time_ms):
            return None
        return self._message(policy, name, sent=scores[lacking[-1:]].name.values)

    def _rises(self, lacking: int, decisions: int, time_ms: int) -> bool:
        share = self.share
        elapsed_ms = max(time_ms - self.checked_ms, 0)
        self.checked_ms = time_ms
        return share.rises(share.faults_seen + lacking, share.total_seen + decisions, elapsed_ms, fewest=1)

    def _message(self, policy: str, name: str, sent: Iterable[str]) -> str:
        """`sent` are the names of the scores that the last such decision had."""
        message = (
            f"[policies.{policy}] ranks by scores.{name}, and in {self.share} of recent decisions no candidate has that"
            " score, so there it chooses at random, or by its model alone if that is its base_score. Send it with the"
            " candidates, or correct its name in the settings."
        )
        others = sorted({other[:80] for other in sent} - {name})
        return f"{message} {suggest(name, others)}" if others else message


class MissingInputs(Struct):
    """Tracks what the policies of one learning agent lacked in the latest examples."""

    rewards: list[str] = []
    """The rewards that the latest examples lacked."""
    scores: dict[str, MissingScores] = {}
    """The share of decisions without scores, for each policy that ranks by them."""
    absences: dict[str, Absence] = {}
    """The run of examples without each `_Expected`, by its key."""
    optional: list[str] = []
    """The keys of those that are missed only once they have come."""

    def follow(self, plan: Plan, agent: str) -> None:
        """Keeps what the settings still name, and starts to watch what is new in them."""
        self.rewards = [name for name in self.rewards if name in plan.rewards_used(agent)]
        ranking = [name for name in plan.learners[agent] if plan.policies[name].rule.sent_score]
        self.scores = {name: self.scores.get(name) or MissingScores() for name in ranking}
        self.absences = {each.key: self.absences.get(each.key) or Absence() for each in _expected(plan, agent)}
        self.optional = [each.key for each in _expected(plan, agent) if not each.is_needed]

    def standing(self) -> Standing:
        standing = Standing()
        standing[MISSING_REWARD] = bool(self.rewards)
        standing[MISSING_SCORES] = any(each.share.standing for each in self.scores.values())
        missed = {key: each for key, each in self.absences.items() if each.seen or key not in self.optional}
        for kind, patience in _PATIENCE.items():
            absences = [each for key, each in missed.items() if key.startswith(kind.name)]
            standing[kind] = any(each.is_too_long(patience) for each in absences)
        return standing

    def observe(self, plan: Plan, agent: str, examples: Examples, candidates: Ints) -> list[Alert]:
        """Returns the alerts that begin with these examples. `candidates` is how many candidates each has."""
        time_ms = int(examples.time_ms[0])
        before = self.rewards
        alerts = []
        self.rewards = [name for name in plan.rewards_used(agent) if name not in examples.rewards]
        for name in self.rewards:
            if name not in before:
                alerts.append(MISSING_REWARD.alert(time_ms, _waits_for(name, agent), about=f"{agent}/{name}"))
        for policy, missing in self.scores.items():
            sets = examples.candidate_sets
            is_later_card = sets.is_card & (examples.position > 1)
            scores = sets.scores[sets.number[examples.evaluable & (candidates > 1) & ~is_later_card]]
            if message := missing.observe_logged(policy, plan.policies[policy].rule.sent_score or "", scores, time_ms):
                alerts.append(MISSING_SCORES.alert(time_ms, message, about=policy))
        for expected in _expected(plan, agent):
            alerts += self._watch(expected, examples)
        return alerts

    def _watch(self, expected: _Expected, examples: Examples) -> Iterator[Alert]:
        """Any slot may earn a reward. All else comes to a whole page or not at all, and counts by its first slot."""
        rows = np.arange(len(examples)) if expected.kind is MISSING_GOAL else np.flatnonzero(~examples.is_later_slot)
        seen = expected.seen(examples)[rows]
        for row, absence in self.absences[expected.key].add_many(seen, _PATIENCE[expected.kind]):
            if absence.seen or expected.is_needed:
                message = f"None of the {absence.run_text} impressions {expected.message}"
                yield expected.kind.alert(int(examples.time_ms[rows[row]]), message, about=expected.subject)


def _expected(plan: Plan, agent: str) -> Iterator[_Expected]:
    """Yields what this agent watches for."""
    for name in plan.learners[agent]:
        if plan.policies[name].features != "named":
            continue
        message = (
            f"has the features by name, so [policies.{name}] learns nothing. They come a window after the workers of"
            " intake and reward have these settings. Restart those that do not."
        )
        yield _Expected(kind=MISSING_NAMES, subject=name, seen=_have_names, message=message)
    if agent != "learn":  # every agent reads the same examples, so one watches for what all of them need
        return
    goal_metrics = plan.settings.goal.limits if plan.settings.goal else {}
    for metric in goal_metrics:
        message = (
            f"has earned any {metric}, which [goal] names, so they judge no policy. Check [rewards.{metric}], and"
            " that the stream ends carry its signal under that name. If it is just very rare, wait."
        )
        yield _Expected(kind=MISSING_GOAL, subject=metric, seen=partial(_has_reward, metric), message=message)
    if plan.settings.goal or plan.policies:
        message = (
            'has a propensity and candidates, so they judge no policy, and tune no blend = "auto". Log both, and check'
            " that no schema has renamed them. Without them, `longplay study` can still tune a blend."
        )
        is_needed = plan.settings.goal is not None
        yield _Expected(
            kind=MISSING_PROPENSITIES,
            subject="goal",
            seen=lambda examples: examples.propensity > 0,
            message=message,
            is_needed=is_needed,
        )
    for name in plan.segments:
        message = (
            f'has "{name}" in its context, which [shadow] segments names. Check the name: a column of [log] users is'
            ' "user.NAME". If the name is right, restart intake and reward with these settings.'
        )
        yield _Expected(kind=MISSING_SEGMENT, subject=name, seen=partial(_has_segment, name), message=message)


def _has_reward(name: str, examples: Examples) -> Array:
    return examples.rewards.get(name, np.zeros(len(examples))) > 0


def _has_segment(name: str, examples: Examples) -> Array:
    labels = examples.segments.get(name)
    return np.zeros(len(examples), bool) if labels is None else np.asarray((labels != "") & (labels != NONE))


def _waits_for(reward: str, agent: str) -> str:
    return (
        f"The examples that {agent} reads lack [rewards.{reward}] as its settings define it. Until they have it, no"
        " policy learns it, none that would is evaluated, and none is evaluated on it. Restart the agent reward with"
        " the same settings. If that is done, this ends with the examples from before the restart."
    )


def _have_names(examples: Examples) -> Array:
    sets = examples.candidate_sets
    have_names = np.zeros(len(examples), bool) if examples.named is None else examples.named.astype(bool)
    return have_names if sets.shelves is None else have_names | sets.shelves.named.astype(bool)[sets.number]
