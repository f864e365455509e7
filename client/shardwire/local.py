"""Makes sources and servers on this machine: the library's one use of the server package."""

import atexit
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO, Self

from shardwire.arguments import checked_flag, is_set
from shardwire.instructions import FileInstruction, instructions_in, runs_of
from shardwire.kinds import source_for
from shardwire.open_files import OnDisk, is_open_file
from shardwire.source import Source
from shardwire.transport import Fetch
from shardwire.transport.retry import DEFAULT_TIMEOUT_SECONDS, Backoff, Patience, checked_seconds
from shardwire.view import DatasetView
from shardwire_protos.errors import ConfigError, UnavailableError
from shardwire_protos.packing import Records, read_selection
from shardwire_protos.secrets import Pem
from shardwire_server.child import Child
from shardwire_server.config import DatasetSpec, PathLike, Paths, checked_name, spec_from_value
from shardwire_server.dataset import Dataset
from shardwire_server.formats import FORMATS, choose_format
from shardwire_server.formats.reader import Host
from shardwire_server.guard import Guard
from shardwire_server.placement import Placement
from shardwire_server.progress import if_long
from shardwire_server.settings import Settings, parse_size


def open(
    paths: Paths | BinaryIO | FileInstruction | Iterable[FileInstruction],
    *,
    format: str | None = None,
    allow_pickle: bool = False,
    cache_dir: PathLike | None = None,
    cache_size: str | int = Settings.cache_size,
    memory_cache_size: str | int = Settings.memory_cache_size,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    **options: object,
) -> Source:
    """Reads files in this process, as the same Source that `connect` gives.

    source = shardwire.open("data/train@8.bagz")
    """

    def spec_for(paths: object) -> DatasetSpec:
        return spec_from_value({"paths": paths, "format": format, **options})

    def opened(paths: object, file: OnDisk | None = None) -> Source:
        folder = _absolute((file and file.folder) or cache_dir)
        host = Host(
            if_long,
            cache_dir=folder,
            cache_size=parse_size(cache_size),
            memory_cache_size=parse_size(memory_cache_size),
        )
        transport = _InProcess(spec_for(paths), host, checked_seconds("timeout", timeout), file)
        return source_for(DatasetView(transport.description, transport, allow_pickle))

    if is_open_file(paths):
        file = OnDisk(paths)
        suffixes = tuple(suffix for each in FORMATS.values() for suffix in each.suffixes)
        if format is None and not file.path.lower().endswith(suffixes):
            format = "pickle"
        return opened(file.path, file)
    listed = list(paths) if isinstance(paths, Iterator) else paths  # it is looked at twice
    if not (instructions := instructions_in(listed)):
        return opened(listed)
    specs = [spec_for(instruction.filename) for instruction in instructions]
    shards = [len(FORMATS[choose_format(spec)].list_shards(spec)) for spec in specs]
    whole = opened([instruction.filename for instruction in instructions])
    return whole._picked(runs_of(instructions, shards, whole.shard_map))


def _absolute(path: PathLike | None) -> str | None:
    return None if path is None else os.path.abspath(os.path.expanduser(path))


class _InProcess:
    """The transport of `open`. A forked child shares the open files; others open them again."""

    def __init__(self, spec: DatasetSpec, host: Host, timeout: float, file: OnDisk | None) -> None:
        self._spec, self._host, self._timeout = spec, host, timeout
        self._file = file  # whose copy lasts as long as it is referred to
        self._dataset: Dataset | None = None
        self.description = self._opened().description

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}

    def fetch(self, fetch: Fetch) -> Records:
        request = fetch.request(self.description)
        patience, backoff = Patience(self._timeout), Backoff()
        while True:
            try:
                return fetch.decode(read_selection(self._opened().select(request)))
            except UnavailableError as error:  # a store or a network disk may come back
                if patience.left <= 0 or fetch.cancelled.wait(backoff.next()):
                    raise
                fetch.counters.add(retries=1)
                patience.log_wait(self.description.name, partial(str.rstrip, str(error), "."))

    def close(self) -> None:
        self._dataset = None

    def _opened(self) -> Dataset:
        dataset = self._dataset
        if dataset is None:
            dataset = self._dataset = Dataset(self._spec.default_name, self._spec, self._host)
        return dataset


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

        with shardwire.serve({"train": "data/train@8.bagz"}) as server:
            source = shardwire.connect(server.endpoint, "train")

    The other arguments are the flags of `shardwire serve`. Those from `token` to `allow_anonymous`
    default to its variables, such as SHARDWIRE_TOKEN.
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
        cache_dir=_absolute(cache_dir),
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


class Server:
    """A server in a child process. It runs until `close`, or until this process ends."""

    def __init__(self, child: Child) -> None:
        self.pid = child.process.pid
        self._child = child
        atexit.register(child.stop)
        try:
            listening = child.listening()
        except BaseException:
            self.close()
            raise
        self.endpoint, self.metrics_endpoint = listening.endpoint, listening.metrics

    def __repr__(self) -> str:
        return f"Server({self.endpoint!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets running calls finish, and waits for the process to end."""
        self._child.stop()
        atexit.unregister(self._child.stop)
