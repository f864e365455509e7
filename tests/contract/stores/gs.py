import contextlib
from functools import partial

from contract.registry import Store


@contextlib.contextmanager
def running():
    from support import stores  # which needs the extra

    with stores.seaweed() as server:
        server.publish(bucket := server.bucket())
        options = {"endpoint_url": server.endpoint, "anonymous": True}
        yield Store(
            f"gs://{bucket}", partial(server.put, bucket), options, {"no_proxy": "127.0.0.1"}
        )
