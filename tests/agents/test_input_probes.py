from harness.running import plan_of
from longplay.agents.intake.probes import InputProbes
from longplay.schemas.packed import Source
from longplay.streams.namespace.topics import Topics
from tests.support.memory import MemoryBroker, MemoryTransport, complete


def test_an_answer_that_was_on_its_way_during_a_pause_is_not_taken_for_a_recent_one():
    topics, transport = Topics(plan_of()), MemoryTransport(MemoryBroker())
    now_s, asked_s, probe = [0], [], transport.probe

    async def probe_with_a_pause(names):
        asked_s.append(now_s[0])
        now_s[0] = 60
        return await probe(names)

    transport.seconds, transport.probe = lambda: now_s[0], probe_with_a_pause
    probes = InputProbes(topics, None, transport)
    for _ in range(3):
        assert complete(probes.renew([Source(0, topics.inputs[0], "id", 0)]))
    assert asked_s == [0, 60]
