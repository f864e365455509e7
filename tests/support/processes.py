"""Server processes that a test can tamper with before they start."""

import contextlib
from pathlib import Path

from support.programs import start_python

SERVE = """
import sys
from shardwire_server.config.spec import specs_from_arguments
from shardwire_server.process.main import run
from shardwire_server.config.settings import Settings

specs = specs_from_arguments(sys.argv[1:], [])
settings = Settings(port=0, **globals().get("SETTINGS", {}))
run(specs, settings, lambda listening: print(listening.endpoint, flush=True))
"""
# Stands in for a slow disk: reads of the dataset `slow` block until a file called `go` exists.
SLOW_DISK = """
import os, time
from shardwire_server.catalog.dataset import Dataset

def select(self, request, select=Dataset.select):
    if request.dataset == "slow":
        print("reading", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.01)
    return select(self, request)

Dataset.select = select
"""


@contextlib.contextmanager
def running(code, *arguments, **options):
    """The process, and the first line that it prints."""
    with start_python(code, *arguments, **options) as process:
        try:
            line = process.stdout.readline().strip()
            assert line, process.stderr.read()
            yield process, line
        finally:
            process.kill()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return {int(child) for task in tasks for child in task.read_text().split()}
