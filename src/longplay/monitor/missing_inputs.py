"""Alerts for a policy that does not get what it needs: its reward in the examples, or its scores in the candidates."""

import re
from collections.abc import Sequence
from functools import lru_cache

import msgspec
import numpy as np
from msgspec import Struct, field

from longplay.config.plan import Plan
from longplay.monitor.input_alerts import RecentShare
from longplay.schemas.columns import Ints
from longplay.schemas.errors import suggest
from longplay.schemas.packed import Examples
from longplay.schemas.results import Alert, AlertKind
from longplay.schemas.times import NEVER_MS, rfc3339


class MissingScores(Struct):
    """The recent share of decisions in which no candidate has the score that one policy ranks by."""

    share: RecentShare = field(default_factory=RecentShare)
    checked_ms: int = NEVER_MS

    def observe(self, policy: str, name: str, scores: Sequence[bytes], time_ms: int) -> str | None:
        """`scores` are those of decisions with several candidates. Returns a message when the alert begins."""
        share, has_score = self.share, _score_finder(name).search
        lacking = [text for text in scores if not has_score(text)]
        elapsed_ms, self.checked_ms = max(time_ms - self.checked_ms, 0), time_ms
        if not share.rises(share.faults_seen + len(lacking), share.total_seen + len(scores), elapsed_ms, fewest=1):
            return None
        candidates = msgspec.json.decode(lacking[-1] if lacking and lacking[-1] else b"[]")
        sent = sorted({other[:80] for candidate in candidates for other in candidate} - {name})
        return (
            f"[policies.{policy}] ranks by scores.{name}, and in {share} of recent decisions no candidate has that"
            f' score, so there it chooses at random. Send it with the candidates, or correct "scores" in the settings.'
            + (f" {suggest(name, sent)}" if sent else "")
        )


@lru_cache(128)
def _score_finder(name: str) -> re.Pattern[bytes]:
    """Validation writes all scores in one form, so a search is exact, and spares decoding them a second time."""
    return re.compile(rb"[{,]%b:(?!null)" % re.escape(msgspec.json.encode(name)))


class MissingInputs(Struct):
    """What the policies of one learning agent lacked in the latest examples."""

    rewards: list[str] = []
    scores: dict[str, MissingScores] = {}
    """By policy."""

    def follow(self, plan: Plan, agent: str) -> None:
        """Keep what the settings still name."""
        self.rewards = [name for name in self.rewards if name in plan.rewards_used(agent)]
        ranking = [name for name in plan.learners[agent] if plan.policies[name].rule.scores]
        self.scores = {name: self.scores.get(name) or MissingScores() for name in ranking}

    def standing(self) -> dict[AlertKind, bool]:
        scores = any(each.share.standing for each in self.scores.values())
        return {"missing_reward": bool(self.rewards), "missing_scores": scores}

    def observe(self, plan: Plan, agent: str, examples: Examples, candidates: Ints) -> list[Alert]:
        """`candidates` is how many each example has."""
        time_ms, before, alerts = int(examples.time_ms[0]), self.rewards, []
        self.rewards = [name for name in plan.rewards_used(agent) if name not in examples.rewards]
        for name in self.rewards:
            if name not in before:
                alerts.append(_alert("missing_reward", f"{agent}/{name}", time_ms, _waits_for(name, agent)))
        for policy, missing in self.scores.items():
            scores = examples.scores[np.flatnonzero((examples.propensity > 0) & (candidates > 1))].tolist()
            if message := missing.observe(policy, plan.policies[policy].rule.scores or "", scores, time_ms):
                alerts.append(_alert("missing_scores", policy, time_ms, message))
        return alerts


def _waits_for(reward: str, agent: str) -> str:
    return (
        f"The examples that {agent} reads lack [rewards.{reward}] as its settings define it. Until they have it, no"
        " policy learns it, none that would is evaluated, and none is evaluated on it. Restart the join with the same"
        " settings. If that is done, this ends with the examples from before the restart."
    )


def _alert(kind: AlertKind, subject: str, time_ms: int, message: str) -> Alert:
    return Alert(f"{kind}/{subject}/{time_ms}", rfc3339(time_ms), kind, "warning", message)
