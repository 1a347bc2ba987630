"""This module evaluates the declared policies in a study: their blends, their tuning, the goal and the segments."""

from collections.abc import Mapping

import numpy as np

from longplay.answer.goal_sentence import best_first
from longplay.answer.head_to_head_sentence import too_few_events
from longplay.answer.winner_sentence import HEADLINES
from longplay.bandit.exploration import EpsilonGreedy
from longplay.schemas.columns import Array, Floats
from longplay.schemas.goal import Goal, PolicyVerdict, RelativeLift, SegmentEstimate, Segments, Tuning
from longplay.schemas.study import DECLARED
from longplay.schemas.summary import LOGGED
from longplay.shadow.estimates.segments import SegmentValues, segment_labels
from longplay.shadow.tuning.blend_search import FEWEST_EVENTS, START, BlendSearch, Estimated
from longplay.shadow.verdicts.goal import GoalSettings, conclude, never_seen
from longplay.shadow.verdicts.rules import policy_verdict
from longplay.studies.bootstrap import MIN_USERS, Draws
from longplay.studies.design import Design
from longplay.studies.evaluation import Evaluation
from longplay.studies.intervals import ALPHA, Level, known
from longplay.studies.rankers import MAX_SCORES, ServedRankers, Weighted, score_names
from longplay.studies.sample import Sample
from longplay.studies.scoring import Scored, score_part
from longplay.studies.service_run import ServiceRun
from longplay.studies.suggested_settings import settings_for_blend

_SEGMENT_EVENTS = 10
"""The fewest events for a segment's interval. With fewer, the resamples vary too little."""
_NO_MEASURE = f"Fewer than {MIN_USERS} users have two impressions to rank, and no propensities can be relied on."


class DeclaredPolicies:
    """These are the policies in the settings that rank by their models or by logged scores, or choose uniformly.

    Each is evaluated as the greedy policy on the snapshots of a run of the service.
    """

    def __init__(self, design: Design, run: ServiceRun) -> None:
        self._design = design
        self._run = run
        self._plan = design.declared
        self._goal = design.declared.settings.goal
        self._weights = {name: policy.weights for name, policy in design.policies.items()}
        self._tunings: dict[str, Tuning] = {}
        self._baseline = self._goal.baseline if self._goal and self._goal.baseline in self._weights else LOGGED

    @property
    def rankers(self) -> dict[str, Weighted]:
        """Each policy with its weights, by its key as a ranker."""
        return {_as_model(name): Weighted(name, weights) for name, weights in self._weights.items()}

    @property
    def left_out(self) -> str | None:
        """The sentence on the policies that a study cannot rank, if there are any."""
        names = ", ".join(name for name in self._plan.policies if name not in self._weights)
        return f"A study leaves out {names}, which would pick an item without scoring it." if names else None

    def tune(self, part: Sample, rewards: Mapping[str, Floats], position: int) -> None:
        """Chooses the weights of each policy with `blend = "auto"`.

        The run goes through the training `part`, and the blends are tried on the last third of that.
        """
        goal = self._goal
        policies = self._plan.policies
        models = self._design.models
        tuned = [name for name in self._weights if policies[name].tuned]
        if not (goal and tuned):
            return
        searches = {name: BlendSearch(goal, policies[name].blend, self._plan.proxies) for name in tuned}
        means = {name: float(rewards[model].mean()) for name, model in models.items() if rewards[model].any()}
        blends = {key: each for key, each in self.rankers.items() if each.policy == self._baseline}
        for name, search in searches.items():
            blends |= {f"{name}/{step}": Weighted(name, search.blend(step, means)) for step in search.steps}
        cut = int(np.searchsorted(part.time_ms, part.time_ms[len(part) * 2 // 3]))
        if not cut:
            note = "It keeps its first weights, since the training part cannot be split by time."
            self._tunings = dict.fromkeys(tuned, Tuning(note))
            return
        tried = part[cut:]
        scored = Scored(tried, ServedRankers(self._design, self._run, blends, score_names(tried)[:MAX_SCORES]))
        score_part(self._run, cut, position, scored)
        metrics = {metric: rewards[models[metric]][cut:] for metric in goal.limits}
        trial = Evaluation(scored, metrics, corrects_slots=True, exposures=self._design.exposures)
        for name, search in searches.items():
            self._choose(name, search, means, trial)

    @property
    def comparisons(self) -> int:
        """The number of lifts that the goal decides on."""
        if self._goal is None:
            return 0
        return len(self._weights.keys() - {self._baseline}) * len(self._goal.limits)

    def goal(self, test: Evaluation, level: Level, impressions: int) -> Goal | None:
        """Returns the verdicts on the goal, if there is one. `impressions` are those of the whole log."""
        if self._goal is None:
            return None
        goal = GoalSettings(metric=self._goal.metric, guardrails=self._goal.guardrails, baseline=self._baseline)
        names = [name for name in self._weights if name != goal.baseline]
        key = self.measure(test)
        verdicts = {name: self._verdict(goal, name, key, level, test, impressions) for name in names}
        notes = [f"The lifts are in {HEADLINES[key]}, on the test part, with no exploration."] if key else []
        if self.left_out:
            notes.append(self.left_out)
        return conclude(goal, verdicts, ALPHA, " ".join(notes) or None)

    def settings(self, goal: Goal) -> str | None:
        """Returns what to declare to run the leading policy in shadow.

        That is empty if it is declared already, and None if no policy leads.
        """
        if not goal.policies:
            return None
        name = best_first(goal)[0]
        leader = goal.policies[name]
        if leader.verdict == "reject" or leader.reason:
            return None
        return settings_for_blend(self._design, name, leader.blend) if leader.tuning else ""

    def segments(self, test: Evaluation, level: Level) -> Segments:
        key = self.measure(test)
        found = Segments()
        if key is None:
            return found
        used = test.used(key)
        for feature in self._plan.segments:
            values = SegmentValues()
            found[feature] = {}
            places = values.places(segment_labels(test.part.feature_values, feature, len(test.part)))
            for value, place in values.in_order():
                rows = (places == place) & used
                if rows.any():
                    found[feature][value] = self._in_segment(test, key, rows, level)
        return found

    def _in_segment(
        self, test: Evaluation, key: str, rows: Array, level: Level
    ) -> dict[str, dict[str, SegmentEstimate]]:
        metrics = self._plan.metrics
        enough = len(np.unique(test.part.user[rows])) >= MIN_USERS
        baselines = test.draws(_as_model(self._baseline), key, metrics, rows)
        found: dict[str, dict[str, SegmentEstimate]] = {}
        for name in self._weights:
            found[name] = {}
            support = self._support(test, _as_model(name), key, rows)
            draws = test.draws(_as_model(name), key, metrics, rows)
            for metric, own, base in zip(metrics, draws, baselines, strict=True):
                lift = level.lift(own, base)
                has_interval = enough and base[0] * support >= _SEGMENT_EVENTS
                found[name][metric] = SegmentEstimate(
                    n=int(rows.sum()),
                    snips=known(own[0]),
                    lift=known(lift.lift),
                    lower=known(lift.lower) if has_interval else None,
                    upper=known(lift.upper) if has_interval else None,
                )
        return found

    def measure(self, part: Evaluation) -> str | None:
        """Returns the key of the measure that decides, which depends on how reliable the baseline's weights are.

        The logged policy's own weights are always 1, so in its place the first model's are checked.
        """
        checked = next(iter(part.scores)) if self._baseline == LOGGED else _as_model(self._baseline)
        return part.deciding_measure(checked)

    def _support(self, part: Evaluation, model: str, key: str, rows: Array | None = None) -> float:
        """Returns how many impressions a lift is worth. Times the baseline's value, that is the events to expect."""
        return min(part.support(model, key, rows), part.support(_as_model(self._baseline), key, rows))

    def _not_comparable(self, name: str) -> str | None:
        """Says why the greedy choice against this study's baseline tells too little about the declared policy."""
        assert self._goal
        if self._baseline != self._goal.baseline:
            return (
                f"A study cannot evaluate the baseline {self._goal.baseline}, so these lifts are over the logged"
                " traffic. If that is what you want, remove [goal] baseline."
            )
        policy = self._plan.policies[name]
        baseline = self._plan.policies.get(self._baseline)
        explore = policy.rule.explore
        is_near_greedy = isinstance(explore, EpsilonGreedy) and explore.epsilon <= 0.1 and not policy.rule.floor
        explores_alike = baseline and (baseline.rule.explore, baseline.rule.floor) == (explore, policy.rule.floor)
        if is_near_greedy or not explore.needs or explores_alike:
            return None
        return "A study values its greedy choice, and leaves out what its way to explore would cost. Run a backtest."

    def _choose(self, name: str, search: BlendSearch, means: Mapping[str, float], trial: Evaluation) -> None:
        """Sets a tuned policy's weights to the best blend in the trial, and notes how they were chosen."""
        key = self.measure(trial)
        metrics = list(trial.metrics)
        if key is None:
            self._tunings[name] = Tuning(f"It keeps its first weights. {_NO_MEASURE}")
            return
        baseline = np.array(trial.draws(_as_model(self._baseline), key, metrics))
        draws = np.array([trial.draws(f"{name}/{step}", key, metrics) for step in search.steps])
        draws[[not search.blend(step, means) for step in search.steps]] = np.nan
        if not baseline[0, 0] * self._support(trial, f"{name}/{START}", key) >= FEWEST_EVENTS:
            self._tunings[name] = Tuning(search.too_few_events())
            return
        lifts = _estimated(draws - baseline, baseline)
        gains_over_start = _estimated(draws - draws[0], baseline)
        tuning = search.choose(lifts, gains_over_start, means)
        self._tunings[name] = tuning
        self._weights[name] = tuning.chosen.blend if tuning.chosen else search.start

    def _verdict(
        self, goal: GoalSettings, name: str, key: str | None, level: Level, test: Evaluation, impressions: int
    ) -> PolicyVerdict:
        model = _as_model(name)
        baseline = _as_model(goal.baseline)
        lifts = dict.fromkeys(goal.limits, RelativeLift(relative=None, lower=None, upper=None))
        n = int(test.used(key).sum()) if key else 0
        reason: str | None = _NO_MEASURE
        if key:
            own = dict(zip(lifts, test.draws(model, key, list(lifts)), strict=True))
            base = dict(zip(lifts, test.draws(baseline, key, list(lifts)), strict=True))
            lifts = {metric: level.relative(own[metric], base[metric]) for metric in lifts}
            support = self._support(test, model, key)
            events = {metric: each[0] * support for metric, each in base.items()}
            reason = test.unreliable(model, key) or test.unreliable(baseline, key)
            reason = reason or _too_few_events(goal.baseline, lifts, events, n)

        verdict = policy_verdict(
            goal,
            lifts,
            n=n,
            impressions=impressions,
            reason=reason or self._not_comparable(name),
            traffic_needed=lambda claim: level.traffic_needed(own[claim.metric], base[claim.metric], claim),
            doubt=lambda claim: test.doubt(model, baseline, key or "", claim),
        )
        verdict.needs_change = not reason and self._not_comparable(name) is not None
        verdict.blend = self._weights[name]
        verdict.tuning = self._tunings.get(name)
        return verdict


def _as_model(policy: str) -> str:
    """Returns the key that a policy has among the study's rankers."""
    return policy if policy == LOGGED else DECLARED + policy


def _estimated(lead: Draws, baseline: Draws) -> Estimated:
    """Returns a lead as a share of the baseline's value, with its standard error. The draws are on the last axis."""
    value = np.where(baseline[..., :1] > 0, baseline[..., :1], np.nan)
    share = lead[..., :1] / value
    residuals = (lead - share * baseline) / value
    return Estimated(mean=share[..., 0], error=residuals[..., 1:].std(axis=-1))


def _too_few_events(
    baseline: str, lifts: Mapping[str, RelativeLift], events: Mapping[str, float], n: int
) -> str | None:
    """Says why the lifts rest on too few events, if they do. `events` has their number for each metric."""
    for metric, lift in lifts.items():
        if lift.relative is None:
            return never_seen(baseline, metric, n)
    for metric, count in events.items():
        if count < FEWEST_EVENTS:
            return too_few_events(metric, count, FEWEST_EVENTS)
    return None
