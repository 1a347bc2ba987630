"""The real agents on a broker in memory, stepped one pause at a time by a seeded scheduler that injects faults."""

import random
from collections import Counter, defaultdict

import msgspec

from harness.events import encoded
from longplay.agents.intake import IntakeAgent
from longplay.agents.stateful import JoinAgent, LearnAgent
from longplay.schemas.records import Fetch, Form, Marker, Record, form_of
from longplay.shadow.merging import merge_summaries
from longplay.state.storage import Stored
from longplay.streams.topics import Topics
from tests.support.memory import MemoryBroker, MemoryTable, MemoryTransport, Partition, complete, pause


class Disk:
    def __init__(self):
        self.table, self.store = MemoryTable(), {}


class Process:
    """One agent, fed as Faust feeds it: with fetches of any size, which a rebalance may drop or repeat."""

    def __init__(self, simulation, name, disk):
        self.name, self.disk, self.generation, self._simulation = name, disk, 0, simulation
        plan, ids = simulation.plan, defaultdict(str, {topic: topic for topic in simulation.topics.inputs})
        self.transport = transport = MemoryTransport(simulation.broker, name, simulation.chance)
        if name == "intake":
            self.agent, self._inputs = IntakeAgent(plan, ids, transport), simulation.topics.inputs
        else:
            self.agent = (
                JoinAgent(plan, ids, transport, disk.table, disk.store, simulation.start_job)
                if name == "join"
                else LearnAgent(name, plan, ids, transport, disk.table, b"key")
            )
            self._inputs = [self.agent.topic]
        self._running, self._taking = self._run(), False

    def step(self):
        self._running.send(None)

    def kill(self):
        self._running.close()

    def finish(self):
        """As on SIGTERM: the fetch in hand is finished, and then the state is saved."""
        while self._taking:
            self.step()
        self.kill()
        complete(self.agent.finish())

    async def _run(self):
        simulation, draw = self._simulation, self._simulation.random
        while True:
            await pause()
            topic = draw.choice([topic for topic in self._inputs if topic != simulation.starved] or self._inputs)
            number = draw.randrange(len(simulation.broker.topics[topic]))
            partition = simulation.broker.topics[topic][number]
            start = self.transport.positions.get((topic, number))
            if start is None:
                start = await self.transport.committed(topic, number) or 0
            start = max(start - (draw.randrange(8) if simulation.chance(0.03) else 0), partition.earliest)
            end = self.transport.positions[topic, number] = min(start + draw.choice([1, 4, 30, 200]), partition.end)
            if not simulation.chance(0.03):
                records = [Record(e.offset, e.stamp_ms, e.value, e.form) for e in partition.between(start, end)]
                self._taking = True
                await self.agent.take(Fetch(topic, number, start, end, records, self.generation))
                self._taking = False


class Simulation:
    def __init__(self, plan, seed, start_job=lambda job: job):
        self.plan, self.topics, self.start_job = plan, Topics(plan), start_job
        self.random, self.faults, self.calm = random.Random(seed), Counter(), False
        self.broker, self.starved, self._generation = MemoryBroker(), None, 0
        for topic in self.topics.inputs:
            self.broker.topics[topic] = [Partition() for _ in range(self.random.randint(1, 3))]
        self.owners = {name: Process(self, name, Disk()) for name in ("intake", "join", *plan.learners)}
        self._frozen, self._awake = [], []

    def chance(self, probability):
        return not self.calm and self.random.random() < probability

    def produce(self, events):
        """Write the events, none of them late, with agents and faults at work in between. Then close them all."""
        join, draw = self.plan.settings.join, self.random
        wall = join.clock == "wall"
        stamped = [(event["time"] + wall * draw.randint(-join.grace, join.grace), event) for event in events]
        stamped.sort(key=lambda pair: pair[0])
        last_ms = max(event["time"] for event in events) + join.window + 1
        self.broker.now_ms = stamped[0][0] if wall else last_ms
        for stamp_ms, event in stamped:
            if wall:
                self.broker.now_ms = stamp_ms
            elif draw.random() < 0.1:
                self._mark(stamp_ms)
            partitions = self.broker.topics[self.topics.inputs[form_of(event) is Form.STREAM_END]]
            partition = draw.choice(partitions[:1] + partitions[2:])  # the second stays idle
            partition.append(None, encoded(event), self.broker.now_ms)
            partition.end += self.chance(0.1)  # the gap of a transaction's marker
            self.work(draw.choice([0, 0, 10, 120]))
        if wall:
            self.broker.now_ms = last_ms + join.grace
        else:
            self._mark(last_ms)
        self.work(300)
        self.settle(last_ms - join.window)

    def work(self, steps):
        for _ in range(steps):
            if self.chance(0.02):
                fault = self.random.choice(self.FAULTS)
                self.faults[fault.__name__] += 1
                fault(self, self.random.choice(list(self.owners)))
            self.random.choice([*self.owners.values(), *self._awake]).step()

    def settle(self, until_ms):
        self.calm, self.starved = True, None
        for process in self._frozen + self._awake:
            process.kill()
        self._frozen, self._awake = [], []
        learners = [self.owners[name].agent for name in self.plan.learners]
        for _ in range(2000):
            self.work(50)
            if all(agent.recovered and agent.time_ms() >= until_ms for agent in learners):
                return self.work(200)
        raise AssertionError("the agents are stuck")

    def summary(self):
        summaries = [self.owners[name].agent.processor.summary() for name in self.plan.learners]
        return msgspec.to_builtins(merge_summaries(summaries))

    def records(self, public_topic):
        return self.broker.records(self.topics.public[public_topic])

    def crash(self, name):
        self.owners[name].kill()
        self._give(Process(self, name, self.owners[name].disk))

    def wipe(self, name):
        self.owners[name].kill()
        self._give(Process(self, name, Disk()))

    def freeze(self, name):
        self._frozen.append(self.owners[name])
        self._give(Process(self, name, Disk()))

    def wake(self, _):
        """A stale writer goes on from the middle of what it was doing."""
        if self._frozen:
            self._awake.append(self._frozen.pop(self.random.randrange(len(self._frozen))))

    def notice(self, _):
        """A stale writer learns of its loss. It dies, or is given the partitions back."""
        while self._awake:
            process = self._awake.pop()
            if self.chance(0.5):
                process, winner = self.owners[process.name], process
                self._give(winner)
            process.kill()

    def starve(self, _):
        """One input runs hours ahead of the other."""
        self.starved = self.random.choice([None, None, *self.topics.inputs])

    def add_partition(self, _):
        partitions = self.broker.topics[self.random.choice(self.topics.inputs)]
        # On the replay clock a partition that is added after the last marker holds the clock, as it must.
        if len(partitions) < 5 and not self._closed:
            partitions.append(Partition())

    def compact(self, _):
        """Not under a reader: min.compaction.lag.ms sees to that."""
        for name, process in self.owners.items():
            rivals = [other for other in self._frozen + self._awake if other.name == name]
            if name != "intake" and process.agent.recovered and not rivals:
                self.broker.topics[self.topics.checkpoint_log(name)][0].compact(keep_tombstones=self.chance(0.5))

    FAULTS = crash, crash, wipe, freeze, wake, notice, notice, starve, add_partition, compact
    _closed = False

    def _give(self, process):
        self._generation += 1
        self.owners[process.name], process.generation = process, self._generation
        if process.name != "intake" and self.chance(0.5):  # as Faust restores a table, or has kept it as a standby
            checkpoint_log, table = self.broker.topics[self.topics.checkpoint_log(process.name)][0], process.disk.table
            table.apply(
                [Stored(*e[:3]) for e in checkpoint_log.between(table.next_offset(), checkpoint_log.end)],
                checkpoint_log.end,
            )

    def _mark(self, watermark_ms):
        self._closed = watermark_ms == self.broker.now_ms
        for topic in self.topics.inputs:
            for partition in self.broker.topics[topic]:
                partition.append(None, msgspec.json.encode(Marker(watermark_ms)), self.broker.now_ms, Form.MARKER)
