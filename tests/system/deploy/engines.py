"""Builds the image and runs it as its own settings say, with Docker or with buildah alone.

`buildah run` ignores the entry point and cannot make the root read-only. So without Docker a
container is put together here from namespaces: a read-only root, the volumes, and the image's
command as process 1 under the image's user. That needs root. Both kinds use the host's network.
"""

import ast
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
CACHE = ROOT / "build" / "image"
DOCKERFILE = ROOT / "docker" / "Dockerfile"
IMAGE = "localhost/shardwire-test"
DEBIAN = "localhost/shardwire-debian"
# Those of pip's settings that mean the same inside a build. The rest name this host's files.
INDEX_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy", "default-timeout")


def output(*command, **options) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, **options).strip()


def works(*command) -> bool:
    found = shutil.which(command[0])
    return bool(found) and subprocess.run(command, capture_output=True).returncode == 0


def pip_secrets(folder: Path) -> dict[str, Path]:
    """The caller's settings for the package index, as the files that the Dockerfile mounts."""
    listed = output(sys.executable, "-m", "pip", "config", "list")
    found = dict(line.split("=", 1) for line in listed.splitlines())
    settings = {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in found.items()
        if key.startswith(section)
    }
    lines = ["[global]"]
    for key in INDEX_SETTINGS:
        values = [v for v in settings.get(key, "").split() if not v.startswith(("file:", "/"))]
        if values:
            lines.append(f"{key} = {' '.join(values)}")
    (folder / "pip.conf").write_text("\n".join(lines) + "\n")
    cert = settings.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE")
    return {"pip-conf": folder / "pip.conf"} | ({"pip-cert": Path(cert)} if cert else {})


def build_flags(base: str, secrets: dict[str, Path]) -> list[str]:
    return [
        *(f"--secret=id={name},src={path}" for name, path in secrets.items()),
        *(f"--build-arg=BASE={base}", f"--file={DOCKERFILE}", f"--tag={IMAGE}", str(ROOT)),
    ]


def choose(base: str) -> tuple["Docker | Buildah", str]:
    """The engine and the base image for BASE, which is an image, "debootstrap" or empty."""
    if base != "debootstrap":
        engine = Docker() if works("docker", "info") else Buildah()
        default = re.search(r"^ARG BASE=(.+)", DOCKERFILE.read_text(), re.MULTILINE)[1]
        if base or works(*engine.program, "pull", default):
            return engine, base or default
        print(f"Cannot pull {default}, so the base comes from debootstrap.")
    engine = Buildah()
    return engine, engine.debian()


@dataclass(frozen=True)
class DockerContainer:
    process: subprocess.Popen
    name: str

    def run(self, *command) -> subprocess.CompletedProcess:
        command = ["docker", "exec", self.name, *command]
        return subprocess.run(command, capture_output=True, text=True)

    def terminate(self) -> None:
        output("docker", "kill", "--signal=TERM", self.name)

    def remove(self) -> None:
        works("docker", "rm", "--force", "--volumes", self.name)


class Docker:
    program = ("docker",)

    def build(self, base: str, secrets: dict[str, Path]) -> None:
        subprocess.run(["docker", "build", *build_flags(base, secrets)], check=True)
        self.config = json.loads(output("docker", "image", "inspect", IMAGE))[0]["Config"]

    def start(self, env: dict[str, str], mounts: dict[str, Path]) -> DockerContainer:
        name = f"shardwire-test-{uuid.uuid4().hex}"
        command = [
            *("docker", "run", f"--name={name}", "--network=host", "--read-only"),
            *("--cap-drop=ALL", "--security-opt=no-new-privileges"),
            *(f"--env={key}={value}" for key, value in env.items()),
            *(f"--volume={outside}:{inside}:ro" for inside, outside in mounts.items()),
            IMAGE,
        ]
        return DockerContainer(subprocess.Popen(command, stdout=subprocess.PIPE, text=True), name)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class BareContainer:
    process: subprocess.Popen
    enter: list[str]  # takes a command into the root, as the image's user

    @property
    def pid(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def run(self, *command) -> subprocess.CompletedProcess:
        command = ["nsenter", f"--target={self.pid}", "--mount", "--pid", *self.enter, *command]
        return subprocess.run(command, capture_output=True, text=True)

    def terminate(self) -> None:
        os.kill(self.pid, signal.SIGTERM)

    def remove(self) -> None:
        self.process.kill()


class Buildah:
    program = (
        *("env", "BUILDAH_ISOLATION=chroot", "buildah", "--storage-driver=vfs"),
        *(f"--root={CACHE / 'store'}", f"--runroot={CACHE / 'run'}"),
    )

    def __init__(self) -> None:
        if os.geteuid() != 0 or not shutil.which("buildah"):
            raise RuntimeError("Without Docker and a base to pull, this needs buildah and root.")

    def debian(self) -> str:
        """A base image made from Debian's packages, once."""
        if works(*self.program, "inspect", "--type=image", DEBIAN):
            return DEBIAN
        tree = CACHE / "debian"
        shutil.rmtree(tree, ignore_errors=True)
        tree.mkdir(parents=True)
        packages = "--include=python3,python3-venv,libpython3-dev,ca-certificates"
        output("debootstrap", "--variant=minbase", packages, "bookworm", tree)
        for unused in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
            shutil.rmtree(tree / unused)
        container = output(*self.program, "from", "scratch")
        output(*self.program, "add", "--quiet", container, tree, "/")
        output(*self.program, "config", "--env=PATH=/usr/local/bin:/usr/bin:/bin", container)
        output(*self.program, "commit", "--quiet", "--rm", container, DEBIAN)
        shutil.rmtree(tree)
        return DEBIAN

    def build(self, base: str, secrets: dict[str, Path]) -> None:
        pull = ["--pull-never"] if base == DEBIAN else []
        # The default format, OCI, has no place for a HEALTHCHECK.
        command = [*self.program, "build", "--format=docker", *pull, *build_flags(base, secrets)]
        subprocess.run(command, check=True)
        output(*self.program, "rmi", "--prune")
        described = json.loads(output(*self.program, "inspect", "--type=image", IMAGE))
        self.config = described["Docker"]["config"]
        self._container = output(*self.program, "from", "--pull-never", IMAGE)
        self._root = Path(output(*self.program, "mount", self._container))

    def start(self, env: dict[str, str], mounts: dict[str, Path]) -> BareContainer:
        root, config = self._root, self.config
        user, group = config["User"].split(":")
        variables = [*config["Env"], *(f"{key}={value}" for key, value in env.items())]
        enter = [
            *("setpriv", "--no-new-privs", "unshare", f"--root={root}"),
            *(f"--wd={config['WorkingDir']}", f"--setuid={user}", f"--setgid={group}"),
            *("/usr/bin/env", "--ignore-environment", *variables),
        ]
        steps = [
            ["mount", "--bind", "--read-only", root, root],
            ["mount", "--types=proc", "proc", root / "proc"],
            ["mount", "--types=tmpfs", "--options=mode=755", "dev", root / "dev"],
            ["cp", "--archive", "/dev/null", "/dev/urandom", root / "dev"],
        ]
        for volume in config["Volumes"]:
            owner = Path(f"{root}{volume}").stat().st_uid
            options = f"--options=uid={owner},mode=755"
            steps.append(["mount", "--types=tmpfs", options, "volume", f"{root}{volume}"])
        for inside, outside in mounts.items():
            steps.append(["mount", "--bind", "--read-only", outside, f"{root}{inside}"])
        steps.append(["exec", *enter, *config["Entrypoint"], *config["Cmd"]])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        command = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", script]
        return BareContainer(subprocess.Popen(command, stdout=subprocess.PIPE, text=True), enter)

    def close(self) -> None:
        output(*self.program, "rm", self._container)
