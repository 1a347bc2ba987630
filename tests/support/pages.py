"""Making a report, and reading the page."""

import json
import re
from types import SimpleNamespace

import msgspec

from harness.events import write_log
from harness.running import json_lines, longplay, plan_of
from longplay.dashboard.report import report_html
from longplay.dashboard.state import Dashboard
from longplay.schemas.alerts import Alert
from longplay.studies.page import study_html

SETTINGS = """
join = {window = "4h"}
learn = {snapshot_every = "2h"}
shadow = {period = "6h", metrics = ["stream_30s", "écouté"]}
groupings.taste = {users = 3, items = 4, every = "12h", starts = 3}
rewards.stream_30s = {kind = "threshold"}
rewards."écouté" = {kind = "mean", grouping = "taste"}
policies.even = {explore = "uniform"}
policies.learner = {reward = "stream_30s"}
"""


def backtest(folder, events, settings=SETTINGS, flags=()):
    (folder / "settings.toml").write_text(settings, encoding="utf-8")
    log = write_log(folder / "log.jsonl", events)
    done = longplay("backtest", log, "--config", folder / "settings.toml", "--out", folder, *flags)
    assert done.exit_code == 0, done.output
    summary, monitor = json.loads((folder / "summary.json").read_bytes()), json_lines(folder / "monitor.jsonl")
    return SimpleNamespace(address=(folder / "report.html").as_uri(), summary=summary, monitor=monitor)


def last(result, kind, grouping="taste"):
    return [each for each in result.monitor if (each["kind"], each.get("grouping")) == (kind, grouping)][-1]


def dashboard_of(records, settings=SETTINGS):
    board = Dashboard(plan_of(settings))
    for record in records:
        board.add_json("alerts" if isinstance(record, Alert) else "monitor", msgspec.json.encode(record))
    return board


def report_of(folder, board):
    (folder / "report.html").write_text(report_html(board), encoding="utf-8")
    return (folder / "report.html").as_uri()


def study_page_of(folder, study):
    (folder / "study.html").write_text(study_html(study), encoding="utf-8")
    return (folder / "study.html").as_uri()


def flat(text):
    return " ".join(text.split())


def numbers(locator):
    text = locator.inner_text().replace("−", "-").replace(",", "")
    return [float(each) for each in re.findall(r"(?<![\w.])[-+]?\d+(?:\.\d+)?", text)]


def said(page):
    return " ".join(page.locator("#answer h2, #answer .rest").all_inner_texts())


def row(page, name):
    return page.locator(".ranks tr").filter(has=page.locator("th", has_text=re.compile(f"^{name}")))


def traces(page, chart):
    return {each["name"]: each for each in page.locator(f"#{chart}-chart").evaluate("chart => chart.data")}


def assert_whole(page):
    assert not re.search(r"undefined|NaN|null|Infinity|\[object", page.inner_text("body"))
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def assert_across_the_screen(locator):
    """Each of these elements can be read whole, with no scrolling sideways."""
    edges = locator.evaluate_all(
        """all => all.map((each) => {
          const text = document.createRange();
          text.selectNodeContents(each);
          const { left, right } = text.getBoundingClientRect();
          return [left, innerWidth - right, each.textContent];
        })"""
    )
    assert edges
    assert [text for left, room, text in edges if min(left, room) < 0] == []
