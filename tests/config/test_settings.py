"""Settings from a file, variables and flags, and what a person is told about a mistake."""

import copy
import json

import pytest

from harness.events import impression, write_log
from harness.running import longplay, plan_of
from longplay.config.loading import load_settings, read_settings
from longplay.config.plan import Plan
from longplay.config.settings import DEFAULT_DEFINITIONS
from longplay.config.tables import Override
from longplay.schemas.errors import SettingsError

REWARD = '[rewards.r]\nkind = "mean"\n'
POLICY = REWARD + '[policies.p]\nreward = "r"\n'


def load(folder, text, variables=None, flags=None):
    (folder / "s.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(folder / "s.toml", variables or {}, flags or {})


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    variables = {"LONGPLAY_TOPICS__PARTITIONS": "2", "LONGPLAY_TOPICS__NAMESPACE": "007", "LONGPLAY_PORT": "tcp://x"}
    text = '[topics]\npartitions = 1\nnamespace = "file"\nretention = "1d"'
    topics = load(tmp_path, text, variables, {("topics", "partitions"): Override("3", "--partitions")}).topics
    assert (topics.partitions, topics.namespace, topics.retention) == (3, "007", 86_400_000)


def test_commands_read_the_longplay_toml_of_the_current_folder_unless_another_file_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "longplay.toml").write_text(POLICY)
    (tmp_path / "other.toml").write_text(POLICY.replace("policies.p", "policies.q"))
    log = write_log(tmp_path / "log.jsonl", [impression("a")])
    found, named = longplay("backtest", log, "--json"), longplay("backtest", log, "--json", "--config", "other.toml")
    assert [list(json.loads(each.stdout)["policies"]) for each in (found, named)] == [["p"], ["q"]]
    assert ["longplay.toml" in each.stderr for each in (found, named)] == [True, False]


def test_variables_reach_kafkas_dotted_names_and_named_definitions(tmp_path):
    variables = {"LONGPLAY_KAFKA__BOOTSTRAP_SERVERS": "a:1, b:2", "LONGPLAY_REWARDS__MY_R__LOW": "0.5"}
    plan = Plan(load(tmp_path, '[rewards.My-R]\nkind = "mean"', variables))
    assert (plan.settings.kafka.servers, plan.rewards["My-R"].low) == (["a:1", "b:2"], 0.5)


def test_a_path_is_relative_to_the_file_and_windows_may_have_saved_it(tmp_path):
    settings = load(tmp_path, b'\xef\xbb\xbf[log]\r\nitems = "items.csv"\r\n[kafka]\r\nbootstrap.servers = "k"\r\n')
    assert (settings.log.items, settings.kafka.servers) == (tmp_path / "items.csv", ["k"])


def test_settings_that_spell_out_the_default_definitions_have_declared_them():
    assert read_settings({"join": {"window": "1h"}}).has_default_definitions
    assert not read_settings(copy.deepcopy(DEFAULT_DEFINITIONS)).has_default_definitions


def test_declaring_anything_removes_all_three_sets_of_defaults():
    default, own = plan_of(), plan_of(REWARD)
    assert [type(reward).__name__ for reward in default.rewards.values()] == ["ThresholdReward", *["MeanReward"] * 2]
    assert [default.rewards[name].grouping for each in default.policies.values() for name in each.blend] == [
        None,
        None,
        "taste",
    ]
    assert (own.groupings, list(own.rewards), own.policies) == ({}, ["r"], {})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[join]\nwindw = "1h"', '[join] has no setting "windw". Did you mean "window"?'),
        ('[jion]\nwindow = "1h"', 'Did you mean "join"?'),
        ('window = "1h"', "Put it under [join]"),
        ("[join]\nwindow = 30", "[join] window is 30. It must be a duration with its unit"),
        ('[join]\nwindow = "0s"', "window is 0. It must be longer"),
        ("[join]\nwindow = 1h", "not valid TOML"),
        ('[join]\nwindow =\xa0"1h"', "no-break space"),
        ('[log]\nitems = "C:\\Users\\items.csv"', "needs single quotes"),
        ("[join]\n[join]\n", "set twice"),
        ('[log]\nitems = "~nobody-of-this-name/items.csv"', 'whose "~" is no known home'),
        ('[log]\nms_played = ""', '[log] ms_played is ""'),
        ('[log]\nms_played = "a"\nplays.file = "b"\nplays.ms_playd = "c"', '[log.plays] has no setting "ms_playd"'),
        ('[log]\ncandidates = 20\npropensity = "p"', "only for a uniformly random log"),
        ('[join]\nclock = "wal"', 'Did you mean "wall"?'),
        ('[topics]\npartitions = "4"', "It must be a whole number"),
        ('[rewards]\nkind = "mean"', "Write [rewards.NAME]"),
        ('[rewards.r]\nkind = "meen"', 'Did you mean "mean"?'),
        (REWARD + 'grouping = "g"', "no such grouping is declared"),
        (REWARD + "low = nan", "It must be a finite number"),
        ('[rewards.r]\nkind = "additive"\nlevels = [0, 2]', "[rewards.r] levels is [0, 2]"),
        ('[rewards.r]\nkind = "additive"\nlevels = [1, 0]', "levels must not fall"),
        ("[groupings.g]", "No reward is declared"),
        (REWARD + "[groupings.g]\nusers = 0", "[groupings.g] users is 0"),
        (REWARD + "[policies.p]", 'needs a "reward"'),
        (POLICY + "epsilom = 0.1", 'Did you mean "epsilon"?'),
        (POLICY + 'model = "river.linear_model.LogisticRegresion"', 'Did you mean "LogisticRegression"?'),
        (POLICY + 'model = "river.preprocessing.StandardScaler"', "no river regressor, classifier or bandit"),
        (POLICY + "params = {bit = 3}", 'Did you mean "bits"?'),
        (POLICY + '[shadow]\nmetrics = ["x"]', "no such reward is declared"),
        ('[learn]\nsnapshot_every = "1s"', "Raise snapshot_every"),
        ('[intake]\ndecoder = "nowhere:f"', "cannot be imported"),
        ("[kafka]\nsasl.password = 123456", "must be text in quotes"),
        ('[kafka]\nsecurity.protocol = "SSL"\nssl.key.location = "key.pem"', "Add ssl.certificate.location"),
        ('[kafka]\nbootstrap.servers = "kafka://me:123456@host"', 'must be "host:port"'),
    ],
)
def test_a_mistake_is_wrong_use_and_the_message_has_the_file_the_place_and_the_cure(tmp_path, text, words):
    (tmp_path / "s.toml").write_text(text)
    result = longplay("backtest", write_log(tmp_path / "a.jsonl", [impression(1)]), "--config", tmp_path / "s.toml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"{tmp_path / 's.toml'}: ")
    assert words in result.stderr
    assert "123456" not in result.stderr


@pytest.mark.parametrize(
    "value",
    ["9" * 4301, "0x" + "f" * 4000, "[" * 2000 + "]" * 2000, "{" + "a." * 2000 + "a = 1}"],
    ids=["decimal", "hexadecimal", "lists", "dotted keys"],
)
def test_a_value_too_large_to_quote_is_refused_with_where_it_came_from(tmp_path, value):
    problem = "has an integer of over 308 digits, or is nested over 50 deep"
    with pytest.raises(SettingsError, match=f"^The file {problem}"):
        load(tmp_path, f"[topics]\npartitions = {value}")
    with pytest.raises(SettingsError, match=f"^LONGPLAY_TOPICS__PARTITIONS {problem}"):
        load(tmp_path, "", {"LONGPLAY_TOPICS__PARTITIONS": value})


@pytest.mark.parametrize(
    ("variable", "text", "words"),
    [
        ("LONGPLAY_JOIN__CLOCK", "w\udce4ll", 'Did you mean "wall"'),
        ("LONGPLAY_TOPICS__PARTITIONS", "4\udca0", "must be written in UTF-8"),
        ("LONGPLAY_INTAKE__DECODER", "a." * 2000 + "f", "cannot be imported"),
    ],
    ids=["a word in Latin-1", "a number in Latin-1", "a name of 2,000 parts"],
)
def test_a_variable_that_python_chokes_on_is_a_mistake_like_any_other(tmp_path, variable, text, words):
    with pytest.raises(SettingsError, match=words):
        Plan(load(tmp_path, "", {variable: text}))
