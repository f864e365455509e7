"""What a program loads on the way to its first batch, which is most of the time that it takes."""

import subprocess
import sys

SLOW = {"grpc", "rich", "typer", "prometheus_client", "pyarrow", "uvloop", "bagz", "httptools"}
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
