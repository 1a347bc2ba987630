"""The Helm chart with no cluster: its form, and its rendered commands and probes as plain processes on loopback."""

import json
import subprocess
import sys
import tomllib

import kubernetes_validate
import pytest
import yaml

from harness.broker import free_port
from harness.cluster import ROOT, Process
from harness.events import encoded
from tests.support.tools import tool

SETTINGS = """
# Text that a template must not read: {{ .Release.Name }} "quoted" \\ é
join = {window = "1s", grace = "1s"}
rewards.played.kind = "threshold"
policies.first.reward = "played"
"""
SECRET = {"LONGPLAY_SERVE__TOKEN": "a-token-for-this-test", "LONGPLAY_WORKER__SIGNING_KEY": "a-key-for-this-test"}
NEEDED = {"image": "longplay:test", "secret": "keys", "settings": SETTINGS}
APART = {
    "workers": {
        "all": None,
        "intake": {"agents": ["intake", "match", "emit"], "replicas": 1},
        "learn": {"agents": ["reward", "learn"], "replicas": 1},
    },
    "state": {"storageClassName": "fast"},
    "filesSecret": "certificates",
    "podAnnotations": {"team": "home"},
    "tolerations": [{"key": "streams", "operator": "Exists"}],
}


def helm(command, values):
    arguments = [tool("helm"), *command, str(ROOT / "chart"), "--values", "-"]
    return subprocess.run(arguments, input=json.dumps(values), capture_output=True, text=True)


def rendered(values):
    done = helm(["template", "home"], values)
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each}


@pytest.mark.parametrize("values", [NEEDED, NEEDED | APART], ids=["default", "apart"])
def test_it_passes_helm_lint_and_the_schemas_of_kubernetes(values):
    linted = helm(["lint", "--strict"], values)
    assert linted.returncode == 0, linted.stdout
    objects = rendered(values)
    assert {kind for kind, _ in objects} == {"ConfigMap", "Job", "Deployment", "Service", "PodDisruptionBudget"}
    for each in objects.values():
        for version in "1.28", kubernetes_validate.latest_version():
            kubernetes_validate.validate(each, version, strict=True)


def test_each_selector_finds_its_own_pods_alone_and_each_mount_its_volume():
    objects = rendered(NEEDED | APART)
    pods = {key: each["spec"]["template"] for key, each in objects.items() if "template" in each.get("spec", ())}
    for (kind, name), each in objects.items():
        if selector := each.get("spec", {}).get("selector"):
            labels = selector.get("matchLabels", selector).items()
            found = [key for key, pod in pods.items() if labels <= pod["metadata"]["labels"].items()]
            assert found == [("Deployment", name if kind == "Deployment" else "home-server")]
    for pod in pods.values():
        [container] = pod["spec"]["containers"]
        assert {each["name"] for each in container["volumeMounts"]} == {each["name"] for each in pod["spec"]["volumes"]}


def test_the_settings_arrive_whole_and_a_change_restarts_the_pods():
    before, after = (rendered(NEEDED | {"settings": text}) for text in (SETTINGS, SETTINGS + "#"))
    assert before["ConfigMap", "home-settings"]["data"] == {"longplay.toml": SETTINGS}
    assert all(before[key] != after[key] for key in before if key[0] == "Deployment")


def test_it_has_the_version_of_the_package():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert version.startswith(yaml.safe_load((ROOT / "chart/Chart.yaml").read_text())["version"])


@pytest.mark.parametrize(
    ("values", "words"), [*(({name: ""}, f"{name} is empty") for name in NEEDED), ({"servers": {}}, "servers")]
)
def test_a_missing_or_misspelt_value_is_refused_by_name(values, words):
    refused = helm(["template", "home"], NEEDED | values)
    assert (refused.returncode, words in refused.stderr) == (1, True)


def started(objects, kind, name, secret, folder):
    """Runs a pod's container with its volumes as folders, and its port on loopback."""
    pod = objects[kind, name]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    folder /= name
    for volume in pod["volumes"]:
        (folder / volume["name"]).mkdir(parents=True)
        if "configMap" in volume:
            for file, text in objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                (folder / volume["name"] / file).write_text(text)
    port = free_port()
    local = {"0.0.0.0": "127.0.0.1"} | {str(each["containerPort"]): str(port) for each in container.get("ports", [])}

    def here(text):
        for mount in container["volumeMounts"]:
            if text.startswith(mount["mountPath"] + "/"):
                return str(folder / mount["name"]) + text.removeprefix(mount["mountPath"])
        return local.get(text, text)

    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
    variables = dict(secret)
    for each in container["env"]:
        is_plain = "value" in each
        variables[each["name"]] = here(each["value"]) if is_plain else secret[each["valueFrom"]["secretKeyRef"]["key"]]
    process = Process([sys.executable, "-m", "longplay", *map(here, container["args"])], variables, folder, port)
    process.probes = [value["httpGet"]["path"] for key, value in container.items() if key.endswith("Probe")]
    return process


@pytest.mark.kafka
def test_its_commands_and_its_probes_work(namespace, tmp_path):
    space = namespace(SETTINGS)
    objects = rendered(NEEDED | APART)
    secret = SECRET | {"LONGPLAY_KAFKA__BOOTSTRAP_SERVERS": space.address, "LONGPLAY_TOPICS__NAMESPACE": space.name}
    assert started(objects, "Job", "home-topics", secret, tmp_path).end(None) == 0
    pods = {name: started(objects, kind, name, secret, tmp_path) for kind, name in objects if kind == "Deployment"}
    space.processes += pods.values()

    def are_ready():
        as_the_kubelet = {"Host": "pod.invalid:8470"}
        answers = [pod.check() and pod.get(path, None, as_the_kubelet) for pod in pods.values() for path in pod.probes]
        return [answer and answer[0] for answer in answers] == [200] * 9

    space.wait(are_ready, "the probes")
    request = encoded({"user": 1, "shelves": [{"name": "top", "slots": 2, "candidates": [1, 2, 3]}]})
    login = {"Authorization": f"Bearer {SECRET['LONGPLAY_SERVE__TOKEN']}"}
    assert [pods["home-server"].get("/v1/page", request, headers)[0] for headers in ({}, login)] == [401, 200]
    space.wait_for_status(impressions=2)
    assert any((tmp_path / "home-worker-intake/state").rglob("CURRENT")), "RocksDB is in the volume"
    assert [pod.end() for pod in pods.values()] == [0, 0, 0]
