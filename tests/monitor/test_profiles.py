"""The histograms, reward curves and top items, against the rewards topic of the same run."""

from collections import Counter
from datetime import datetime

import numpy as np
import pytest
from pytest import approx

from harness.events import DAY, impression, stream
from harness.running import run
from longplay.monitor.top_items import TopItems
from longplay.schemas.columns import id_hashes, objects
from longplay.schemas.impressions import Impressions
from tests.support.planted import PlantedWorld

SETTINGS = """
moments = {half_life = "1d"}
groupings.taste = {users = 3, items = 4, every = "12h", starts = 3}
rewards.stream_30s = {kind = "threshold"}
rewards.saved = {kind = "signal", signal = "saved"}
rewards.engaged = {kind = "mean", grouping = "taste"}
rewards.depth = {kind = "cumulative", grouping = "taste"}
rewards.rank = {kind = "quantile", grouping = "taste"}
"""
EVENTS = list(PlantedWorld(impressions=4000, users=30, items=24, days=3).events())


@pytest.fixture(scope="module")
def result():
    return run(EVENTS, SETTINGS)


def last(result, kind, grouping):
    return [each for each in result.values("monitor") if (each["kind"], each.get("grouping")) == (kind, grouping)][-1]


def streams_of(result, record):
    """Each with its weight at the record's time."""
    for reward in result.values("rewards"):
        age = datetime.fromisoformat(record["time"]) - datetime.fromisoformat(reward["time"])
        if reward["listen_s"]:
            yield reward, 0.5 ** (age.total_seconds() / DAY)


def test_the_overall_histogram_is_that_of_the_streams_weighed_by_age(result):
    record = last(result, "listening", None)
    [everyone], (rewards, weights) = record["distributions"], zip(*streams_of(result, record), strict=True)
    expected, _ = np.histogram([each["listen_s"] for each in rewards], [0, *record["edges_s"]], weights=weights)
    assert everyone["streams"] == approx(expected, abs=0.051)
    assert list(everyone["curves"]) == ["stream_30s"], "a signal does not depend on time"
    curve = everyone["curves"]["stream_30s"]
    assert np.interp([1, 29, 31, 9000], curve["listen_s"], curve["reward"]).tolist() == [0, 0, 1, 1]


def test_each_cell_has_its_own_histogram_and_the_curves_of_its_mean(result):
    cells = {(cell["user"], cell["item"]): cell for cell in last(result, "groups", "taste")["cells"]}
    record = last(result, "listening", "taste")
    assert len(record["distributions"]) == 12
    for each in record["distributions"]:
        cell, curves = cells[each["user"], each["item"]], each["curves"]
        assert sum(each["streams"]) <= cell["streams"] + 1
        if cell["streams"] > 50:
            middles_s = np.array(record["edges_s"]) / 2**0.25
            assert np.average(middles_s, weights=each["streams"]) == approx(cell["mean_s"], rel=0.15)
            shorter = np.cumsum(each["streams"]) / sum(each["streams"])
            assert np.interp(record["edges_s"], *curves["rank"].values()) == approx(shorter, abs=0.1)
        seconds = cell["mean_s"] * np.array([0.5, 0.95, 1.05, 3])
        assert np.interp(seconds, *curves["engaged"].values()).tolist() == [0, 0, 1, 1]
        assert np.interp(seconds, *curves["depth"].values()) == approx(1 - np.exp(-seconds / cell["mean_s"]), abs=0.005)
    assert sum(cell["streams"] > 50 for cell in cells.values()) >= 3


def test_the_top_items_are_those_most_streamed_in_each_cluster(result):
    record, streams, clusters = last(result, "listening", "taste"), Counter(), {}
    for reward, weight in streams_of(result, record):
        streams[reward["item"]] += weight
        clusters[reward["item"]] = reward["groups"]["taste"]["item"]
    assert len(record["top_items"]) == 4
    for cluster, found in enumerate(record["top_items"]):
        expected = [(item, round(count, 1)) for item, count in streams.most_common() if clusters[item] == cluster]
        assert [(each["id"], each["streams"]) for each in found] == expected[:5] != []


@pytest.mark.slow
def test_any_batch_size_gives_the_same_records(result):
    other = run(EVENTS, SETTINGS, batch_records=97)
    for grouping in None, "taste":
        assert last(other, "listening", grouping) == last(result, "listening", grouping)


@pytest.mark.slow
def test_among_far_more_items_than_slots_the_top_ones_are_found_and_never_overstated():
    ranks = np.random.default_rng(0).zipf(1.1, 60_000)
    items, top = objects([f"item-{rank}" for rank in ranks]), TopItems()
    shown = Impressions.none()
    shown.id = shown.item = items
    shown.item_hash, shown.time_ms = id_hashes(items)[:, 0], np.zeros(len(items), np.int64)
    top.observe(shown, ranks % 3, np.ones(len(items)), 1000)
    counts = Counter(items)
    assert len(counts) > 10 * len(top.ids)
    for cluster, found in enumerate(top.report(3, 0, 1000)):
        expected = [item for item, _ in counts.most_common(50) if int(item[5:]) % 3 == cluster][:5]
        assert [each.id for each in found] == expected
        assert all(0.98 * counts[each.id] <= each.streams <= counts[each.id] for each in found)
        assert all(each.count == each.streams and (each.count == counts[each.id]) >= each.complete for each in found)
    assert not top.counts[:, 1].all()


def test_with_the_most_rewards_and_the_longest_ids_a_record_fits_in_kafka():
    rewards = "".join(f'rewards.{"r" * 60}{n} = {{kind = "cumulative", grouping = "g"}}\n' for n in range(100))
    events = [
        event
        for n in range(400)
        for event in stream(n, n * 300, 10 + n, user=n % 20, item=f"{n // 20 % 10}" + "\x01" * 1023)
    ]
    result = run([*events, impression("last", 3 * DAY)], 'groupings.g = {every = "6h", starts = 1}\n' + rewards)
    record = last(result, "listening", "g")
    assert sum(len(each["curves"]) for each in record["distributions"]) == 300
    assert {len(each["id"]) for top in record["top_items"] for each in top} == {80}
    assert max(len(value) for _, value in result.records["monitor"]) < 700_000
