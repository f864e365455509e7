import os
import socket

import pytest

from shardwire_server.storage.remote import client
from support import stores
from support.store_proxy import Proxy
from support.web_servers import WebServer

VENDORS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_", "HF_")


@pytest.fixture(scope="session", autouse=True)
def aws_environment():
    """Keeps every test, and the processes that it starts, away from real stores and keys.

    A client that is given no endpoint meets a port that is held here and refuses it.
    """
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith(VENDORS)]:
            patch.delenv(name)
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        others = {"HF_ENDPOINT": endpoint, "HF_TOKEN": "dummy", "STORAGE_EMULATOR_HOST": endpoint}
        for name, value in (stores.environment(endpoint) | others | {"NETRC": os.devnull}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def moto(aws_environment):
    with stores.moto() as store:
        yield store


@pytest.fixture(scope="session")
def seaweed(aws_environment):
    if stores.find_weed() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(stores.NO_WEED)
    with stores.seaweed() as store:
        yield store


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_PAUSE_SECONDS", (0.001,) * len(client._PAUSE_SECONDS))


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture
def proxy(seaweed):
    with Proxy(seaweed) as proxy:
        yield proxy
