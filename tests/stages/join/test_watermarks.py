"""The join's watermark when an input becomes another topic."""

from longplay.config.settings import JoinSettings
from longplay.schemas.packed import Source
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.stages.join.watermarks import Watermarks


def hear(watermarks, topics, now_ms, partitions=None, stored_ids=True):
    """An empty pack from each partition. `topics` has the partition count of each input's topic."""
    probe = Probe(now_ms, tuple(topics.values()), 0, tuple(topics) if stored_ids else ())
    for number, (topic, count) in enumerate(topics.items()):
        for partition in range(count):
            if partitions is None or (topic, partition) in partitions:
                source = Source(number, topic, topic, partition)
                [events] = IntakeStage(JoinSettings(grace=0), None).pack(source, 0, 0, [], probe)
                watermarks.follow_topics(events)
                watermarks.advance(events)
    return watermarks.least_ms


def test_the_watermark_waits_for_the_partitions_that_the_inputs_have_now_and_for_no_others():
    assert hear(watermarks := Watermarks(), {"shown": 4, "ended": 2}, 10) == 10
    assert hear(watermarks, {"shown": 4, "ended": 2}, 25, [("shown", n) for n in range(4)]) == 10
    assert hear(watermarks, {"fewer": 2, "ended": 2}, 20, [("fewer", 0), ("ended", 0), ("ended", 1)]) == 10
    assert hear(watermarks, {"fewer": 2, "ended": 2}, 20, [("fewer", 1)]) == 20
    assert hear(watermarks, {"both": 1}, 30) == 30
    assert hear(watermarks, {"both": 1, "apart": 1}, 40, [("both", 0)]) == 30
    assert hear(watermarks, {"both": 1, "apart": 1}, 40, [("apart", 0)]) == 40


def test_a_state_of_release_0_1_keeps_its_clocks_and_gets_going_if_it_was_stuck():
    hear(watermarks := Watermarks(), {"shown": 4, "ended": 1}, 10, stored_ids=False)
    assert hear(watermarks, {"fewer": 2, "ended": 1}, 20, stored_ids=False) == 10
    assert hear(watermarks, {"fewer": 2, "ended": 1}, 30, [("ended", 0)]) == 20
