"""The manifests: valid by Kubernetes's schemas, and their own commands, variables and probes work."""

import base64
import contextlib
import os
import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.support.cluster import Program, wait_for
from tests.support.network import completion, network
from tests.support.server import BIN, ROOT

MANIFESTS = ROOT / "deploy/kubernetes"
CUSTOM_KINDS = {"LeaderWorkerSet", "PodMonitor"}


def render(folder):
    text = subprocess.run(["kustomize", "build", folder], check=True, capture_output=True).stdout
    return {resource["kind"]: resource for resource in yaml.safe_load_all(text)}


def pod_templates(resources):
    """The coordinator's comes first."""
    if "Deployment" in resources:
        return [resources["Deployment"]["spec"]["template"]]
    group = resources["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"]] + [group["workerTemplate"]] * (group["size"] - 1)


@pytest.mark.parametrize("name", ["single-node", "multi-node", "multi-node-rdma"])
def test_manifests_are_valid_and_refer_to_each_other(name):
    resources = render(MANIFESTS / name)
    pods = pod_templates(resources)
    # Custom resources' schemas come with their operators, but the pods inside them are Kubernetes's own.
    templates = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": pod} for pod in pods
    ]
    for resource in [*resources.values(), *templates]:
        if resource["kind"] not in CUSTOM_KINDS:
            kubernetes_validate.validate(resource, "1.33", strict=True)

    monitor = render(MANIFESTS / "monitoring")["PodMonitor"]
    for selector in resources["Service"]["spec"]["selector"], monitor["spec"]["selector"]["matchLabels"]:
        assert [pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items()] == pods[:1]
    settings = resources["ConfigMap"]["data"]
    containers = [pod["spec"]["containers"][0] for pod in pods]
    gpus = sum(int(container["resources"]["limits"]["nvidia.com/gpu"]) for container in containers)
    assert gpus == int(settings.get("TP", settings["GPUS"]))
    for container in containers:
        assert container["envFrom"] == [
            {"configMapRef": {"name": resources["ConfigMap"]["metadata"]["name"]}},
            {"secretRef": {"name": resources["Secret"]["metadata"]["name"]}},
        ]
        assert ("IPC_LOCK" in container["securityContext"]["capabilities"].get("add", [])) == name.endswith("rdma")


def configured(folder, name):
    """Edits a copy as a user would."""
    shutil.copytree(MANIFESTS, folder)
    settings = folder / name / "settings.env"
    text = settings.read_text()
    for variable, value in {"MODEL": "demo", "GPUS": 2, "TP": 4}.items():
        text = re.sub(f"(?m)^{variable}=.*", f"{variable}={value}", text)
    settings.write_text(text)
    secrets = folder / "common/secrets.env"
    secrets.write_text(re.sub(r"(?m)^(\w+)=$", r"\1=secret-\1", secrets.read_text()))
    return render(folder / name)


@pytest.mark.full
@pytest.mark.parametrize("name", ["single-node", "multi-node"])
def test_the_pods_commands_and_probes_work(tmp_path, name):
    resources = configured(tmp_path / "manifests", name)
    containers = [pod["spec"]["containers"][0] for pod in pod_templates(resources)]
    env = resources["ConfigMap"]["data"] | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    env |= {key: base64.b64decode(value).decode() for key, value in resources["Secret"]["data"].items()}
    key = {"Authorization": f"Bearer {env['MEKONG_API_KEY']}"}

    with network(1 + len(containers), tmp_path) as (kubelet, *hosts), contextlib.ExitStack() as stack:
        leader = hosts[0].address

        def start(index):
            container = containers[index]
            words = [
                re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], word) for word in container["command"] + container["args"]
            ]
            injected = (
                {"LWS_LEADER_ADDRESS": hosts[0].name, "LWS_WORKER_INDEX": str(index)} if len(containers) > 1 else {}
            )
            return stack.enter_context(Program(*hosts[index].command(*words), env=env | injected))

        def passes(probe):
            get = containers[0][probe]["httpGet"]
            (port,) = [port["containerPort"] for port in containers[0]["ports"] if port["name"] == get["port"]]
            return kubelet.status(leader, port, get["path"]) == 200

        pods = [start(index) for index in range(len(containers))]
        wait_for(lambda: passes("startupProbe"))
        wait_for(lambda: passes("readinessProbe"))
        assert kubelet.status(leader, 8000, "/metrics") == 200
        assert kubelet.status(leader, 8000, "/v1/models") == 401
        expected = list(completion(kubelet, leader, key))
        assert len(expected) == 24

        if len(pods) > 1:
            pods[1].process.terminate()
            wait_for(lambda: not passes("readinessProbe"))
            assert passes("livenessProbe")
            start(1)
            assert list(completion(kubelet, leader, key)) == expected
        pods[0].process.terminate()
        assert pods[0].process.wait(30) == 0
