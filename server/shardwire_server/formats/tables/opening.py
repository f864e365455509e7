"""Opens the files of a table: agrees on one schema, chooses columns, and filters rows once."""

import functools
import json
import posixpath
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from shardwire_protos.arrays import Ints, starts_of
from shardwire_protos.codecs import parse_codecs
from shardwire_protos.description import shard_fingerprint_of
from shardwire_protos.errors import ConfigError, unknown_name
from shardwire_protos.per_process import PerProcess
from shardwire_server.config import DatasetSpec
from shardwire_server.formats.carbon.file import CarbonFile
from shardwire_server.formats.indexes import Indexes, Notes, load_indexes
from shardwire_server.formats.reader import Host, Opened, Stored
from shardwire_server.formats.tables import where
from shardwire_server.formats.tables.filtering import kept_rows
from shardwire_server.formats.tables.page_cache import PageCache
from shardwire_server.formats.tables.parquet import ParquetFile
from shardwire_server.formats.tables.partitions import partitions
from shardwire_server.formats.tables.rows import RowReader, Shard
from shardwire_server.progress import Advance
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import Files, each_file, sample

_UNISCHEMA_FILE, _UNISCHEMA_KEY = "_common_metadata", b"dataset-toolkit.unischema.v1"

# All the tables of a process share one cache, and so its bound.
_caches: PerProcess[dict[tuple[object, ...], PageCache]] = PerProcess()


def open_table(
    format: str, spec: DatasetSpec, paths: Sequence[str], every: Sequence[str], host: Host
) -> Opened:
    """`paths` are the files to hold, among `every` file of the table."""
    files, constants = host.open_files(spec, paths), partitions(every)
    text, declared = spec.options.get("where"), spec.options.get("codecs")
    tree = None if text is None else where.parse(text)

    def open_shard(at: int) -> tuple[Shard, bytes]:
        file = (CarbonFile if format == "carbon" else ParquetFile)(*_ranges_of(files, at))
        added = {k: v for k, v in constants[paths[at]].items() if k not in file.schema.names}
        sampled = sample(files, at)
        return Shard(file, added, shard_fingerprint_of(sampled)), sampled

    opened = each_file(files, open_shard, host.progress)
    shards = [shard for shard, _ in opened]
    schema = _schema(shards, paths, _columns(spec))
    details = {"schema": schema.serialize().to_pybytes()}
    if declared is not None:
        codecs = parse_codecs(declared, _schema(shards, paths, None).names if shards else None)
        details["codecs"] = json.dumps(codecs, sort_keys=True).encode()
    elif unischema := _unischema(spec, every[0], len(constants[every[0]]), host):
        details["unischema"] = unischema
    kept = _filter(files, shards, tree, host) if tree and shards else None
    lengths = kept.counts if kept else [shard.file.page_rows.sum() for shard in shards]
    # Not the schema's own bytes, which may differ from one pyarrow to the next.
    settings = [json.dumps([schema.names, tree], default=str).encode()]
    settings += [details.get("codecs", b""), details.get("unischema", b"")]
    fingerprints = [
        shard_fingerprint_of(sampled, _constants_text(shard).encode(), *settings)
        for shard, sampled in opened
    ]
    reader = RowReader(
        files, shards, schema, kept.files if kept else None, functools.partial(_page_cache, host)
    )
    return Opened(
        reader,
        np.array(lengths, np.int64),
        files.sizes,
        np.array(fingerprints, np.uint64),
        {},
        details,
        stored=(Stored.in_order(files),),
    )


def _ranges_of(files: Files, at: int) -> tuple[str, int, Callable[[int, int], bytes]]:
    return files.paths[at], int(files.sizes[at]), lambda *span: files.read(at, [span])[0]


def _constants_text(shard: Shard) -> str:
    return json.dumps({name: value.as_py() for name, value in shard.constants.items()})


def _columns(spec: DatasetSpec) -> list[str] | None:
    value = spec.options.get("columns")
    if value is None:
        return None
    names = (
        [name.strip() for name in value.split(",") if name.strip()]
        if isinstance(value, str)
        else value
    )
    if (
        not isinstance(names, list | tuple)
        or not names
        or not all(isinstance(n, str) for n in names)
    ):
        raise ConfigError(f"The option 'columns' is a list of names, such as 'a,b', not {value!r}.")
    return list(dict.fromkeys(names))


def _schema(shards: Sequence[Shard], paths: Sequence[str], names: list[str] | None) -> pa.Schema:
    """The named columns, or all. One that is nothing but nulls in a file agrees with any type."""
    agreed: dict[str, tuple[pa.DataType, str]] = {}
    for shard, path in zip(shards, paths, strict=True):
        types = dict(zip(shard.file.schema.names, shard.file.schema.types, strict=True))
        types |= {name: value.type for name, value in shard.constants.items()}
        for name in set(names or ()) - types.keys():
            raise unknown_name("column", name, types, f" in {path}")
        if agreed and not names:
            for name in sorted(types.keys() ^ agreed.keys()):
                raise ConfigError(
                    f"The schemas of {paths[0]} and {path} disagree: only one has {name!r}. "
                    "The option 'columns' can leave it out."
                )
        for name in names or types:
            type, first = agreed.setdefault(name, (types[name], path))
            if pa.types.is_null(type):
                agreed[name] = types[name], path
            elif types[name] != type and not pa.types.is_null(types[name]):
                raise ConfigError(
                    f"The schemas of {first} and {path} disagree: the column {name!r} is {type} in "
                    f"one and {types[name]} in the other."
                )
    if shards and not agreed:
        raise ConfigError(f"{paths[0]} has no columns.")
    return pa.schema([(name, type) for name, (type, _) in agreed.items()])


def _unischema(spec: DatasetSpec, first: str, depth: int, host: Host) -> bytes | None:
    """Petastorm's pickle, untouched, from the folder above any partitions. Clients read it."""
    folder = first
    for _ in range(depth + 1):
        folder = posixpath.dirname(folder)
    path = spec.places.beside(first, posixpath.join(folder, _UNISCHEMA_FILE))
    if not spec.places.exists(path):
        return None
    file = ParquetFile(*_ranges_of(host.open_files(spec, [path]), 0))
    pickled: bytes | None = (file.metadata.metadata or {}).get(_UNISCHEMA_KEY)
    return pickled


def _filter(files: Files, shards: Sequence[Shard], tree: where.Tree, host: Host) -> Indexes:
    schema = _schema(shards, files.paths, where.columns_in(tree))
    kept_rows(tree, pa.RecordBatch.from_pylist([], schema))

    def scan(at: int, emit: Callable[[Ints], None], advance: Advance) -> Notes:
        shard, page = shards[at], 0
        first_rows = starts_of(shard.file.page_rows)
        while page < len(first_rows) - 1:
            for batch in shard.read(shard.file.decoded_with(page), schema):
                emit(first_rows[page] + kept_rows(tree, batch))
                advance(int(files.sizes[at]) * len(batch) // max(1, int(first_rows[-1])))
                page += 1
        return {}

    return load_indexes(files, lambda at: f"where {tree!r} {schema.types}", scan, host)


def _page_cache(host: Host) -> PageCache:
    caches, key = _caches.get(dict), (host.cache_dir, host.cache_size, host.memory_cache_size)
    if key not in caches:
        disk = functools.cache(functools.partial(disk_cache, host.cache_dir, host.cache_size))
        caches.setdefault(key, PageCache(host.memory_cache_size, disk))
    return caches[key]
