"""A learning agent's summary: against a known truth, through restarts and changes of settings, and at the limits."""

import msgspec
import numpy as np
import pytest
from pytest import approx

from harness.running import plan_of
from longplay.schemas.columns import objects
from longplay.schemas.errors import SettingsError
from longplay.schemas.packing import decode, encode
from longplay.shadow.verdicts.merging import merge_summaries
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from tests.support.examples import RATES, examples, feed

BASE = """
join.window = "1m"
learn.snapshot_every = "30m"
shadow.reward_models = true
groupings.g = {users = 2, items = 3}
rewards.m.kind = "threshold"
"""
UNIFORM, LEARNER = 'policies.uniform.explore = "uniform"\n', 'policies.learner.reward = "m"\n'
SETTINGS = BASE + UNIFORM + LEARNER


def stage(settings=SETTINGS, after=None, agent="learn"):
    return LearnProcessor(plan_of(settings), agent, b"", after and decode(encode(after.save()), LearnProcessorState))


def summary_of(made, settings=SETTINGS, agent="learn"):
    feed(evaluate := stage(settings, agent=agent), made)
    return evaluate.summary()


def test_every_estimator_and_every_lift_agrees_with_the_truth():
    logging = np.array([0.5, 0.3, 0.2])
    summary = summary_of(examples(60_000, logging=logging))
    uniform, share_unlearned = RATES.mean(), 32.5 / (30 * 60)  # the first snapshot serves after 32.5 of 1,800 minutes
    truth = {"uniform": uniform, "learner": uniform + 0.9 * (0.7 - uniform) * (1 - share_unlearned)}
    for policy, value in truth.items():
        each = summary.policies[policy]["m"]
        assert [each.snips, each.control_variate, each.direct, each.doubly_robust] == approx([value] * 4, abs=0.015)
        assert each.lower < value < each.upper < each.lower + 0.07
    truth["logged"] = logging @ RATES
    assert [(each.policy, each.against, each.verdict) for each in summary.comparisons] == [
        ("uniform", "logged", "better"),
        ("learner", "logged", "better"),
        ("learner", "uniform", "better"),
    ]
    for each in summary.comparisons:
        assert each.lower < truth[each.policy] - truth[each.against] < each.upper
        assert each.lift == approx(truth[each.policy] - truth[each.against], abs=0.015)


def test_a_reward_model_has_not_seen_the_impression_that_it_predicts():
    usual, changed = examples(5000), examples(5000)
    changed.rewards["m"][-500:] = 1
    before, after = (summary_of(each).policies["uniform"]["m"] for each in (usual, changed))
    assert before.direct == after.direct
    assert after.doubly_robust - before.doubly_robust == approx(after.ips - before.ips)
    without = summary_of(usual, SETTINGS.replace("true", "false")).policies["uniform"]["m"]
    assert without == msgspec.structs.replace(before, direct=None, doubly_robust=None)


def test_each_co_cluster_has_its_own_snips_and_lift():
    made = examples(6000, logging=(0.5, 0.3, 0.2))
    made.cells["g"][:, 1], made.cells["g"][::5, 0] = np.arange(6000) % 3, -1
    cells = summary_of(made).cells["g"]["uniform"]["m"]
    assert list(zip(cells.user, cells.item, strict=True)) == list(np.ndindex(2, 3))
    for user, item, n, snips, lift in zip(cells.user, cells.item, cells.n, cells.snips, cells.lift, strict=True):
        rows = (made.cells["g"] == (user, item)).all(axis=1)
        metric = made.rewards["m"][rows]
        expected = np.average(metric, weights=1 / made.propensity[rows])
        assert (n, snips, lift) == approx((rows.sum(), expected, expected - metric.mean()), abs=1e-6)


def test_served_policies_are_observed_on_all_their_impressions_and_the_evaluated_share_is_told():
    made = examples(4000)
    made.policy, made.propensity[:1000] = objects(["old", "old\0", "", "new"] * 1000), 0
    summary = summary_of(made)
    assert (summary.judged_share, summary.logged["m"].n, list(summary.served)) == (0.75, 3000, ["old", "old\0", "new"])
    new = summary.served["new"]["m"]
    assert (new.n, new.mean) == (1000, approx(made.rewards["m"][3::4].mean()))
    assert 0.3 < new.lower < RATES.mean() < new.upper < 0.5


def test_ever_new_names_of_served_policies_take_the_place_of_old_ones():
    made = examples(6000, per_hour=100)
    made.policy = objects([f"v{number // 200}" for number in range(6000)])
    assert list(summary_of(made, BASE + UNIFORM).served) == [f"v{number}" for number in range(20, 30)]


@pytest.mark.slow
def test_no_result_depends_on_the_batch_size_or_on_a_restart():
    numbers = np.arange(30_000)
    made = examples(30_000, rate=np.where(numbers < 20_000, 1, 0.6), mean_s=np.where(numbers < 20_000, 600, 2000))
    made.policy, made.propensity[::7] = objects([f"v{number % 50}" for number in numbers]), 0
    whole, broken = stage(), stage()
    expected, found = feed(whole, made), []
    for start in range(0, 30_000, 7500):
        found += feed(broken := stage(after=broken), made, 331, start, start + 7500)
    for field in "alerts", "monitor":
        flat = [[record for output in outputs for record in getattr(output, field)] for outputs in (found, expected)]
        assert flat[0] == flat[1] != []
    assert broken.summary() == whole.summary()


def test_a_new_policy_and_metric_start_afresh_and_are_compared_on_what_is_shared():
    old, new = examples(9000), examples(9000, metrics=("m", "later"))
    feed(first := stage(BASE + UNIFORM), old, stop=4000)
    second = stage('rewards.later.kind = "mean"\n' + BASE + LEARNER + UNIFORM, after=first)
    assert second.summary().policies["learner"]["m"].reason.startswith("No impression has closed since")
    feed(second, old, start=4000, stop=6000)
    feed(second, new, start=6000)
    summary = second.summary()
    counts = {name: (each["m"].n, each["later"].n) for name, each in summary.policies.items()}
    assert counts == {"uniform": (9000, 3000), "learner": (5000, 3000)}
    assert summary.policies["uniform"]["m"].snips == summary_of(old).policies["uniform"]["m"].snips
    between = summary.comparison("learner", "uniform", "m")
    assert between.n == 5000
    assert between.lift == approx(summary.policies["learner"]["m"].snips - old.rewards["m"][4000:].mean())
    reordered = stage(SETTINGS + 'rewards.later.kind = "mean"', after=second).summary()
    assert (reordered.policies, reordered.cells) == (summary.policies, summary.cells)
    assert reordered.comparison("learner", "uniform", "m") == between


def test_worker_groups_give_one_summary_without_the_pairs_across_them():
    made, settings = examples(3000), SETTINGS + 'policies.learner.group = "other"'
    made.policy = objects(["live"] * 3000)
    merged = merge_summaries([summary_of(made, settings, agent) for agent in ("learn", "learn-other")])
    together = summary_of(made)
    assert (merged.policies, merged.cells, merged.served) == (together.policies, together.cells, together.served)
    assert [(each.policy, each.against) for each in merged.comparisons] == [
        ("uniform", "logged"),
        ("learner", "logged"),
    ]


def test_a_smaller_alpha_or_more_policies_widen_the_intervals():
    def width(settings):
        found = summary_of(examples(3000), settings).comparison("learner", "logged", "m")
        return found.upper - found.lower

    assert width(BASE + LEARNER) < width(SETTINGS) < width(SETTINGS + "shadow.alpha = 0.001")


def test_no_policy_may_be_named_logged():
    with pytest.raises(SettingsError, match="logged"):
        stage(BASE + 'policies.logged.explore = "uniform"')


@pytest.mark.slow
@pytest.mark.parametrize(("policies", "metrics"), [(100, 10), (10, 100), (20, 1), (10, 10)])
def test_at_the_limits_with_the_longest_names_a_summary_fits_a_kafka_record(policies, metrics):
    names = [f"{number:_>64}" for number in range(100)]
    settings = "shadow.reward_models = true\ngroupings.g = {users = 64, items = 64}\n"
    settings += "".join(f'rewards.{name}.kind = "threshold"\n' for name in names[:metrics])
    settings += "".join(f'policies.{name}.explore = "uniform"\n' for name in names[:policies])
    made = examples(4096, per_hour=5000, logging=(0.5, 0.3, 0.2), metrics=names[:metrics])
    made.propensity /= 1.7  # so that every estimate has its numbers and a reason too
    made.cells["g"] = np.column_stack(np.divmod(np.arange(4096), 64))
    made.policy = objects([f"{number % 50:_>200}" for number in range(4096)])
    summary = summary_of(made, settings)
    assert len(summary.comparisons) <= policies * metrics + 200
    assert len(msgspec.json.encode(summary)) < 800_000
