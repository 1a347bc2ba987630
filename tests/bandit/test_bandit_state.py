"""What a bandit of river's holds has an end, and that costs it no item that is still offered."""

import pickle
import random

import pytest
from river import bandit

from longplay.bandit import held_items
from longplay.bandit.named_models import NamedBandit
from longplay.features.named import NamedImpression
from longplay.schemas.events import Candidate

BANDITS = {
    "LinUCBDisjoint": {},
    "UCB": {"delta": 0.1},
    "BayesUCB": {},
    "ThompsonSampling": {},
    "EpsilonGreedy": {"epsilon": 0},
    "Exp3": {"gamma": 0.1},
}


def new(name):
    return NamedBandit(getattr(bandit, name)(seed=0, **BANDITS[name]))


def shown(*items, **context):
    """The first item is the one that was shown."""
    return NamedImpression(0, None, context, [Candidate(item) for item in items], 0, 1 / len(items))


def size(model):
    return len(pickle.dumps(model))


@pytest.mark.parametrize("name", BANDITS)
def test_ever_new_items_leave_nothing_but_their_ids(name):
    model = new(name)
    for n in range(10_000):
        model.learn(shown(f"item-{n}"), n % 2)
    tables = [table for table in vars(model._policy).values() if isinstance(table, dict)]
    assert 1000 <= max(map(len, tables)) <= 1100
    assert size(model) < 2_000_000


@pytest.mark.parametrize("name", BANDITS)
def test_its_size_stops_growing(name, monkeypatch):
    monkeypatch.setattr(held_items, "MAX_ITEMS", 300)
    model = new(name)
    sizes = []
    for n in range(10_000, 14_000):
        model.learn(shown(f"item-{n}", f"other-{n}"), 1)
        sizes += [size(model)] if n % 1000 == 999 else []
    assert sizes[-1] < 1.02 * sizes[0]


def test_an_item_that_is_still_offered_is_kept_although_it_is_never_shown_again():
    model = new("UCB")
    model.learn(shown("dull"), 0)
    for n in range(5000):
        model.learn(shown("good", "dull") if n % 100 == 0 else shown(f"item-{n}"), 1)
    assert model.score(shown("dull", "good")) == [0, 1]  # UCB would pick an item that it does not know


def test_a_catalogue_whose_items_come_back_only_after_thousands_of_impressions_is_learned():
    model = new("UCB")
    for n in range(4 * 3000):
        model.learn(shown(f"item-{n % 3000}"), n % 2)
    # The first showing of each was forgotten, and the three after it were not.
    assert set(model._policy._counts.values()) == {3}
    assert len(model._policy._counts) == 3000


def test_with_a_steady_catalogue_it_learns_what_rivers_own_bandit_does():
    draw = random.Random(0)
    model = new("LinUCBDisjoint")
    peer = bandit.LinUCBDisjoint()
    for _ in range(5000):
        item = str(draw.randrange(50))
        device = draw.choice(["car", "tv"])
        reward = draw.random()
        model.learn(shown(item, device=device), reward)
        peer.update(item, {"constant": 1.0, f"user.device_{device}": 1.0}, reward)
    for first in range(0, 50, 5):
        items = [str(n) for n in range(first, first + 5)]
        pick = peer.pull(items, {"constant": 1.0, "user.device_tv": 1.0})
        assert model.score(shown(*items, device="tv")) == [float(item == pick) for item in items]


def test_ever_new_values_of_the_context_do_not_grow_a_matrix_without_end():
    model = new("LinUCBDisjoint")
    for n in range(1100):
        model.learn(shown("a", session=f"s{n}"), 1)
    assert size(model) < 1_100_000  # two matrices of 256 × 256 numbers


def test_wide_matrices_make_room_for_fewer_items(monkeypatch, caplog):
    monkeypatch.setattr(held_items, "MAX_BYTES", 2_000_000)
    model = new("LinUCBDisjoint")
    for n in range(500):
        model.learn(shown(f"item-{n}", taste=[float(n + place) for place in range(63)]), 1)
    room = 2_000_000 // (2 * 64 * 64 * 8)
    assert room <= len(model._policy._bayes_lin_regs) < room + 50  # it looks every 50 impressions
    assert ["is full" in message for message in caplog.messages] == [True]


def test_a_bandit_as_release_0_2_stored_it_keeps_its_items_until_they_have_long_been_absent():
    old = new("UCB")
    for n in range(2000):
        old._policy.update(f"item-{n}", 1)
    del old._items
    old._known_names.__dict__ = {"_known": {f"item=item-{n}" for n in range(2000)}}
    model = pickle.loads(pickle.dumps(old))
    counts = []
    for _ in range(2):
        for _ in range(1500):
            model.learn(shown("item-0"), 1)
        counts.append(len(model._policy._counts))
    assert counts == [2000, 1]
