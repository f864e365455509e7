import contextlib
from functools import partial

from contract.registry import Store

ALSO = ("abfs", "abfss")


@contextlib.contextmanager
def running():
    from support import azurite  # which needs the extra

    with azurite.running() as server:
        name = server.container()
        yield Store(f"az://{name}", partial(server.put, name), server.options, server.environment)
