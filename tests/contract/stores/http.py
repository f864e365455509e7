import contextlib
import os

from contract.registry import Store
from support.web_servers import WebServer

ALSO = ("https",)


@contextlib.contextmanager
def running():
    with WebServer() as server:
        environment = {"NETRC": os.devnull, "no_proxy": "127.0.0.1"}
        yield Store(server.url, server.files.update, {}, environment, lists=False)
