"""A summary in words: which policy leads, by how much, and how sure that is."""

from msgspec import structs

from longplay.schemas.summary import LOGGED, CheckName, Comparison, Estimate, Summary, Verdict
from longplay.shadow.estimates.estimators import rounded
from longplay.shadow.verdicts.goal import lift_interval, lift_text

CHECK_TITLES: dict[CheckName, str] = {
    "fresh_draws": "Each draw is fresh",
    "whole_log": "The log is whole",
    "no_account_decides": "No account decides",
    "still_true": "It is still true",
}
_OPPOSITE: dict[Verdict, Verdict] = {"better": "worse", "worse": "better"}


def ranking(summary: Summary, metric: str) -> list[tuple[str, Estimate]]:
    """The policies, best first. Those whose estimate is unreliable come after the others, and then those with none."""
    estimates = [(policy, by_metric[metric]) for policy, by_metric in summary.policies.items() if metric in by_metric]
    return sorted(estimates, key=lambda each: (each[1].snips is None, bool(each[1].reason), -(each[1].snips or 0)))


def comparison(summary: Summary, policy: str, against: str, metric: str) -> Comparison | None:
    """Finds `policy` compared with another or with `LOGGED`, whichever way round the summary has it."""
    for each in summary.comparisons:
        if (each.policy, each.against, each.metric) == (policy, against, metric):
            return each
        if (each.against, each.policy, each.metric) == (policy, against, metric):
            return mirrored(each)
    return None


def mirrored(found: Comparison) -> Comparison:
    """The same comparison, the other way round."""
    lift, lower, upper = (None if value is None else 0 - value for value in (found.lift, found.upper, found.lower))
    verdict = _OPPOSITE.get(found.verdict, found.verdict)
    reference = None if found.reference is None else rounded(found.reference + (found.lift or 0))
    return structs.replace(
        found,
        policy=found.against,
        against=found.policy,
        lift=lift,
        lower=lower,
        upper=upper,
        verdict=verdict,
        reference=reference,
    )


def answer(summary: Summary, metric: str) -> str:
    """Returns plain text. Its first sentence is the answer, and the rest compare the leader with the others."""
    ranked = ranking(summary, metric)
    if not ranked:
        return f"No policy is judged on {metric}."
    leader, best = ranked[0]
    if best.snips is None:
        return f"{_observed(summary, metric)}No policy can be judged on {metric}. {best.reason}"
    if metric in summary.logged and summary.logged[metric].mean == 0:
        return f"No policy leads on {metric}, which none of {summary.logged[metric].n:,} impressions has earned."
    if best.reason:
        return f"No estimate of {metric} is reliable. {best.reason}"
    sentences = [f"{_against_logged(summary, leader, best.snips, metric)}{_losses(summary, leader, metric)}."]
    if (found := comparison(summary, leader, LOGGED, metric)) and found.reason:
        sentences.append(found.reason)
    if rivals := [policy for policy, estimate in ranked[1:] if not estimate.reason]:
        sentences.append(_against_rivals(summary, leader, rivals, metric))
    if left_out := [policy for policy, estimate in ranked if estimate.reason]:
        sentences.append(f"There is no reliable estimate for {_some(left_out)}.")
    return " ".join(sentences)


def _observed(summary: Summary, metric: str) -> str:
    found = summary.means.get(metric)
    return f"{metric} is {found.mean:.3g} on average, over {found.n:,} impressions. " if found and found.n else ""


def _against_logged(summary: Summary, leader: str, value: float, metric: str) -> str:
    found = comparison(summary, leader, LOGGED, metric)
    leads = f"{leader} leads on {metric} at {value:.3g}"
    if found is None or found.lift is None:
        return leads
    if found.verdict == "better":
        return f"{leads}, and beats the logged policy by {_margin(summary, found)}"
    if found.verdict == "worse":
        return f"{leads}, but is worse than the logged policy: {_margin(summary, found)}"
    if found.reason:
        return f"{leads}, but its lift of {lift_text(found.lift, found.reference)} over the logged policy is in doubt"
    return f"{leads}, but cannot be told from the logged policy: {_margin(summary, found)}"


def _losses(summary: Summary, leader: str, led: str) -> str:
    """Each other metric on which the leader is surely worse than something, with its largest such loss."""
    worst: dict[str, Comparison] = {}
    for each in summary.comparisons:
        own = mirrored(each) if each.against == leader else each
        if own.policy == leader and own.metric != led and own.verdict == "worse":
            worst[own.metric] = min(own, worst.get(own.metric, own), key=lambda found: found.lift or 0)
    losses = [
        f"{metric} ({lift_text(each.lift, each.reference)} against"
        f" {'the logged policy' if each.against == LOGGED else each.against})"
        for metric, each in worst.items()
    ]
    return f"; it surely loses on {' and on '.join(losses)}" if losses else ""


def _against_rivals(summary: Summary, leader: str, rivals: list[str], metric: str) -> str:
    found = {rival: comparison(summary, leader, rival, metric) for rival in rivals}
    verdicts = {rival: each and ("held" if each.reason else each.verdict) for rival, each in found.items()}
    # A policy that was added later can lead on its own events, and still lose on those that both have seen.
    doubts = [
        f"{words} {_some(named)}."
        for words, meant in (
            ("On the impressions that they share it loses to", ["worse"]),
            ("It cannot be told from", ["undecided"]),
            ("A check holds back its comparison with", ["held"]),
            ("It is not compared directly with", [None, "unreliable"]),
        )
        if (named := [rival for rival in rivals if verdicts[rival] in meant])
    ]
    if doubts:
        return " ".join(doubts)
    nearest = found[rivals[0]]
    assert nearest
    whom = rivals[0] if len(rivals) == 1 else f"all {len(rivals)} others, and the next, {rivals[0]},"
    return f"It beats {whom} by {_margin(summary, nearest)}."


def _margin(summary: Summary, found: Comparison) -> str:
    bounds = lift_interval(found.lower, found.upper, found.reference)
    return f"{lift_text(found.lift, found.reference)} ({100 * (1 - summary.alpha):.10g}% sure of {bounds})"


def _some(names: list[str]) -> str:
    """
    >>> _some(["a"]), _some(["a", "b", "c"]), _some(["a", "b", "c", "d"])
    ('a', 'a, b or c', 'a, b or 2 others')
    """
    *first, last = names if len(names) <= 3 else [*names[:2], f"{len(names) - 2} others"]
    return f"{', '.join(first)} or {last}" if first else last
