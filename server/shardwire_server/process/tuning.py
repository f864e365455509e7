"""Sets what is global to a process that serves, and which `open` must leave alone in a user's."""

import logging

from shardwire_core.native import _loops
from shardwire_server.storage import disk_cache


def prepare_process(workers: int = 1) -> None:
    """Tunes this process for serving. Call it before any dataset is opened."""
    disk_cache.act_as_server(workers)
    # gRPC logs a traceback when a client hangs up just as its reply is sent.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not record.getMessage().startswith("ExecuteBatchError")
    )
    # Stops glibc from returning each message's pages, which the next must then fault in again.
    # With more than one arena, each thread would keep freed messages of its own.
    _loops.tune_malloc(32 << 20, 256 << 20, 1)
