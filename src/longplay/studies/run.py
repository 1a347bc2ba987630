"""This module runs a study: it splits by time, trains a model on each reward, and evaluates them and the policies."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from longplay.answer.head_to_head_sentence import lacks_base_score
from longplay.files import Log
from longplay.schemas.columns import Floats, Ints, taken
from longplay.schemas.errors import LongplayError
from longplay.schemas.goal import Goal
from longplay.schemas.study import BASELINE, POLICY, RANKING, SCORE, Measure, Model, Study, Verdict
from longplay.schemas.times import rfc3339
from longplay.shadow.verdicts.rules import Claim
from longplay.studies.bootstrap import Draws
from longplay.studies.design import Design
from longplay.studies.evaluation import Evaluation
from longplay.studies.goal import DeclaredPolicies
from longplay.studies.head_to_head import Contest
from longplay.studies.intervals import Level
from longplay.studies.matrix import Vocabulary, by_use
from longplay.studies.rankers import MAX_SCORES, ServedRankers, score_names
from longplay.studies.rewards import fit_rewards
from longplay.studies.sample import MAX_EVENTS, Reading, Sample
from longplay.studies.scores import ScoresFile
from longplay.studies.scoring import Scored, score_part
from longplay.studies.service_run import ServiceRun
from longplay.studies.suggested_settings import settings_for
from longplay.studies.trees import Trees, train, tree_rankers
from longplay.studies.winner import Found, are_tied, verdict
from longplay.validation.rejected import quoted

MIN_STREAMS = 100
_NO_CONTEXT = (
    "No model sees the user, since the log has no context or user features, and no user has a listening history. So"
    " each ranks the items alike for everyone, and two that favour the same items differ by 0.0%. Give the impressions"
    " a context: for a table, [log] context or users. History needs users who come back, and [history] plays above 0."
)


def run_study(
    log: Log,
    design: Design,
    trained: Callable[[int], None] = lambda models: None,
    say: Callable[[str], None] = lambda message: None,
    scores_file: Path | None = None,
) -> Study:
    """Runs a study on a log.

    `say` gets the first few dead letters and the warnings, and `trained` the number of models so far.
    """
    if log.event_count > MAX_EVENTS:
        raise LongplayError(
            f"The log has {log.event_count:,} events, and a study holds at most {MAX_EVENTS:,} in memory. Keep some"
            " of its users with all their events. For a table, [log] sample = 0.1 does so."
        )
    reading = Reading(log, design.plan)
    sample = reading.sample()
    summary = reading.pipeline.summary()
    for message in reading.run_warnings.about(summary, "`longplay backtest --out DIR` keeps them all."):
        say(message)
    if sample is None:
        raise LongplayError("The log has no usable impression. Run longplay backtest --out DIR to see every cause.")
    cut = _cut(sample)
    rewards, groupings = fit_rewards(design, sample, cut)

    train_part = sample[:cut]
    train_rewards = {name: reward[:cut] for name, reward in rewards.items()}
    position = next(iter(by_use(sample.position)), -1)
    written = ScoresFile(scores_file, int(sample.time_ms[cut])) if scores_file else None
    run = ServiceRun(log, *design.service_plans(), written.add if written else None)
    policies = DeclaredPolicies(design, run)
    policies.tune(train_part, train_rewards, position)
    run.learn_until(cut)
    vocabulary, trees = _train_all(train_part, sample.position, run, train_rewards, trained)

    test_part = sample[cut:]
    logged = score_names(test_part)
    of_trees = Scored(test_part, tree_rankers(trees, vocabulary))
    of_rankers = Scored(test_part, ServedRankers(design, run, policies.rankers, logged[:MAX_SCORES]))
    score_part(run, cut, position, of_rankers, of_trees)
    metrics = {metric: rewards[name][cut:] for metric, name in design.metrics.items()}
    test = Evaluation(of_trees, metrics)
    served = Evaluation(of_rankers, metrics, corrects_slots=True, exposures=design.exposures)
    contest = Contest(served, policies.measure(served), policies.rankers, [SCORE + n for n in logged[:MAX_SCORES]])
    found = {name: test.measures(name) for name in trees}
    level = Level.over((len(found) - 1) * len(metrics) + policies.comparisons + contest.comparisons)

    features = vocabulary.names(train_part.features, reading.names)
    labels = design.labels
    models = {
        name: Model(
            label=labels[name],
            mean_reward=float(train_rewards[name].mean()),
            metrics=_measures(found[name], found[BASELINE], level),
            evidence=test.evidence(name),
            importance=each.importance(features),
        )
        for name, each in trees.items()
    }
    if written:
        written.write(test, of_trees.scores | of_rankers.scores)

    goal = policies.goal(served, level, len(sample))
    verdicts = _verdicts(test, found, labels, level)
    return Study(
        goal=goal,
        train_impressions=cut,
        test_impressions=len(test.part),
        test_from=rfc3339(int(test.part.time_ms[0])),
        ranked_users=test.ranked_users,
        duplicates=summary.duplicates,
        dead_letters=summary.dead_letters,
        groupings=groupings,
        models=models,
        notes=_notes(test, found, list(trees), features) + _about_cards(sample) + _about_exposure(design),
        verdicts=verdicts,
        settings=_suggested_settings(design, policies, goal, verdicts),
        warnings=list(reading.run_warnings.warnings(summary)),
        segments=policies.segments(served, level),
        lists=test.lists.kind,
        head_to_head=contest.result(level, _about_rankers(design, policies, logged)),
    )


def _train_all(
    part: Sample, positions: Ints, run: ServiceRun, rewards: dict[str, Floats], trained: Callable[[int], None]
) -> tuple[Vocabulary, dict[str, Trees]]:
    """Trains a model of each reward on what was seen of the `part` that the run has been through.

    `positions` are the whole log's.
    """
    features = part.features
    history = run.history_so_far()
    if part.is_unseen is not None:
        seen = np.flatnonzero(part.is_seen)
        features = features[seen]
        history = taken(history, seen)
        rewards = {name: each[seen] for name, each in rewards.items()}
    vocabulary = Vocabulary(features, positions, history)
    matrix = vocabulary.as_logged(features, history)
    del features, history  # training is when a study needs the most memory
    trees = {}
    for name, model in zip(rewards, train(matrix, list(rewards.values())), strict=True):
        trees[name] = model
        trained(len(trees))
    return vocabulary, trees


def _about_rankers(design: Design, policies: DeclaredPolicies, scores: list[str]) -> list[str]:
    """Returns the sentences on what is not ranked as it was asked for. `scores` are the names of the logged ones."""
    notes = [policies.left_out] if policies.left_out else []
    if len(scores) > MAX_SCORES:
        notes.append(f"Only the {MAX_SCORES} commonest of the log's {len(scores):,} scores are ranked.")
    for name, policy in design.policies.items():
        if policy.rule.base_score and policy.rule.base_score not in scores:
            notes.append(lacks_base_score(name, policy.rule.base_score))
    return notes


def _verdicts(test: Evaluation, found: Found, labels: dict[str, str], level: Level) -> dict[str, Verdict]:
    key = test.deciding_measure(BASELINE)

    def doubt(model: str, claim: Claim) -> str | None:
        return test.doubt(model, BASELINE, key or "", claim)

    return {metric: verdict(metric, key, found, labels, level, doubt) for metric in test.metrics}


def _notes(test: Evaluation, found: Found, trained_models: list[str], features: list[str]) -> list[str]:
    """Returns the sentences that say why some measures are missing, or why the models do not differ."""
    notes = test.notes(list(found))
    if not any(name.startswith(("context.", "history.")) for name in features):
        notes.append(_NO_CONTEXT)
    key = test.deciding_measure(BASELINE)
    tied = [metric for metric in test.metrics if key and are_tied(metric, key, found)]
    return notes + test.ties(trained_models, tied)


def _about_cards(sample: Sample) -> list[str]:
    """Returns the sentences on the cards that are not ranked."""
    notes = []
    if unseen := np.count_nonzero(~sample.is_seen):
        notes.append(
            f"{unseen:,} of the log's impressions were never scrolled to. They train nothing and are not ranked. In a"
            " policy's value they earn 0."
        )
    if sample.is_pinned is not None and (pinned := np.count_nonzero(sample.is_pinned)):
        notes.append(f"{pinned:,} of the log's cards were pinned. They are not ranked, since no ranker can move them.")
    return notes


def _about_exposure(design: Design) -> list[str]:
    return [
        f"{metric} measures exposure, and not listening. It is the share of a ranker's picks whose {reward.feature} is"
        f" {quoted(reward.value)}, played or not. A model that is trained on it wins there just by showing such items."
        for metric, reward in design.exposures.items()
    ]


def _suggested_settings(
    design: Design, policies: DeclaredPolicies, goal: Goal | None, verdicts: dict[str, Verdict]
) -> str | None:
    """Returns the TOML that runs the goal's leading policy in shadow or, with no such goal, each metric's winner."""
    if goal and goal.policies:
        return policies.settings(goal)
    winners = [each.winner for metric, each in verdicts.items() if each.winner and metric not in design.exposures]
    if not winners:
        return None
    return settings_for(design, winners)


def _measures(
    own: dict[str, dict[str, Draws]], baseline: dict[str, dict[str, Draws]], level: Level
) -> dict[str, dict[str, Measure]]:
    """Returns a model's measures by metric and key. One that the baseline lacks has a value, but no lift."""
    measures: dict[str, dict[str, Measure]] = {}
    for metric, draws in own.items():
        measures[metric] = {}
        for key in (*RANKING, *POLICY):
            if key in draws:
                unknown = np.full_like(draws[key], np.nan)
                measures[metric][key] = level.measure(draws[key], baseline[metric].get(key, unknown))
    return measures


def _cut(sample: Sample) -> int:
    """Returns the number of the first test impression. Those of one instant stay together."""
    cut = int(np.searchsorted(sample.time_ms, sample.time_ms[len(sample) * 3 // 4]))
    if cut == 0 and len(sample) > 1:
        raise LongplayError("Most impressions have the same time, so the log cannot be split by it. Check the times.")
    streams = np.count_nonzero(sample.listen_s[:cut])
    if streams < MIN_STREAMS:
        raise LongplayError(
            f"The first three quarters of the log have {streams} streams, and a study needs {MIN_STREAMS} to train on."
            " Use a longer log, and check that it has its listening times."
        )
    return cut
