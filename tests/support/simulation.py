"""The real agents on a broker in memory, stepped one pause at a time by a seeded scheduler that injects faults."""

import random
from collections import Counter, defaultdict

import msgspec

from harness.events import encoded
from longplay.agents.emit.agent import EmitAgent
from longplay.agents.intake.agent import IntakeAgent
from longplay.agents.learn.agent import LearnAgent
from longplay.agents.match.agent import MatchAgent
from longplay.agents.reward.agent import RewardAgent
from longplay.schemas.records import CATALOGUE_FORMS, Fetch, Form, Marker, Record, form_of
from longplay.shadow.verdicts.merging import merge_summaries
from longplay.state.storage import Stored, TableInMemory
from longplay.streams.namespace.topics import TopicMetadata, Topics
from tests.support.memory import MemoryBroker, MemoryTransport, Partition, complete, pause

SHARDED = "match", "emit"


class Disk:
    """By shard."""

    def __init__(self):
        self.tables, self.stores = defaultdict(TableInMemory), defaultdict(dict)


class Process:
    """One agent of one worker, fed as Faust feeds it: with fetches of any size, which a rebalance may drop or repeat.

    Further workers of a sharded agent have names such as "match/1".
    """

    def __init__(self, simulation, name, disk, shards=None):
        self.name, self.disk, self.generation, self._simulation = name, disk, 0, simulation
        plan, topics, self.kind = simulation.plan, simulation.topics, name.partition("/")[0]
        count = plan.settings.topics.shards
        self.shards = list(range(count if self.kind in SHARDED else 1)) if shards is None else shards
        metadata = simulation.metadata
        self.transport = transport = MemoryTransport(simulation.broker, self.kind, simulation.chance)
        if self.kind == "intake":
            self.agent, self._inputs = IntakeAgent(plan, metadata, transport), list(topics.all_inputs)
        elif self.kind == "match":
            self.agent = MatchAgent(plan, metadata, transport, disk.tables, disk.stores.__getitem__)
            self._inputs = [topics.events]
        elif self.kind == "emit":
            self.agent, self._inputs = EmitAgent(plan, transport), [topics.rewarded]
        else:
            self.agent = (
                RewardAgent(plan, metadata, transport, disk.tables[0], disk.tables["moments"], simulation.start_job)
                if name == "reward"
                else LearnAgent(name, plan, metadata, transport, disk.tables[0], b"key")
            )
            self._inputs = [each.topic for each in self.agent.inputs]
        self._running, self._taking = self._run(), False
        self.step()  # up to its first pause, or Python warns of one that a test never runs

    def stateful(self):
        """By the partition of the checkpoint log."""
        if self.kind == "match":
            return {shard: self.agent.shards.get(shard) for shard in self.shards}
        return {} if self.kind in ("intake", "emit") else {0: self.agent}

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
            if self.kind == "match":
                self.agent.keep_only(self.shards)
            places = [
                (topic, number)
                for topic in self._inputs
                for number in (self.shards if self.kind in SHARDED else range(len(simulation.broker.topics[topic])))
                if not {topic, (topic, number)} & (simulation.starved | self.transport.paused)
            ]
            if not places:
                continue
            topic, number = draw.choice(places)
            partition = simulation.broker.topics[topic][number]
            start = self.transport.positions.get((topic, number))
            if start is None:
                start = await self.transport.committed(topic, number) or 0
            start = max(start - (draw.randrange(8) if simulation.chance(0.03) else 0), partition.earliest)
            end = self.transport.positions[topic, number] = min(start + draw.choice([1, 4, 30, 200]), partition.end)
            if not simulation.chance(0.03):
                records = [Record(e.offset, e.stamp_ms, e.value, e.form, e.key) for e in partition.between(start, end)]
                self._taking = True
                await self.agent.take(Fetch(topic, number, start, end, records, self.generation, end < partition.end))
                self._taking = False


class Simulation:
    def __init__(self, plan, seed, start_job=lambda job: job):
        self.plan, self.topics, self.start_job = plan, Topics(plan), start_job
        self.random, self.faults, self.calm = random.Random(seed), Counter(), False
        self.broker, self.starved, self._generation = MemoryBroker(), set(), 0
        for topic in self.topics.inputs:
            self.broker.topics[topic] = [Partition() for _ in range(self.random.randint(1, 3))]
        self.shards = plan.settings.topics.shards
        for topic in self.topics.events, self.topics.rewarded, self.topics.checkpoint_log("match"):
            self.broker.topics[topic] = [Partition() for _ in range(self.shards)]
        ids = {topic: topic for topic in (*self.topics.all_inputs, *map(self.topics.outcomes, range(self.shards)))}
        self.metadata = TopicMetadata(self.shards, defaultdict(str, ids), defaultdict(lambda: 2))
        self.owners, self._frozen, self._awake, self._left = {}, [], [], {}
        self.start()

    def start(self):
        """One worker for each agent, on the disks that there are."""
        disks = {name: process.disk for name, process in self.owners.items()}
        names = "intake", "match", "reward", "emit", *self.plan.learners
        self.owners = {name: Process(self, name, disks.get(name) or Disk()) for name in names}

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
            form = form_of(event)
            partitions = self.broker.topics[self.topics.input_for(form)]
            partition = draw.choice(partitions[:1] + partitions[2:])  # the second stays idle
            key = str(event[form.value.decode()]).encode() if form in CATALOGUE_FORMS else None
            partition.append(key, encoded(event), self.broker.now_ms)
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
        self.calm, self.starved = True, set()
        for process in self._frozen + self._awake:
            process.kill()
        self._frozen, self._awake = [], []
        learners = [self.owners[name].agent for name in self.plan.learners]
        for _ in range(4000 * self.shards):
            self.work(50)
            if all(agent.recovered and agent.time_ms() >= until_ms for agent in learners) and self._emitted():
                return self.work(300 * self.shards)
        raise AssertionError("the agents are stuck")

    def _emitted(self):
        ends = [partition.end for partition in self.broker.topics[self.topics.rewarded]]
        return ends == [self.broker.committed.get(("emit", self.topics.rewarded, n), 0) for n in range(self.shards)]

    def summary(self):
        summaries = [self.owners[name].agent.processor.summary() for name in self.plan.learners]
        return msgspec.to_builtins(merge_summaries(summaries))

    def records(self, public_topic):
        return self.broker.records(self.topics.public[public_topic])

    def crash(self, name):
        self.owners[name].kill()
        self._replace(name, self.owners[name].disk)

    def wipe(self, name):
        self.owners[name].kill()
        self._replace(name, Disk())

    def freeze(self, name):
        self._frozen.append(self.owners[name])
        self._replace(name, Disk())

    def wake(self, _):
        """A stale writer goes on from the middle of what it was doing."""
        if self._frozen:
            self._awake.append(self._frozen.pop(self.random.randrange(len(self._frozen))))

    def notice(self, _):
        """A stale writer learns of its loss. It dies, or is given the partitions back."""
        while self._awake:
            process = self._awake.pop()
            if self.chance(0.5) and process.name in self.owners:
                process, winner = self.owners[process.name], process
                winner.shards = process.shards
                self._give(winner)
            process.kill()

    def starve(self, _):
        """One input runs hours ahead of the other, or one shard is left behind, before the join or after it."""
        shard = self.random.randrange(self.shards)
        behind = [*self.topics.all_inputs, (self.topics.events, shard), self.topics.outcomes(shard)]
        self.starved = self.random.choice([set(), {self.random.choice(behind)}])

    def rebalance(self, _):
        """The shards are dealt anew to two or three workers. One may be in the middle of a shard that it loses."""
        kind, workers = self.random.choice(SHARDED), self.random.choice([2, 3])
        dealt = self.random.sample(range(self.shards), self.shards)
        for number, name in enumerate([kind, f"{kind}/1", f"{kind}/2"]):
            if number < workers:
                process = self.owners.get(name) or Process(self, name, self._left.pop(name, None) or Disk())
                process.shards = dealt[number::workers]
                self._give(process)
            elif name in self.owners:
                self._left[name] = self.owners[name].disk
                self.owners.pop(name).kill()

    def add_partition(self, _):
        partitions = self.broker.topics[self.random.choice(self.topics.inputs)]
        # On the replay clock a partition that is added after the last marker holds the clock, as it must.
        if len(partitions) < 5 and not self._closed:
            partitions.append(Partition())

    def compact(self, _):
        """Not under a reader: min.compaction.lag.ms sees to that."""
        for process in self.owners.values():
            others = [*self._frozen, *self._awake, *(each for each in self.owners.values() if each is not process)]
            rivals = [other for other in others if other.kind == process.kind]
            for shard, agent in process.stateful().items():
                read = any(other.kind != "match" or shard in {*other.shards, *other.agent.shards} for other in rivals)
                if agent and agent.recovered and not read:
                    self._checkpoint_log(process, shard).compact(keep_tombstones=self.chance(0.5))

    FAULTS = crash, crash, wipe, freeze, wake, notice, notice, starve, add_partition, compact, rebalance
    _closed = False

    def _checkpoint_log(self, process, shard):
        return self.broker.topics[self.topics.checkpoint_log(process.kind)][shard]

    def _replace(self, name, disk):
        self._give(Process(self, name, disk, self.owners[name].shards))

    def _give(self, process):
        self._generation += 1
        self.owners[process.name], process.generation = process, self._generation
        for shard in process.stateful():
            if self.chance(0.5):  # as Faust restores a table, or has kept it as a standby
                checkpoint_log, table = self._checkpoint_log(process, shard), process.disk.tables[shard]
                entries = checkpoint_log.between(table.next_offset(), checkpoint_log.end)
                table.apply([Stored(*entry[:3]) for entry in entries], checkpoint_log.end)

    def _mark(self, watermark_ms):
        self._closed = watermark_ms == self.broker.now_ms
        for topic in self.topics.all_inputs:
            for partition in self.broker.topics[topic]:
                partition.append(None, msgspec.json.encode(Marker(watermark_ms)), self.broker.now_ms, Form.MARKER)
