"""A real Kafka broker on loopback, from Maven Central's jars."""

import random
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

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
    done = JARS / "pom.xml"
    if not done.exists() or done.read_bytes() != POM.read_bytes():
        shutil.rmtree(JARS, ignore_errors=True)
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={JARS}"]
        subprocess.run(["mvn", "--quiet", "--batch-mode", "--file", POM, *goal], check=True)
        shutil.copy(POM, done)


class Broker:
    """`secured` maps more listeners' protocols to their ports, and `properties` adds to the broker's or replaces."""

    def __init__(self, folder, secured=None, properties=None, format_arguments=()):
        fetch_jars()
        self.folder, self.port, controller = folder, free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        ports = {"PLAINTEXT": self.port, **(secured or {})}
        listeners = ",".join(f"{protocol}://127.0.0.1:{port}" for protocol, port in ports.items())
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{controller}",
            "listeners": f"{listeners},CONTROLLER://127.0.0.1:{controller}",
            "advertised.listeners": listeners,
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "listener.security.protocol.map": ",".join(["CONTROLLER:PLAINTEXT", *(f"{p}:{p}" for p in ports)]),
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
        log = self.folder / "broker.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(self._java("kafka.Kafka", self._properties), stdout=output, stderr=output)
        deadline = time.monotonic() + 180
        while "Kafka Server started" not in log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"The broker did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @staticmethod
    def _java(*arguments):
        return ["java", "-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", JARS / "*", *arguments]
