"""Taking a range back: the real agents, on a broker in memory, against a backtest of the log without it."""

import copy
import json
import re
from types import SimpleNamespace

import pytest

from harness.cluster import without_repeats
from harness.running import plan_of, run
from longplay.dashboard.state import Dashboard
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.packing import encode
from longplay.schemas.times import rfc3339
from longplay.serving.live_policy import LivePolicy
from longplay.state.model_registry import ModelRegistry
from tests.support import repairs
from tests.support.memory import complete
from tests.support.repairs import END, EVENTS, SETTINGS, at, exclude, play, played, rebuilding, restart, stop
from tests.support.simulation import Simulation
from tests.support.stored import write

pytestmark = pytest.mark.usefixtures("small_models")
LAST = {"id": "last", "time": at(END - 1) - 1, "user": "last", "item": "last"}
"""It makes a backtest end where the simulation does."""
ALL = [*EVENTS, LAST]
SHOWN_MS = repairs.SHOWN_MS | {"last": LAST["time"]}
ADDED = """
rewards.brief = {kind = "threshold", seconds = 5}
policies.late = {reward = "brief", params = {bits = 6}}
policies.later = {reward = "brief", params = {bits = 6}, group = "new"}
"""


def check_equals_backtest(simulation, *ranges, settings=SETTINGS):
    """The join is not run again, so its counts stay."""
    expected, summary = run(repairs.without(*ranges, events=ALL), settings), simulation.summary()
    differing = dict.fromkeys(["excluded", "stream_ends", "dead_letters", "dead_letters_by_cause"])
    assert summary | differing == expected.summary | differing
    assert repairs.models(simulation) == expected.models
    table = repairs.moments_table(simulation.records("moments"))
    assert {key: cell | {"time": 0} for key, cell in table.items()} == {
        key: cell | {"time": 0} for key, cell in repairs.last_cells(expected).items()
    }
    assert sum(each["impressions"] for each in summary["excluded"]) + summary["impressions"] == len(SHOWN_MS)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_the_result_is_that_of_a_log_without_the_range_and_no_reward_goes_out_again(shards):
    simulation = played(shards=shards, events=ALL)
    before, models = [simulation.records(topic) for topic in ("rewards", "alerts")], repairs.models(simulation)
    found = exclude(simulation, 52.5, 59)
    check_equals_backtest(simulation, (52.5, 59))
    assert repairs.models(simulation) != models
    assert [simulation.records(topic) for topic in ("rewards", "alerts")] == before
    removed = [json.loads(value) for key, value in before[0] if at(52.5) <= SHOWN_MS[key.decode()] < at(59)]
    listen_s = [each["listen_s"] for each in removed if each["listen_s"]]
    assert found.removal == (len(removed), len(listen_s), pytest.approx(sum(listen_s)), True)
    assert at(52.5 - 24) < found.start_ms <= at(52.5), "it starts from the last daily restore point before the range"
    [shown] = simulation.summary()["excluded"]
    assert (shown["from"], shown["to"], shown["impressions"]) == (rfc3339(at(52.5)), rfc3339(at(59)), len(removed))


@pytest.mark.slow
@pytest.mark.parametrize(
    "ranges",
    [[(5, 9), (50, 55)], [(50, 55), (5, 9)], [(40, 50), (45, 58), (70, 80)]],
    ids=["later", "earlier", "overlap"],
)
def test_several_ranges_with_traffic_between_and_after(ranges):
    simulation = played(60, shards=2, events=ALL)
    for number, hours in enumerate(ranges):
        exclude(simulation, *hours)
        play(simulation, 60 + 12 * number, 72 + 12 * number, ALL)
    play(simulation, 60 + 12 * len(ranges), END, ALL)
    expected = check_equals_backtest(simulation, *ranges)
    rewards = without_repeats(simulation.records("rewards"))
    later = {key: value for key, value in expected.records["rewards"] if SHOWN_MS[key.decode()] >= at(84)}
    assert len(later) > 50
    assert later.items() <= rewards.items()


@pytest.mark.slow
def test_the_part_of_a_range_that_has_yet_to_close_goes_too_and_gets_no_reward():
    simulation = played(60, events=ALL)
    assert not exclude(simulation, 57, 66).removal.is_closed
    check_equals_backtest(play(simulation, 60, END, ALL), (57, 66))
    assert not [key for key, _ in simulation.records("rewards") if at(59) <= SHOWN_MS[key.decode()] < at(66)]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_after_workers_that_were_killed_no_reward_is_lost_or_changed(seed):
    simulation = played(48, SETTINGS.replace('"3s"', '"30s"'), 2, ALL)
    simulation.random.seed(seed)
    agent, before = simulation.owners["reward"].agent, len(simulation.records("rewards"))
    write(simulation, [event for event in ALL if at(48) <= event["time"] < at(60)], at(60))
    while not (agent.time_ms() == at(60) and not simulation.owners["reward"]._taking):
        simulation.work(1)
    assert agent._saved != [each.position for each in agent.inputs], "it has sent more than its checkpoint says"
    for process in simulation.owners.values():
        process.kill()
    complete(rebuilding(simulation, (20, 30)))
    check_equals_backtest(play(restart(simulation), 60, END, ALL), (20, 30))
    assert before < len(without_repeats(simulation.records("rewards"))) == len(SHOWN_MS)


@pytest.mark.long
def test_a_command_that_is_cut_off_at_any_write_has_changed_all_or_nothing():
    stopped = played(36)
    unchanged = stopped.summary(), repairs.models(stopped), repairs.moments_table(stopped.records("moments"))
    stop(stopped)

    def copied():
        simulation = Simulation(stopped.plan, 0)
        simulation.broker, simulation.calm = copy.deepcopy(stopped.broker), True
        return simulation

    def result(simulation):
        restart(simulation)
        table = repairs.moments_table(simulation.records("moments"))
        return simulation.summary(), repairs.models(simulation), table, published(simulation)

    complete(rebuilding(whole := copied(), (14, 20)))
    outcomes, seen = {"nothing": (*unchanged, published(stopped)), "all": result(whole)}, []
    command = rebuilding(running := copied(), (14, 20))

    def written():
        return sum(partition.end for partitions in running.broker.topics.values() for partition in partitions)

    last = written()
    for _ in command.__await__():
        if last < (last := written()):
            (simulation := copied()).broker = copy.deepcopy(running.broker)
            found = result(simulation)
            [name] = [name for name, outcome in outcomes.items() if outcome == found]
            seen.append(name)
    assert seen == sorted(seen, reverse=True)
    assert min(seen.count("nothing"), seen.count("all")) > 5


def published(simulation):
    registry = ModelRegistry("models")
    for record in simulation.broker.records(simulation.topics.models):
        registry.add(0, *record)
    return {name: [entry.label for entry in registry.snapshots(name)] for name in simulation.plan.policies}


@pytest.mark.slow
def test_a_range_from_before_the_oldest_restore_point_is_refused_with_the_time_that_it_can_reach():
    simulation = played()
    stop(simulation)
    chunks = simulation.broker.topics[simulation.topics.restore_chunks][0]
    chunks.delete_before(next(entry.offset for entry in chunks.entries.values() if entry.stamp_ms > at(24)))
    ends = {name: [each.end for each in partitions] for name, partitions in simulation.broker.topics.items()}
    with pytest.raises(LongplayError, match=r"has learned from all before (\S+), so nothing was changed") as error:
        complete(rebuilding(simulation, (5, 50)))
    assert ends == {name: [each.end for each in partitions] for name, partitions in simulation.broker.topics.items()}
    reach = complete(rebuilding(simulation, (40, 50))).start_ms
    assert rfc3339(reach) in str(error.value)

    outcomes = simulation.broker.topics[simulation.topics.outcomes(0)][0]
    outcomes.delete_before(outcomes.end - 1)
    with pytest.raises(LongplayError, match=f"all before {rfc3339(at(END - 1))}"):
        complete(rebuilding(simulation, (60, 70)))


def test_a_rebuild_does_not_drop_the_state_of_a_policy_that_has_moved_to_another_group():
    simulation = played(24)
    stop(simulation)
    moved = SETTINGS.replace('plain = {reward = "engaged"', 'plain = {group = "other", reward = "engaged"')
    with pytest.raises(SettingsError, match=r"The workers have \[policies.plain\], and these settings do not"):
        complete(rebuilding(simulation, (), plan_of(moved)))


def test_settings_that_are_not_the_workers_and_a_range_that_never_ends_are_refused():
    stop(simulation := played(24))
    with pytest.raises(SettingsError, match=r"The workers have \[policies.tuned\]"):
        complete(rebuilding(simulation, (5, 9), plan_of(SETTINGS.replace("policies.tuned", "policies.other"))))
    with pytest.raises(SettingsError, match=r"\[rewards.long\] has changed"):
        complete(rebuilding(simulation, (5, 9), plan_of(SETTINGS.replace('"threshold"', '"threshold", seconds = 9'))))
    with pytest.raises(LongplayError, match="nothing would be learned until then"):
        complete(rebuilding(simulation, (5, 9000)))
    with pytest.raises(LongplayError, match="has yet to come"):
        complete(rebuilding(simulation, (30, 31)))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("guardrails = {long = 0.2}", "guardrails = {}", "[goal] guardrails.long = 0.2"),
        ("guardrails = {long = 0.2}", "guardrails = {long = 0.3}", "[goal] guardrails.long = 0.3"),
        ('metric = "engaged"', 'baseline = "logged", metric = "other"', "[goal] metric"),
        ("worker =", 'moments.half_life = "1d"\nworker =', '[moments] half_life = "14d"'),
        ("worker =", "shadow.reward_models = false\nworker =", "[shadow] reward_models"),
        ("worker =", 'rollout.hold = "1h"\nworker =', "[rollout] hold"),
        ('"squarecb"', '"squarecb", snapshot_every = "5h"', "[policies.apart] snapshot_every"),
    ],
)
def test_any_setting_that_decides_results_must_be_the_workers(old, new, named):
    settings = f'{SETTINGS}rewards.other.kind = "mean"'
    stop(simulation := played(12, settings))
    with pytest.raises(SettingsError, match=re.escape(named)):
        complete(rebuilding(simulation, (5, 9), plan_of(settings.replace(old, new))))


@pytest.mark.parametrize("hours", [(5, 9), None], ids=["exclude", "rebuild"])
def test_settings_with_no_goal_cannot_wipe_its_evidence(hours):
    settings = SETTINGS.replace("policies.tuned", "# ")
    stop(simulation := played(12, settings))
    with pytest.raises(SettingsError, match=r"these settings have no \[goal\] metric, so nothing was changed"):
        complete(rebuilding(simulation, hours, plan_of(settings.replace("goal =", "# "))))


@pytest.mark.slow
def test_a_worker_that_starts_during_the_rebuild_makes_it_change_nothing():
    stop(simulation := played(24))
    command, chunks = rebuilding(simulation, (5, 9)), simulation.broker.topics[simulation.topics.restore_chunks][0]
    end = chunks.end
    while chunks.end == end:
        command.send(None)
    stop(restart(simulation))
    with pytest.raises(LongplayError, match="meanwhile, so nothing was changed"):
        complete(command)
    assert restart(simulation).summary()["excluded"] == []


@pytest.mark.slow
@pytest.mark.parametrize("hours", [(30, 40), (85, 96)], ids=["earlier", "the latest periods"])
def test_servers_get_the_rebuilt_snapshots_before_any_worker_starts_and_no_other_can_be_pinned(hours):
    stop(simulation := played(events=ALL))
    running, starting, now_ms = *(LivePolicy(simulation.plan, "models", bytes) for _ in range(2)), at(200)

    def follow(serving, start=0):
        for offset, (key, value) in enumerate(simulation.broker.records(simulation.topics.models)[start:], start):
            serving.take([SimpleNamespace(offset=offset, key=key, value=value)], True, now_ms)
        return offset + 1

    end, before = follow(running), encode(running.at(now_ms))
    complete(rebuilding(simulation, hours))
    follow(running, end), follow(starting)
    clean = run(repairs.without(hours, events=ALL), SETTINGS).snapshots
    plain = {each.cut_ms: encode(each) for (name, _), each in clean.items() if name == "plain"}
    assert encode(running.at(now_ms)) == encode(starting.at(now_ms)) == plain[max(plain)] != before

    registry = ModelRegistry("models")
    for record in simulation.broker.records(simulation.topics.models):
        registry.add(0, *record)
    kept = {entry.label.cut_ms: encode(entry.load()) for entry in registry.snapshots("plain")}
    assert kept.items() <= plain.items()


@pytest.mark.slow
def test_a_server_lets_go_of_a_policy_that_had_learned_from_the_range_alone():
    stop(simulation := played(24))
    serving, served = LivePolicy(simulation.plan, "models", bytes), []
    for _ in range(2):
        records = simulation.broker.records(simulation.topics.models)
        serving.take([SimpleNamespace(offset=0, key=key, value=value) for key, value in records], True, at(200))
        served.append(bool(serving.at(at(200)).models))
        complete(rebuilding(simulation, (0, 24)))
    assert served == [True, False]


@pytest.mark.slow
def test_the_dashboards_history_is_that_of_the_log_without_the_range():
    exclude(simulation := played(events=ALL), 30.5, 40)
    ours, theirs = Dashboard(simulation.plan), Dashboard(simulation.plan)
    for _, value in simulation.broker.records(simulation.topics.history) + simulation.records("monitor")[::-1]:
        ours.add_json("monitor", value)
    for _, value in run(repairs.without((30.5, 40), events=ALL), SETTINGS).records["monitor"]:
        theirs.add_json("monitor", value)
    # The last record of a time counts, and `monitor` was read backwards.
    for _, value in simulation.records("monitor")[-20:]:
        ours.add_json("monitor", value)

    def points(dashboard):
        series = dashboard.contents().series
        return {key: {start_ms: point[1:] for start_ms, point in each.items()} for key, each in series.items()}

    assert points(ours) == points(theirs)
    assert len(points(ours)["plain", "engaged"]) > 80


@pytest.mark.slow
def test_a_group_that_is_added_afterwards_never_meets_the_excluded_examples():
    exclude(simulation := played(60), 20, 30)
    stop(simulation)
    restart(simulation, SETTINGS + 'policies.later = {reward = "long", params = {bits = 6}, group = "new"}')
    estimate = play(simulation, 60, END).summary()["policies"]["later"]["long"]
    assert estimate["n"] == sum(at(59) <= time_ms < LAST["time"] for time_ms in SHOWN_MS.values())


@pytest.mark.long
@pytest.mark.parametrize("has_run", [False, True])
def test_a_rebuild_gives_a_reward_that_was_added_and_its_policies_all_the_traffic(has_run):
    stop(simulation := played(48, events=ALL))
    if has_run:
        restart(simulation, SETTINGS + ADDED)
    else:
        restart(simulation)
    stop(play(simulation, 48, 84, ALL))
    complete(rebuilding(simulation, None, plan_of(SETTINGS + ADDED)))
    check_equals_backtest(play(restart(simulation, SETTINGS + ADDED), 84, END, ALL), settings=SETTINGS + ADDED)
    exclude(simulation, 70, 75)
    check_equals_backtest(simulation, (70, 75), settings=SETTINGS + ADDED)


@pytest.mark.long
@pytest.mark.parametrize("clock", ["wall", "replay"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))])
def test_restore_points_that_were_written_among_faults_give_the_same(seed, clock):
    settings = SETTINGS.replace('"replay"', f'"{clock}", grace = "10m"')
    simulation = Simulation(plan_of(f'topics = {{shards = 3, retention = "2d"}}\n{settings}'), seed)
    simulation.produce(events := [*(event for event in EVENTS if event["time"] < at(30)), LAST | {"time": at(30)}])
    exclude(simulation, 20, 24)
    expected = run(repairs.without((20, 24), events=events), settings)
    assert repairs.models(simulation) == expected.models
    assert simulation.summary()["policies"] == expected.summary["policies"]


@pytest.mark.slow
def test_a_name_that_came_back_with_another_meaning_is_refused_with_a_cure_that_works():
    def declared(name, seconds):
        return f'{SETTINGS}rewards.{name} = {{kind = "threshold", seconds = {seconds}}}'

    stop(simulation := played(24, declared("other", 5)))
    for start, settings in (24, SETTINGS), (36, declared("other", 9)):
        stop(play(restart(simulation, settings), start, start + 12))
    with pytest.raises(LongplayError, match="rename it, start them once"):
        complete(rebuilding(simulation, (5, 9)))
    stop(restart(simulation, declared("renamed", 9)))
    complete(rebuilding(simulation, (5, 9)))
    assert len(restart(simulation).summary()["excluded"]) == 1
