"""Each thing that the workers need of Faust's and aiokafka's internals. Run these before moving a pin."""

import asyncio
import multiprocessing
import os
from contextlib import closing

import kafka
import numpy as np
import pytest
from aiokafka import TopicPartition
from aiokafka.errors import GroupLoadInProgressError, NotCoordinatorForGroupError
from aiokafka.protocol.commit import OffsetFetchRequest, OffsetFetchResponse_v3
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.partitioner import murmur2

from longplay.agents.on_kafka.faust_app import FaustApp
from longplay.agents.on_kafka.transport import KafkaTransport
from longplay.config.settings import KafkaSettings
from longplay.groups.clusters import Clusters
from longplay.schemas.records import FORM_HEADER, Form
from longplay.state.checkpoint_log import CheckpointLog, Position
from longplay.state.storage import Stored, TableInMemory

pytestmark = pytest.mark.kafka


def in_child(scenario, space):
    """A Faust app's threads end only with their process."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(_run, (scenario, space.address, space.name, space.folder)).get(timeout=180)


def _run(scenario, address, name, folder):
    async def start():
        os.environ["BROKER_URL"] = "not a URL, which Faust must not read"
        app = FaustApp(
            name, [f"{name}.internal.events"], KafkaSettings(address, session_timeout_ms=60_000), folder, True
        )
        [table], fetches = app.tables(f"{name}.internal.journal.join", 1), asyncio.Queue()

        async def take(fetch):
            if any(record.value == b"poison" for record in fetch.records):
                raise ZeroDivisionError
            fetches.put_nowait(fetch)

        result = asyncio.ensure_future(scenario(app, table, fetches))
        [first], _ = await asyncio.wait([result, asyncio.ensure_future(app.run(take))], return_when="FIRST_COMPLETED")
        return first.result()

    return asyncio.new_event_loop().run_until_complete(start())


async def reading(app, table, fetches):
    ready_at_first, found = app.ready, [await fetches.get()]
    while found[-1].start < 6:
        found.append(await fetches.get())
    app.seek(found[0].topic, 0, 3)
    while not (again := await fetches.get()).records:
        pass
    before = await app.committed(found[0].topic, 0)
    await app.commit(found[0].topic, 0, 5)
    committed, ready = (before, await app.committed(found[0].topic, 0)), (ready_at_first, app.ready)
    await app.stop()
    return found, again, committed, ready


def test_fetches_carry_their_positions_and_the_consumer_can_seek_commit_and_leave(namespace):
    space = namespace().create()
    with closing(KafkaProducer(bootstrap_servers=space.address, transactional_id=space.name)) as producer:
        producer.init_transactions()
        for value in b"first", b"aborted", b"second":
            producer.begin_transaction()
            producer.send(space.topic("internal.events"), value, headers=[(FORM_HEADER, b"marker")]).get()
            producer.abort_transaction() if value == b"aborted" else producer.commit_transaction()

    found, again, committed, ready = in_child(reading, space)
    records = [(record.offset, record.value, record.form) for fetch in found for record in fetch.records]
    assert records == [(0, b"first", Form.MARKER), (4, b"second", Form.MARKER)]
    assert [fetch.start for fetch in found] == [0, *(fetch.end for fetch in found[:-1])]
    assert found[-1][2:5] == (6, 6, []), "an idle partition ticks"
    assert (again.start, again.records[0].offset) == (3, 4)
    assert (committed, ready) == ((None, 5), (False, True))
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        assert admin.describe_groups([space.name])[space.name]["members"] == []


async def asking_a_moving_coordinator(app, table, fetches):
    topic = (await fetches.get()).topic
    await app.commit(topic, 0, 5)
    codes, send = [NotCoordinatorForGroupError.errno, GroupLoadInProgressError.errno], app._coordinator._send_req

    async def moving(request):
        """One broker cannot move it, so these answers are put in its mouth."""
        if isinstance(request, OffsetFetchRequest) and codes:
            return OffsetFetchResponse_v3(0, [], codes.pop())
        return await send(request)

    app._coordinator._send_req = moving
    return await app.committed(topic, 0), codes


def test_a_coordinator_that_moves_is_asked_again_for_the_committed_offset(namespace):
    assert in_child(asking_a_moving_coordinator, namespace().create()) == (5, [])


async def having_nothing_to_fetch(app, table, fetches):
    await fetches.get()
    consumer = app._app.consumer._thread._consumer
    consumer.assignment, app._app.consumer.flow_active = set, False
    await asyncio.sleep(5)
    return consumer._subscription.fetcher_idle_time


def test_a_member_with_no_partition_does_not_count_as_stuck(namespace):
    """After `max.poll.interval.ms` of that, aiokafka leaves the group and never joins again."""
    assert in_child(having_nothing_to_fetch, namespace().create()) < 4


async def applying(app, table, fetches):
    await fetches.get()
    restored = table.next_offset(), sorted(table), table.get(b"restored")
    table.apply([Stored(1, b"kept", b"\xff"), Stored(2, b"restored", None)], 3)
    applied = table.next_offset(), sorted(table), table.get(b"kept"), table.get(b"restored")
    await app.stop()
    return restored, applied


async def reopening(app, table, fetches):
    await fetches.get()
    return table.next_offset(), dict(zip(table, map(table.get, table), strict=True))


def test_the_table_is_restored_from_its_changelog_and_keeps_what_is_applied_on_disk(namespace):
    space = namespace().create()
    space.send("internal.journal.join", [b"old"], key=b"restored")
    assert in_child(applying, space) == ((1, [b"restored"], b"old"), (3, [b"kept"], b"\xff", None))
    space.send("internal.journal.join", [b"not read again"] * 2, key=b"kept")
    space.send("internal.journal.join", [b"new"], key=b"later")
    assert in_child(reopening, space) == (4, {b"kept": b"\xff", b"later": b"new"})


async def pausing_and_deleting(app, table, fetches):
    topic = (await fetches.get()).topic
    app.pause(topic, 0, True)
    await asyncio.sleep(2)
    before = fetches.qsize()
    await asyncio.sleep(2)
    while_paused = fetches.qsize() - before
    app.pause(topic, 0, False)
    for _ in range(before + 1):
        await fetches.get()
    restored = sorted(table)
    table.delete()
    return while_paused, app.assigned(), restored, sorted(table), table.next_offset()


def test_a_partition_can_be_paused_and_its_table_deleted(namespace):
    space = namespace().create()
    space.send("internal.journal.join", [b"old"], key=b"restored")
    assert in_child(pausing_and_deleting, space) == (0, ({0}, set()), [b"restored"], [], 0)


async def waiting(app, table, fetches):
    await asyncio.Event().wait()


def test_an_agents_error_is_raised_where_faust_would_skip_it(namespace):
    space = namespace().create()
    space.send("internal.events", [b"poison"])
    with pytest.raises(ZeroDivisionError):
        in_child(waiting, space)


def on_transport(space, work):
    async def start():
        transport = KafkaTransport(None, space.plan.settings.kafka, lambda topic, records: None)
        await transport.start()
        try:
            return await work(transport)
        finally:
            await asyncio.gather(transport._producer.stop(), transport._offset_reader.stop())

    return asyncio.run(start())


def test_a_map_of_1_7_million_ids_fits_through_a_broker_with_default_limits(namespace):
    space, draw = namespace().create(), np.random.default_rng(0)
    clusters = Clusters(15, np.sort(draw.integers(-(2**62), 2**62, 1_700_000)), draw.integers(0, 15, 1_700_000))

    async def save_and_load(transport):
        checkpoint_log = CheckpointLog(transport, space.topic("internal.journal.join"), TableInMemory())
        await checkpoint_log.claim(Clusters, dict)
        await checkpoint_log.write([Position("id", 7)], clusters, {})
        return await CheckpointLog(transport, space.topic("internal.journal.join"), TableInMemory()).claim(
            Clusters, dict
        )

    loaded = on_transport(space, save_and_load).state
    assert np.array_equal(loaded.members, clusters.members)
    assert np.array_equal(loaded.labels, clusters.labels)


def test_the_producer_goes_on_after_2_to_the_31_records(namespace):
    space = namespace().create()
    topic = space.topic("internal.events")

    async def across_the_limit(transport):
        transport._producer._txn_manager._sequence_numbers[TopicPartition(topic, 0)] = 2**31 - 3
        return [(await transport.append(topic, [(None, b"")] * 2)).first for _ in range(4)]

    assert on_transport(space, across_the_limit) == [0, 2, 4, 6]


def test_another_groups_offsets_can_be_read(namespace):
    space = namespace().create()
    topic = space.topic("rewards")
    with closing(KafkaConsumer(bootstrap_servers=space.address, group_id=space.topic("emit"))) as consumer:
        consumer.assign([partition := kafka.TopicPartition(topic, 1)])
        consumer.commit({partition: kafka.OffsetAndMetadata(7, "", -1)})

    async def twice(transport):
        found = [await transport.group_offsets(space.topic(agent), topic, 2) for agent in ("emit", "nobody")]
        await transport._admin.close()
        return found

    assert on_transport(space, twice) == [[0, 7], [0, 0]]


def test_a_key_goes_to_the_partition_that_other_kafka_clients_choose(namespace):
    space, keys = namespace().create(), [b"k" * size + bytes([size, 255 - size]) for size in range(40)]
    on_transport(space, lambda transport: transport.publish(space.topic("rewards"), [(key, b"") for key in keys]))
    expected = np.bincount([(murmur2(key) & 0x7FFFFFFF) % 4 for key in keys]).tolist()
    assert [end for _, end in sorted(space.ends("rewards").items())] == expected
