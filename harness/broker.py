"""A real Kafka broker on loopback, or a cluster of three, from Maven Central's jars."""

import fcntl
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

from kafka import KafkaAdminClient
from kafka.errors import KafkaError

POM = Path(__file__).with_name("pom.xml")
JARS = Path(__file__).parents[1] / "build" / "kafka"
HOW_TO_GET_IT = "Kafka tests need Java 17 or later and Maven, such as `apt install default-jre-headless maven`."
_PORTS = iter(random.Random().sample(range(15_000, 32_000), 17_000))


def can_run():
    return bool(shutil.which("java") and shutil.which("mvn"))


def free_port():
    """Below the ports that the system lends to outgoing connections, one of which could take it before it is used."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("No port is free.")


def fetch_jars():
    """One process at a time: Maven fails when another writes to its folders."""
    done = JARS / "pom.xml"
    with POM.open("rb") as pom:
        fcntl.flock(pom, fcntl.LOCK_EX)
        if not done.exists() or done.read_bytes() != pom.read():
            shutil.rmtree(JARS, ignore_errors=True)
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={JARS}"]
            subprocess.run(["mvn", "--quiet", "--batch-mode", "--file", POM, *goal], check=True)
            shutil.copy(POM, done)


def _listeners(ports):
    return ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())


class Broker:
    """`secured` maps more listeners' protocols to their ports, and `properties` adds to the broker's or replaces.

    With a `Network` it has one more listener, whose clients reach it only through that.
    """

    def __init__(self, folder, secured=None, properties=None, format_arguments=(), controller=None, network=None):
        fetch_jars()
        self.folder = folder
        self.network = network
        self.port = free_port()
        controller = controller or free_port()
        self.address = f"127.0.0.1:{self.port}"
        ports = {"PLAINTEXT": self.port, **(secured or {})}
        protocols = {"CONTROLLER": "PLAINTEXT"} | {name: name for name in ports}
        advertised = dict(ports)
        if network:
            protocols["PROXIED"] = "PLAINTEXT"
            ports["PROXIED"] = free_port()
            advertised["PROXIED"] = network.route(ports["PROXIED"])
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{controller}",
            "listeners": _listeners(ports | {"CONTROLLER": controller}),
            "advertised.listeners": _listeners(advertised),
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "listener.security.protocol.map": ",".join(f"{name}:{protocol}" for name, protocol in protocols.items()),
            "log.dirs": folder / "data",
            # Kafka's defaults hold, except that these fit one node and the next four shorten waits.
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
            "log.cleaner.backoff.ms": 1000,
            **(properties or {}),
        }
        self._properties = folder / "server.properties"
        self._properties.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        storage = ["kafka.tools.StorageTool", "format", "--cluster-id=bG9uZ3BsYXktdGVzdGluZw", "-c", self._properties]
        subprocess.run(self._java(*storage, *format_arguments), check=True, capture_output=True)

    def start(self):
        self.launch()
        self.wait_until_started()

    def launch(self):
        with (self.folder / "broker.log").open("w") as output:
            self._process = subprocess.Popen(self._java("kafka.Kafka", self._properties), stdout=output, stderr=output)

    def wait_until_started(self):
        log = self.folder / "broker.log"
        deadline = time.monotonic() + 180
        while "Kafka Server started" not in log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"The broker did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def wake(self):
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _java(self, *arguments):
        """A test may put a plugin's classes in the broker's folder."""
        path = f"{JARS / '*'}{os.pathsep}{self.folder}"
        return ["java", "-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", path, *arguments]


class Cluster:
    """Three nodes, each a broker and a controller. Topics have three replicas, two of which must be in sync."""

    def __init__(self, folder, network=None):
        self.network = network
        controllers = {id: free_port() for id in (1, 2, 3)}
        shared = {
            "controller.quorum.voters": ",".join(f"{id}@127.0.0.1:{port}" for id, port in controllers.items()),
            "default.replication.factor": 3,
            "min.insync.replicas": 2,
            # Kafka's own defaults, in place of those for one node.
            "offsets.topic.replication.factor": 3,
            "broker.session.timeout.ms": 9000,
            "broker.heartbeat.interval.ms": 2000,
            "offsets.topic.num.partitions": 6,
        }
        self.nodes = {}
        for id, port in controllers.items():
            (folder / f"node-{id}").mkdir()
            properties = shared | {"node.id": id}
            self.nodes[id] = Broker(folder / f"node-{id}", properties=properties, controller=port, network=network)
        self.address = ",".join(node.address for node in self.nodes.values())

    def controller(self):
        return self._ask(lambda admin: admin.describe_metadata_quorum())["topics"][0]["partitions"][0]["leader_id"]

    def coordinator(self, group):
        return self._ask(lambda admin: admin._manager.run(admin._find_coordinator_id, group))

    def partitions(self, *topics):
        """With no topic, those of all."""
        described = self._ask(lambda admin: admin.describe_topics(list(topics) or None))
        return [partition for topic in described for partition in topic["partitions"]]

    def wait_until_in_sync(self):
        deadline = time.monotonic() + 180
        while any(len(each["isr_nodes"]) < len(each["replica_nodes"]) for each in self.partitions()):
            assert time.monotonic() < deadline, "A replica does not catch up."
            time.sleep(0.5)

    def _ask(self, question):
        for _ in range(30):
            with suppress(KafkaError), closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
                return question(admin)
            time.sleep(1)
        raise RuntimeError("The cluster does not answer.")

    def __enter__(self):
        for node in self.nodes.values():
            node.launch()
        try:
            for node in self.nodes.values():
                node.wait_until_started()
        except RuntimeError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self.nodes.values():
            node.kill()
