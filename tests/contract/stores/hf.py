import contextlib

from contract.registry import Store
from support.web_servers import hub


@contextlib.contextmanager
def running():
    with hub() as server:
        yield Store(server.ROOT, server.commit, server.options, server.environment)
