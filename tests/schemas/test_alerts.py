"""The contract that every kind of alert keeps."""

import json
import re
from pathlib import Path

import msgspec
import pytest

from harness.running import plan_of
from longplay.dashboard.state import Dashboard
from longplay.dashboard.view import view_json
from longplay.schemas import alerts
from longplay.schemas.alerts import DATA_LOST, DEAD_LETTERS, KINDS, LATE_EVENTS, UNMATCHED_STREAM_ENDS, Alert, Ends
from longplay.schemas.standing import Standing
from longplay.schemas.summary import CheckName

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/longplay"
SOURCES = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path != PACKAGE / "schemas/alerts.py"}
SCRIPTS = "".join(path.read_text() for path in PACKAGE.rglob("*.js") if path.name != "rollout.js")
"""The states of a rollout include "rolled_back", which is no alert there."""

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))


@every_kind
def test_the_manual_lists_each_kind_with_its_severity(kind):
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert re.findall(rf"^\| \[`{kind.name}`\]\(.*?\) \| (\w+) \|", manual, re.MULTILINE) == [kind.severity]


@every_kind
def test_each_kind_makes_the_documented_record_and_is_used(kind):
    record = msgspec.json.encode(kind.alert(1000, "Do this.", about="x"))
    assert json.loads(record) == {
        "id": f"{kind.name}/x/1000",
        "time": "1970-01-01T00:00:01Z",
        "kind": kind.name,
        "severity": kind.severity,
        "message": "Do this.",
    }
    assert msgspec.json.decode(record, type=Alert).subject == "x"
    assert getattr(alerts, kind.name.upper()) is kind
    assert any(re.search(rf"\b{kind.name.upper()}\b", text) for text in SOURCES.values())


@every_kind
def test_only_a_kind_that_lasts_is_probed_loses_events_or_holds_a_verdict_back(kind):
    if kind.probe_text or kind.loses_events or kind.assumption:
        assert kind.ends is Ends.WITH_CAUSE
    msgspec.convert(kind.assumption, CheckName | None)


def test_the_page_gets_a_distinct_title_for_each_kind_from_the_view_and_names_none_itself():
    told = json.loads(view_json(Dashboard(plan_of(""))))["alert_kinds"]
    assert len({told[name]["title"] for name in KINDS}) == len(KINDS)
    assert [name for name in KINDS if re.search(rf'"{name}"|^ +{name}:', SCRIPTS, re.MULTILINE)] == []


def test_no_alert_is_made_outside_the_registry():
    assert [path.name for path, text in SOURCES.items() if re.search(r"(?<!case )\bAlert\(", text)] == []


def test_a_kind_that_is_not_registered_cannot_be_read():
    record = msgspec.json.encode(DATA_LOST.alert(0, "")).replace(b"data_lost", b"data_found")
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(record, type=Alert)


def test_an_id_may_leave_out_its_subject_or_its_time():
    assert DATA_LOST.alert(5, "").id == "data_lost/5"
    assert DATA_LOST.alert(5, "", about=0).id == "data_lost/0/5"
    assert DATA_LOST.alert(5, "", about="a/b", time_in_id=False).id == "data_lost/a/b"


def test_a_ramp_hears_of_dead_letters_before_unmatched_stream_ends_and_not_of_late_events():
    standing = Standing({LATE_EVENTS: True, UNMATCHED_STREAM_ENDS: True, DEAD_LETTERS: True})
    assert standing.losses == ["dead_letters", "unmatched_stream_ends"]
