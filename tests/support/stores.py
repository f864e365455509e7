"""Starts real S3 servers on free loopback ports, for tests and benchmarks.

moto keeps every odd key but accepts any secret. SeaweedFS checks signatures and is far faster,
but rewrites `//`, `.` and `..` in keys.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.ports import free_ports

ACCESS_KEY = "testkey"
SECRET_KEY = "testsecret"
REGION = "us-east-1"
START_SECONDS = 90  # up to 20 on an idle machine
UPLOAD_THREADS = 8
NO_WEED = (
    "SeaweedFS is not installed. Put `weed` on PATH, name it in SHARDWIRE_TEST_WEED, "
    "or install micromamba and run `make seaweedfs`."
)


class Store:
    """A running S3 server."""

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.client = boto3.session.Session().client(
            "s3",
            endpoint_url=endpoint,
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            # SeaweedFS fails an upload now and then on a busy machine.
            config=Config(
                s3={"addressing_style": "path"}, retries={"total_max_attempts": 3}, proxies={}
            ),
        )

    @property
    def options(self) -> dict[str, object]:
        """What `shardwire.open` needs to reach this store."""
        return {"endpoint_url": self.endpoint, "region": REGION, "path_style": True}

    def bucket(self, objects: Mapping[str, bytes] | None = None) -> str:
        """Makes a fresh bucket that holds `objects`, and returns its name."""
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        self.put(name, objects or {})
        return name

    def publish(self, bucket: str) -> None:
        """Lets anyone read and list a bucket, as a client of Google's protocol must here."""
        grant = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
        self.client.put_bucket_policy(Bucket=bucket, Policy=policy)

    def put(self, bucket: str, objects: Mapping[str, bytes]) -> None:
        def upload(key: str) -> None:
            self.client.put_object(Bucket=bucket, Key=key, Body=objects[key])

        with ThreadPoolExecutor(UPLOAD_THREADS) as pool:
            list(pool.map(upload, objects))


def environment(endpoint: str) -> dict[str, str]:
    """Variables that keep every S3 client on `endpoint`, and away from real credentials."""
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def find_weed() -> str | None:
    installed = Path(__file__).resolve().parents[2] / ".venvs" / "seaweedfs" / "bin" / "weed"
    named = os.environ.get("SHARDWIRE_TEST_WEED")
    return shutil.which(named) if named else shutil.which("weed") or shutil.which(installed)


@contextlib.contextmanager
def moto() -> Iterator[Store]:
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with _running(command, port) as store:
        yield store


@contextlib.contextmanager
def seaweed(volume_mb: int = 1024) -> Iterator[Store]:
    """Holds about `volume_mb` for each volume, and gives each bucket volumes of its own."""
    weed = find_weed()
    if weed is None:
        raise FileNotFoundError(NO_WEED)
    flags = [
        f"{service}.port{kind}"
        for service in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(flags))
    command = [
        weed,
        "server",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        f"-master.volumeSizeLimitMB={volume_mb}",
        "-volume.max=5000",
        "-volume.minFreeSpace=0",
        "-volume.preStopSeconds=0",
        "-filer.localSocket=filer.sock",
        "-s3",
        "-s3.ip.bind=127.0.0.1",
        "-s3.localSocket=s3.sock",
        "-s3.port.iceberg=0",
        *(f"-{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]
    try:
        with _running(command, ports[0], WEED_MASTER_VOLUME_GROWTH_COPY_1="1") as store:
            yield store
    finally:
        for flag, port in zip(flags, ports, strict=True):  # no flag moves these
            Path(f"/tmp/seaweedfs-{flag.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@contextlib.contextmanager
def _running(command: list[str], port: int, **variables: str) -> Iterator[Store]:
    endpoint = f"http://127.0.0.1:{port}"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with tempfile.TemporaryDirectory(prefix="shardwire-store-") as folder:
        log = Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=inherited | environment(endpoint) | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            store = Store(endpoint)
            _wait_until_writable(store, process, log)
            yield store
        finally:
            process.kill()  # its data is thrown away, so a clean stop would only cost time
            process.wait()


def _wait_until_writable(store: Store, process: subprocess.Popen, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            for _ in range(2):  # SeaweedFS may serve one bucket, then pause for its election
                store.bucket({"ready": b"ready"})
            return
        except (BotoCoreError, ClientError) as error:
            if process.poll() is not None or time.monotonic() > deadline:
                ending = log.read_text(errors="replace")[-2000:]
                raise RuntimeError(f"{process.args} did not start:\n{ending}") from error
        time.sleep(0.1)
