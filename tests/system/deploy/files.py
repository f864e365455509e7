"""Reads the deployment files with the real tools, and turns services and pods into commands."""

import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

from shardwire_core.arguments import parse_size
from system.deploy.loopback import DOCKER, Container, image_env, instruction

KUSTOMIZATIONS = ("base", "example", "example-tls", "documented")
GUIDE = DOCKER.parent / "docs" / "operating.md"


def tool(name: str, *arguments) -> str:
    path = f"{DOCKER.parent}/.venvs/deploy-tools/bin:{os.environ['PATH']}"
    program = shutil.which(name, path=path)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}; run make deploy-tools")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


@functools.cache
def compose() -> dict:
    flags = ("--file", DOCKER / "compose.yaml", "--profile", "monitoring")
    return json.loads(tool("docker-compose", *flags, "config", "--format", "json"))


@functools.cache
def kustomized(name: str) -> str:
    """The manifests of a folder, or of the overlay that the guide has its reader write."""
    if name != "documented":
        return tool("kubectl", "kustomize", DOCKER / "kubernetes" / name)
    written = defaultdict(str)
    for file, text in re.findall(
        r"^# (?:add to )?mine/(\S+)\n(.*?)^```", GUIDE.read_text(), re.M | re.S
    ):
        written[file] += text
    with tempfile.TemporaryDirectory() as clone:
        shutil.copytree(DOCKER / "kubernetes", Path(clone, "docker/kubernetes"))
        return tool("kubectl", "kustomize", _folder(Path(clone, "mine"), written))


def resources(name: str, *kinds: str) -> list[dict]:
    return [found for found in yaml.safe_load_all(kustomized(name)) if found["kind"] in kinds]


def containers_of(workload: dict) -> list[dict]:
    pod = workload["spec"]["template"]["spec"]
    return pod.get("initContainers", []) + pod["containers"]


def most_memory(env: dict[str, str]) -> float:
    """The bound of docs/operating.md, for a server with tables and one dataset in S3."""
    worker = 1.5 * parse_size(env["SHARDWIRE_MEMORY"]) + parse_size("328MiB")
    worker += parse_size(env["SHARDWIRE_MEMORY_CACHE_SIZE"])
    return worker * int(env.get("SHARDWIRE_WORKERS", 1))


def _command(entrypoint: list[str] | None, arguments: list[str] | None) -> list[str]:
    if entrypoint:
        return entrypoint + (arguments or [])
    return json.loads(instruction("ENTRYPOINT")) + (arguments or json.loads(instruction("CMD")))


def _folder(path: Path, files: dict[str, str] | None = None) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    for name, text in (files or {}).items():
        (path / name).write_text(text)
    return path


def _mounted(command: list[str], env: dict[str, str], mounts: dict[str, Path]) -> Container:
    container = Container(command, env, mounts)
    if "SHARDWIRE_CONFIG" in env:
        config = Path(container.outside(env["SHARDWIRE_CONFIG"]))
        config.write_text(container.outside(config.read_text()))
    return container


def service(name: str, scratch: Path, secrets: dict[str, str]) -> Container:
    described = compose()["services"][name]
    mounts = {instruction("VOLUME"): _folder(scratch / name / "cache")}
    for volume in described["volumes"]:
        if volume["type"] == "bind":
            copy = scratch / name / Path(volume["source"]).name
            mounts[volume["target"]] = shutil.copytree(volume["source"], copy, dirs_exist_ok=True)
        else:
            mounts[volume["target"]] = _folder(scratch / volume["source"])
    given = {entry["source"]: secrets[entry["source"]] for entry in described.get("secrets", [])}
    mounts["/run/secrets"] = _folder(scratch / name / "secrets", given)
    command = _command(described["entrypoint"], described["command"])
    return _mounted(command, described.get("environment", {}), mounts)


def pod(
    name: str, kind: str, index: int, scratch: Path, secrets: dict[str, dict[str, str]]
) -> list[Container]:
    """The containers of one pod of a kustomization's StatefulSet or Job, in their order."""
    (workload,) = resources(name, kind)
    scratch = scratch / f"{kind}-{index}"
    maps = {found["metadata"]["name"]: found["data"] for found in resources(name, "ConfigMap")}
    claims = workload["spec"].get("volumeClaimTemplates", [])
    volumes = {claim["metadata"]["name"]: {} for claim in claims}
    for volume in workload["spec"]["template"]["spec"]["volumes"]:
        files = {}
        if "configMap" in volume:
            files = maps[volume["configMap"]["name"]]
        elif "secret" in volume:
            files = secrets[volume["secret"]["secretName"]]
            if items := volume["secret"].get("items"):
                files = {item["path"]: files[item["key"]] for item in items}
        volumes[volume["name"]] = files
    folders = {volume: _folder(scratch / volume, files) for volume, files in volumes.items()}
    index_field = {
        "StatefulSet": "metadata.labels['apps.kubernetes.io/pod-index']",
        "Job": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
    }[kind]

    containers = []
    for described in containers_of(workload):
        env = {}
        for entry in described.get("env", []):
            if "valueFrom" in entry:
                assert entry["valueFrom"] == {"fieldRef": {"fieldPath": index_field}}
                env[entry["name"]] = str(index)
            else:  # Kubernetes expands only the variables that come earlier
                env[entry["name"]] = re.sub(
                    r"\$\((\w+)\)", lambda match, env=env: env[match[1]], entry["value"]
                )
        mounts = {image_env()["SHARDWIRE_CACHE_DIR"]: _folder(scratch / "unmounted")}
        mounts |= {at["mountPath"]: folders[at["name"]] for at in described["volumeMounts"]}
        command = _command(described.get("command"), described.get("args"))
        containers.append(_mounted(command, env, mounts))
    return containers
