"""Goals, blends, calibrated rewards and segments in the settings."""

import pytest

from harness.running import plan_of
from longplay.config.definitions import check_definitions
from longplay.config.loading import load_settings
from longplay.config.plan import Plan
from longplay.schemas.errors import SettingsError

BASE = """
rewards.long.kind = "threshold"
rewards.saved = {kind = "signal", signal = "saved"}
rewards.likely = {kind = "calibrated", target = "saved"}
policies.base.reward = "long"
"""
GOAL, AUTO = 'goal.metric = "saved"\n', 'policies.p.blend = "auto"\n'


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("[goal]", 'needs the setting "metric"'),
        ('goal.metric = "save"', '[goal] metric names "save", and no such reward is declared. Did you mean "saved"'),
        (GOAL + "goal.guardrails.lng = 0.05", '[goal] guardrails names "lng"'),
        (GOAL + "goal.guardrails.long = 5", "such as 0.05 for 5%"),
        (GOAL + "goal.guardrails.long = -0.05", "such as 0.05 for 5%"),
        (GOAL + "goal.guardrails.long = nan", "such as 0.05 for 5%"),
        (GOAL + 'goal.guardrails.long = "5%"', "must be a number"),
        (GOAL + 'goal.guardrails = ["long"]', "must be a table"),
        (GOAL + "goal.guardrails.saved = 0.1", "Remove the guardrail"),
        (GOAL + "goal.guardrails.likely = 0.1", "calibrated, and so only an estimate"),
        ('goal.metric = "likely"', "calibrated, and so only an estimate"),
        (GOAL + 'goal.baseline = "bass"', 'Did you mean "base"'),
        (GOAL + 'goal.baseline = "p"\n' + AUTO, "tuned against the baseline"),
        (GOAL + 'goal.baseline = "base"\npolicies.p = {reward = "long", group = "g"}', "Put them in one group"),
        ('rewards.r = {kind = "calibrated", target = "likely"}', "[rewards.r] target"),
        ('rewards.r = {kind = "calibrated", target = "r"}', "[rewards.r] target"),
        ('rewards.r = {kind = "calibrated", target = "none"}', "no such reward"),
        ("policies.p.blend = {}", "a blend of nothing"),
        ("policies.p.blend = {long = 0}", "a blend of nothing"),
        ("policies.p.blend = {long = 1, saved = -1}", "blend.saved is -1"),
        ("policies.p.blend = {long = 1, saved = inf}", "finite"),
        ("policies.p.blend = {long = 1, saves = 0}", 'blend names "saves"'),
        ('policies.p.blend = "Auto"', 'must be "auto", or weights'),
        ('policies.p = {blend = {long = 1}, reward = "long"}', "Keep one"),
        ('policies.p = {blend = {long = 1}, scores = "s"}', "cannot blend"),
        *(
            (f'policies.p = {{blend = {{long = 1}}, explore = "{way}"}}', "cannot blend")
            for way in ("thompson", "exp3")
        ),
        *((f'policies.p = {{blend = "auto", explore = "{way}"}}', "cannot blend") for way in ("index", "uniform")),
        (AUTO, "Add [goal]"),
        (GOAL + AUTO + 'policies.p.among = ["saved"]', "needs 2 to 8 rewards"),
        (GOAL + AUTO + 'policies.p.among = ["saved", "x"]', 'among names "x"'),
        (GOAL + AUTO + "".join(f'rewards.r{n}.kind = "time"\n' for n in range(6)), 'among = ["a", "b"]'),
        ('policies.p = {reward = "long", among = ["long"]}', "has among"),
        ('shadow.segments = "tenure"', "must be a list"),
        (f"shadow.segments = {[f's{n}' for n in range(51)]}", "over 150"),
        ("shadow.min_propensity = 0", "min_propensity is 0"),
    ],
)
def test_a_mistake_is_named_with_its_cure(settings, words):
    with pytest.raises(SettingsError) as error:
        plan_of(BASE + settings)
    assert words in str(error.value)


def test_the_goal_and_its_guardrails_are_always_metrics_and_come_first():
    assert plan_of(BASE + GOAL + 'goal.guardrails.long = 0\nshadow.metrics = ["likely"]').metrics == [
        *("saved", "long", "likely")
    ]


@pytest.mark.parametrize(
    ("goal", "start"),
    [
        ('goal.baseline = "fixed"', {"long": 1, "saved": 2}),
        ("goal.guardrails = {long = 0.1, time = 0.01}", {"time": 1}),
        ("", {"long": 1}),
    ],
)
def test_a_tuned_policy_starts_as_the_baseline_or_else_on_the_tightest_guardrail(goal, start):
    others = 'rewards.time.kind = "time"\npolicies.fixed.blend = {saved = 2, long = 1}\n'
    blend = plan_of(BASE + others + GOAL + AUTO + goal).policies["p"].blend
    assert {name: weight for name, weight in blend.items() if weight} == start


def test_other_weights_need_a_new_name_but_their_order_and_a_tuned_policys_rewards_do_not():
    def definitions(settings):
        return plan_of(BASE + GOAL + settings).learn_definitions("learn")

    stored = definitions(AUTO + "policies.q.blend = {long = 1, saved = 2}")
    check_definitions(stored, definitions(AUTO + 'policies.q.blend = {saved = 2.0, long = 1}\nrewards.t.kind = "time"'))
    with pytest.raises(SettingsError, match=r"\[policies.q\] has changed"):
        check_definitions(stored, definitions("policies.q.blend = {long = 1, saved = 3}"))


def test_variables_can_set_a_guardrail_and_a_weight(tmp_path):
    (tmp_path / "s.toml").write_text(BASE + GOAL)
    variables = {"LONGPLAY_GOAL__GUARDRAILS__LONG": "0.2", "LONGPLAY_POLICIES__P__BLEND__SAVED": "3"}
    plan = Plan(load_settings(tmp_path / "s.toml", variables | {"LONGPLAY_POLICIES__Q__BLEND": "auto"}, {}))
    assert (plan.settings.goal.guardrails, plan.policies["p"].blend) == ({"long": 0.2}, {"saved": 3})
    assert plan.policies["q"].tuned
