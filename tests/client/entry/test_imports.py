"""What a program loads on the way to its first batch, which is most of the time that it takes."""

import re
import subprocess
import sys

import pytest

import shardwire

SLOW = {"grpc", "rich", "typer", "prometheus_client", "pyarrow", "uvloop", "bagz", "wcmatch"}
SLOW |= {"httptools", "yarl", "botocore", "requests", "pydantic", "PIL", "deltalake", "torch"}
FIRST_BATCH = """
with source.stream(shardwire.Plan(source, batch_size=2)) as batches:
    next(batches)
"""


def loaded_by(program: str) -> set[str]:
    program = f"import sys, shardwire\n{program}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_the_package_alone_loads_no_library():
    assert not loaded_by("") & {*SLOW, "numpy", "shardwire_server"}


def test_open_loads_nothing_for_servers_terminals_or_tables(train_paths):
    loaded = loaded_by(f"source = shardwire.open({str(train_paths)!r}){FIRST_BATCH}")
    assert not loaded & {*SLOW, "asyncio", "ssl"}


def test_connect_loads_only_grpc(server):
    loaded = loaded_by(f"source = shardwire.connect({server.endpoint!r}){FIRST_BATCH}")
    assert loaded & {*SLOW, "shardwire_server"} == {"grpc"}


def test_serve_starts_its_process_before_it_loads_a_library():
    assert not loaded_by("shardwire.serve") & {*SLOW, "numpy", "google.protobuf", "asyncio"}


def test_serve_loads_the_client_while_it_waits(train_paths):
    loaded = loaded_by(f"shardwire.serve({{'train': {str(train_paths)!r}}}).close()")
    assert "shardwire.entry.connect" in loaded


@pytest.mark.parametrize(("workers", "processes"), [(1, 1), (2, 3)])
def test_a_server_loads_only_its_loop_and_each_worker_grpc(
    train_paths, monkeypatch, capfd, workers, processes
):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with (
        shardwire.serve({"train": train_paths}, workers=workers) as server,
        shardwire.connect(server.endpoint) as source,
    ):
        source[0]
    names = re.findall(r"\| +([\w.]+)$", capfd.readouterr().err, re.MULTILINE)
    loaded = [name for name in names if name in {*SLOW, "shardwire"}]
    assert sorted(loaded) == ["grpc"] * workers + ["uvloop"] * processes
