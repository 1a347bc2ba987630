"""Pages and unseen cards, in any format and beside any paths or decoder, give what longplay's own JSON gives."""

import pytest

from harness.events import at, encoded, end, impression
from harness.running import run
from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.decoding.decoder import own_form
from longplay.schemas.events import as_json
from longplay.schemas.packing import encode
from longplay.schemas.pages import Page, Shelf, Unseen
from longplay.schemas.records import Form
from longplay.schemas.rollout import Assignment
from longplay.serving.challengers import Share
from longplay.serving.pages import Known, decide_page
from longplay.validation.page_requests import validate_page_request
from tests.decoding.test_reader import FEATURES, MEANT, MIXTURE, OWN, PATHS, ROLLOUT, record
from tests.support.home_pages import NO_STORE, logged_page, shelf
from tests.support.intake import ONE_TOPIC, intake
from tests.support.rows import rows_of
from tests.support.serializers import avro, protobuf, registry_settings, shipped

TOP = {
    "name": "top",
    "items": ["b", "a"],
    "propensities": [0.25, 1],
    "impressions": ["first", "second"],
    "slots": 3,
    "pin": {"a": 2},
    "max_per": {"genre": 1},
    "candidates": [{"id": "a"}, {"id": "b", "features": FEATURES, "scores": {"ranker": 0.75}}, {"id": "c"}],
}
FULL = logged_page("p", 1.5, [TOP, {"name": "empty", "items": []}, {"name": "bare", "items": ["d"]}]) | {
    "policy": "p",
    "snapshot": "s",
    "context": {"hour": "20", "taste": [1.5, 2]},
    "rollout": ROLLOUT | {"arm": "control"},
    "mixture": MIXTURE,
    "behind": True,
}
BARE = logged_page("q")
UNSEEN = {"time": at(9), "unseen": ["second", "p-3"]}
ENDED = end("first", 5, 40, id="e")


def cards(impressions):
    """Returns all that is read of them, but for the hash of the record's text."""
    shelves = impressions.candidate_sets.shelves
    rules = shelves.rules[impressions.candidate_sets.number].as_bytes() if shelves is not None else None
    counts = None if shelves is None else (impressions.cards.asked.tolist(), impressions.slots.tolist())
    return rows_of(impressions), None if rules is None else list(rules), counts


def assert_same(events, shown, ends):
    assert events.dead_letters == []
    assert cards(events.impressions) == cards(intake("", shown).impressions)
    assert encode(events.ends) == encode(intake("", ends, 1).ends)
    assert (len(events.impressions) > 0, len(events.ends) > 0) == (bool(shown), bool(ends))


@pytest.mark.parametrize("paths", ["", PATHS], ids=["alone", "beside paths"])
@pytest.mark.parametrize("format", ["json", "avro", "protobuf"])
def test_the_shipped_schemas_carry_every_field(registry, tmp_path, format, paths):
    assert [set(FULL), set(TOP), set(UNSEEN)] == [set(kind.__struct_fields__) for kind in (Page, Shelf, Unseen)]
    write = encoded if format == "json" else shipped(registry, tmp_path, format)
    settings = ("" if format == "json" else registry_settings(registry, format)) + paths
    assert_same(intake(settings, [write(FULL), write(BARE)]), [FULL, BARE], [])
    events = intake(settings, [write(UNSEEN), write(UNSEEN | {"unseen": []})], 1)
    assert_same(events, [], [UNSEEN])
    assert events.filtered == [1]
    if format != "json" or paths:
        assert_same(intake(settings + ONE_TOPIC, [write(UNSEEN), write(FULL)]), [FULL], [UNSEEN])


def test_pages_and_a_teams_own_shapes_share_a_topic_and_a_file():
    assert_same(intake(PATHS + ONE_TOPIC, [BARE, *OWN, UNSEEN]), [BARE, MEANT[0]], [MEANT[1], UNSEEN])
    assert run([FULL, *OWN, UNSEEN], PATHS).values("rewards") == run([FULL, *MEANT, UNSEEN]).values("rewards")


def test_paths_that_lead_into_shelves_keep_their_records():
    paths = '[intake.impressions]\nid = "id"\ntime = "time"\nuser = "user"\nitem = "shelves.0.items.0"\n'
    assert_same(intake(paths, [BARE]), [impression("q")], [])


def test_a_candidate_in_avro_is_an_id_or_a_record(registry, tmp_path):
    page = logged_page("p", 0, [TOP | {"candidates": ["a", TOP["candidates"][1], "c"]}])
    write = shipped(registry, tmp_path, "avro")
    assert_same(intake(registry_settings(registry, "avro"), [write(page)]), [page], [])


ENVELOPE = """syntax = "proto3";
message Event {
  message Shelf { string name = 1; repeated int64 items = 2; repeated float propensities = 3;
    repeated int64 candidates = 4; map<int64, int32> pin = 5; uint32 slots = 6; }
  string id = 1; int64 time = 2; string user = 3; string item = 4; repeated Shelf shelves = 5;
  map<string, string> context = 6; string impression = 7; double ms_played = 8; repeated string unseen = 9;
}"""


def envelope(registry, folder, format):
    """Returns the writer of one schema that has the fields of every kind of event."""
    if format == "protobuf":
        return protobuf(registry, folder, "Event", event=ENVELOPE)
    longs, floats, texts = ({"type": "array", "items": kind} for kind in ("long", "float", "string"))
    pins = {"type": "map", "values": "int"}
    shelf = record("Shelf", name="string", items=longs, propensities=floats, candidates=longs, pin=pins, slots="int")
    ids = dict.fromkeys(["id", "user", "item", "impression"], "string")
    nested = {"shelves": {"type": "array", "items": shelf}, "context": {"type": "map", "values": "string"}}
    return avro(registry, record("Event", **ids, **nested, time="long", ms_played="double", unseen=texts))


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_one_schema_for_every_kind_is_read_by_the_fields_that_are_set(registry, tmp_path, format):
    numbered = {"name": "top", "items": [7, 0], "propensities": [0.5, 1], "candidates": [0, 7, 8], "pin": {"0": 2}}
    page = logged_page("p", 0, [numbered, {"name": "empty"}])
    ends = [UNSEEN, ENDED, ENDED | {"unseen": ["p-2"]}]
    values = list(map(envelope(registry, tmp_path, format), [page, *ends]))
    settings = registry_settings(registry, format)
    assert_same(intake(settings + ONE_TOPIC, values), [page], ends)
    assert_same(intake(settings, values[:1]), [page], [])
    assert_same(intake(settings, values[1:], 1), [], ends)


@pytest.mark.parametrize("listed", [[], ["p-2"]])
def test_a_play_that_lacks_its_impression_is_a_dead_letter_and_no_list_of_unseen_cards(registry, tmp_path, listed):
    value = envelope(registry, tmp_path, "protobuf")(ENDED | {"impression": "", "unseen": listed})
    [letter] = intake(registry_settings(registry, "protobuf"), [value], 1).dead_letters
    assert (letter.cause, letter.field) == ("missing_field", "impression")


def test_the_defaults_of_proto2_fill_a_shelf_and_never_an_id(registry, tmp_path):
    text = """syntax = "proto2";
    message Page {
      message Candidate { optional string id = 1 [default = "none"]; }
      message Shelf { optional string name = 1 [default = "home"]; repeated string items = 2;
        optional int32 slots = 3 [default = -1]; repeated Candidate candidates = 4; }
      optional string id = 1; optional int64 time = 2; optional string user = 3; repeated Shelf shelves = 4;
    }"""
    write = protobuf(registry, tmp_path, "Page", page=text)
    settings = registry_settings(registry, "protobuf")
    meant = logged_page("p", 0, [{"name": "home", "items": ["a"]}])
    assert_same(intake(settings, [write(logged_page("p", 0, [{"items": ["a"]}]))]), [meant], [])
    nameless = write(logged_page("p", 0, [{"items": ["none"], "candidates": [{}]}]))
    assert [letter.field for letter in intake(settings, [nameless]).dead_letters] == ["shelves"]


def test_a_path_gives_unseen_cards_beside_a_stream_end_or_alone():
    paths = PATHS + 'unseen = "screen.below"\n'
    below = {"screen": {"below": UNSEEN["unseen"]}}
    alone = {"kind": "STOPPED", "meta": {"at": at(9) * 1000}} | below
    events = intake(paths, [OWN[1], OWN[1] | below, alone, UNSEEN], 1)
    assert_same(events, [], [MEANT[1], MEANT[1] | {"unseen": UNSEEN["unseen"]}, UNSEEN, UNSEEN])
    [letter] = intake(paths, [alone | {"meta": {"id": 1, "at": at(9) * 1000}, "heard": 40}], 1).dead_letters
    assert "Check [intake.stream_ends] impression" in letter.message


def served(user="u", **known):
    request = validate_page_request(encoded({"id": user, "user": user, "shelves": [shelf("top", 2, "ab")]}))
    return decide_page(request, Known(at(0), Snapshot("p", Rule()), b"", NO_STORE, **known)).record


def from_client(user):
    return as_json({"time": at(0)} | logged_page(user, 0, [{"name": "top", "items": ["a", "b"]}], user=user))


def test_every_page_that_longplay_writes_is_known_as_its_own():
    pages = [served(), served(is_behind=True, rollout=Assignment(**ROLLOUT, arm="control")), from_client("u")]
    pages.append(served(challengers=[Share(Snapshot("q", Rule()), 0.5)]))
    assert list(map(own_form, pages)) == [Form.IMPRESSION] * 4
    assert own_form(as_json(UNSEEN)) is Form.STREAM_END
    assert [own_form(as_json(each | {"type": "own"})) for each in (UNSEEN, {"time": 0} | BARE)] == [None, None]


@pytest.mark.parametrize("write", [served, from_client])
@pytest.mark.parametrize(
    ("decoder", "users"),
    [
        ("without_bob", ["ann"]),
        ("renamed_user", ["hidden-ann", "hidden-bob"]),
        ("play", ["ann", "bob"]),
        ("only_plays", ["ann", "bob"]),
        ("lenient_play", ["ann", "bob"]),
        ("only_cards", ["ann", "bob"]),
        ("with_an_item", ["ann", "bob"]),
    ],
)
def test_a_decoder_may_filter_longplays_pages_and_need_not_know_them(decoder, users, write):
    values = [write("ann"), write("bob"), as_json({"time": at(1), "unseen": ["ann-2"]})]
    found = run(values, f'intake.decoder = "tests.support.decoders:{decoder}"')
    rewards = found.values("rewards")
    assert [reward["user"] for reward in rewards] == sorted(2 * users)
    assert [reward["impression"] for reward in rewards if not reward.get("seen", True)] == ["ann-2"]
    assert found.summary["dead_letters"] == 0


def test_a_decoder_may_return_pages_and_unseen_cards():
    found = run([FULL, UNSEEN, ENDED], 'intake.decoder = "tests.support.decoders:without_bob"')
    assert found.values("rewards") == run([FULL, UNSEEN, ENDED]).values("rewards")
