"""The join's watermark when an input becomes another topic."""

from longplay.schemas.packed import Source
from longplay.schemas.settings import JoinSettings
from longplay.stages.intake import Intake, Probe
from longplay.stages.sources import Sources


def hear(sources, topics, now_ms, partitions=None, stored_ids=True):
    """An empty pack from each partition. `topics` has the partition count of each input's topic."""
    probe = Probe(now_ms, tuple(topics.values()), 0, tuple(topics) if stored_ids else ())
    for number, (topic, count) in enumerate(topics.items()):
        for partition in range(count):
            if partitions is None or (topic, partition) in partitions:
                source = Source(number, topic, topic, partition)
                [events] = Intake(JoinSettings(grace=0), None).pack(source, 0, 0, [], probe)
                sources.follow_topics(events)
                sources.advance(events)
    return sources.clock_ms


def test_the_watermark_waits_for_the_partitions_that_the_inputs_have_now_and_for_no_others():
    assert hear(sources := Sources(), {"shown": 4, "ended": 2}, 10) == 10
    assert hear(sources, {"shown": 4, "ended": 2}, 25, [("shown", n) for n in range(4)]) == 10
    assert hear(sources, {"fewer": 2, "ended": 2}, 20, [("fewer", 0), ("ended", 0), ("ended", 1)]) == 10
    assert hear(sources, {"fewer": 2, "ended": 2}, 20, [("fewer", 1)]) == 20
    assert hear(sources, {"both": 1}, 30) == 30
    assert hear(sources, {"both": 1, "apart": 1}, 40, [("both", 0)]) == 30
    assert hear(sources, {"both": 1, "apart": 1}, 40, [("apart", 0)]) == 40


def test_a_state_of_release_0_1_keeps_its_clocks_and_gets_going_if_it_was_stuck():
    hear(sources := Sources(), {"shown": 4, "ended": 1}, 10, stored_ids=False)
    assert hear(sources, {"fewer": 2, "ended": 1}, 20, stored_ids=False) == 10
    assert hear(sources, {"fewer": 2, "ended": 1}, 30, [("ended", 0)]) == 20
