"""The experiment: split by time, train a model on each reward, and evaluate them all on the same metrics."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from longplay.files import Log
from longplay.schemas.errors import LongplayError
from longplay.schemas.times import rfc3339
from longplay.study.design import Design
from longplay.study.matrix import Vocabulary
from longplay.study.measures import MIN_USERS, Bootstrap, Counterfactual, Draws, Ranking, measure, verdict
from longplay.study.policies import probabilities_by_model
from longplay.study.results import BASELINE, POLICY, RANKING, Evidence, Model, Study
from longplay.study.rewards import fit_rewards
from longplay.study.sample import Reading, Sample
from longplay.study.trees import Trees, train

MAX_EVENTS = 20_000_000
MIN_STREAMS = 100
_NO_CONTEXT = (
    "No model sees the user, since the log has no context or user features and a user's id is not a feature. So each"
    " ranks the items alike for everyone, and two that favour the same items differ by 0.0%. Give the impressions a"
    " context: for a table, [log] context or users."
)

_Found = dict[str, dict[str, dict[str, Draws]]]
"""By model, metric and measure."""


def run_study(
    log: Log,
    design: Design,
    trained: Callable[[int], None] = lambda models: None,
    say: Callable[[str], None] = lambda message: None,
) -> Study:
    """`say` gets the first few dead letters and the warnings, and `trained` the number of models so far."""
    if len(log) > MAX_EVENTS:
        raise LongplayError(
            f"The log has {len(log):,} events, and a study holds at most {MAX_EVENTS:,} in memory. Keep some of its"
            " users with all their events. For a table, [log] sample = 0.1 does so."
        )
    reading = Reading(log, design.plan)
    sample = reading.sample()
    summary = reading.pipeline.summary()
    for message in reading.run_warnings.about(summary, "`longplay backtest --out DIR` keeps them all."):
        say(message)
    if sample is None:
        raise LongplayError("The log has no usable impression. Run longplay backtest --out DIR to see every cause.")
    cut = _cut(sample)
    test, notes = sample[cut:], []
    rewards, groupings = fit_rewards(design, sample, cut)

    vocabulary, trees = Vocabulary(sample.features[:cut]), dict[str, Trees]()
    models = train(vocabulary.shown(sample.features[:cut]), [reward[:cut] for reward in rewards.values()])
    for name, each in zip(rewards, models, strict=True):
        trees[name] = each
        trained(len(trees))

    bootstrap = Bootstrap(test.user)
    metrics = {metric: rewards[name][cut:] for metric, name in design.metrics.items()}
    found: _Found = {name: {metric: {} for metric in metrics} for name in trees}
    ranked_users = int(np.sum(np.bincount(bootstrap.users) > 1))
    if ranked_users >= MIN_USERS:
        shown = vocabulary.shown(test.features)
        for name, each in trees.items():
            ranking = Ranking(bootstrap.users, each.predict(shown))
            for metric, values in metrics.items():
                found[name][metric] |= ranking.measures(values, bootstrap)
    else:
        notes.append(f"No precision or recall: fewer than {MIN_USERS} users have two test impressions to rank.")

    evaluated, evidence = test.propensity > 0, {name: dict[str, Evidence]() for name in trees}
    if len(np.unique(test.user[evaluated])) >= MIN_USERS:
        for name, both in probabilities_by_model(
            Reading(log, design.plan), int(test.time_ms[0]), vocabulary, trees
        ).items():
            proportional, greedy = (
                Counterfactual(bootstrap.users[evaluated], c, test.propensity[evaluated]) for c in both
            )
            evidence[name] = {"proportional": proportional.evidence(), "greedy": greedy.evidence()}
            for metric, values in metrics.items():
                if not evidence[name]["proportional"].reason:
                    found[name][metric]["replay"] = proportional.replay(values[evaluated], bootstrap)
                    found[name][metric]["snips"] = proportional.snips(values[evaluated], bootstrap)
                if not evidence[name]["greedy"].reason:
                    found[name][metric]["greedy_snips"] = greedy.snips(values[evaluated], bootstrap)
        reasons = Counter((policy, e.reason) for each in evidence.values() for policy, e in each.items() if e.reason)
        notes += [f"No value for {n} of the {policy} policies. {reason}" for (policy, reason), n in reasons.items()]
    else:
        notes.append(
            f"No replay or SNIPS: fewer than {MIN_USERS} users have test impressions with propensities and candidates."
        )

    names, results = vocabulary.names(log), {}
    if not any(name.startswith("context.") for name in names):
        notes.append(_NO_CONTEXT)
    for name, each in trees.items():
        measures = {
            metric: {
                key: measure(draws[key], found[BASELINE][metric].get(key, np.full_like(draws[key], np.nan)))
                for key in (*RANKING, *POLICY)
                if key in draws
            }
            for metric, draws in found[name].items()
        }
        mean_reward = float(rewards[name][:cut].mean())
        results[name] = Model(design.labels[name], mean_reward, measures, evidence[name], each.importance(names))

    verdicts = {
        metric: verdict(metric, {name: each[metric] for name, each in found.items()}, design.labels, len(metrics))
        for metric in metrics
    }
    winners = [each.winner for each in verdicts.values() if each.winner]
    counts = cut, len(test), rfc3339(int(test.time_ms[0])), ranked_users, summary.duplicates, summary.dead_letters
    settings, warnings = design.settings_for(winners) if winners else None, list(reading.run_warnings.warnings(summary))
    return Study(*counts, groupings, results, notes, verdicts, settings, warnings)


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
