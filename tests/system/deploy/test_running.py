"""Servers with the deployments' own settings serve the deployments' trainer."""

import re
import secrets
from pathlib import Path

import pytest
import trustme

import shardwire
from support.waiting import eventually
from system.deploy import files
from system.deploy.loopback import Container, Server, serving

EPOCHS = 3
TOKEN = secrets.token_hex(32) + "\n"


def endpoints_of(servers: list[Server]) -> str:
    return ",".join(server.endpoint for server in servers)


def train(trainer: Container, servers: list[Server]) -> tuple[int, int]:
    """The records and bytes that the trainer reads."""
    *program, _, dataset = trainer.command
    output = trainer.but(*program, endpoints_of(servers), dataset).run()
    records, size = re.search(r"read (\d+) records, (\d+) bytes", output).groups()
    return int(records), int(size)


def all_epochs(server: Container) -> tuple[int, int]:
    with shardwire.open(server.outside("/data/train@12.bagz")) as source:
        return EPOCHS * len(source), EPOCHS * sum(map(len, source))


def test_compose_serves_its_trainer_with_one_server_down(tmp_path):
    def service(name):
        return files.service(name, tmp_path, {"token": TOKEN})

    service("sample").run()
    packed = {path: path.stat().st_ino for path in (tmp_path / "data").iterdir()}
    trainer = service("trainer")
    with serving([service(f"server-{index}") for index in range(3)]) as servers:
        service("sample").run()  # as every `docker compose up` does
        assert packed == {path: path.stat().st_ino for path in packed}
        trainer.but("shardwire", "ls", endpoints_of(servers), "--replicas", "2").run()
        with pytest.raises(shardwire.AuthError):
            shardwire.connect(endpoints_of(servers))
        servers[0].container.but("shardwire", "health").run()
        servers[0].process.terminate()
        assert servers[0].process.wait(15) == 0
        assert train(trainer, servers) == all_epochs(servers[0].container)


def test_the_stateful_set_serves_its_job_over_tls_and_follows_its_config_map(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("shardwire")
    tls = {
        "ca.crt": authority.cert_pem.bytes().decode(),
        "tls.crt": issued.cert_chain_pems[0].bytes().decode(),
        "tls.key": issued.private_key_pem.bytes().decode(),
    }

    def pod(kind, index):
        given = {"shardwire-token": {"token": TOKEN}, "shardwire-tls": tls}
        return files.pod("example-tls", kind, index, tmp_path, given)

    pods = [pod("StatefulSet", index) for index in range(3)]
    for sample, _ in pods:
        sample.run()
    # The name that a cluster's DNS would have resolved.
    ranks = [pod("Job", rank)[0].but(SHARDWIRE_TLS_SERVER_NAME="shardwire") for rank in range(2)]
    assert [path.name for path in ranks[0].mounts["/etc/shardwire/tls"].iterdir()] == ["ca.crt"]
    with serving([server for _, server in pods]) as servers:
        servers[0].container.but("shardwire", "health").run()
        shares = [train(rank, servers) for rank in ranks]
        assert tuple(map(sum, zip(*shares, strict=True))) == all_epochs(servers[0].container)

        for server in servers:
            added = server.container.outside('[datasets.more]\npaths = "/data/train@12.bagz"\n')
            update_as_the_kubelet_does(server.container.mounts["/etc/shardwire/config"], added)
        for server in servers:
            ls = ranks[0].but("sh", "-c", f"shardwire ls {server.endpoint} || true")
            eventually(lambda ls=ls: re.search("^more ", ls.run(), re.MULTILINE))
        ranks[0].but("shardwire", "ls", endpoints_of(servers), "--replicas", "2").run()


def update_as_the_kubelet_does(folder: Path, added: str) -> None:
    """Points the file's name at a new file, and writes nothing to the old one."""
    (folder / "..new").mkdir()
    (folder / "..new/datasets.toml").write_text((folder / "datasets.toml").read_text() + added)
    (folder / "link").symlink_to("..new/datasets.toml")
    (folder / "link").replace(folder / "datasets.toml")


def test_the_base_starts_without_datasets_but_not_without_a_token(tmp_path):
    def server(token):
        return files.pod("base", "StatefulSet", 0, tmp_path, {"shardwire-token": {"token": token}})

    with serving(server(TOKEN)) as (started,):
        started.container.but("shardwire", "health").run()
    server("\n")[0].but(**started.container.env).run(status=2)
