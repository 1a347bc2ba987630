"""What a page costs, against release 0.2: `python -m benchmarks.pages [server] [workers]`.

The page is simulated: ten shelves of 8 from 30, with the standard job's items, users and settings, and at most two
cards of one owner on a shelf. Today it is sent as ids, with a catalogue and history. Release 0.2 has neither, so it
gets the features with each candidate, and each card as the impression that its server would log.
"""

import heapq
import random
import sys
import time
from contextlib import ExitStack

import msgspec

from benchmarks import cluster, job
from benchmarks.http_load import HttpLoad
from benchmarks.measure import check, last_release, medians

SHELVES = 10
SLOTS = 8
CANDIDATES = 30
CARDS = SHELVES * SLOTS
USERS = 500
STEP_MS = 20_000
STREAMED = 0.05
"""This is four plays from a page."""
PAGES = 8000
OLD_PAGES = 1000
AIM_BYTES = 12_000

_encode = msgspec.json.Encoder().encode
_draw = random.Random(0).random
FEATURES = {f"item-{n}": job.item_features(_draw) for n in range(job.ITEMS)}
CONTEXTS = [play.impression["context"] for play in job.plays(USERS)]


def requests(count):
    draw = random.Random(1)
    ids = list(FEATURES)
    for n in range(count):
        user = draw.randrange(USERS)
        shelves = [
            {"name": f"shelf-{k}", "slots": SLOTS, "candidates": draw.sample(ids, CANDIDATES), "max_per": {"owner": 2}}
            for k in range(SHELVES)
        ]
        yield {"id": f"{n:032x}", "user": f"user-{user}", "context": CONTEXTS[user], "shelves": shelves}


def pages(count, start_ms):
    """Yields the records of pages that were filled at random. Its shelves keep the rules, since no owner repeats."""
    draw = random.Random(2)
    for n, page in enumerate(requests(count)):
        shown = set()
        for shelf in page["shelves"]:
            by_owner = {FEATURES[id]["owner"]: id for id in shelf["candidates"] if id not in shown}
            left = len(set(shelf["candidates"]) - shown)
            shelf["items"] = draw.sample(sorted(by_owner.values()), SLOTS)
            shelf["propensities"] = [1 / (left - slot) for slot in range(SLOTS)]
            shown.update(shelf["items"])
        yield page | {"time": start_ms + n * STEP_MS}


def as_impressions(page):
    for number, shelf in enumerate(page["shelves"]):
        left = [{"id": id, "features": FEATURES[id]} for id in shelf["candidates"]]
        for slot, (item, propensity) in enumerate(zip(shelf["items"], shelf["propensities"], strict=True), 1):
            yield {
                "id": f"{page['id']}-{number * SLOTS + slot}",
                "time": page["time"],
                "user": page["user"],
                "item": item,
                "propensity": propensity,
                "position": slot,
                "decision": f"{page['id']}-shelf-{number}",
                "context": page["context"] | {"shelf": shelf["name"]},
                "candidates": left,
            }
            left = [each for each in left if each["id"] != item]


def write_log(path, count, is_old=False, start_ms=job.START_MS):
    """Returns how many cards were played."""
    draw = random.Random(3)
    ends = []
    streams = 0
    with path.open("wb") as file:
        if not is_old:
            file.writelines(_encode({"item": id, "time": 0, "features": own}) + b"\n" for id, own in FEATURES.items())
        for page in pages(count, start_ms):
            while ends and ends[0][0] <= page["time"]:
                file.write(heapq.heappop(ends)[1])
            file.writelines(_encode(event) + b"\n" for event in (as_impressions(page) if is_old else [page]))
            for card in range(1, CARDS + 1):
                if draw.random() < STREAMED:
                    played_ms = 1 + min(int(draw.expovariate(1 / 600_000)), 3_000_000)
                    end = {"id": 0, "impression": f"{page['id']}-{card}", "time": page["time"] + played_ms}
                    heapq.heappush(ends, (end["time"], _encode(end | {"ms_played": played_ms}) + b"\n"))
                    streams += 1
        file.writelines(text for _, text in sorted(ends))
    return streams


def run_workers(space, log, count, streams):
    """Returns the CPU time of one worker with all agents, from its start to its end."""
    space.do_in_a_process("publish", log)
    worker = space.worker()
    status = cluster.wait_for(space, impressions=count * CARDS)
    space.wait(lambda: sum(space.ends("rewards").values()) >= count * CARDS, "the rewards")
    usage = cluster.stopped(worker)
    check((status["streams"], status["dead_letters"], status["judged_share"]) == (streams, 0, 1), f"Wrong: {status}")
    return usage.cpu_s


def workers_cost(broker, release):
    """The cost of a few pages is taken off, so that start-up does not count."""

    def measuring(count, variables):
        sizes = count // 20, count
        logs = [broker.folder / f"{size}-{bool(variables)}.jsonl" for size in sizes]
        streams = [write_log(log, size, is_old=bool(variables)) for log, size in zip(logs, sizes, strict=True)]

        def cpu_s(which):
            with cluster.namespace(broker, variables=variables) as space:
                used_s = run_workers(space, logs[which], sizes[which], streams[which])
                cluster.delete_own_topics(space)
                return used_s

        cpu_s(0)  # compiles what is not yet cached
        return lambda: (cpu_s(1) - cpu_s(0)) / (sizes[1] - sizes[0])

    cost = medians(ours=measuring(PAGES, None), release=measuring(OLD_PAGES, release))
    show("A page in the workers", cost["ours"], "its cards in 0.2", cost["release"], aim=0.1)


def server_cost(broker, release):
    """Each server has a snapshot that its own workers have learned. Today's also has their catalogue and history."""
    with ExitStack() as stack:
        space, old = (stack.enter_context(cluster.namespace(broker, variables=each)) for each in (None, release))
        # The plays end now, so that they are recent history.
        start_ms = int(time.time() * 1000) - 2000 * STEP_MS - 9 * 3_600_000
        log = space.folder / "log.jsonl"
        run_workers(space, log, 2000, write_log(log, 2000, start_ms=start_ms))
        job.write_log(log, job.plays(30_000))
        old.do_in_a_process("publish", log)
        worker = old.worker()
        cluster.wait_for(old, impressions=30_000)
        cluster.stopped(worker)
        asked = [{name: page[name] for name in ("user", "context", "shelves")} for page in requests(2000)]
        single = [
            {name: play.impression[name] for name in ("user", "context", "candidates")} for play in job.plays(20_000)
        ]
        ours = stack.enter_context(HttpLoad(space, asked))
        before = stack.enter_context(HttpLoad(old, single))
        show_record(ours.server, asked[0])
        cost = medians(ours=lambda: ours.cpu_s("POST", "/v1/page"), release=lambda: before.cpu_s("POST", "/v1/decide"))
    show("A page in a server", cost["ours"], "a standard decision in 0.2", cost["release"], aim=10)
    ours.show_latencies()


def show_record(server, request):
    status, text = server.get("/v1/page", _encode(request | {"log": False, "explain": True}))
    check(status == 200, text)
    answer = msgspec.json.decode(text)
    reasons = {name for shelf in answer["shelves"] for card in shelf["items"] for name in card["reasons"]}
    check(any(name.startswith("history.") for name in reasons), "The page was ranked without history.")
    size = len(_encode(answer["record"]))
    print(f"A page's record: {size:,} bytes (aim {AIM_BYTES:,}: {'reached' if size <= AIM_BYTES else 'MISSED'})")


def show(what, ours_s, peer, peers_s, aim):
    ratio = ours_s / peers_s
    verdict = "reached" if ratio <= aim else "MISSED"
    print(f"{what}: {ours_s * 1e6:,.0f} µs; {peer}: {peers_s * 1e6:,.0f} µs; {ratio.span('.3g')} times that", end="")
    print(f" (aim {aim:g}: {verdict})", flush=True)


if __name__ == "__main__":
    parts = {"server": server_cost, "workers": workers_cost}
    with cluster.broker() as broker:
        release = last_release()
        for name in sys.argv[1:] or parts:
            parts[name](broker, release)
