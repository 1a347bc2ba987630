"""docker-compose.yml with no Docker engine: its form, and its own properties and commands on loopback."""

import re
import shutil
import subprocess
import time

import pytest
import yaml

from tests.support.broker import Broker, free_port
from tests.support.cluster import ROOT, Namespace
from tests.support.events import impression

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_docker_compose_accepts_the_file():
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed. conda-forge has it.")
    listed = subprocess.run(["docker-compose", "config", "--services"], cwd=ROOT, capture_output=True, text=True)
    assert sorted(listed.stdout.split()) == sorted(SERVICES), listed.stderr


def test_nothing_runs_as_root_or_is_published_beyond_loopback():
    assert re.findall(r"^USER (\d+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]
    assert {port.split(":")[0] for service in SERVICES.values() for port in service.get("ports", [])} == {"127.0.0.1"}


@pytest.mark.kafka
def test_its_broker_properties_and_its_commands_work(java, tmp_path):
    ports = {port: free_port() for port in ("9092", "19092", "9093")}

    def local(text):
        return re.sub(r"(?:kafka|localhost)?:(1?909[23])", lambda match: f"127.0.0.1:{ports[match[1]]}", str(text))

    environment = SERVICES["kafka"]["environment"]
    properties = {name[len("KAFKA_") :].lower().replace("_", "."): local(text) for name, text in environment.items()}
    source, target, _ = SERVICES["worker"]["volumes"][0].split(":")
    variables = {name: local(text) for name, text in SERVICES["worker"]["environment"].items()}
    variables |= {"LONGPLAY_WORKER__HOST": "127.0.0.1", "LONGPLAY_KAFKA__SESSION_TIMEOUT_MS": None}
    assert SERVICES["topics"]["command"][-2:] == SERVICES["worker"]["command"][-2:] == ["--config", target]

    with Broker(tmp_path, properties=properties | {"log.dirs": tmp_path / "data"}):
        space = Namespace(local("localhost:9092"), tmp_path, ROOT / source, variables)
        try:
            space.do(*SERVICES["topics"]["command"][:-2])
            assert SERVICES["worker"]["command"][:-2] == ["worker"]
            space.worker().wait_until_ready()
            space.send("impressions", [impression("a", time=int(time.time() * 1000) - 58_000)])
            space.wait_for_status(impressions=1, dead_letters=0)
        finally:
            space.close()
