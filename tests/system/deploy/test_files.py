"""What can be known about the Compose and Kubernetes files without running them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from shardwire.cli import app
from shardwire.transport.cluster import status
from shardwire_core.arguments import parse_size
from shardwire_protos.limits import DEFAULT_PORT
from system.deploy import files
from system.deploy.loopback import DOCKER, image_env, instruction

each_kustomization = pytest.mark.parametrize("name", files.KUSTOMIZATIONS)


def test_every_variable_is_one_that_shardwire_reads():
    commands = typer.main.get_command(app).commands.values()
    known = {parameter.envvar for command in commands for parameter in command.params}
    known |= {"SHARDWIRE_DATASETS", "SHARDWIRE_TOKEN"}  # these two have no flag
    written = [DOCKER / "Dockerfile", files.GUIDE, *DOCKER.rglob("*.yaml")]
    for path in written:
        assert set(re.findall(r"SHARDWIRE_[A-Z_]+", path.read_text())) <= known, path


def test_compose_publishes_only_on_loopback():
    for service in files.compose()["services"].values():
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}


def test_compose_names_only_files_that_exist():
    for service in files.compose()["services"].values():
        paths = [volume["source"] for volume in service["volumes"] if volume["type"] == "bind"]
        if build := service.get("build"):
            paths.append(Path(build["context"], build["dockerfile"]))
        assert all(Path(path).exists() for path in paths), paths


def test_the_trainer_and_prometheus_name_every_compose_server():
    services = files.compose()["services"]
    servers = [name for name in services if name.startswith("server")]
    assert services["trainer"]["command"][0] == ",".join(f"{s}:{DEFAULT_PORT}" for s in servers)
    (job,) = yaml.safe_load((DOCKER / "prometheus.yaml").read_text())["scrape_configs"]
    port = image_env()["SHARDWIRE_METRICS_PORT"]
    assert job["static_configs"] == [{"targets": [f"{server}:{port}" for server in servers]}]
    for server in map(services.get, servers):
        assert [port["target"] for port in server["ports"]] == [DEFAULT_PORT]
        assert files.most_memory(server["environment"]) < int(server["mem_limit"])


def test_manifests_fit_the_schemas_of_kubernetes(tmp_path):
    for name in files.KUSTOMIZATIONS:
        (tmp_path / f"{name}.yaml").write_text(files.kustomized(name))
    command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict"]
    result = subprocess.run([*command, *tmp_path.iterdir()], capture_output=True, text=True)
    report = result.stdout + result.stderr
    assert result.returncode == 0 and "WARN" not in report, report  # an unknown kind only warns
    count = sum(len(list(yaml.safe_load_all(files.kustomized(n)))) for n in files.KUSTOMIZATIONS)
    assert report.count("INFO") == count, report


@each_kustomization
def test_selectors_match_the_servers_and_nothing_else(name):
    (servers,), (service,), (budget,) = (
        files.resources(name, kind) for kind in ("StatefulSet", "Service", "PodDisruptionBudget")
    )
    template = servers["spec"]["template"]
    for selector in (
        service["spec"]["selector"],
        budget["spec"]["selector"]["matchLabels"],
        servers["spec"]["selector"]["matchLabels"],
        template["spec"]["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"],
    ):
        assert selector.items() <= template["metadata"]["labels"].items()
        for job in files.resources(name, "Job"):
            assert not selector.items() <= job["spec"]["template"]["metadata"]["labels"].items()
    assert service["spec"]["clusterIP"] == "None"
    assert servers["spec"]["serviceName"] == service["metadata"]["name"]
    for job in files.resources(name, "Job"):
        endpoint = f"{service['metadata']['name']}:{DEFAULT_PORT}"
        assert files.containers_of(job)[0]["args"][0] == endpoint


@each_kustomization
def test_the_numbers_of_the_stateful_set_agree(name):
    (servers,) = files.resources(name, "StatefulSet")
    (budget,) = files.resources(name, "PodDisruptionBudget")
    server = files.containers_of(servers)[-1]
    env = image_env() | {entry["name"]: entry.get("value") for entry in server["env"]}
    assert env["SHARDWIRE_PART"] == f"$(POD_INDEX)/{servers['spec']['replicas']}"
    assert list(env).index("POD_INDEX") < list(env).index("SHARDWIRE_PART")
    assert "valueFrom" in next(entry for entry in server["env"] if entry["name"] == "POD_INDEX")
    assert budget["spec"]["maxUnavailable"] < int(env["SHARDWIRE_REPLICAS"])
    assert files.most_memory(env) < parse_size(server["resources"]["limits"]["memory"] + "B")
    (claim,) = servers["spec"]["volumeClaimTemplates"]
    room = parse_size(claim["spec"]["resources"]["requests"]["storage"] + "B")
    assert parse_size(env["SHARDWIRE_CACHE_SIZE"]) < room
    assert {"name": "cache", "mountPath": env["SHARDWIRE_CACHE_DIR"]} in server["volumeMounts"]

    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert ports["grpc"] == DEFAULT_PORT
    assert set(ports.values()) == set(map(int, instruction("EXPOSE").split()))
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server[probe]["grpc"] == {"port": int(env["SHARDWIRE_HEALTH_PORT"])}
    scraped = servers["spec"]["template"]["metadata"]["annotations"]["prometheus.io/port"]
    assert scraped == env["SHARDWIRE_METRICS_PORT"] == str(ports["metrics"])
    for port in files.resources(name, "Service")[0]["spec"]["ports"]:
        assert port["port"] == ports[port["targetPort"]]  # a headless service maps no ports


@each_kustomization
def test_a_pod_serves_on_until_clients_have_looked_the_name_up_again(name):
    (servers,) = files.resources(name, "StatefulSet")
    program, seconds = files.containers_of(servers)[-1]["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep" and int(seconds) > status.CALM_SECONDS
    assert servers["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] >= int(seconds) + 15


def test_trainers_say_whether_their_token_may_travel_in_clear_text():
    assert files.compose()["services"]["trainer"]["environment"]["SHARDWIRE_TLS"] == "0"
    for name, value in {"example": "0", "example-tls": "1"}.items():
        (job,) = files.resources(name, "Job")
        assert {"name": "SHARDWIRE_TLS", "value": value} in files.containers_of(job)[0]["env"]


@each_kustomization
def test_an_edit_of_the_config_map_can_reach_running_servers(name):
    assert "shardwire" in [
        found["metadata"]["name"] for found in files.resources(name, "ConfigMap")
    ]
    assert "subPath" not in files.kustomized(name)


@each_kustomization
def test_pods_are_restricted_and_no_secret_is_committed(name):
    assert not files.resources(name, "Secret")
    for workload in files.resources(name, "StatefulSet", "Job"):
        context = workload["spec"]["template"]["spec"]["securityContext"]
        assert context["runAsNonRoot"] and context["seccompProfile"] == {"type": "RuntimeDefault"}
        assert f"{context['runAsUser']}:{context['runAsGroup']}" == instruction("USER")
        for container in files.containers_of(workload):
            assert container["resources"]["limits"].keys() == {"cpu", "memory"}
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
