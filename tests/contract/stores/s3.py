import contextlib
from functools import partial

from contract.registry import Store


@contextlib.contextmanager
def running():
    from support import stores  # which needs the extra

    with stores.seaweed() as server:
        bucket = server.bucket()
        environment = stores.environment(server.endpoint)
        yield Store(f"s3://{bucket}", partial(server.put, bucket), server.options, environment)
