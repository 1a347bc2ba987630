"""A page's record through all the stages."""

import base64
import json
import math
import random

import pytest
from pytest import approx

from harness.events import HOUR, at, encoded, end, impression, item
from harness.running import plan_of, run
from longplay.bandit.exploration import EpsilonGreedy, Rule, Softmax
from longplay.bandit.snapshot import Snapshot
from longplay.config.settings import JoinSettings
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.packed import Examples, Source
from longplay.schemas.packing import PACK_BYTES, encode, unpack
from longplay.schemas.records import Form, Record
from longplay.stages.intake.stage import IntakeStage, Probe
from tests.support.home_pages import all_pages, by_score, decided, items_of, logged_page, shelf
from tests.support.simulation import Simulation
from tests.support.stored import feed

LEARNING = """
join = {clock = "replay", window = "1h"}
rewards.played = {kind = "threshold"}
rewards.small = {kind = "shown", feature = "artist", value = "x1"}
policies.learned = {reward = "played", params = {bits = 8}}
"""
UNIFORM = Snapshot("uniform", Rule())
ITEMS = [f"i{n}" for n in range(12)]
CATALOGUE = [item(id, 0, {"artist": f"x{n % 3}"}) | {"time": 0} for n, id in enumerate(ITEMS)]


def unseen(seconds, *ids):
    return {"time": at(seconds), "unseen": list(ids)}


def traffic(pages=150):
    """Pages of bare ids, of which some come twice. Their last shelf is often not seen."""
    draw = random.Random(0)
    events = list(CATALOGUE)
    for n in range(pages):
        shelves = [shelf(name, 3, draw.sample(ITEMS, 7)) for name in ("one", "two")]
        shelves[1]["candidates"].append("new")
        shelves[1]["pin"] = {"new": 2}
        seconds = 120 * (n // 2)
        _, record = decided(UNIFORM, shelves, id=f"p{n}", seconds=seconds, user=f"u{n % 5}", context={"hour": n % 3})
        events += [record | {"time": at(seconds)}] * draw.choice([1, 1, 2])
        events += [end(f"p{n}-{card}", seconds + 50, 45) for card in range(1, 4) if draw.random() < 0.3]
        events += [unseen(seconds + 60, f"p{n}-5", f"p{n}-6")] * draw.randrange(3)
    return sorted(events, key=lambda event: event["time"])


def test_each_card_gets_its_own_reward_and_a_repeated_page_is_dropped():
    page = logged_page("p")
    found = run([page, end("p-2", 5, 40), page, end("p-3", 5, 10)], LEARNING)
    rewards = [(each["impression"], each["user"], each["item"], each["listen_s"]) for each in found.values("rewards")]
    assert rewards == [("p-1", "u", "a", 0), ("p-2", "u", "b", 40), ("p-3", "u", "c", 10)]
    assert (found.summary["impressions"], found.summary["duplicates"], found.values("alerts")) == (3, 3, [])


def test_a_team_may_name_its_cards_and_mix_pages_with_impressions():
    page = logged_page("p", 1, [{"name": "top", "items": [7, "b"], "impressions": ["mine", 2]}])
    found = run([impression("first"), page, impression("last", 2, shelves="a field of its own"), end(2, 3, 40)])
    assert found.listen_s == {"first": 0, "mine": 0, "2": 40, "last": 0}


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_attempts_at_one_time_all_cards_are_of_the_same(order):
    attempts = [logged_page("p", 0, [{"name": "top", "items": list(items)}]) for items in ("ad", "bc")]
    shown = "".join(each["item"] for each in run(attempts[::order]).values("rewards"))
    assert shown == "".join(each["item"] for each in run(attempts).values("rewards"))
    assert shown in ("ad", "bc")


def test_a_card_that_was_never_scrolled_to_earns_0_unless_it_is_played_after_all():
    cards = [{"id": id, "features": {"artist": "x1"}} for id in "abcd"]
    page = logged_page("p", 0, [{"name": "top", "items": list("abcd"), "candidates": cards}])
    both = end("p-1", 9, 40) | {"unseen": ["p-4"]}
    found = run([page, unseen(5, "p-2", "p-3"), end("p-3", 60, 40), both], LEARNING)
    assert [(each.get("seen", True), each["rewards"]) for each in found.values("rewards")] == [
        (True, {"played": 1, "small": 1}),
        (False, {"played": 0, "small": 0}),
        (True, {"played": 1, "small": 1}),
        (False, {"played": 0, "small": 0}),
    ]
    assert (found.summary["stream_ends"], found.summary["unseen"], found.summary["dead_letters"]) == (2, 2, 0)


def test_an_unseen_card_trains_nothing():
    def pages(*shelves):
        return [logged_page(f"p{n}", n, [{"name": "top", "items": ["a", "b"]}, *shelves]) for n in range(50)]

    plays = [end(f"p{n}-1", 60, 40) for n in range(0, 50, 2)]
    longer = pages({"name": "far down", "items": ["c"]})
    told = [unseen(60, f"p{n}-3") for n in range(50)]
    without = run(pages() + plays, LEARNING).models
    assert run(longer + plays + told, LEARNING).models == without != run(longer + plays, LEARNING).models


@pytest.mark.slow
def test_a_card_teaches_what_the_same_impression_would():
    shelves = [
        {"name": "top", "items": ["b", "a"], "candidates": ITEMS[:3] + list("ab")},
        {"name": "x", "items": ["i4"]},
    ]
    pages = [logged_page(f"p{n:02}", 600 * n, shelves, context={"hour": n % 3}) for n in range(40)]
    alone = [
        impression(f"p{n:02}-{card}", 600 * n, item=id, position=slot, context={"hour": n % 3, "shelf": name})
        for n in range(40)
        for card, (id, slot, name) in enumerate([("b", 1, "top"), ("a", 2, "top"), ("i4", 1, "x")], 1)
    ]
    plays = [end(f"p{n:02}-{1 + n % 3}", 600 * n, 40) for n in range(40)]
    river = 'policies.named = {reward = "played", model = "river.linear_model.LogisticRegression", features = "named"}'
    for settings in LEARNING + river, LEARNING + river + "\nshadow.sample = 0.3":
        assert run(CATALOGUE + pages + plays, settings).models == run(CATALOGUE + alone + plays, settings).models


@pytest.mark.slow
def test_the_sample_changes_neither_rewards_nor_what_is_learned():
    whole, part = (run(traffic(), f"{LEARNING}shadow.sample = {share}") for share in (1, 0.3))
    assert (part.records["rewards"], part.models) == (whole.records["rewards"], whole.models)
    assert whole.summary["slates"]["n"] == 150
    assert (part.summary["slates"]["n"], part.summary["slates"]["incomplete"]) == (approx(45, abs=15), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("shards", "sample"), [(1, 1), (4, 1), (4, 0.5)])
def test_workers_agree_with_a_backtest_at_any_number_of_shards_and_hold_each_shelf_once(shards, sample):
    settings = f"{LEARNING}shadow.sample = {sample}\ntopics.shards = {shards}"
    expected = run(traffic(), settings, batch_records=7)
    simulation = Simulation(plan_of(settings), 0)
    feed(simulation, traffic(), at(5 * HOUR))
    assert dict(simulation.records("rewards")) == dict(expected.records["rewards"])
    assert simulation.summary()["policies"] == expected.summary["policies"]
    records = [unpack(value, Examples, "") for _, value in simulation.broker.records(simulation.topics.examples)]
    assert sum(len(each.candidate_sets.features) for each in records) == approx(2 * 150, abs=len(records))


def test_a_late_page_and_an_invalid_one_make_one_dead_letter_each():
    simulation = Simulation(plan_of(LEARNING + "topics.shards = 3"), 0)
    feed(simulation, [], at(5 * HOUR))
    late = logged_page("late")
    feed(simulation, [late, logged_page("bad", 5 * HOUR, [{"name": "top", "items": ["a", "a"]}])], at(9 * HOUR))
    letters = [json.loads(value) for _, value in simulation.records("dead_letters")]
    assert sorted(each["cause"] for each in letters) == ["invalid_field", "too_late"]
    assert all(each["value_base64"] for each in letters)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"items": ["z"]}, 'In shelf "top", item "z" is not among the candidates'),
        ({"items": ["a", "a"]}, 'items has "a" twice'),
        ({"propensities": [0.5]}, "items has 2 cards, and propensities has 1"),
        ({"propensities": [0.5, 0]}, "shelves[0].propensities is [0.5, 0]"),
        ({"impressions": ["x"]}, "items has 2 cards, and impressions has 1"),
        ({"impressions": ["x", "x"]}, "Two cards have the same id"),
        ({"slots": 1}, "items has 2 cards, and slots is 1"),
        ({"pin": {"a": 2}}, 'pin gives "a" slot 2, and items does not have it there'),
        ({"pin": {"c": 2}}, 'pin gives "c" slot 2, and items does not have it there'),
        ({"pin": {"a": 1}, "propensities": [0.5, 0.5]}, "so its propensity must be 1"),
        ({"items": []}, "No shelf has items"),
        ({"items": [{"item": "a"}]}, "shelves[0].items is"),
    ],
)
def test_a_wrong_page_is_a_dead_letter_that_says_why(fields, words):
    page = logged_page("p", 0, [{"name": "top", "items": ["a", "b"], "candidates": list("abc")} | fields])
    [letter] = run([page, impression("good")]).values("dead_letters")
    assert words in letter["message"]


def test_exposure_counts_the_catalogues_features_and_the_events_own_whether_played_or_not():
    settings = """
    rewards.x1 = {kind = "shown", feature = "artist", value = "x1"}
    rewards.calm = {kind = "shown", feature = "tags", value = "calm"}
    rewards.tier = {kind = "shown", feature = "tier", value = 3}
    rewards.new = {kind = "shown", feature = "new", value = true}
    """
    own = {"artist": "x1", "tags": ["loud", "calm"], "tier": "3", "new": False}
    events = [
        impression(0, item="i1", candidates=["i0", "i1"]),
        impression(1, item="i0", candidates=["i0", "i1"], context={"artist": "x1"}),
        impression(2, item="i0", candidates=[{"id": "i0", "features": own}]),
        impression(3, item="i1", candidates=[{"id": "i1", "features": {"artist": "x2", "tier": 3, "new": True}}]),
    ]
    rewards = [list(each["rewards"].values()) for each in run(CATALOGUE + events, settings).values("rewards")]
    assert rewards == [[1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, 0], [0, 0, 1, 1]]


def candidate(id, artist, old, new):
    return {"id": id, "features": {"artist": artist}, "scores": {"old": old, "new": new}}


A, B, C = candidate("a", "x1", 0.1, 0.9), candidate("b", "x1", 0.2, 0.8), candidate("c", "y", 0.3, 0.1)
D, E = candidate("d", "z", 0.4, 0.2), candidate("e", "z", 0.1, 0.5)
RULED = [
    shelf("top", 3, [A, B, C, D], pin={"d": 2}, max_per={"artist": 1}),
    shelf("more", 2, [A, B, C, E], max_per={"artist": 1}),
]
APPEAL = {"a": 0.8, "b": 0.6, "c": 0.1, "d": 0.3, "e": 0.2}


def chances(page):
    """Each slot is looked at less than the one before, and "a" is played less just below "d"."""
    cards = [item for items in page for item in items]
    return [APPEAL[item] * 0.8**n * (0.5 if cards[n - 1 : n + 1] == ["d", "a"] else 1) for n, item in enumerate(cards)]


@pytest.mark.long
def test_a_shadow_policys_estimate_under_rules_is_its_true_value():
    settings = """
    rewards.played = {kind = "threshold"}
    rewards.small = {kind = "shown", feature = "artist", value = "x1"}
    policies.new = {scores = "new", epsilon = 0.2}
    policies.old = {scores = "old", explore = "softmax", temperature = 0.5}
    goal = {metric = "played", guardrails = {small = 0.05}, baseline = "old"}
    """
    draw = random.Random(0)
    logger = Snapshot("old", Rule(Softmax(0.5), scores="old"))
    events = []
    for n in range(8000):
        _, record = decided(logger, RULED, id=f"p{n}", seconds=n, user=f"u{n % 500}")
        plays = [card for card, chance in enumerate(chances(items_of(record)), 1) if draw.random() < chance]
        events += [record, *(end(f"p{n}-{card}", n, 40) for card in plays)]
    summary = run(events, settings).summary

    pages = all_pages(RULED, by_score(EpsilonGreedy(0.2), "new"))
    played = sum(probability * sum(chances(page)) for page, probability in pages.items()) / 5
    small = sum(
        probability * sum(item in "ab" for items in page for item in items) for page, probability in pages.items()
    )
    found = summary["policies"]["new"]
    assert (found["played"]["n"], summary["slates"]["incomplete"]) == (8000, 0)
    assert found["played"]["snips"] == approx(played, abs=3 * found["played"]["se"])
    assert found["played"]["lower"] < played < found["played"]["upper"]
    assert abs(played - summary["logged"]["played"]["mean"]) > 8 * found["played"]["se"]
    assert found["small"]["snips"] == approx(small / 5, abs=0.005)
    assert summary["policies"]["old"]["played"]["ess"] == approx(8000)
    before = sum(
        chance * sum(chances(page)) for page, chance in all_pages(RULED, by_score(Softmax(0.5), "old")).items()
    )
    lift = summary["goal"]["policies"]["new"]["lifts"]["played"]
    assert lift["lower"] < 5 * played / before - 1 < lift["upper"]


@pytest.mark.parametrize("is_pinned", [False, True])
def test_no_policy_is_credited_with_a_page_that_broke_its_rules(is_pinned):
    def page(n, items):
        own = {"name": "top", "items": items, "propensities": [0.5, 0.5], "candidates": [A, B, C]}
        if is_pinned:
            own |= {"pin": {items[0]: 1, items[1]: 2}, "propensities": [1, 1]}
        return logged_page(f"p{n}", n, [own | {"max_per": {"artist": 1}}], user=f"u{n}")

    events = [page(n, ["a", "bc"[n % 2]]) for n in range(400)] + [end(f"p{n}-2", n, 40) for n in range(0, 400, 2)]
    found = run(events, 'rewards.r.kind = "threshold"\npolicies.new = {scores = "new", epsilon = 0}').summary
    assert (found["policies"]["new"]["r"]["snips"], found["logged"]["r"]["mean"]) == (0, 0.25)
    assert found["policies"]["new"]["r"]["ess"] == approx(200)


def test_a_page_that_lacks_a_shelfs_propensities_is_incomplete():
    whole = {"name": "top", "items": ["a"], "propensities": [0.5], "candidates": ["a", "b"]}
    events = [logged_page("p", 0, [whole, {"name": "next", "items": ["c"]}]), logged_page("q", 1, [whole])]
    slates = run(events, LEARNING).summary["slates"]
    assert (slates["n"], slates["incomplete"]) == (1, 1)


def test_the_slots_of_a_logged_slate_share_epsilon_in_shadow():
    def slate(n):
        fields = {"decision": n, "user": f"u{n}"}
        first = impression(f"{n}-1", n, position=1, propensity=0.9 + 0.1 / 3, candidates=[A, B, C], **fields)
        return [first, impression(f"{n}-2", n, item="b", position=2, propensity=0.95, candidates=[B, C], **fields)]

    events = [each for n in range(20) for each in [*slate(n), end(f"{n}-1", n, 40), end(f"{n}-2", n, 40)]]
    found = run(events, 'rewards.r.kind = "threshold"\npolicies.new = {scores = "new", epsilon = 0.2}').summary
    assert found["policies"]["new"]["r"]["ips"] == approx(1)


def alerts_of(found):
    return [each["kind"] for each in found.values("alerts")]


def long_page(n):
    """A page of 50 cards, a play of the first, and the list of the 40 that were not seen."""
    page = logged_page(f"p{n}", 60 * n, [{"name": "top", "items": list(range(50))}], user=f"u{n}")
    return [page, end(f"p{n}-1", 60 * n + 1, 40), unseen(60 * n + 2, *(f"p{n}-{card}" for card in range(11, 51)))]


def test_a_fifth_of_all_pages_being_invalid_raises_the_alert_however_many_cards_the_others_have():
    events = []
    for n in range(100):
        events += long_page(n) if n % 5 else [logged_page(f"p{n}", 60 * n, [{"name": "top", "items": ["a", "a"]}])]
    found = run(events, LEARNING)
    assert (found.summary["dead_letters"], alerts_of(found)) == (20, ["dead_letters"])


@pytest.mark.parametrize("shards", [1, 3])
def test_the_unseen_cards_of_a_lost_page_make_one_dead_letter_and_no_alert(shards):
    *_, orphan = long_page(0)
    simulation = Simulation(plan_of(f"{LEARNING}topics.shards = {shards}"), 0)
    feed(simulation, [orphan, *(event for n in range(1, 30) for event in long_page(n))], at(5 * HOUR))
    [letter] = [json.loads(value) for _, value in simulation.records("dead_letters")]
    assert (letter["cause"], letter["field"]) == ("unmatched", "unseen")
    assert json.loads(base64.b64decode(letter["value_base64"])) == orphan
    assert (simulation.summary()["duplicates"], simulation.records("alerts")) == (0, [])


def test_a_list_of_unseen_cards_that_comes_after_the_window_says_so():
    [letter] = run([logged_page("p"), unseen(1.5 * HOUR, "p-2", "p-3")], LEARNING).values("dead_letters")
    assert letter["cause"] == "past_window"
    assert letter["message"].startswith("The list of unseen impressions came over 1h after the first of them.")


def test_a_late_page_and_a_late_list_of_unseen_cards_each_count_as_one_late_event():
    simulation = Simulation(plan_of(LEARNING + "topics.shards = 3"), 0)
    feed(simulation, [], at(600))
    feed(simulation, long_page(0), at(5 * HOUR))
    assert (simulation.summary()["late"], simulation.summary()["impressions"]) == (3, 50)


def test_a_nan_hides_neither_a_page_nor_a_list_of_unseen_cards():
    page = logged_page("p", context={"item": math.nan})
    both = end("p-1", 9, 40, signals={"liked": math.nan}, unseen=["p-2"])
    found = run([page, both, unseen(9, "p-3") | {"depth": math.nan}], LEARNING)
    assert [each.get("seen", True) for each in found.values("rewards")] == [True, False, False]


def test_a_pinned_card_may_have_moved_up_on_a_shelf_that_lists_no_candidates():
    page = logged_page("p", 0, [{"name": "top", "slots": 4, "items": ["a", "d"], "pin": {"d": 4}}])
    assert run([page]).listen_s == {"p-1": 0, "p-2": 0}


def through_intake(event, form, late_s=0):
    """Returns the one pack of an event, with named features."""
    intake = IntakeStage(JoinSettings(), None, WantedColumns(named=True))
    record = Record(offset=0, stamp_ms=at(late_s), value=encoded(event), form=form)
    [events] = intake.pack(Source(0, "t", "t", 0), 0, 1, [record], Probe(at(late_s), (1, 1), None))
    assert len(encode(events)) <= PACK_BYTES
    return events


@pytest.mark.parametrize("late_s", [0, 100])
@pytest.mark.parametrize(("user", "has_names"), [("u", True), ("u" * 200, False)])
def test_a_page_that_a_server_logged_is_never_too_large_and_keeps_its_names_if_they_fit(user, has_names, late_s):
    shelves = [shelf(f"s{n}", 10, (f"spotify:playlist:{n:011}{k:011}" for k in range(250))) for n in range(40)]
    _, record = decided(UNIFORM, shelves, id=user, user=user)
    events = through_intake(record, Form.IMPRESSION, late_s)
    assert (len(events.impressions), events.dead_letters) == (400, [])
    assert list(map(bool, events.impressions.candidate_sets.shelves.named)) == [has_names] * 40


def test_the_longest_list_of_unseen_impressions_is_read():
    events = through_intake(unseen(0, *(f"{n:01024}" for n in range(400))), Form.STREAM_END)
    assert (len(events.ends), events.dead_letters) == (400, [])


def test_a_shelf_of_the_widest_items_fits_a_record_with_named_features():
    draw = random.Random(0)
    wide = [item(n, 0, {"about": draw.randbytes(30_000).hex()}) | {"time": 0} for n in range(20)]
    page = logged_page("p", 0, [{"name": "top", "items": list(range(20))}])
    named = 'policies.named = {reward = "played", model = "river.bandit.BayesUCB"}'
    simulation = Simulation(plan_of(LEARNING + named), 0)
    feed(simulation, [*wide, page], at(5 * HOUR))
    records = [unpack(value, Examples, "") for _, value in simulation.broker.records(simulation.topics.examples)]
    assert sum(map(len, records)) == 20
    assert max(len(encode(each)) for each in records) <= PACK_BYTES


def test_a_page_is_in_a_segment_only_if_all_its_cards_are():
    def own(name, id):
        return {"name": name, "items": [name], "candidates": [name, "x"], "propensities": [0.5], "impressions": [id]}

    events = [logged_page(n, n, [own("top", f"z{n}"), own("next", f"a{n}")], user=f"u{n}") for n in range(20)]
    events = [page | {"context": {"plan": "free"}} for page in events]
    segments = run(events, LEARNING + 'shadow.segments = ["shelf", "plan"]').summary["segments"]
    assert (list(segments.get("shelf", ())), list(segments["plan"])) == ([], ["free"])


def test_the_interval_of_what_was_served_is_that_of_the_pages_and_not_of_their_cards():
    def served(cards):
        pages = [logged_page(f"p{n}", n, [{"name": "top", "items": ITEMS[:cards]}], policy="mine") for n in range(100)]
        plays = [end(f"p{n}-{card + 1}", n, 40) for n in range(0, 100, 4) for card in range(cards)]
        return run(pages + plays, LEARNING).summary["served"]["mine"]["played"]

    assert served(10) == served(1) | {"n": 1000}
    assert served(1)["lower"] < served(1)["mean"] == 0.25


def test_users_who_lack_features_or_a_segment_raise_no_alert_by_the_number_of_their_cards():
    """Thirty such users in a row are 1,500 cards."""
    context = {"country": "SE", "plan": "free", "age": 30}
    shelves = [{"name": "top", "items": list(range(50))}]
    pages = [logged_page(f"p{n}", n, shelves, context=None if 60 <= n < 90 else context) for n in range(120)]
    assert run(pages, LEARNING + 'shadow.segments = ["country"]').values("alerts") == []


def test_an_exact_share_of_epsilon_is_not_taken_for_a_rounded_propensity():
    """0.1 / 10 / 50 is 0.0002, which might have been rounded by a quarter."""
    candidates = [{"id": n, "scores": {"s": n}} for n in range(50)]
    own = {"name": "top", "slots": 10, "items": [0], "propensities": [0.0002], "candidates": candidates}
    pages = [logged_page(f"p{n}", n, [own], user=f"u{n}") for n in range(200)]
    found = run(pages, 'rewards.r.kind = "threshold"\npolicies.mine.scores = "s"').summary
    assert found["checks"]["whole_log"] == {"state": "passed", "message": None}, "no loss could hide in the rounding"
