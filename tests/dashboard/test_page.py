"""The report and the live page in Chromium, against the other files of the same backtest."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import takewhile

import msgspec
import pytest
from playwright.sync_api import expect
from pytest import approx

from harness.events import offered, stream
from longplay.answer.leader_sentence import leader_sentence
from longplay.config.settings import ServeSettings
from longplay.schemas.alerts import Alert
from longplay.schemas.monitor import GroupCell, GroupsRecord, HealthRecord
from longplay.schemas.summary import Summary
from longplay.serving.server import start_dashboard
from tests.support.pages import (
    SETTINGS,
    assert_whole,
    backtest,
    dashboard_of,
    last,
    numbers,
    report_of,
    row,
    said,
    traces,
)
from tests.support.planted import PlantedWorld

pytestmark = pytest.mark.slow

MARKUP = '</script><!--<img src=x onerror="document.title=1"><b>&amp; $script %{x} ' + "W" * 4


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    events = list(PlantedWorld(impressions=8000, users=30, items=24, days=4).events())
    for event in events:
        if "item" in event:
            event |= {"item": f"{MARKUP}{event['item']}", "policy": MARKUP}
            event["candidates"] = [each | {"id": f"{MARKUP}{each['id']}"} for each in event["candidates"]]
    return backtest(tmp_path_factory.mktemp("report"), [*events, b"not JSON"])


def percentages(differences, reference):
    """As the page rounds them: to whole numbers from 10% on."""
    shares = [100 * each / reference for each in differences]
    return [round(each, abs(each) < 9.95) for each in shares]


def test_the_answer_comes_first_and_the_leaderboard_has_the_summary_s_numbers(visit, result):
    page, summary = visit(result.address, offline=True), msgspec.convert(result.summary, Summary)
    assert page.locator("h2").first.inner_text().startswith("learner leads on stream_30s")
    for metric in "écouté", "stream_30s":
        page.get_by_role("button", name=metric).click()
        expect(page.locator("#answer h2")).to_contain_text(metric)
        assert said(page) == leader_sentence(summary, metric)
        lifts = {(each.policy, each.against): each for each in summary.comparisons if each.metric == metric}
        for policy in "learner", "even":
            own, lift = summary.policies[policy][metric], lifts[policy, "logged"]
            found = numbers(row(page, policy))
            assert [*found[:3], found[6]] == approx([own.snips, own.lower, own.upper, own.ess], rel=0.005)
            assert found[3:6] == percentages([lift.lift, lift.lower, lift.upper], summary.logged[metric].mean)
            assert row(page, policy).locator(".badge").inner_text() == lift.verdict
        assert numbers(row(page, "As logged"))[0] == approx(summary.logged[metric].mean, rel=0.005)

    page.get_by_label("Against").select_option("learner")
    expect(row(page, "learner")).to_contain_text("reference")
    lift, learner = lifts["learner", "even"], summary.policies["learner"]["stream_30s"].snips
    assert numbers(row(page, "even"))[3:6] == percentages([-lift.lift, -lift.upper, -lift.lower], learner)
    assert row(page, "even").locator(".badge").inner_text() == "worse"
    bar, zero = (row(page, "even").locator(part).bounding_box() for part in (".range", ".zero"))
    assert (zero["x"] - bar["x"] - bar["width"]) / (zero["x"] - bar["x"]) == approx(lift.lower / lift.upper, abs=0.02)
    assert_whole(page)


def test_a_link_opens_on_its_metric_and_times_are_utc_anywhere(visit, result):
    page = visit(f"{result.address}#écouté", timezone_id="Asia/Tokyo")
    assert "écouté" in said(page)
    own = [each for each in result.monitor if (each.get("policy"), each.get("metric")) == ("learner", "écouté")]
    line = traces(page, "history")["learner"]
    assert line["y"] == approx(list({each["period"]: each["snips"] for each in own}.values()))
    assert (own[0]["period"], line["x"][0]) == ("2026-01-01T00:00:00Z", "2026-01-01T03:00:00.000")


def test_a_link_keeps_what_lifts_are_measured_from_and_says_what_it_cannot_find(visit, result):
    page = visit(result.address)
    page.get_by_label("Against").select_option("even")
    page.get_by_role("button", name="écouté").click()
    expect(page.locator("#answer h2")).to_contain_text("écouté")
    again = visit(page.url)
    assert ("écouté" in said(again), again.get_by_label("Against").input_value()) == (True, "even")
    assert "This link" not in again.inner_text("#warnings")

    lost = visit(f"{result.address}#gone%E0?against=nobody")
    for words in 'There is no metric "gone', "so stream_30s is shown", 'There is no policy "nobody"':
        assert words in lost.inner_text("#warnings")


def test_a_co_cluster_shows_its_own_moments_lift_streams_and_curves(visit, result):
    page, found = visit(result.address), last(result, "listening")["distributions"][0]
    place = found["user"], found["item"]
    [cell] = [each for each in last(result, "groups")["cells"] if (each["user"], each["item"]) == place]
    estimates = result.summary["cells"]["taste"]["learner"]["stream_30s"]
    at = list(zip(estimates["user"], estimates["item"], strict=True)).index(place)
    [lift] = percentages([estimates["lift"][at]], estimates["snips"][at] - estimates["lift"][at])
    assert list(traces(page, "listening")) == ["Streams", "stream_30s"]

    square = page.get_by_role("button", name="Users {} on Items {}:".format(*place))
    square.press("Enter")
    expect(square).to_be_focused()
    drawn = traces(page, "listening")
    assert drawn["Streams"]["y"] == approx([each / sum(found["streams"]) for each in found["streams"]])
    step = drawn["écouté"]["x"][drawn["écouté"]["y"].index(1)]
    assert 10**step == approx(cell["mean_s"], rel=0.03)
    assert page.inner_text("#top-items .chosen h3") == f"Items {place[1]}"
    wanted = {"Mean": cell["mean_s"] / 60, "Spread": cell["std_s"] / 60, "Streams": cell["count"], "Lift": lift}
    for measure, value in wanted.items():
        page.get_by_role("group", name="Measure").get_by_role("button", name=measure).click()
        assert numbers(square) == approx([value], rel=0.05)

    page.get_by_role("button", name="Show all streams").press("Enter")
    expect(square).to_be_focused()


def test_ids_names_and_messages_stay_text(visit, result, tmp_path):
    alert = Alert(MARKUP, "2026-01-03T00:00:00Z", "groups_moved", "warning", MARKUP)
    page = visit(report_of(tmp_path, dashboard_of([*result.monitor, alert])))
    top = [item["id"] for cluster in last(result, "listening")["top_items"] for item in cluster]
    assert sorted(page.locator("#top-items li bdi").all_inner_texts()) == sorted(top)
    assert top[0].startswith(MARKUP)
    page.click("summary")
    expect(page.get_by_role("rowheader", name=MARKUP)).to_be_visible()
    assert page.inner_text("#alerts li p") == MARKUP
    assert (page.title(), page.locator("img").count()) == ("longplay", 0)


def test_drift_is_marked_on_the_metric_that_it_concerns(visit, result, tmp_path):
    ids = ["value_drift/even/stream_30s/1", "value_drift/even/écouté/2", "stream_rate_drift/all/3", "late_events/4"]
    alerts = [Alert(id, f"2026-01-0{id[-1]}T12:00:00Z", id.split("/")[0], "warning", id) for id in ids]
    page = visit(report_of(tmp_path, dashboard_of([*result.monitor, *alerts])))
    assert sorted(time[:10] for time in traces(page, "history")["Drift alert"]["x"]) == ["2026-01-01", "2026-01-03"]
    assert page.locator("#alerts li p").all_inner_texts() == ids[::-1]


CONTRAST = """() => {
  const paint = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const light = (colour) => {
    paint.fillStyle = colour;
    paint.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) => {
    const colour = getComputedStyle(each).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(each.parentElement) : colour;
  };
  const written = [...document.querySelectorAll("header *, main *")].filter((each) => each.firstChild?.data?.trim());
  const ratios = written.map((each) => {
    const style = getComputedStyle(each);
    return light(each instanceof SVGElement ? style.fill : style.color) / light(behind(each));
  });
  return [light(behind(document.body)), Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)))];
}"""


def test_all_text_can_be_read_in_light_and_dark_and_on_a_phone(visit, result):
    page = visit(result.address)
    page.click("summary")
    for scheme, measure in ("dark", "Mean"), ("dark", "Lift"), ("light", "Lift"), ("light", "Mean"):
        page.emulate_media(color_scheme=scheme)
        page.wait_for_function("() => new Promise((done) => requestAnimationFrame(() => done(true)))")
        page.get_by_role("button", name=measure).first.click()
        background, contrast = page.evaluate(CONTRAST)
        assert (background > 0.5) == (scheme == "light")
        assert contrast >= 4.5, "the least that WCAG's level AA allows"
    page.set_viewport_size({"width": 320, "height": 640})
    assert_whole(page)
    for part in page.locator(".ranks .badge, .ranks b, #answer h2").all():
        assert part.bounding_box()["x"] + part.bounding_box()["width"] <= 320
    targets = page.locator("button, select, summary").evaluate_all("all => all.map((each) => each.offsetHeight)")
    assert min(targets) >= 44, "the size that WCAG's level AAA asks of a tap target"
    assert numbers(page.locator(".counts div", has_text="Dead letters"))[0] == result.summary["dead_letters"] > 0


def test_with_no_propensities_it_says_what_to_log_and_still_shows_the_listening(visit, tmp_path):
    events = list(PlantedWorld(impressions=1500, users=30, items=24, days=2).events())
    result = backtest(tmp_path, [event | {"propensity": None} for event in events])
    page, mean = visit(result.address, width=360), sum(each.get("ms_played", 0) >= 30_000 for each in events) / 1500
    assert "Log both to judge policies" in said(page)
    assert result.summary["means"]["stream_30s"] == {"n": 1500, "mean": approx(mean)}
    assert numbers(page.locator("#leaderboard tr", has_text="stream_30s")) == [round(mean, 3), 1500]
    assert "longplay study" in page.inner_text("#leaderboard")
    assert (page.locator(".ranks").count(), page.locator(".heat button").count()) == (0, 3 * 4)
    assert sum(traces(page, "listening")["Streams"]["y"]) == approx(1)
    assert_whole(page)


def test_an_unreliable_estimate_says_why_and_has_no_bar(visit, tmp_path):
    result = backtest(tmp_path, stream(1, 0, 60, propensity=0.5, candidates=offered("a", "b")))
    page = visit(result.address)
    assert page.locator(".ranks .badge").all_inner_texts() == ["unreliable"] * 2
    assert page.locator(".reason").first.inner_text() == result.summary["policies"]["even"]["stream_30s"]["reason"]
    assert page.locator(".forest").count() == 0
    assert_whole(page)


@pytest.mark.parametrize("more", ["", "shadow = {metrics = []}"])
def test_with_no_policy_or_grouping_the_page_is_whole(visit, tmp_path, more):
    page = visit(backtest(tmp_path, stream(1, 0, 60), f'rewards.__proto__ = {{kind = "threshold"}}\n{more}').address)
    assert "policy is judged" in said(page)
    assert list(traces(page, "listening")) == ["Streams", "__proto__"]
    assert_whole(page)


def test_the_largest_grouping_scrolls_inside_its_card(visit, tmp_path):
    cells = [GroupCell(user, item, 60.0 + item, 0.0, 0.1, user) for user in range(64) for item in range(64)]
    groups = GroupsRecord("2026-01-01T00:00:00Z", "taste", [1] * 64, [1] * 64, cells)
    page = visit(report_of(tmp_path, dashboard_of([groups])), width=360)
    corner = page.locator('[data-key="63/63"]')
    corner.click()
    expect(corner).to_have_attribute("aria-pressed", "true")
    expect(corner).to_be_in_viewport()
    page.locator("#clusters .scroll").evaluate("area => area.scrollIntoView({block: 'center'})")
    for label in "Users 63", "Items 63":
        expect(page.locator(".heat > span", has_text=label)).to_be_in_viewport(ratio=0.9)
    assert_whole(page)


def test_the_ranges_that_are_excluded_are_shown(visit, result, tmp_path):
    excluded = {"from": "2026-01-02T06:00:10Z", "to": "2026-01-02T06:01:50Z", "impressions": 1234, "made": "2027-01-01"}
    board = dashboard_of([*result.monitor, last(result, "summary", None) | {"excluded": [excluded]}])
    page = visit(report_of(tmp_path, board))
    expect(page.locator("#header")).to_contain_text("1 range excluded")
    for text in "Excluded1,234", "shown from 2026-01-02 06:00:10 UTC", "up to 2026-01-02 06:01:50 UTC":
        expect(page.locator("#health")).to_contain_text(text)


def test_the_live_page_starts_empty_follows_the_dashboard_and_says_when_it_cannot(visit, result):
    board, token = dashboard_of([]), "a-token-of-16-characters"
    address = start_dashboard(board, ServeSettings(port=0, token=token))
    page = visit(address.replace("//", f"//me:{token}@"))
    expect(page.locator("#answer")).to_contain_text("No results yet")
    assert_whole(page)

    for record in result.monitor:
        board.add_json("monitor", json.dumps(record).encode())
    expect(page.locator("#answer")).to_contain_text("learner leads")
    expect(page.locator("#health")).to_contain_text("No check is failing")
    page.click("summary")
    page.click('[data-key="1/1"]')

    board.add(Alert("stall", "2027-01-01T00:00:00Z", "stream_ends_stalled", "critical", "Check the sender."))
    board.add(HealthRecord("2027-01-01T00:00:00Z", ["stream_ends_stalled"]))
    board.add_json("monitor", json.dumps(last(result, "summary", None) | {"judged_share": 0.5, "cells": {}}).encode())
    expect(page.locator("#warnings")).to_have_text(
        "Stream ends stalled. It has lasted since 2027-01-01 00:00 UTC, when this was reported: Check the sender."
    )
    expect(page.locator("#leaderboard")).to_contain_text("50% of traffic")
    expect(page.get_by_text("Every estimator")).to_be_visible()
    expect(page.locator('[data-key="1/1"][aria-pressed="true"]')).to_be_focused()

    for share, focused in (0.25, page.get_by_role("region", name="Leaderboard")), (0.75, page.locator("#alerts")):
        focused.focus() if share < 0.5 else page.get_by_role("button", name="1 alert").press("Enter")
        board.add_json("monitor", json.dumps(last(result, "summary", None) | {"judged_share": share}).encode())
        expect(page.locator("#leaderboard")).to_contain_text(f"{share:.0%} of traffic")
        expect(focused).to_be_focused()

    page.context.set_offline(True)
    expect(page.locator("#warnings")).to_contain_text("The server does not answer")
    assert "learner leads" in said(page)
    page.context.set_offline(False)
    expect(page.locator("#warnings")).not_to_contain_text("The server does not answer")


def discard(terminal):
    """A terminal that nobody reads fills up, and stops its writer."""
    with suppress(OSError), open(terminal, "rb") as file:
        file.read()


def test_in_a_terminal_the_demo_keeps_its_dashboard_up_until_ctrl_c(visit):
    terminal, screen = pty.openpty()
    threading.Thread(target=discard, args=[terminal], daemon=True).start()
    command = [sys.executable, "-m", "longplay", "demo", "--impressions", "500", "--days", "1", "--port", "0"]
    with subprocess.Popen(command, stdout=screen, stderr=subprocess.PIPE, text=True) as demo:
        try:
            address = next(found[0] for line in demo.stderr if (found := re.search(r"http://\S+", line)))
            page = visit(address)
            expect(page.locator(".counts b").first).to_have_text("500", timeout=300_000)
            assert "Simulated data" in page.inner_text("header")
            said = list(takewhile(lambda line: "stays up" not in line, demo.stderr))
            assert said[-3] == "\n"
            assert said[-2].startswith(("Wait", "No verdict"))
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
        finally:
            demo.kill()
            os.close(screen)


def test_the_features_that_the_models_rely_on_are_drawn_as_text_and_fit_a_phone(visit, tmp_path):
    name = MARKUP[:41] + "W" * 60
    settings = SETTINGS + 'policies.second = {reward = "stream_30s", model = "probit"}'
    events = list(PlantedWorld(impressions=6000, users=30, items=24, days=4).events())
    for candidate in (each for event in events for each in event.get("candidates", ())):
        candidate["features"] = {name: candidate["features"]["genre"]}
    result = backtest(tmp_path, events, settings)
    relies_on = result.summary["relies_on"]
    assert list(relies_on) == ["learner", "second"]
    page = visit(result.address, width=390)
    for policy, own in relies_on.items():
        page.get_by_label("Models of").select_option(policy)
        *names, _ = shares = own["shares"]
        assert any(each.startswith(f"item.{MARKUP[:25]}") for each in names)
        expect(page.locator(".shares bdi")).to_have_text([*names, "All others"])
        drawn = [numbers(each)[0] for each in page.locator(".shares span").all()]
        assert drawn == approx([100 * share for share in shares.values()], abs=0.051)
        widths = [bar.bounding_box()["width"] for bar in page.locator(".shares i").all()]
        assert widths[0] > 80
        assert widths[1] / widths[0] == approx(shares[names[1]] / shares[names[0]], abs=0.02)
        assert_whole(page)
        for part in page.locator(".shares li > *").all():
            assert part.bounding_box()["x"] + part.bounding_box()["width"] <= 390
    assert page.title() != "1"
    assert not page.locator("#reliance img").count()

    # The live page starts with the policy that is served, and is without the card until there is something to draw.
    board = dashboard_of([], settings)
    live = visit(start_dashboard(board, ServeSettings(port=0)))
    expect(live.locator("#answer")).to_contain_text("No results yet")
    expect(live.locator("#reliance")).to_be_hidden()
    board.add_json("monitor", json.dumps(last(result, "summary", None)).encode())
    for policy in relies_on:
        live.unroute_all()
        served = {"serving": policy}
        live.route("**/view.json", lambda route, _, served=served: route.fulfill(json=route.fetch().json() | served))
        expect(live.locator("#reliance option:checked")).to_have_text(f"{policy} (served)", timeout=10_000)


def test_with_a_goal_the_page_leads_with_its_answer_and_plots_the_trade_off(visit, tmp_path):
    events = list(PlantedWorld(impressions=6000, users=30, items=24, days=4).events())
    for n, event in enumerate(each for each in events if "item" in each):
        event |= {"context": event["context"] | {"tier": MARKUP[: 30 + n % 2]}, "decision": n, "position": 1}
    events += [each | {"id": f"{each['id']}-3", "position": 3} for each in events if each.get("decision", 5) < 5]
    settings = (
        SETTINGS.replace('period = "6h"', 'period = "6h", segments = ["tier"]') + 'policies.tuned.blend = "auto"\n'
    )
    result = backtest(tmp_path, events, settings + 'goal = {metric = "écouté", guardrails.stream_30s = 0.3}')
    goal = result.summary["goal"]
    for width in 1200, 390:
        page = visit(result.address, width=width)
        assert " ".join(page.locator("#goal-answer > *").all_inner_texts()) == goal["message"]
        assert goal["message"].startswith(page.locator("h2").first.inner_text())
        for name, each in goal["policies"].items():
            assert (
                page.locator("#goal tr", has_text=re.compile(f"^{name}")).locator(".badge").inner_text()
                == each["verdict"]
            )
        drawn, tuned = traces(page, "trade-off-0"), goal["policies"]["tuned"]
        assert drawn["tuned"]["x"] == [tuned["lifts"]["stream_30s"]["relative"]]
        assert drawn["tuned, blends tried"]["y"] == [each["lifts"]["écouté"] for each in tuned["tuning"]["tried"]]
        assert drawn["tuned, chosen now"]["x"] == [tuned["tuning"]["chosen"]["lifts"]["stream_30s"]]
        segments = [text.splitlines() for text in page.locator("#segments tbody th").all_inner_texts()]
        assert [name for name, _ in segments] == [MARKUP[:30], MARKUP[:31]]
        assert "Left out for a missing slot or position: 5." in page.inner_text("#slates")
        assert_whole(page)
