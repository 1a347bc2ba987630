"""What `explain` adds to a page: `python -m benchmarks.explaining`.

The models have learned from the standard job, which is simulated. Pages are decided with no server and no catalogue.
"""

import msgspec

from benchmarks import job
from benchmarks.measure import check, cpu_s, medians
from harness.running import run
from longplay.features.store.store import FeatureStore
from longplay.serving.pages import Known, decide_page
from longplay.validation.page_requests import validate_page_request

MODELS = {
    "hashed": "",
    "probit": 'model = "probit"',
    "xgboost": 'model = "xgboost"\nsnapshot_every = "10m"',
    "river, named": 'model = "river.linear_model.LogisticRegression"\nfeatures = "named"',
}
PAGES = {"10 shelves of 8 from 30": (10, 8), "40 shelves of 10 from 30": (40, 10)}


def snapshot_of(keys):
    events = [event for _, event in job.events(job.plays(2000))]
    snapshots = run(events, f"{job.SETTINGS}{keys}").snapshots.values()
    return max(snapshots, key=lambda snapshot: snapshot.cut_ms)


def request_of(count, slots, explain):
    sent = [play.impression for play in job.plays(count, candidates=30)]
    shelves = [{"name": f"s{n}", "slots": slots, "candidates": each["candidates"]} for n, each in enumerate(sent)]
    request = {"id": "p", "user": "u", "context": sent[0]["context"], "shelves": shelves, "explain": explain}
    return validate_page_request(msgspec.json.encode(request))


def measure(model, known, page):
    plain, explained = (request_of(*PAGES[page], explain) for explain in (False, True))
    card = decide_page(explained, known).answer.shelves[0].items[0]
    check(len(card.reasons) > 2, f"{model} gives no reason.")
    costs = medians(
        plain=lambda: cpu_s(decide_page, plain, known), explained=lambda: cpu_s(decide_page, explained, known)
    )
    print(f"{model}, {page}: explaining adds {((costs['explained'] - costs['plain']) / 1e-3).span('.1f')} ms")


if __name__ == "__main__":
    for model, keys in MODELS.items():
        known = Known(time_ms=job.START_MS, snapshot=snapshot_of(keys), key=b"key", store=FeatureStore())
        for page in PAGES:
            measure(model, known, page)
