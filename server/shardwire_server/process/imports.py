"""Makes a server's imports quicker, since they are most of the time that it takes to start.

A module is imported on first use if it is slow and only some servers need it: an optional extra,
a store's client, metrics, globs, and gRPC, which a supervisor does not speak. A test lists them.
"""

import contextlib
import gc
import importlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from shardwire_server.config.spec import DatasetSpec


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Imports leave little garbage, and looking for it takes a tenth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def imported_while_waiting(module: str, specs: Iterable[DatasetSpec]) -> Iterator[None]:
    """Surrounds the opening of these datasets, and imports a module if that waits for a store.

    Beside a thread that does not wait, an import would only pass the GIL back and forth.
    """
    with ThreadPoolExecutor(1, "shardwire-import") as thread:
        if any(spec.names_store for spec in specs):
            thread.submit(importlib.import_module, module)  # whose user meets any error again
        yield
