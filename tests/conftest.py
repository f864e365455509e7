import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import shardwire
from support import preloaded
from support.lanes import settled_on_transport
from support.ports import held_port
from support.shards import make_records, write_shards

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
for variable in list(os.environ):  # servers and clients would both take the user's credentials
    if variable.startswith(("SHARDWIRE_TOKEN", "SHARDWIRE_TLS", "SHARDWIRE_ALLOW_ANONYMOUS")):
        del os.environ[variable]
# For the processes that tests start. Each would otherwise compile the source again, and spend a
# tenth of its start on spinning threads for linear algebra that it never does.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Keeps every test, and the processes that it starts, out of the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWIRE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    with preloaded.running():
        yield


@pytest.fixture(scope="session")
def samples():
    """Files that the real tools wrote, kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "samples"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no samples in {folder}")
    return folder


@pytest.fixture(scope="session")
def records():
    return make_records(5000)


@pytest.fixture(scope="session")
def train_paths(tmp_path_factory, records):
    return write_shards(tmp_path_factory.mktemp("train") / "train@4.bagz", records)


@pytest.fixture(scope="session")
def server(train_paths):
    """Shared by all tests, so leave it running and its files alone."""
    with shardwire.serve({"train": train_paths}) as server:
        yield server


@pytest.fixture
def dead():
    """An endpoint that refuses connections. Its port is held, so that no server can take it."""
    return f"127.0.0.1:{held_port()}"


@pytest.fixture(params=["grpc", "direct"])
def transport(request, monkeypatch):
    """Runs a test twice: its clients, in any process, first keep to gRPC and then take the lane."""
    monkeypatch.setenv("SHARDWIRE_NO_DIRECT", "1" if request.param == "grpc" else "")


@pytest.fixture
def remote(server):
    with shardwire.connect(server.endpoint, "train", timeout=30) as source:
        yield source


@pytest.fixture(params=["grpc", "direct", "local"])
def source(request, train_paths, monkeypatch):
    """`records`, from a server by either transport, and read in this process."""
    if request.param == "local":
        return shardwire.open(train_paths)
    monkeypatch.setenv("SHARDWIRE_NO_DIRECT", "1" if request.param == "grpc" else "")
    # Sources share their connections, so another one opens the lane and leaves the counts at 0.
    endpoint = request.getfixturevalue("server").endpoint
    request.addfinalizer(settled_on_transport(shardwire.connect(endpoint)).close)
    return request.getfixturevalue("remote")
