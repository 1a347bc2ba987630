"""How soon a challenger gets its verdict, and how often that is false, in simulations whose truth is known.

    python -m benchmarks.challengers [power] [errors] [new_items] [pages] [cost]

All was developed on seeds below 200. These runs use others.
"""

import sys
from copy import deepcopy
from functools import partial

import msgspec
import numpy as np
from msgspec import structs

from benchmarks import job
from benchmarks.explaining import snapshot_of
from benchmarks.measure import cpu_s, medians
from harness import challenger_pages
from harness import new_items as new_items_world
from harness.challenger_truth import SAVES, STREAMS, Case, first_verdict
from longplay.features.store.store import FeatureStore
from longplay.serving.challengers import Share
from longplay.serving.decide import Decision, decide
from longplay.serving.pages import Known, decide_page
from longplay.validation.page_requests import validate_page_request
from longplay.validation.requests import validate_request

FIRST_SEED = 200


def _seeds(runs: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + runs)


def power(runs: int = 1001) -> None:
    print(
        f"The decisions until ship, with a tenth of the requests: the median of {runs:,} runs, and the 80th percentile."
    )
    for name, case, decisions, looks in (
        ("+25% on a goal of 2%, with no loss of streams", Case(SAVES, saved=0.25), 600_000, 60),
        ("Shelves of 8, +8% streams", Case(STREAMS, streamed=0.08, slots=8), 100_000, 100),
    ):
        shipped = [first_verdict(case, decisions, looks, seed) for seed in _seeds(runs)]
        median, most = np.percentile(shipped, [50, 80], method="nearest")
        print(f"    {name}: {median:,.0f} ({most:,.0f})", flush=True)


def errors(runs: int = 200) -> None:
    print(f"The share of {runs} runs that ever say ship, in 50 looks.")
    for name, case, decisions in (
        ("No more saves, +20% streams", Case(SAVES, streamed=0.2), 300_000),
        ("+50% saves, -5.1% streams", Case(SAVES, saved=0.5, streamed=-0.051), 300_000),
        ("Equal shelves", Case(STREAMS, slots=8), 50_000),
        ("Shelves with +50% saves, -5.1% streams", Case(SAVES, saved=0.5, streamed=-0.051, slots=8), 50_000),
        ("Equal shelves, and the ranker loses a tenth of its played ones", Case(STREAMS, slots=8, lost=0.1), 50_000),
    ):
        shipped = [first_verdict(case, decisions, 50, seed) < np.inf for seed in _seeds(runs)]
        print(f"    {name}: {np.mean(shipped):.1%}", flush=True)


def new_items(runs: int = 5) -> None:
    print(f"A policy beside a ranker that never shows a new item, after 7 days of 7,200 requests, in {runs} runs.")
    for name, share in ("In shadow", 0), ("As a challenger with a tenth", 0.1):
        found = [new_items_world.run(share, per_hour=300, days=7, seed=seed) for seed in _seeds(runs)]
        shipped = sum(each.summary.goal.recommended == "learner" for each in found)
        print(
            f"    {name}: it picks a good new item in {np.mean([each.good_new for each in found]):.0%} of requests, for"
            f" {np.mean([each.lift for each in found]):+.0%} streams. {shipped} runs end in ship.",
            flush=True,
        )


def pages(runs: int = 10, count: int = 60_000) -> None:
    margin = challenger_pages.MARGIN
    print(f"auto with a tenth of {count:,} pages of home. The goal is exposure, and streams may fall {margin:.0%}.")
    proved = 0
    for seed in _seeds(runs):
        run = challenger_pages.run(count, days=28, seed=seed)
        exposure, streams = run.lifts_then
        proved += run.shipped_after < np.inf and exposure > 0 and streams > -margin
        print(
            f"    Ship after {run.shipped_after:,.0f} pages, truly with {exposure:+.0%} and {streams:+.1%}. The last"
            f" day has {run.last_day[0]:+.0%} and {run.last_day[1]:+.1%}, and ends in {run.verdict.verdict}.",
            flush=True,
        )
    print(f"    {proved} of {runs} runs ship, truly within the guardrail.")


def cost() -> None:
    print("The CPU time of validating and deciding a request with one challenger, over that with none.")
    live = snapshot_of("")
    challengers = [Share(structs.replace(live, policy="challenger", models=deepcopy(live.models)), 0.1)]
    sent = [play.impression for play in job.plays(10, candidates=30)]
    shelves = [{"name": f"s{n}", "slots": 8, "candidates": each["candidates"]} for n, each in enumerate(sent)]
    fields = [{"id": str(n), "user": "u", "context": sent[0]["context"]} for n in range(200)]

    def single(bodies, challengers):
        for body in bodies:
            decide([Decision(validate_request(body), job.START_MS)], live, b"key", None, challengers)

    def page(bodies, challengers):
        known = Known(job.START_MS, live, b"key", FeatureStore(), challengers=challengers)
        for body in bodies:
            decide_page(validate_page_request(body), known)

    for name, work, own in (
        ("One of 30 candidates", single, {"candidates": sent[0]["candidates"]}),
        ("10 shelves of 8 from 30", page, {"shelves": shelves}),
    ):
        bodies = [msgspec.json.encode(each | own) for each in fields]
        work(bodies, challengers)
        costs = medians(alone=partial(cpu_s, work, bodies, ()), mixed=partial(cpu_s, work, bodies, challengers))
        print(f"    {name}: {(costs['mixed'] / costs['alone']).span('.2f')}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (power, errors, new_items, pages, cost)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    print("All results are simulated.")
    for name in sys.argv[1:] or parts:
        parts[name]()
