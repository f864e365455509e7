"""Makes sources and servers on this machine: the library's one use of the server package."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO

from shardwire.entry.instructions import FileInstruction, instructions_in, runs_of
from shardwire.entry.open_files import OnDisk, is_open_file
from shardwire.sources.kinds import source_for
from shardwire.sources.source import Source
from shardwire.transport import Fetch
from shardwire.transport.cluster.retry import DEFAULT_TIMEOUT_SECONDS, Patience, checked_seconds
from shardwire.views.dataset import DatasetView
from shardwire_core.arguments import absolute_path
from shardwire_core.backoff import Backoff
from shardwire_core.errors import UnavailableError
from shardwire_core.progress import if_long
from shardwire_protos.fetch import Records, read_selection
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.config.settings import Settings, parse_size
from shardwire_server.config.spec import DatasetSpec, PathLike, Paths, spec_from_value
from shardwire_server.formats import FORMATS, choose_format
from shardwire_server.formats.reader import Host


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
        folder = absolute_path((file and file.folder) or cache_dir)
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
