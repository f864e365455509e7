"""Makes a server's imports quicker, since they are most of the time that it takes to start.

A module is imported on first use if it is slow and only some servers need it: an optional extra,
a store's client, metrics, globs, and gRPC, which a supervisor does not speak. A test lists them.
"""

import contextlib
import gc
import importlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses garbage collection, which takes a tenth of the time of imports and finds little."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def imported_meanwhile(modules: Iterable[str]) -> Iterator[None]:
    """Imports on a thread. That pays only beside a block that waits, as both need the GIL."""
    with ThreadPoolExecutor(1, "shardwire-import") as thread:
        for module in modules:
            thread.submit(importlib.import_module, module)  # whose user meets any error again
        yield
