"""Starts a server in a child process."""

import atexit
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module

from shardwire_core.arguments import absolute_path, checked_flag, is_set, parse_size
from shardwire_core.errors import ConfigError
from shardwire_core.secrets import Pem
from shardwire_server.config.access import Guard
from shardwire_server.config.placement import Placement
from shardwire_server.config.settings import Settings
from shardwire_server.config.spec import PathLike, Paths, checked_name, spec_from_value
from shardwire_server.process.child import Child


def serve(
    datasets: Mapping[str, Paths | Mapping[str, object]],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    workers: int = 1,
    part: str | None = None,
    replicas: int = 1,
    present_only: bool = False,
    memory: str | int = Settings.memory,
    cache_dir: PathLike | None = None,
    cache_size: str | int = Settings.cache_size,
    memory_cache_size: str | int = Settings.memory_cache_size,
    token: str | None = None,
    token_file: PathLike | None = None,
    tls_cert: Pem | None = None,
    tls_key: Pem | None = None,
    tls_client_ca: Pem | None = None,
    allow_anonymous: bool | None = None,
    direct: bool = True,
    direct_port: int = 0,
    metrics_port: int | None = None,
    log_format: str = Settings.log_format,
    log_level: str = Settings.log_level,
) -> "Server":
    """Starts a server in a child process, on a free port, and returns once it can answer.

    ```python
    with shardwire.serve({"train": "data/train@8.bagz"}) as server:
        source = shardwire.connect(server.endpoint, "train")
    ```

    `datasets` maps each name to its paths, or to a dict of `paths`, `format` and options. The other
    arguments are the flags of `shardwire serve`, with `token` for the token itself and
    `direct=False` for `--no-direct`. Those from `token` to `allow_anonymous` default to that
    command's variables, such as `SHARDWIRE_TOKEN`.
    """
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError(
            f"serve takes datasets by name, as in {{'train': 'train@8.bagz'}}, not {datasets!r}."
        )
    specs = {checked_name(name): spec_from_value(value) for name, value in datasets.items()}
    placement = Placement.parse(part, replicas, present_only)
    if allow_anonymous is None:
        allow_anonymous = is_set("SHARDWIRE_ALLOW_ANONYMOUS")
    allow_anonymous = checked_flag("allow_anonymous", allow_anonymous)
    settings = Settings(
        host,
        port,
        workers,
        placement,
        parse_size(memory),
        drain_seconds=0,
        cache_dir=absolute_path(cache_dir),
        cache_size=parse_size(cache_size),
        memory_cache_size=parse_size(memory_cache_size),
        guard=Guard.read(token, token_file, tls_cert, tls_key, tls_client_ca, allow_anonymous),
        direct=direct,
        direct_port=direct_port,
        metrics_port=metrics_port,
        log_format=log_format,
        log_level=log_level,
    )
    return Server(Child(specs, settings))


class Server(AbstractContextManager["Server"]):
    """A server in a child process. It runs until `close`, or until this process ends in any way.

    Attributes:
        endpoint: Its `HOST:PORT`.
        metrics_endpoint: The `HOST:PORT` of its metrics, or `None` without `metrics_port`.
        pid: Its process id.
    """

    def __init__(self, child: Child) -> None:
        self.pid = child.process.pid
        self._child = child
        atexit.register(child.stop)
        try:
            # The caller is about to connect, and would then wait for these imports.
            listening = child.listening(partial(import_module, "shardwire.entry.connect"))
        except BaseException:
            self.close()
            raise
        self.endpoint, self.metrics_endpoint = listening.endpoint, listening.metrics

    def __repr__(self) -> str:
        return f"Server({self.endpoint!r})"

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets running calls finish, and waits for the process to end."""
        self._child.stop()
        atexit.unregister(self._child.stop)
