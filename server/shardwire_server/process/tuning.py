"""Sets what is global to a process that serves, and which `open` must leave alone in a user's."""

import contextlib
import logging

from shardwire_server.storage import disk_cache
from shardwire_server.storage.local import mapping


def prepare_process(workers: int = 1) -> None:
    """Tunes this process for serving. Call it before any dataset is opened."""
    mapping.install_guard()
    disk_cache.act_as_server(workers)
    # gRPC logs a traceback when a client hangs up just as its reply is sent.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not record.getMessage().startswith("ExecuteBatchError")
    )
    # Stops glibc from returning each message's pages, which the next must then fault in again.
    with contextlib.suppress(AttributeError):  # other C libraries have no mallopt
        mapping.libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        mapping.libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
        mapping.libc.mallopt(-8, 1)  # M_ARENA_MAX: or each thread keeps freed messages of its own
