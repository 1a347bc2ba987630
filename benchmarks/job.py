"""The standard job, which is simulated: 20 candidates of 10 features from a catalogue of 5,000, and a context of 10.

One impression is shown each second, at random, and a fifth are streamed. No context repeats. With `novel`, no
candidate's feature does either. `plays_by_id` is the same job with the features of items and users in a `catalogue`.
"""

import heapq
import math
import random
from typing import NamedTuple

import msgspec

START_MS = 1_772_323_200_000
ITEMS = 5000
USERS = 20_000
CANDIDATES = 20

SETTINGS = """
[join]
clock = "replay"

[groupings.taste]

[rewards.stream_30s]
kind = "threshold"

[rewards.engaged]
kind = "mean"
grouping = "taste"

[policies.engaged]
reward = "engaged"
"""
NO_HISTORY = "\n[history]\nplays = 0\n"
VW_ARGUMENTS = "--cb_explore_adf -q ca --quiet"

_ITEM_CATEGORIES = {"genre": 40, "mood": 12, "language": 30, "owner": 2000, "decade": 8, "kind": 4, "activity": 15}
_ITEM_NUMBERS = "tracks", "energy", "age_days"
_USER_CATEGORIES = {"country": 60, "plan": 4, "age_band": 7, "top_genre": 40, "language": 30}
_USER_NUMBERS = "tenure_days", "skip_rate"


class Play(NamedTuple):
    impression: dict
    ms_played: int


class Truth(NamedTuple):
    impressions: int
    streams: int
    streams_30s: int
    listen_s: float


def _features(draw, categories, numbers, novel=False):
    named = {name: f"{name[0]}{int(draw() * (1e9 if novel else size))}" for name, size in categories.items()}
    return named | {name: int(draw() * 1e6) / 1e6 for name in numbers}


def item_features(draw):
    return _features(draw, _ITEM_CATEGORIES, _ITEM_NUMBERS)


def _items_and_users(draw):
    items = [{"id": f"item-{n}", "features": item_features(draw)} for n in range(ITEMS)]
    users = [_features(draw, _USER_CATEGORIES, _USER_NUMBERS) for _ in range(USERS)]
    return items, users


def plays(count, novel=False, step_ms=1000, new_ids=False, candidates=CANDIDATES, first=0):
    """With `new_ids`, users and items come and go: each is seen for a while, and never again."""
    source = random.Random(0)
    draw = source.random
    items, users = _items_and_users(draw)
    for n in range(first, first + count):
        user = int(draw() * USERS)
        offered = source.sample(items, candidates)
        if novel:
            offered = [item | {"features": _features(draw, _ITEM_CATEGORIES, _ITEM_NUMBERS, True)} for item in offered]
        if new_ids:
            offered = [item | {"id": f"{item['id']}-{n // ITEMS}"} for item in offered]
        moment = {"device": f"d{n % 5}", "hour": f"h{n * step_ms // 3_600_000 % 24}", "idle": int(draw() * 1e6) / 1e6}
        impression = {
            "id": f"imp-{n}",
            "time": START_MS + n * step_ms,
            "user": f"user-{user}-{n // USERS}" if new_ids else f"user-{user}",
            "item": offered[int(draw() * candidates)]["id"],
            "propensity": 1 / candidates,
            "context": users[user] | moment,
            "candidates": offered,
        }
        yield Play(impression, 1 + min(int(source.expovariate(1 / 600_000)), 3_000_000) if draw() < 0.2 else 0)


def catalogue():
    """The records of the job's items and users, from an hour before its first impression."""
    items, users = _items_and_users(random.Random(0).random)
    time = START_MS - 3_600_000
    of_items = [{"item": item["id"], "time": time, "features": item["features"]} for item in items]
    of_users = [{"user": f"user-{n}", "time": time, "features": features} for n, features in enumerate(users)]
    return of_items + of_users


def plays_by_id(count, **options):
    """The candidates are bare ids, and the context keeps only what belongs to the moment."""
    for impression, ms_played in plays(count, **options):
        context = {name: impression["context"][name] for name in ("device", "hour", "idle")}
        candidates = [item["id"] for item in impression["candidates"]]
        yield Play(impression | {"context": context, "candidates": candidates}, ms_played)


def events(job):
    """Each event, by time, with whether it is a stream end."""
    ends = []
    for impression, ms_played in job:
        while ends and ends[0][0] <= impression["time"]:
            yield True, heapq.heappop(ends)[-1]
        yield False, impression
        if ms_played:
            time = impression["time"] + ms_played
            end = {"id": "end", "impression": impression["id"], "time": time, "ms_played": ms_played}
            heapq.heappush(ends, (time, impression["id"], end))
    yield from ((True, end) for *_, end in sorted(ends))


def write_log(path, job, until_ms=math.inf, catalogue=()):
    impressions = 0
    played = []
    with path.open("wb") as file:
        file.write(msgspec.json.Encoder().encode_lines(catalogue))
        for is_end, event in events(job):
            if event["time"] >= until_ms:
                break
            file.write(msgspec.json.encode(event) + b"\n")
            impressions += not is_end
            if is_end:
                played.append(event["ms_played"])
    return Truth(impressions, len(played), sum(ms >= 30_000 for ms in played), sum(played) / 1000)


def faults(summary, truth, sample=1):
    """What a summary has that the log's own sums contradict. No speed may come from skipped work."""
    judged = summary["logged"]["stream_30s"]["n"]
    share_30s = truth.streams_30s / truth.impressions
    sizes = {judged, *(each["n"] for row in summary["policies"].values() for each in row.values())}
    error = 5 * math.sqrt((1 - sample) / (sample * truth.impressions))  # five standard errors, as a share
    found = {
        "impressions": summary["impressions"] == truth.impressions,
        "streams": summary["streams"] == truth.streams,
        "listen_s": abs(summary["listen_s"]["mean"] * truth.streams / truth.listen_s - 1) < 1e-6,
        "stream_30s": abs(summary["logged"]["stream_30s"]["mean"] - share_30s) < 1e-6 + error / 2,
        "judged": len(sizes) == 1 and abs(judged / (sample * truth.impressions) - 1) <= error,
    }
    return [name for name, holds in found.items() if not holds]


def vw_lines(play, labelled=True):
    def words(features):
        return " ".join(f"{name}{'=' if isinstance(value, str) else ':'}{value}" for name, value in features.items())

    impression, label = play.impression, f"0:{-int(play.ms_played > 600_000)}:{play.impression['propensity']} "
    return [f"shared |c {words(impression['context'])}"] + [
        f"{label * (labelled and item['id'] == impression['item'])}|a {item['id']} {words(item['features'])}"
        for item in impression["candidates"]
    ]
