"""This module orders the policies on one metric, and says which leads, by how much, and how sure that is."""

from longplay.answer.numbers import lift_interval, lift_text, setting_text
from longplay.schemas.summary import LOGGED, Comparison, Estimate, Summary

_NOT_BEATEN = {
    "worse": "On the impressions that they share it loses to",
    "undecided": "It cannot be told from",
    "held": "A check holds back its comparison with",
    "not_compared": "It is not compared directly with",
}
"""By the outcome of a comparison, how the sentence about a rival that the leader has not beaten begins.

A policy that was added later can lead on its own events, and still lose on those that both have seen.
"""


def ranking(summary: Summary, metric: str) -> dict[str, Estimate]:
    """Returns the policies' estimates, best first. Unreliable ones come after the others, and missing ones last."""

    def sort_key(policy: str) -> tuple[bool, bool, float]:
        estimate = summary.policies[policy][metric]
        return estimate.snips is None, bool(estimate.reason), -(estimate.snips or 0)

    policies = [policy for policy, by_metric in summary.policies.items() if metric in by_metric]
    return {policy: summary.policies[policy][metric] for policy in sorted(policies, key=sort_key)}


def leader_sentence(summary: Summary, metric: str) -> str:
    """Returns plain text. Its first sentence is the answer, and the rest compare the leader with the others."""
    ranked = ranking(summary, metric)
    if not ranked:
        return f"No policy is judged on {metric}."
    leader, *others = ranked
    best = ranked[leader]
    if best.snips is None:
        return f"{_observed_mean(summary, metric)}No policy can be judged on {metric}. {best.reason}"
    if metric in summary.logged and summary.logged[metric].mean == 0:
        return f"No policy leads on {metric}, which none of {summary.logged[metric].n:,} impressions has earned."
    if best.reason:
        return f"No estimate of {metric} is reliable. {best.reason}"
    over_logged = summary.comparison(leader, LOGGED, metric)
    leads = f"{leader} leads on {metric} at {best.snips:.3g}"
    sentences = [f"{leads}{_against_logged(summary, over_logged)}{_losses(summary, leader, metric)}."]
    if over_logged and over_logged.reason:
        sentences.append(over_logged.reason)
    if rivals := [policy for policy in others if not ranked[policy].reason]:
        sentences.append(_against_rivals(summary, leader, rivals, metric))
    if unreliable := [policy for policy in others if ranked[policy].reason]:
        sentences.append(f"There is no reliable estimate for {_any_of(unreliable)}.")
    return " ".join(sentences)


def _observed_mean(summary: Summary, metric: str) -> str:
    observed = summary.means.get(metric)
    if not observed or not observed.n:
        return ""
    return f"{metric} is {observed.mean:.3g} on average, over {observed.n:,} impressions. "


def _against_logged(summary: Summary, comparison: Comparison | None) -> str:
    if comparison is None or comparison.lift is None:
        return ""
    if comparison.verdict == "better":
        return f", and beats the logged policy by {_lift_and_interval(summary, comparison)}"
    if comparison.verdict == "worse":
        return f", but is worse than the logged policy: {_lift_and_interval(summary, comparison)}"
    if comparison.reason:
        lift = lift_text(comparison.lift, comparison.reference)
        return f", but its lift of {lift} over the logged policy is in doubt"
    return f", but cannot be told from the logged policy: {_lift_and_interval(summary, comparison)}"


def _losses(summary: Summary, leader: str, led_metric: str) -> str:
    """Names each other metric on which the leader is surely worse than some policy, with its largest such loss."""
    worst: dict[str, Comparison] = {}
    for each in summary.comparisons:
        own = each.mirrored() if each.against == leader else each
        if own.policy == leader and own.metric != led_metric and own.verdict == "worse":
            worst[own.metric] = min(own, worst.get(own.metric, own), key=lambda found: found.lift or 0)
    losses = []
    for metric, loss in worst.items():
        against = "the logged policy" if loss.against == LOGGED else loss.against
        losses.append(f"{metric} ({lift_text(loss.lift, loss.reference)} against {against})")
    return losses_clause(losses)


def losses_clause(losses: list[str]) -> str:
    """Returns the end of a sentence about a winner, which is empty if that loses on no metric."""
    return f"; it surely loses on {' and on '.join(losses)}" if losses else ""


def _against_rivals(summary: Summary, leader: str, rivals: list[str], metric: str) -> str:
    comparisons = {rival: summary.comparison(leader, rival, metric) for rival in rivals}
    sentences = []
    for outcome, beginning in _NOT_BEATEN.items():
        if named := [rival for rival in rivals if _outcome(comparisons[rival]) == outcome]:
            sentences.append(f"{beginning} {_any_of(named)}.")
    if sentences:
        return " ".join(sentences)
    nearest = comparisons[rivals[0]]
    assert nearest
    whom = rivals[0] if len(rivals) == 1 else f"all {len(rivals)} others, and the next, {rivals[0]},"
    return f"It beats {whom} by {_lift_and_interval(summary, nearest)}."


def _outcome(comparison: Comparison | None) -> str:
    if comparison and comparison.reason:
        return "held"
    if comparison is None or comparison.verdict == "unreliable":
        return "not_compared"
    return comparison.verdict


def _lift_and_interval(summary: Summary, comparison: Comparison) -> str:
    lift = lift_text(comparison.lift, comparison.reference)
    bounds = lift_interval(comparison.lower, comparison.upper, comparison.reference)
    return f"{lift} ({setting_text(1 - summary.alpha)} sure of {bounds})"


def _any_of(names: list[str]) -> str:
    """Joins up to three names with "or". Of more, it names two and counts the rest.

    >>> _any_of(["a"]), _any_of(["a", "b", "c"]), _any_of(["a", "b", "c", "d"])
    ('a', 'a, b or c', 'a, b or 2 others')
    """
    if len(names) > 3:
        names = [*names[:2], f"{len(names) - 2} others"]
    *first, last = names
    return f"{', '.join(first)} or {last}" if first else last
