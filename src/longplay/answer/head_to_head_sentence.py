"""This module says whether each policy would beat what a team has, and what a study cannot prove of that."""

from longplay.answer.leader_sentence import losses_clause
from longplay.answer.numbers import percent, study_lift_text
from longplay.answer.winner_sentence import HEADLINES
from longplay.schemas.study import DECLARED, POPULARITY, SCORE, HeadToHead
from longplay.schemas.summary import LOGGED, Verdict

_VERBS = {
    "better": "beats",
    "worse": "loses to",
    "undecided": "cannot be told from",
    "unreliable": "cannot be compared with",
}
_NOT_PROOF = (
    "This ranks only the items that your recommender chose to show, so it cannot prove what a policy would earn by"
    " choosing others. It also leans against your recommender, whose best work was to leave the rest out."
)
_ACROSS_VISITS = (
    " A user's list spans visits, so a model also gets credit for knowing which visit goes well, which no policy can"
    " choose."
)
_FOR_PROOF = " For proof, log propensities, or run a rollout."
_NO_SCORES = (
    "The log has no scores of your own ranker, so popularity has to stand for what you have. Log them as the"
    " candidates' scores, or for a table name the column in [log] scores."
)
_NO_EXPLORATION = "Each ranker shows its best-scored candidate, so the cost of exploring is left out."


def ranker_label(key: str) -> str:
    """Returns a ranker as a sentence names it.

    >>> [ranker_label(key) for key in ("policies.tuned", "scores.production", "popularity", "logged")]
    ['tuned', 'the score production', 'popularity', 'the logged policy']
    """
    if key.startswith(DECLARED):
        return key.removeprefix(DECLARED)
    if key.startswith(SCORE):
        return f"the score {key.removeprefix(SCORE)}"
    return "the logged policy" if key == LOGGED else key


def messages(found: HeadToHead) -> list[str]:
    """Returns a sentence for each policy, the best first."""
    policies = [key for key in found.rankers if key.startswith(DECLARED)]
    return [_message(found, key) for key in policies] or ["The settings declare no policy that a study can rank."]


def _message(found: HeadToHead, key: str) -> str:
    by_rival = found.rankers[key].lifts
    lifts = {rival: by_metric[found.metric] for rival, by_metric in by_rival.items()}
    clauses = []
    for rival, lift in lifts.items():
        figure = "" if lift.reason or lift.lift is None else f", with {study_lift_text(lift)}"
        clauses.append(f"{_VERBS[lift.verdict]} {ranker_label(rival)}{figure}")
    losses = [
        f"{metric} to {ranker_label(rival)} ({percent(lift.lift)})"
        for rival, by_metric in by_rival.items()
        for metric, lift in by_metric.items()
        if lift.verdict == "worse" and metric != found.metric
    ]
    reasons = dict.fromkeys(lift.reason for lift in lifts.values() if lift.reason)
    had = [lift.verdict for rival, lift in lifts.items() if rival != POPULARITY or len(lifts) == 1]
    sentence = (
        f"{ranker_label(key)}: {_short_answer(had, found.measure)}. In"
        f" {HEADLINES[found.measure]} on {found.metric} it {', and '.join(clauses)}{losses_clause(losses)}."
    )
    return " ".join([sentence, *reasons])


def _short_answer(verdicts: list[Verdict], measure: str) -> str:
    where = " on the logged impressions" if measure == "precision_at_1" else ""
    if "worse" in verdicts:
        return f"no, not{where}" if where else "no"
    if set(verdicts) == {"better"}:
        return f"yes,{where}" if where else "yes"
    return "this log cannot tell"


def limits(found: HeadToHead, has_scores: bool, ranks_decisions: bool, control: str | None) -> list[str]:
    """Says what the comparison cannot prove. Slots were compared among the items that `control` scored alike."""
    if found.measure != "precision_at_1":
        return [_NO_EXPLORATION]
    notes = [_NOT_PROOF + ("" if ranks_decisions else _ACROSS_VISITS) + _FOR_PROOF]
    if not has_scores:
        notes.append(_NO_SCORES)
    if effects := found.slots.get(found.metric):
        first, *_, last = effects
        among = f", among items that {ranker_label(control)} rates alike" if control else ""
        notes.append(
            f"What an item earned is divided by its slot's effect, which on {found.metric} goes from"
            f" {effects[first]:.2f} at position {first} to {effects[last]:.2f} at position {last}. Those are estimated"
            f" from this log{among}. If they fall more steeply than is true, that counts against your recommender."
        )
    return notes


def too_few_events(metric: str, events: float, needed: int) -> str:
    return f"Its lift rests on about {events // 1:.0f} {metric}, and a verdict needs {needed}."


def gives_the_slot(key: str) -> str:
    cure = "That takes a log in which like items come in different slots."
    if key.startswith(SCORE):
        cure = "Log scores that mean the same in every decision, and not ranks."
    return f"The slot follows from {ranker_label(key)}, so its skill cannot be told from the effect of position. {cure}"


def is_missing(key: str, share: float) -> str:
    return f"{share:.0%} of the test impressions have no value for {ranker_label(key)}. Log one for every candidate."


def lacks_base_score(policy: str, score: str) -> str:
    return f'No test impression has the score "{score}", so {policy} ranks without its base_score. Check the name.'
