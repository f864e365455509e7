"""What can be known about the KubeRay example without a cluster."""

import shlex
import subprocess
import sys
from pathlib import Path

import yaml

from shardwire_protos.limits import DEFAULT_PORT
from system.deploy import files
from system.deploy.loopback import DOCKER

NAME = "example-ray"


def job_and_groups():
    (job,) = files.resources(NAME, "RayJob")
    cluster = job["spec"]["rayClusterSpec"]
    return job, [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def test_its_pods_fit_the_schema_of_kubernetes(tmp_path):
    _, groups = job_and_groups()
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        for group in groups
    ]
    (tmp_path / "pods.yaml").write_text(yaml.safe_dump_all(pods))
    command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict"]
    result = subprocess.run([*command, tmp_path / "pods.yaml"], capture_output=True, text=True)
    report = result.stdout + result.stderr
    assert result.returncode == 0 and report.count("INFO") == len(pods), report


def test_every_pod_is_restricted_and_has_the_servers_token():
    job, groups = job_and_groups()
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    (servers,) = files.resources(NAME, "StatefulSet")
    (token,) = (each for each in servers["spec"]["template"]["spec"]["volumes"] if "secret" in each)
    for group in groups:
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        env = {entry["name"]: entry["value"] for entry in container["env"]}
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert token in pod["volumes"] and mounts.keys() == {v["name"] for v in pod["volumes"]}
        assert env["SHARDWIRE_TOKEN_FILE"] == f"{mounts[token['name']]}/token"
        assert env["SHARDWIRE_TLS"] == "0" and pod["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_its_command_names_the_script_the_servers_and_as_many_actors_as_fit():
    job, (head, *workers) = job_and_groups()
    _, script, endpoint, _, _, actors = shlex.split(job["spec"]["entrypoint"])
    pod = head["template"]["spec"]
    maps = {found["metadata"]["name"]: found for found in files.resources(NAME, "ConfigMap")}
    assert Path(script).name in maps[pod["volumes"][0]["configMap"]["name"]]["data"]
    assert str(Path(script).parent) == pod["containers"][0]["volumeMounts"][0]["mountPath"]
    (service,) = files.resources(NAME, "Service")
    assert endpoint == f"{service['metadata']['name']}:{DEFAULT_PORT}"
    assert int(actors) == sum(
        group["replicas"] * int(container["resources"]["limits"]["cpu"])
        for group in workers
        for container in group["template"]["spec"]["containers"]
    )
    version = job["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"FROM rayproject/ray:{version}-" in (DOCKER / "kubernetes/ray/Dockerfile").read_text()
