"""Turns a validated request for a page into its answer and its record, as the live policy or a challenger chooses."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from longplay.bandit.explaining import Explanation, explain
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.bandit.withholding import ScoredShelves
from longplay.features.batch import FeatureBatch
from longplay.features.store.store import FeatureStore
from longplay.schemas.columns import Objects, id_hash, objects
from longplay.schemas.impressions import ScoreLists
from longplay.schemas.lists import WordLists
from longplay.schemas.mixture import Mixture
from longplay.schemas.pages import AnsweredShelf, Card, PageAnswer, card_ids
from longplay.schemas.rollout import Assignment
from longplay.schemas.times import rfc3339
from longplay.serving.challengers import Share, drawn_policy, mixed, shares_of
from longplay.serving.draws import uniform_draws
from longplay.serving.limited_features import check_limited_features
from longplay.serving.live_store import TOO_LARGE
from longplay.serving.page_draws import DrawnPage, fill
from longplay.serving.page_names import names_on_page
from longplay.validation.cards import named_shelf, rule_words, word_lists
from longplay.validation.page_requests import CheckedPageRequest, validate_page_request
from longplay.validation.rejected import quoted
from longplay.validation.shelves import CheckedShelf, on_shelf

_encode = msgspec.json.Encoder().encode


class ServedShelf(Struct, gc=False, omit_defaults=True):
    name: str
    slots: int
    candidates: Raw
    items: list[str]
    propensities: list[float]
    pin: dict[str, int] = {}
    max_per: Mapping[str, int] = {}


class ServedPage(Struct, gc=False, omit_defaults=True):
    """The record of a page, as it is logged to Kafka."""

    id: str
    time: str
    user: str
    policy: str
    snapshot: str | None
    context: Raw
    shelves: list[ServedShelf]
    rollout: Assignment | None = None
    mixture: Mixture = ()
    behind: bool = False


class Known(NamedTuple):
    """What a server has at the time of a decision."""

    time_ms: int
    snapshot: Snapshot
    """The live policy's snapshot, in the user's arm."""
    key: bytes
    store: FeatureStore
    is_behind: bool = False
    """Whether the store is not complete up to that time."""
    rollout: Assignment | None = None
    challengers: Sequence[Share] = ()


class DecidedPage(NamedTuple):
    answer: PageAnswer
    """It says that the page is not logged."""
    record: bytes


def decide_page(request: CheckedPageRequest, known: Known) -> DecidedPage:
    """With no challengers, it gives each card the probability that shadow evaluation will give it.

    It raises `Rejected` for rules that the catalogue's features show to be wrong. That never depends on the draw.
    """
    shelves = [shelf for shelf in request.shelves if shelf.ids]
    shares = shares_of(known.snapshot, known.challengers)
    snapshots = [each.snapshot for each in shares]
    features, batch = _with_features(request, shelves, known, any(each.acting_rule.sent_score for each in snapshots))
    if not known.is_behind:
        check_limited_features(shelves, features, batch, known.store)
    snapshot = snapshots[drawn_policy(shares, request.id)]
    named = _named(request, shelves, known) if any(each.needs_names for each in snapshots) else None
    predictions = Predictions(batch, known.key, named)
    rules = word_lists([rule_words(shelf) for shelf in shelves])
    page = DrawnPage.empty(features, batch, rules, [shelf.slots for shelf in shelves])
    ids = card_ids(request.id, 1, len(page.cards))
    drawn_slots = np.array([shelf.drawn_slots for shelf in shelves])
    draws = np.array(uniform_draws(ids))
    fill(page, snapshot.choices(predictions), snapshot.acting_rule, drawn_slots, draws)
    if page.broken_rule:
        shelf, rule = page.broken_rule
        raise _pins_break(shelves[shelf], rule)
    count = page.sizes.sum()
    mixture: Mixture = ()
    if len(shares) > 1:
        pages = [page if each is snapshot else page.again() for each in snapshots]
        for other, same in zip(snapshots, pages, strict=True):
            if same is not page:
                fill(same, other.choices(predictions), other.acting_rule, drawn_slots, draws)
        page.propensities[:count], mixture = mixed(shares, np.array([each.propensities[:count] for each in pages]))
    decided = _served(request, known._replace(snapshot=snapshot), page, ids, mixture)
    if request.explain:
        names = names_on_page(shelves, features.words, batch, known.store, id_hash(request.user), known.time_ms)
        scored = ScoredShelves(batch=batch, words=features.words, names=names, named=named)
        _add_explanations(decided.answer, explain(snapshot, scored, page.cards[:count], known.key))
    return decided


def load_page_kernels() -> None:
    """Decides a page in both ways, so that a ready server does not stop to compile for its first."""
    request = validate_page_request(b'{"user": 0, "shelves": [{"name": "a", "slots": 1, "candidates": [0, 1]}]}')
    for rule in Rule(), Rule(EpsilonGreedy()):
        challengers = [Share(Snapshot("challenger", rule), 0.5)]
        known = Known(time_ms=0, snapshot=Snapshot("", rule), key=b"", store=FeatureStore(), challengers=challengers)
        decide_page(request, known)


def _with_features(
    request: CheckedPageRequest, shelves: list[CheckedShelf], known: Known, has_scores: bool
) -> tuple[WordLists, FeatureBatch]:
    """Returns the shelves with the catalogue's features and the user's history, as words and for the models."""
    sent = WordLists.of([shelf.candidate_set.features for shelf in shelves])
    count = len(shelves)
    found = known.store.look_up(sent, np.array([id_hash(request.user)] * count), np.array([known.time_ms] * count))
    if found.is_too_large.any():
        raise on_shelf(shelves[found.is_too_large.argmax()].name, f"there are too many features. {TOO_LARGE}")
    scores = ScoreLists.of([shelf.candidate_set.scores for shelf in shelves]) if has_scores else None
    batch = FeatureBatch.of_lists(found.features)
    return found.features, batch._replace(position=np.array([1] * count), history=found.history, scores=scores)


def _named(request: CheckedPageRequest, shelves: list[CheckedShelf], known: Known) -> Objects:
    """Returns each shelf's features by name, for a policy that cannot use hashed ones."""
    user_hash = id_hash(request.user)
    named = [known.store.named(named_shelf(shelf, request.id), user_hash, known.time_ms) for shelf in shelves]
    return objects([each.packed() for each in named])


def _add_explanations(answer: PageAnswer, explanations: list[Explanation]) -> None:
    cards = [card for shelf in answer.shelves for card in shelf.items]
    for card, explanation in zip(cards, explanations, strict=True):
        card.score = explanation.score
        card.parts = explanation.parts
        card.reasons = explanation.reasons


def _pins_break(shelf: CheckedShelf, rule: int) -> Exception:
    name, most = list(shelf.max_per.items())[rule]
    pinned = quoted([shelf.ids[place] for place in shelf.pins])
    return on_shelf(
        shelf.name,
        f"max_per allows {most} of the same {quoted(name)}, and pin has more among {pinned}. Pin fewer, or allow more.",
    )


def _served(
    request: CheckedPageRequest, known: Known, page: DrawnPage, ids: list[str], mixture: Mixture
) -> DecidedPage:
    all_items = [id for shelf in request.shelves for id in shelf.ids]
    sizes = page.sizes.tolist()
    items = [all_items[candidate] for candidate in page.cards[: sum(sizes)].tolist()]
    propensities = page.propensities[: len(items)].tolist()
    cards = list(map(Card, ids, items, propensities))
    logged = []
    answered = []
    start = 0
    for shelf in request.shelves:
        stop = start + (sizes.pop(0) if shelf.ids else 0)
        served = ServedShelf(
            name=shelf.name,
            slots=shelf.slots,
            candidates=Raw(shelf.candidate_set.candidates),
            items=items[start:stop],
            propensities=propensities[start:stop],
            pin={shelf.ids[place]: slot for place, slot in shelf.pins.items()},
            max_per=shelf.max_per,
        )
        logged.append(served)
        answered.append(AnsweredShelf(name=shelf.name, items=cards[start:stop]))
        start = stop
    snapshot = known.snapshot
    record = ServedPage(
        id=request.id,
        time=rfc3339(known.time_ms),
        user=request.user,
        policy=snapshot.policy,
        snapshot=snapshot.id,
        context=Raw(request.context),
        shelves=logged,
        rollout=known.rollout,
        mixture=mixture,
        behind=known.is_behind,
    )
    answer = PageAnswer(
        decision=request.id,
        policy=record.policy,
        snapshot=record.snapshot,
        logged=False,
        shelves=answered,
        rollout=known.rollout,
        behind=known.is_behind,
    )
    return DecidedPage(answer=answer, record=_encode(record))
