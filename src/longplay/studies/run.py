"""The experiment: split by time, train a model on each reward, and evaluate them all on the same metrics."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from longplay.bandit.snapshot import Blend, blended
from longplay.files import Log
from longplay.schemas.errors import LongplayError
from longplay.schemas.study import BASELINE, POLICY, RANKING, Measure, Model, Study
from longplay.schemas.times import rfc3339
from longplay.shadow.verdicts.rules import Claim
from longplay.studies.design import Design
from longplay.studies.evaluation import Evaluation
from longplay.studies.goal import DeclaredPolicies
from longplay.studies.matrix import Vocabulary
from longplay.studies.measures import Draws, Level, are_tied, verdict
from longplay.studies.rewards import fit_rewards
from longplay.studies.sample import Reading, Sample
from longplay.studies.scores import write_scores
from longplay.studies.trees import Trees, predictor, train

MAX_EVENTS = 20_000_000
MIN_STREAMS = 100
_NO_CONTEXT = (
    "No model sees the user, since the log has no context or user features and a user's id is not a feature. So each"
    " ranks the items alike for everyone, and two that favour the same items differ by 0.0%. Give the impressions a"
    " context: for a table, [log] context or users."
)


def run_study(
    log: Log,
    design: Design,
    trained: Callable[[int], None] = lambda models: None,
    say: Callable[[str], None] = lambda message: None,
    scores_file: Path | None = None,
) -> Study:
    """`say` gets the first few dead letters and the warnings, and `trained` the number of models so far."""
    if len(log) > MAX_EVENTS:
        raise LongplayError(
            f"The log has {len(log):,} events, and a study holds at most {MAX_EVENTS:,} in memory. Keep some of its"
            " users with all their events. For a table, [log] sample = 0.1 does so."
        )
    reading = Reading(log, design.plan, feature_names=True)
    sample = reading.sample()
    summary = reading.pipeline.summary()
    for message in reading.run_warnings.about(summary, "`longplay backtest --out DIR` keeps them all."):
        say(message)
    if sample is None:
        raise LongplayError("The log has no usable impression. Run longplay backtest --out DIR to see every cause.")
    cut = _cut(sample)
    rewards, groupings = fit_rewards(design, sample, cut)

    vocabulary = Vocabulary(sample.features[:cut], sample.position)
    trees: dict[str, Trees] = {}
    models = train(vocabulary.as_logged(sample.features[:cut]), [reward[:cut] for reward in rewards.values()])
    for name, each in zip(rewards, models, strict=True):
        trees[name] = each
        trained(len(trees))

    policies = DeclaredPolicies(design)
    policies.tune(log, sample[:cut], {name: reward[:cut] for name, reward in rewards.items()}, vocabulary)
    metrics = {metric: rewards[name][cut:] for metric, name in design.metrics.items()}
    test = Evaluation(log, design.plan, sample[cut:], vocabulary, predictor(trees, policies.blends), metrics)
    blends = {name: {name: 1.0} for name in trees} | policies.listed
    labels = design.labels | {name: f"[{name}]" for name in policies.listed}
    found = {name: test.measures(name) for name in blends}
    level = Level.over((len(found) - 1) * len(metrics) + policies.comparisons)

    names, notes = vocabulary.names(sample.features[:cut], reading.names), test.notes(list(blends))
    if not any(name.startswith("context.") for name in names):
        notes.append(_NO_CONTEXT)
    importance = {name: each.importance(names) for name, each in trees.items()}
    results = {}
    for name, blend in blends.items():
        mean_reward = float(blended(blend, lambda model: rewards[model][:cut]).mean())
        measures = _measures(found[name], found[BASELINE], level)
        results[name] = Model(
            label=labels[name],
            mean_reward=mean_reward,
            metrics=measures,
            evidence=test.evidence(name),
            importance=_importance(blend, importance),
        )
    if scores_file:
        write_scores(scores_file, Reading(log, design.plan), test, list(blends))

    key = test.deciding_measure(BASELINE)
    goal = policies.goal(test, level, len(sample))

    def doubt(model: str, claim: Claim) -> str | None:
        return test.doubt(model, BASELINE, key or "", claim)

    verdicts = {metric: verdict(metric, key, found, labels, level, doubt) for metric in metrics}
    notes += test.ties(list(trees), [metric for metric in metrics if key and are_tied(metric, key, found)])
    winners = [each.winner for each in verdicts.values() if each.winner]
    settings = design.settings_for(name for name in winners if name in trees) if winners else None
    counts = cut, len(test.part), rfc3339(int(test.part.time_ms[0])), test.ranked_users
    return Study(
        goal,
        *counts,
        summary.duplicates,
        summary.dead_letters,
        groupings,
        results,
        notes,
        verdicts,
        policies.settings(goal) if goal and goal.policies else settings,
        list(reading.run_warnings.warnings(summary)),
        policies.segments(test, level),
        "decisions" if test.ranks_slates else "users",
    )


def _measures(
    own: dict[str, dict[str, Draws]], baseline: dict[str, dict[str, Draws]], level: Level
) -> dict[str, dict[str, Measure]]:
    return {
        metric: {
            key: level.measure(draws[key], baseline[metric].get(key, np.full_like(draws[key], np.nan)))
            for key in (*RANKING, *POLICY)
            if key in draws
        }
        for metric, draws in own.items()
    }


def _importance(blend: Blend, by_model: dict[str, dict[str, float]]) -> dict[str, float]:
    shares: defaultdict[str, float] = defaultdict(float)
    for model, weight in blend.items():
        for feature, share in by_model[model].items():
            shares[feature] += share * (weight / sum(blend.values()))
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def _cut(sample: Sample) -> int:
    """The number of the first test impression. Those of one instant stay together."""
    cut = int(np.searchsorted(sample.time_ms, sample.time_ms[len(sample) * 3 // 4]))
    if cut == 0 and len(sample) > 1:
        raise LongplayError("Most impressions have the same time, so the log cannot be split by it. Check the times.")
    if (streams := np.count_nonzero(sample.listen_s[:cut])) < MIN_STREAMS:
        raise LongplayError(
            f"The first three quarters of the log have {streams} streams, and a study needs {MIN_STREAMS} to train on."
            " Use a longer log, and check that it has its listening times."
        )
    return cut
