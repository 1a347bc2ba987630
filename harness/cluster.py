"""A namespace on a real broker, used as an operator uses it: through the command, and with real processes."""

import http.client
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource
from prometheus_client.parser import text_string_to_metric_families

from harness.broker import free_port
from harness.events import encoded
from harness.running import longplay, models_of
from longplay.config.loading import load_settings
from longplay.config.plan import Plan
from longplay.stages.learn_processor import LearnProcessorState
from longplay.stages.reward.grouping import JobResults
from longplay.state.checkpoint_log import read_checkpoint

ROOT = Path(__file__).parents[1]
QUICK = {"LONGPLAY_KAFKA__SESSION_TIMEOUT_MS": "6000", "LONGPLAY_WORKER__CHECKPOINT_EVERY": "1s"}
"""So that tests wait less for a dead worker (Kafka allows no less), and meet more checkpoints."""


def eventually(check, what, patience_s=180):
    """The first true result. The limit only ends a test that hangs."""
    started_s = time.monotonic()
    used_s = time.process_time()
    while not (result := check()):
        waited_s = time.monotonic() - started_s
        assert waited_s < patience_s, f"Gave up waiting for {what() if callable(what) else what}"
        # A costly check is made less often as the wait goes on, to leave the processor to what is waited for.
        time.sleep(0.1 + min(20 * (time.process_time() - used_s), waited_s / 4, 1))
        used_s = time.process_time()
    return result


def without_repeats(records):
    by_key = {}
    for key, value in records:
        assert by_key.setdefault(key, value) == value, f"{key} came again with other content"
    return by_key


def samples(worker):
    """By the metric's name and its labels' values. There are none while nothing listens."""
    families = text_string_to_metric_families((worker.get("/metrics") or (0, ""))[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


class Process:
    """A worker or a server."""

    def __init__(self, command, variables, folder, port):
        folder.mkdir(parents=True, exist_ok=True)
        self.port = port
        self.state_dir = folder / "state"
        self._log = folder / f"{uuid.uuid4()}.log"
        self.url = f"http://127.0.0.1:{port}"
        self.expected_to_run = True
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log, cwd=ROOT)

    @property
    def log(self):
        return self._log.read_text()

    def get(self, path, body=None, headers=None):
        """The status and the body, or None while nothing listens. With a body, it is a POST."""
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
                connection.request("GET" if body is None else "POST", path, body, headers or {})
                response = connection.getresponse()
                return response.status, response.read().decode()
        except OSError:
            return None

    def metric(self, name):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return next(sample.value for family in families for sample in family.samples if sample.name == name)

    def wait_until_ready(self, may_warn=False):
        def is_ready():
            status, text = self.get("/readyz") or (0, "")
            return status == 200 and (may_warn or text == "ok\n")

        eventually(lambda: self.check() and is_ready(), lambda: f"/readyz, now {self.get('/readyz')}:\n{self.log}")
        return self

    def wait_for_log(self, text):
        eventually(lambda: text in self.log or not self.check(), lambda: f"{text!r} in:\n{self.log}")

    def check(self):
        assert not self.expected_to_run or self.process.poll() is None, f"The process has ended:\n{self.log}"
        return True

    def end(self, how=signal.SIGTERM):
        """Its exit status. With no signal, it is to end by itself."""
        self.expected_to_run = False
        if how:
            self.process.send_signal(how)
        eventually(lambda: self.process.poll() is not None, lambda: f"the process to end:\n{self.log}")
        return self.process.returncode


class Namespace:
    """`settings` is TOML or its file, and `variables` override it."""

    def __init__(self, address, folder, settings, variables, name=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.address = address
        self.folder = folder
        self.name = name or f"n{uuid.uuid4().hex[:8]}"
        self.processes = []
        self.config = settings if isinstance(settings, Path) else folder / "longplay.toml"
        if not isinstance(settings, Path):
            self.config.write_text(settings)
        ours = {"LONGPLAY_KAFKA__BOOTSTRAP_SERVERS": address, "LONGPLAY_TOPICS__NAMESPACE": self.name}
        self.variables = {name: value for name, value in (QUICK | ours | variables).items() if value is not None}

    @property
    def plan(self):
        return Plan(load_settings(self.config, self.variables, {}))

    def attempt(self, *arguments):
        return longplay(*arguments, "--config", self.config, variables=self.variables)

    def do(self, *arguments):
        result = self.attempt(*arguments)
        assert result.exit_code == 0, result.output
        return result

    def do_in_a_process(self, *arguments):
        """For another release's code, which `variables` put on PYTHONPATH."""
        command = [sys.executable, "-m", "longplay", *arguments, "--config", self.config]
        result = subprocess.run(command, env=os.environ | self.variables, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr

    def create(self):
        self.do("topics", "create")
        return self

    def worker(self, *agents, home="a", through=("longplay",), python=sys.executable, **variables):
        arguments = [*through, "worker", *agents, "--state-dir", self.folder / home / "state"]
        return self._start(arguments, home, variables, python)

    def server(self, **variables):
        return self._start(["longplay", "serve"], "servers", variables)

    def _start(self, arguments, home, variables, python=sys.executable):
        port = free_port()
        command = [python, "-m", *arguments, "--config", self.config, "--port", str(port)]
        self.processes.append(Process(command, self.variables | variables, self.folder / home, port))
        return self.processes[-1]

    def status(self):
        result = self.attempt("status", "--json")
        return json.loads(result.stdout) if result.exit_code == 0 else {}

    def wait(self, check, what, **options):
        def logs():
            return "\n".join([what, str(self.status()), *(each.log[-3000:] for each in self.processes[-3:])])

        return eventually(lambda: all(each.check() for each in self.processes) and check(), logs, **options)

    def wait_for_status(self, patience_s=180, **fields):
        def matching():
            return (status := self.status()).items() >= fields.items() and status

        return self.wait(matching, f"the status {fields}", patience_s=patience_s)

    def wait_for_rewards(self):
        """`status` speaks for the learners, and the agent `emit` works beside them."""

        def emitted():
            with closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
                [done] = admin.list_group_offsets(f"{self.name}.emit").values()
            ends = self.ends("internal.rewarded")
            return all(end == 0 or (each in done and done[each].offset == end) for each, end in ends.items())

        self.wait(emitted, "the rewards to go out")

    def send(self, topic, events, key=None, partition=None, **options):
        with closing(KafkaProducer(bootstrap_servers=self.address, **options)) as producer:
            values = [None if event is None else encoded(event) for event in events]
            sends = [producer.send(self.topic(topic), value, key, partition=partition) for value in values]
            producer.flush()
            return [send.get() for send in sends]

    def configure(self, topic, config):
        with closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
            admin.alter_configs([ConfigResource("topic", self.topic(topic), config)])
        time.sleep(0.5)  # the partitions' leaders learn of it after the controller has answered

    def delete(self, topic):
        with closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
            [before] = admin.describe_topics([self.topic(topic)])
            admin.delete_topics([self.topic(topic)])
            eventually(lambda: admin.describe_topics([before["name"]])[0]["topic_id"] != before["topic_id"], "it to go")

    def topic(self, name):
        return name[1:] if name.startswith("/") else f"{self.name}.{name}"

    def ends(self, topic):
        with closing(KafkaConsumer(bootstrap_servers=self.address, enable_auto_commit=False)) as consumer:
            numbers = consumer.partitions_for_topic(self.topic(topic))
            return consumer.end_offsets([TopicPartition(self.topic(topic), number) for number in numbers])

    def read(self, topic):
        ends = self.ends(topic)
        with closing(
            KafkaConsumer(bootstrap_servers=self.address, enable_auto_commit=False, auto_offset_reset="earliest")
        ) as consumer:
            consumer.assign(list(ends))
            while any(consumer.position(partition) < end for partition, end in ends.items()):
                for records in consumer.poll(timeout_ms=500, max_records=50_000).values():
                    yield from ((record.key, record.value) for record in records)

    def values(self, topic):
        return [json.loads(value) for value in without_repeats(self.read(topic)).values()]

    def models(self):
        """From the learners' checkpoint logs."""
        states = []
        for agent in self.plan.learners:
            table = {key: value for key, value in dict(self.read(f"internal.journal.{agent}")).items() if value}
            states.append(read_checkpoint(table, agent, LearnProcessorState, JobResults).state)
        return models_of(states)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for each in self.processes:
            each.end(signal.SIGKILL)
