"""Starts Microsoft's emulator of Azure Blob Storage on a free loopback port."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from azure.core.exceptions import ServiceRequestError, ServiceResponseError
from azure.storage.blob import BlobServiceClient, LinearRetry

from support.ports import free_ports

ACCOUNT, KEY = "test", "dGVzdGtleQ=="
START_SECONDS = 90
NO_AZURITE = (
    "Azurite is not installed. Put `azurite-blob` on PATH, name it in SHARDWIRE_TEST_AZURITE, "
    "or install npm and run `make azurite`."
)


class Azurite:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
        self.options = {"endpoint_url": self.endpoint, "account": ACCOUNT}
        self.environment = {"AZURE_STORAGE_KEY": KEY, "no_proxy": "127.0.0.1"}
        credential = {"account_name": ACCOUNT, "account_key": KEY}
        # Node closes a connection after five idle seconds, and a request may cross that.
        retries = LinearRetry(backoff=0.1, random_jitter_range=0, retry_total=3)
        self.client = BlobServiceClient(
            self.endpoint, credential, retry_policy=retries, use_env_settings=False
        )

    def container(self, blobs=(), **settings):
        name = f"box-{uuid.uuid4().hex[:12]}"
        self.client.create_container(name, **settings)
        self.put(name, dict(blobs))
        return name

    def put(self, container, blobs):
        for name, data in blobs.items():
            self.client.get_blob_client(container, name).upload_blob(data, overwrite=True)


def find():
    installed = Path(__file__).resolve().parents[2] / ".venvs/azurite/node_modules/.bin"
    named = os.environ.get("SHARDWIRE_TEST_AZURITE") or "azurite-blob"
    return shutil.which(named) or shutil.which(installed / "azurite-blob")


@contextlib.contextmanager
def running():
    if not (program := find()):
        raise FileNotFoundError(NO_AZURITE)
    (port,) = free_ports(1)
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with tempfile.TemporaryDirectory(prefix="shardwire-azurite-") as folder:
        process = subprocess.Popen(
            [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags],
            cwd=folder,
            env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        try:
            server, deadline = Azurite(port), time.monotonic() + START_SECONDS
            while True:
                try:
                    server.container()
                    break
                except (ServiceRequestError, ServiceResponseError):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()
