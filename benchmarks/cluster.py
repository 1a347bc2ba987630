"""A real broker, and namespaces on it that hold the standard job."""

import signal
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from kafka import KafkaAdminClient

from benchmarks import job
from benchmarks.measure import reaped
from harness.broker import Broker
from harness.cluster import QUICK, Namespace


@contextmanager
def broker():
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch)) as running:
        yield running


@contextmanager
def namespace(broker, settings=job.SETTINGS, variables=None):
    """At the default settings, and not those that tests use to wait less."""
    folder = Path(tempfile.mkdtemp(dir=broker.folder))
    with closing(Namespace(broker.address, folder, settings, dict.fromkeys(QUICK) | (variables or {}))) as made:
        yield made.create()


def delete_own_topics(space):
    space.close()
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        admin.delete_topics([topic for topic in admin.list_topics() if topic.startswith(f"{space.name}.")])


def wait_for(space, **fields):
    """It asks seldom, so as to leave the processor to the workers."""
    while not (status := space.status()).items() >= fields.items():
        for process in space.processes:
            process.check()
        time.sleep(1)
    return status


def stopped(worker, how=signal.SIGTERM):
    worker.expected_to_run = False
    worker.process.send_signal(how)
    return reaped(worker.process)
