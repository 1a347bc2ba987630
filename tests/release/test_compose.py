"""docker-compose.yml with no Docker engine: its form, and its own properties and commands on loopback."""

import base64
import json
import re
import shutil
import subprocess
import sys
import time

import pytest
import yaml

from harness.broker import Broker, free_port
from harness.cluster import ROOT, Namespace, Process
from harness.events import impression

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_docker_compose_accepts_the_file():
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed. conda-forge has it.")
    listed = subprocess.run(["docker-compose", "config", "--services"], cwd=ROOT, capture_output=True, text=True)
    assert sorted(listed.stdout.split()) == sorted(SERVICES), listed.stderr


def test_nothing_runs_as_root_or_is_published_beyond_loopback():
    assert re.findall(r"^USER (\d+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]
    assert {port.split(":")[0] for service in SERVICES.values() for port in service.get("ports", [])} == {"127.0.0.1"}


_UNUSED_KERNELS = """
import importlib, pkgutil, runpy
import longplay, numba
runpy.run_module("{module}", run_name="__main__")
for each in pkgutil.walk_packages(longplay.__path__, "longplay."):
    for name, value in vars(importlib.import_module(each.name)).items():
        if numba.extending.is_jitted(value) and not (value.signatures or value.targetoptions.get("forceinline")):
            print(each.name, name)
"""


@pytest.mark.long
def test_the_images_build_compiles_every_kernel():
    [module] = re.findall(r"^RUN python -m (longplay\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert subprocess.check_output([sys.executable, "-c", _UNUSED_KERNELS.format(module=module)], text=True) == ""


def local(text, ports):
    """As it would be with every container's ports on this machine's loopback, and its files in place."""
    text = re.sub(r"\$\{\w+:-(.*)\}", r"\1", str(text)).replace("0.0.0.0", "127.0.0.1")
    source, target, _ = SERVICES["worker"]["volumes"][0].split(":")
    hosts = "|".join(["localhost", r"127\.0\.0\.1", *SERVICES])
    text = re.sub(rf"(?:{hosts})?:({'|'.join(ports)})\b", lambda match: f"127.0.0.1:{ports[match[1]]}", text)
    return text.replace(target, source)


@pytest.mark.kafka
def test_its_broker_properties_its_commands_and_its_health_checks_work(java, tmp_path):
    ports = {port: free_port() for port in ("9092", "19092", "9093", "9470", "8470")}
    defaults = {"WORKER__PORT": ports["9470"], "SERVE__PORT": ports["8470"], "WORKER__STATE_DIR": tmp_path / "state"}

    def environment(name):
        return {key: local(text, ports) for key, text in SERVICES[name]["environment"].items()}

    def up(name):
        command = [sys.executable, "-m", "longplay", *(local(word, ports) for word in SERVICES[name]["command"])]
        variables = environment(name) | {f"LONGPLAY_{key}": str(value) for key, value in defaults.items()}
        space.processes.append(Process(command, variables, tmp_path, ports["8470"]))
        return space.processes[-1]

    def healthy(name):
        assert SERVICES[name]["healthcheck"]["test"][:2] == ["CMD", "python"]
        check = [local(word, ports) for word in SERVICES[name]["healthcheck"]["test"][2:]]
        return subprocess.run([sys.executable, *check], env={}, capture_output=True).returncode == 0

    properties = {key[len("KAFKA_") :].lower().replace("_", "."): text for key, text in environment("kafka").items()}
    outside = f"127.0.0.1:{ports['9092']}", tmp_path, ROOT / SERVICES["worker"]["volumes"][0].split(":")[0]
    with (
        Broker(tmp_path, properties=properties | {"log.dirs": tmp_path / "data"}),
        Namespace(*outside, {}, name="longplay") as space,
    ):
        assert up("topics").end(None) == 0
        assert not healthy("server")
        worker, server = up("worker"), up("server")
        space.wait(lambda: healthy("server"), "the server")
        up("traffic")
        space.wait(lambda: healthy("worker") and list(space.read("stream-ends")), "simulated plays")
        pages = [json.loads(value) for _, value in space.read("impressions")]
        assert pages[0]["policy"] == "ranker", "the challengers have no snapshot yet"
        assert {tuple(len(shelf["items"]) for shelf in page["shelves"]) for page in pages} == {(8, 8, 8)}

        # An impression of almost a window ago spares the test a minute's wait for a reward.
        space.send("impressions", [impression("a", time=int(time.time() * 1000) - 60_000)])
        space.wait(lambda: space.status().get("open_impressions", 0) > 20 and space.values("rewards"), "a reward")
        assert space.status()["dead_letters"] == 0

        password = base64.b64encode(f"me:{environment('server')['LONGPLAY_SERVE__TOKEN']}".encode()).decode()
        assert [server.get("/", None, login)[0] for login in ({}, {"Authorization": f"Basic {password}"})] == [401, 200]
        assert (server.end(), worker.end()) == (0, 0)
