"""Pages through a server, `Decider` and `Client`, on a real broker."""

import json
import random
import re
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import jsonschema
import pytest
from pytest import approx

from harness.cluster import without_repeats
from harness.events import encoded
from longplay import Client, Decider, InvalidEvent
from tests.support.home_pages import shelf
from tests.support.tools import tool

pytestmark = pytest.mark.kafka

DOCS = Path(__file__).parents[2] / "docs"
SETTINGS = """
join = {window = "3s", grace = "3s"}
learn = {snapshot_every = "2s", delay = "4s"}
topics = {shards = 3, partitions = 2}
shadow = {reward_models = false, period = "2s"}
rewards.played = {kind = "threshold", seconds = 1}
rewards.small = {kind = "shown", feature = "artist", value = "a0"}
policies.learned = {reward = "played", epsilon = 0.3, params = {bits = 8}}
"""
ITEMS = [f"i{n}" for n in range(12)]


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", (DOCS / "pages.md").read_text(), re.M | re.S)[1]


def schema(name):
    return json.loads((DOCS / "schemas" / name).read_text())


def test_the_manuals_calls_in_curl_and_java_get_a_page_that_is_logged_as_one_record(namespace, java, tmp_path):
    space = namespace(SETTINGS).create()
    server = space.server().wait_until_ready()
    address = f"127.0.0.1:{server.port}"
    (tmp_path / "HomePage.java").write_text(block("java").replace("localhost:8470", address))
    curl = block("console").removeprefix("$ curl").replace("localhost:8470", address)
    commands = ["sh", "-c", f"{tool('curl')} --noproxy '*' {curl}"], ["java", tmp_path / "HomePage.java"]
    by_curl, by_java = (json.loads(subprocess.check_output(command)) for command in commands)

    openapi = schema("openapi.json")
    for answer in by_curl, by_java:
        jsonschema.validate(answer, openapi | {"$ref": "#/components/schemas/PageAnswer"})
    assert [[card["impression"][-2:] for card in each["items"]] for each in by_curl["shelves"]] == [
        ["-1", "-2"],
        ["-3"],
    ]
    assert by_curl["shelves"][0]["items"][0] | {"impression": ""} == {"impression": "", "item": "p3", "propensity": 1}
    space.wait(lambda: sum(space.ends("impressions").values()) == 2, "the records")
    records = [json.loads(value) for _, value in space.read("impressions")]
    assert {record["id"] for record in records} == {by_curl["decision"], by_java["decision"]}
    for record in records:
        jsonschema.validate(record, schema("page.schema.json"))

    status, refusal = server.get("/v1/page", encoded({"user": 1, "shelves": [shelf("top", 1, "a", pin={"a": 2})]}))
    assert (status, json.loads(refusal)["field"], 'In shelf \\"top\\", pin' in refusal) == (400, "shelves", True)
    status, refusal = server.get("/v1/decide", encoded({"user": 1, "candidates": ["a"], "pin": {"a": 1}}))
    assert (status, "/v1/page" in refusal) == (400, True)
    large = {"user": 1, "shelves": [shelf(f"s{n}", 10, range(100 * n, 100 * n + 250)) for n in range(40)]}
    status, answer = server.get("/v1/page", encoded(large))
    assert (status, len({card["item"] for each in json.loads(answer)["shelves"] for card in each["items"]})) == (
        200,
        400,
    )


@pytest.mark.long
def test_a_decider_learns_from_its_pages_through_a_kill_and_shadow_gives_each_its_logged_probability(namespace):
    space = namespace(SETTINGS).create()
    draw = random.Random(0)
    cards = {}
    with ExitStack() as stack:
        where = {"bootstrap_servers": space.address, "namespace": space.name}
        decider, client = (stack.enter_context(kind(space.config, **where)) for kind in (Decider, Client))
        for n, item in enumerate(ITEMS):
            client.send_item(item=item, features={"artist": f"a{n % 4}"})
        client.flush()
        worker = space.worker()

        def is_current():
            return not decider.page(user="nobody", shelves=[shelf("top", 1, ITEMS)], log=False).get("behind")

        def visit():
            """A page that is behind is not shown. That does not depend on its cards."""
            shelves = [shelf("top", 3, ITEMS[:9], max_per={"artist": 1}), shelf("more", 2, ITEMS[6:], pin={"i11": 2})]
            page = decider.page(user=f"u{draw.randrange(8)}", shelves=shelves, log=False)
            if page.get("behind"):
                return None
            for _ in range(draw.choice([1, 2])):
                client.send_page(**page["record"])
            top, more = (each["items"] for each in page["shelves"])
            assert len({int(card["item"][1:]) % 4 for card in top}) == 3
            client.send_unseen(unseen=[more[1]["impression"]])
            for card in top + more:
                cards[card["impression"]] = card["item"], card is not more[1]
                if card["item"] == "i5":
                    client.send_stream_end(id=0, impression=card["impression"], ms_played=2000)
            return top[0]["item"] if page["snapshot"] else None

        def has_learned():
            time.sleep(0.1)
            return [visit() for _ in range(10)].count("i5") >= 8

        space.wait(is_current, "the catalogue")
        space.wait(has_learned, "the policy to learn")
        worker.end(signal.SIGKILL)
        space.worker(home="another disk")
        space.wait(is_current, "the catalogue again")
        space.wait(has_learned, "more pages")
        with pytest.raises(InvalidEvent, match="max_per allows 1"):
            decider.page(user="u", shelves=[shelf("top", 2, ITEMS, pin={"i0": 1, "i4": 2}, max_per={"artist": 1})])
        with pytest.raises(InvalidEvent, match="not among the candidates"):
            client.send_page(id="p", user="u", shelves=[{"name": "top", "items": ["a"], "candidates": ["b"]}])
    status = space.wait_for_status(impressions=len(cards), open_impressions=0, dead_letters=0)
    space.wait_for_rewards()

    rewards = [json.loads(value) for value in without_repeats(space.read("rewards")).values()]
    assert {each["impression"]: (each["item"], each.get("seen", True)) for each in rewards} == cards
    assert all(each["rewards"]["small"] == (each["item"] in ("i0", "i4", "i8")) for each in rewards)
    own = status["policies"]["learned"]["played"]
    assert (own["n"], own["ess"], own["ips"]) == approx((len(cards) / 5, len(cards) / 5, own["snips"]))
