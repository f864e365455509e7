"""Builds the image and serves records from it. `make image-test` names this file; CI does not."""

import os
import secrets
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from support.lanes import settled_on_transport
from support.ports import free_ports
from support.scraping import metric
from support.shards import write_shards
from system.deploy import engines

pytestmark = pytest.mark.timeout(1800)

ROWS = [{"number": number, "text": str(number)} for number in range(100)]
DATASETS = """
[datasets.train]
paths = "train@4.bagz"

[datasets.rows]
paths = "rows.parquet"
"""


@dataclass(frozen=True)
class Served:
    container: engines.DockerContainer | engines.BareContainer
    endpoint: str
    token: str
    metrics_port: int

    def output(self, *command) -> str:
        result = self.container.run(*command)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    engine, base = engines.choose(os.environ.get("BASE", ""))
    engine.build(base, engines.pip_secrets(tmp_path_factory.mktemp("pip")))
    yield engine
    engine.close()


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def served(request, engine, tmp_path_factory, records):
    data, token = tmp_path_factory.mktemp("data"), secrets.token_hex(32)
    write_shards(data / "train@4.bagz", records)
    pq.write_table(pa.Table.from_pylist(ROWS), data / "rows.parquet")
    (data / "datasets.toml").write_text(DATASETS)
    (data / "token").write_text(token + "\n")
    for path in (data, *data.iterdir()):
        path.chmod(0o755)
    port, direct_port, health_port, metrics_port = free_ports(4)
    env = {
        "SHARDWIRE_HOST": "127.0.0.1",
        "SHARDWIRE_PORT": port,
        "SHARDWIRE_DIRECT_PORT": direct_port,
        "SHARDWIRE_HEALTH_PORT": health_port,
        "SHARDWIRE_METRICS_PORT": metrics_port,
        "SHARDWIRE_WORKERS": request.param,
        "SHARDWIRE_CONFIG": "/data/datasets.toml",
        "SHARDWIRE_TOKEN_FILE": "/data/token",
    }
    container = engine.start(env, {"/data": data})
    with container.process:
        try:
            assert container.process.stdout.readline() == f"listening on 127.0.0.1:{port}\n"
            yield Served(container, f"127.0.0.1:{port}", token, metrics_port)
        finally:
            container.remove()


def test_it_serves_every_record(served, records):
    with shardwire.connect(served.endpoint, "train", token=served.token) as source:
        assert list(settled_on_transport(source)) == records
    with shardwire.connect(served.endpoint, "rows", token=served.token) as source:
        assert list(source) == ROWS


def test_it_refuses_a_client_without_the_token(served):
    with pytest.raises(shardwire.AuthError):
        shardwire.connect(served.endpoint, "train")


def test_it_serves_metrics(served):
    assert metric(f"127.0.0.1:{served.metrics_port}", "datasets") == 2


def test_its_health_check_tells_a_server_from_none(engine, served):
    kind, *command = engine.config["Healthcheck"]["Test"]
    assert kind == "CMD"
    served.output(*command)
    unused = f"SHARDWIRE_HEALTH_PORT={free_ports(1)[0]}"
    assert served.container.run("env", unused, *command).returncode == 1


def test_the_server_is_process_one_and_not_root(engine, served):
    assert engine.config["User"] == "10001:10001"
    assert served.output("cat", "/proc/1/cmdline").endswith("shardwire\0serve\0")
    assert served.output("grep", "^Uid:", "/proc/1/status").split()[1:] == ["10001"] * 4


def test_it_can_write_only_to_its_volumes(engine, served):
    writable = served.output("sh", "-c", "find / -xdev -type d -writable 2>/dev/null; true")
    assert set(writable.split()) == set(engine.config["Volumes"])
    assert "Read-only" in served.container.run("touch", "/home/shardwire/file").stderr


def test_it_has_the_extras_and_nothing_of_the_build(engine, served):
    served.output("python", "-c", "import botocore, httptools, PIL.Image, pyarrow")
    assert not [entry for entry in engine.config["Env"] if entry.startswith("PIP_")]
    for path in ("/etc/pip.conf", "/run/secrets/pip-cert", "/source", "/opt/pip"):
        assert served.container.run("test", "-e", path).returncode == 1, path
    whole = served.container.run("du", "-smx", "/").stdout.split()[0]
    ours = served.output("du", "-sm", "/opt/shardwire").split()[0]
    print(f"The image holds {whole} MiB, of which shardwire and its packages are {ours} MiB.")


# Last, because it ends the server that the others share.
def test_it_exits_with_0_on_sigterm(served):
    served.container.terminate()
    assert served.container.process.wait(15) == 0
