"""Runs what a Compose service or a pod would run, as a process on 127.0.0.1.

The command and the variables are the deployment's own, on top of the image's. Only two things
change: mounted paths lead to folders of the test, and each server gets free ports.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from support.ports import free_ports

DOCKER = Path(__file__).resolve().parents[3] / "docker"
PORTS = (
    "SHARDWIRE_PORT",
    "SHARDWIRE_DIRECT_PORT",
    "SHARDWIRE_HEALTH_PORT",
    "SHARDWIRE_METRICS_PORT",
)


def instruction(name: str) -> str:
    """What follows the Dockerfile's one instruction of this name."""
    text = (DOCKER / "Dockerfile").read_text().replace("\\\n", " ")
    (found,) = re.findall(rf"^{name} (.*)", text, re.MULTILINE)
    return found


def image_env() -> dict[str, str]:
    pairs = (entry.split("=", 1) for entry in shlex.split(instruction("ENV")))
    return {key: value for key, value in pairs if key != "PATH"}


@dataclass(frozen=True)
class Container:
    command: list[str]
    env: dict[str, str]
    mounts: dict[str, Path]

    def outside(self, text: str) -> str:
        """`text`, with each mounted path replaced by the test's."""
        inside = "|".join(map(re.escape, sorted(self.mounts, key=len, reverse=True)))
        pattern = rf"(?<![\w/])({inside})(?![\w.-])"
        return re.sub(pattern, lambda match: str(self.mounts[match[1]]), text)

    def but(self, *command: str, **env: str) -> "Container":
        return replace(self, command=list(command) or self.command, env=self.env | env)

    def start(self) -> subprocess.Popen[str]:
        env = {key: self.outside(value) for key, value in (image_env() | self.env).items()}
        env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
        env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")  # where the code under test may be
        env["SHARDWIRE_HOST"] = "127.0.0.1"
        command = [self.outside(word) for word in self.command]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    def run(self, status: int = 0) -> str:
        with self.start() as process:
            try:
                output, _ = process.communicate(timeout=60)
            finally:
                process.kill()
        assert process.returncode == status, output
        return output


@dataclass(frozen=True)
class Server:
    container: Container
    process: subprocess.Popen[str]

    @property
    def endpoint(self) -> str:
        return f"127.0.0.1:{self.container.env['SHARDWIRE_PORT']}"


@contextmanager
def serving(containers: list[Container]) -> Iterator[list[Server]]:
    ports = map(str, free_ports(len(PORTS) * len(containers)))
    with ExitStack() as stack:
        servers = []
        for container in containers:
            container = container.but(**{name: next(ports) for name in PORTS})
            servers.append(Server(container, stack.enter_context(container.start())))
            stack.callback(servers[-1].process.kill)
        for server in servers:
            assert server.process.stdout.readline() == f"listening on {server.endpoint}\n"
        yield servers
