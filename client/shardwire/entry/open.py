"""Makes a Source that reads files in this process, with the server's formats and storage."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO

from shardwire.entry.instructions import FileInstruction, instructions_in, runs_of
from shardwire.entry.open_files import OnDisk, is_open_file
from shardwire.sources.kinds import source_for
from shardwire.sources.source import Source
from shardwire.transport.cluster.retry import DEFAULT_TIMEOUT_SECONDS, checked_seconds
from shardwire.transport.in_process import InProcess
from shardwire.views.damage import OnDamage, check_on_damage
from shardwire_core.arguments import absolute_path, parse_size
from shardwire_core.progress import if_long
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.config.settings import Settings
from shardwire_server.config.spec import PathLike, Paths, spec_from_value
from shardwire_server.formats import OPEN_FILE_FORMAT
from shardwire_server.formats.choice import choose_format, format_by_suffix
from shardwire_server.formats.format import Host
from shardwire_server.storage.listing import Listing


def open(
    paths: Paths | BinaryIO | FileInstruction | Iterable[FileInstruction],
    *,
    format: str | None = None,
    allow_pickle: bool = False,
    cache_dir: PathLike | None = None,
    cache_size: str | int = Settings.cache_size,
    memory_cache_size: str | int = Settings.memory_cache_size,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    on_damage: OnDamage | None = None,
    **options: object,
) -> Source:
    """Opens files in this process, as the same `Source` that `connect` gives.

    ```python
    source = shardwire.open("data/train@8.bagz")
    ```

    An open binary file is read whole, whatever its position, and is left open. It holds pickles
    unless `format` or its suffix says otherwise. One without a path of its own, such as a
    `BytesIO` or a `gzip.open`, is copied to a temporary folder that lasts as long as the source,
    so keep the source while workers use pickled copies of it.

    Args:
        paths: A file, a folder, a glob, a sharded name, a snapshot or a list of these, on a disk or
            in a store. Or one open binary file that can seek. Or file instructions, as Grain and
            TFDS make them: objects with `filename`, `skip` and `take` (-1 for all the rest).
        format: The format's name, where the files' suffixes do not tell it.
        allow_pickle: Loads pickles of any class, which lets the data run code here.
        cache_dir: Where indexes and data from stores are kept. By default `SHARDWIRE_CACHE_DIR`,
            or `~/.cache/shardwire`.
        cache_size: The most that the cache may take on disk, in bytes or as in `"10GiB"`.
        memory_cache_size: The most that decoded pages of tables may take in memory.
        timeout: Seconds that a read keeps retrying a store or a disk that is down.
        on_damage: `on_damage(error)` returns a substitute for a damaged record, which is logged and
            counted. By default the `CorruptDataError` is raised.
        **options: The options of the format and of the store.
    """
    check_on_damage(on_damage)

    def listing_of(paths: object) -> Listing:
        return Listing(spec_from_value({"paths": paths, "format": format, **options}))

    def opened(paths: object, file: OnDisk | None = None) -> Source:
        folder = absolute_path((file and file.folder) or cache_dir)
        host = Host(
            if_long,
            cache_dir=folder,
            cache_size=parse_size(cache_size),
            memory_cache_size=parse_size(memory_cache_size),
        )
        listing, seconds = listing_of(paths), checked_seconds("timeout", timeout)
        opener = partial(Dataset, listing.spec.default_name, listing, host)
        transport = InProcess(opener, seconds, keep=file)
        return source_for(
            transport.description, transport, allow_pickle, None, on_damage, transport.folder
        )

    if is_open_file(paths):
        file = OnDisk(paths)
        if format is None and not format_by_suffix(file.path):
            format = OPEN_FILE_FORMAT.name
        return opened(file.path, file)
    listed = list(paths) if isinstance(paths, Iterator) else paths  # it is looked at twice
    if not (instructions := instructions_in(listed)):
        return opened(listed)
    listings = [listing_of(instruction.filename) for instruction in instructions]
    shards = [len(choose_format(each).list_files(each).shards) for each in listings]
    whole = opened([instruction.filename for instruction in instructions])
    return whole._picked(runs_of(instructions, shards, whole.shard_map))
