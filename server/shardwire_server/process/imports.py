"""Makes a server's imports quicker, since they are most of the time that it takes to start.

Two threads that import only pass the GIL back and forth. So imports run beside what needs no GIL:
parsing certificates, and waiting for a store. This affects the whole process, so `open` does not.
"""

import contextlib
import gc
import importlib
import ssl
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from shardwire_server.config.spec import DatasetSpec


@contextlib.contextmanager
def quick_imports(specs: Iterable[DatasetSpec]) -> Iterator[None]:
    """Surrounds the imports of a process that is about to serve these datasets."""
    gc.disable()  # imports leave little garbage, and looking for it takes a tenth of their time
    with ThreadPoolExecutor(1, "shardwire-certificates") as thread:
        if any(spec.names_store for spec in specs):
            with contextlib.suppress(ImportError), _certificates_loaded_by(thread):
                importlib.import_module("aiohttp")  # if it is missing, opening names the extra
        yield
    gc.freeze()
    gc.enable()


@contextlib.contextmanager
def imported_while_waiting(module: str, specs: Iterable[DatasetSpec]) -> Iterator[None]:
    """Surrounds the opening of these datasets, and imports a module if that waits for a store."""
    with ThreadPoolExecutor(1, "shardwire-import") as thread:
        if any(spec.names_store for spec in specs):
            thread.submit(importlib.import_module, module)  # whose user meets any error again
        yield


@contextlib.contextmanager
def _certificates_loaded_by(thread: Executor) -> Iterator[None]:
    """aiohttp's import parses the system's certificates twice, which is nearly half of its time."""
    load = ssl.SSLContext.set_default_verify_paths
    ssl.SSLContext.set_default_verify_paths = lambda context: thread.submit(load, context)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        del ssl.SSLContext.set_default_verify_paths  # which uncovers the inherited one
