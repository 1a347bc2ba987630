"""examples/alert-rules.yml, run by promtool on series that are healthy and on series that are not."""

import re
from pathlib import Path

import pytest
import yaml

from longplay.schemas.alerts import KINDS, Ends
from tests.support.tools import promtool

ROOT = Path(__file__).parents[2]
RULES = ROOT / "examples/alert-rules.yml"

# A sample each minute: a series when all is well, when it is not, and the alert that this raises.
CASES = [
    ('up{job="longplay"}', "1x40", "0x40", "Down"),
    ("longplay_broker_up", "1x37 0 0 0", "0x40", "BrokerDown"),
    ('longplay_last_fetch_timestamp_seconds{agent="match", instance="standby"}', "0x40", None, None),
    ('longplay_last_fetch_timestamp_seconds{agent="match"}', "0+60x40", "0+60x20 1200x20", "AgentIdle"),
    ('longplay_lag_records{agent="match"}', "90000-1000x40", "2000+1000x40", "FallingBehind"),
    ('longplay_clock_age_seconds{agent="match"}', "31x40", "31+60x40", "ClockBehind"),
    ('longplay_records_fetched_total{input="impressions"}', "0+500x40", None, None),
    ('longplay_records_fetched_total{input="stream-ends"}', "0+50x40", "0+50x10 500x30", "NoStreamEnds"),
    ('longplay_alert_standing{kind="stream_ends_stalled"}', "0x40", "0x38 1 1", "StreamEndsStalled"),
    ('longplay_alert_standing{kind="shard_behind"}', "0x37 1 1 1", "1x40", "ShardBehind"),
    ('longplay_alert_standing{kind="late_events"}', "1x20 0x20", "1x40", "BadInput"),
    ('longplay_alerts_total{kind="data_lost"}', "3x40", "0x20 1x20", "DataLost"),
    ('longplay_alerts_total{kind="rolled_back"}', "3x40", "0x20 1x20", "RolloutFailed"),
    ('longplay_alerts_total{kind="reused_ids"}', "3x40", "0x20 1x20", "EventsMisread"),
    ('longplay_alerts_total{kind="regroup_failed"}', "0x40", "0x20 1x20", "RegroupFailed"),
    ('longplay_alerts_total{kind="value_drift"}', "0x40", "0x20 1x20", "Drift"),
    ("longplay_policies_not_served", "0x37 1 1 1", "1x40", "PolicyNotServed"),
    ("longplay_snapshot_stale", "0x40", "1x40", "SnapshotStale"),
    ("longplay_features_behind", "0x37 1 1 1", "1x40", "FeaturesBehind"),
    ('longplay_decision_duration_seconds_bucket{le="0.01"}', "0+995x40", "0+900x40", "SlowDecisions"),
    ('longplay_decision_duration_seconds_bucket{le="0.1"}', "0+1000x40", None, None),
    ('longplay_decision_duration_seconds_bucket{le="+Inf"}', "0+1000x40", None, None),
    ("longplay_unlogged_impressions_total", "7x40", "0x35 4x5", "UnloggedImpressions"),
]


def rules():
    return [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]


def scenario(broken, series=None):
    series = series or {name: bad if alert and alert == broken else good for name, good, bad, alert in CASES}
    series = [{"series": name, "values": values} for name, values in series.items()]
    firing = [{"labels": f'{{alertname="Longplay{broken}"}}', "value": 1}] if broken else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": "40m", "exp_samples": firing}
    return {"name": broken or "healthy", "interval": "1m", "input_series": series, "promql_expr_test": [check]}


@pytest.mark.slow
def test_each_rule_fires_on_its_own_fault_and_none_on_a_healthy_system(tmp_path):
    alerts = [alert for *_, alert in CASES if alert]
    assert [f"Longplay{alert}" for alert in alerts] == [rule["alert"] for rule in rules()]
    tests = {"rule_files": [str(RULES)], "tests": list(map(scenario, [None, *alerts]))}
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(tests))
    promtool("check", "rules", RULES)
    promtool("test", "rules", tmp_path / "tests.yml")


def test_a_rule_on_a_counter_fires_though_no_scrape_saw_it_at_0(tmp_path):
    tests, started = [], "process_start_time_seconds"
    for counter, _, _, alert in CASES:
        if alert in ("DataLost", "RolloutFailed", "RegroupFailed", "Drift", "UnloggedImpressions"):
            tests.append(scenario(alert, {counter: "_x35 1x5"}))
            tests.append(scenario(alert, {counter: "1x40", started: "-90000x35 2100x5"}))  # restarted, and 1 again
            tests.append(scenario(None, {counter: "1x40", started: "-90000x40"}))
            tests.append(scenario(None, {counter: "_x35 0x5", started: "_x35 2100x5"}))
    assert len(tests) == 20
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "tests.yml")


def test_the_manual_has_every_metric_that_a_rule_uses():
    used = {name.removesuffix("_bucket") for rule in rules() for name in re.findall(r"longplay_\w+", rule["expr"])}
    assert used <= set(re.findall(r"longplay_\w+", (ROOT / "docs/monitoring.md").read_text()))


def test_the_manual_says_what_to_do_about_every_alert():
    names = {*KINDS, *(rule["alert"] for rule in rules())}
    manual = (ROOT / "docs/monitoring.md").read_text()
    links = dict(re.findall(r"^\| \[`(\w+)`\]\(#([\w-]+)\)", manual, re.MULTILINE))
    assert links.keys() == names
    assert set(links.values()) <= {title.lower().replace(" ", "-") for title in re.findall(r"## (.*)", manual)}


@pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))
def test_a_rule_counts_each_kind_of_alert_that_has_no_gauge(kind):
    patterns = re.findall(r'longplay_alerts_total\{kind=~?"(.*?)"', " ".join(rule["expr"] for rule in rules()))
    assert any(re.fullmatch(pattern, kind.name) for pattern in patterns) == (kind.ends is not Ends.WITH_CAUSE)
