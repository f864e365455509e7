"""Opens the files of a table: agrees on one schema, chooses columns, and filters rows once."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwire_core.arrays import starts_of
from shardwire_core.errors import ConfigError, CorruptDataError, ShardwireError, unknown_name
from shardwire_core.per_process import PerProcess
from shardwire_core.progress import Advance
from shardwire_core.tables.codecs import listed, parse_codecs
from shardwire_core.tables.tensors import tensor_of
from shardwire_core.tables.types import DifferentTypes, fields_in, united
from shardwire_protos.description import shard_fingerprint_of
from shardwire_server.formats.format import Host, Opened, Part, Reader, Stored
from shardwire_server.formats.indexes import Emit, Indexes, Notes, load_indexes
from shardwire_server.formats.stream import Stream
from shardwire_server.formats.tables import COMMON_METADATA, TableOptions, where
from shardwire_server.formats.tables.blocks import table_blocks
from shardwire_server.formats.tables.filtering import kept_rows
from shardwire_server.formats.tables.page_cache import PageCache
from shardwire_server.formats.tables.partitions import are_numbers, partitions
from shardwire_server.formats.tables.row_numbers import WithRowNumbers
from shardwire_server.formats.tables.rows import RowReader, Shard, TableFile
from shardwire_server.formats.tables.sharing import shares_pages
from shardwire_server.formats.tables.where import Tree
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import Files, each_file, sample

_UNISCHEMA_KEY = b"dataset-toolkit.unischema.v1"

_F = TypeVar("_F", bound=TableFile)

# All the tables of a process share one cache, and so its bound.
_caches: PerProcess[dict[tuple[object, ...], PageCache]] = PerProcess()


def open_table(
    part: Part[TableOptions],
    open_file: Callable[[str, int, Callable[[int, int], bytes]], _F],
    settings: Mapping[str, object],
    reconcile: Callable[[list[_F], Sequence[str] | None], None] | None = None,
    *,
    files: Files | None = None,
    constants: dict[str, dict[str, pa.Scalar]] | None = None,
    names: list[str] | None = None,
    in_place: Callable[[list[Shard], pa.Schema, Files | None], Reader | None] | None = None,
) -> Opened:
    """Opens the held files with `open_file(path, size, read)`, as one table.

    `settings` are the format's own options that change values, each false at its default.
    `reconcile(files, columns)` may change the files' schemas before they are compared.
    A format may have opened the `files` already, and may know better than they and their folders
    the `constants` of each path and the `names` of the columns. `in_place(shards, schema, kept)`
    may give a reader that needs no decoded pages.
    """
    options, host, paths, every = part.options, part.host, part.paths, part.files.shards
    outer = (
        _columns(options.outer_partitions, "outer_partitions") if options.outer_partitions else []
    )
    files, constants = files or part.open(paths), constants or partitions(every, outer)
    columns = names if options.columns is None else _columns(options.columns)
    tree = None if options.where is None else where.parse(options.where)

    def open_shard(files: Files, at: int) -> tuple[Shard, _F, bytes]:
        path, sampled = files.paths[at], sample(files, at)
        file = open_file(path, int(files.sizes[at]), lambda *span: files.read(at, [span])[0])
        added = {k: v for k, v in constants[path].items() if k not in file.schema.names}
        return Shard(file, added, shard_fingerprint_of(sampled)), file, sampled

    opened = each_file(files, lambda at: open_shard(files, at), host.progress)
    shards, seen = [shard for shard, _, _ in opened], list(zip(paths, opened, strict=True))
    if shards and paths[0] != every[0]:
        # The first file decides the order of columns, which fingerprints hold, for every server.
        with contextlib.suppress(ShardwireError):  # its holder says what is wrong with it
            seen.insert(0, (every[0], open_shard(part.open(every[:1]), 0)))
    if reconcile:
        read = columns and [*columns, *(where.columns_in(tree) if tree else ())]
        reconcile([file for _, (_, file, _) in seen], read)
    known = [(path, shard) for path, (shard, _, _) in seen]
    schema = _schema(known, columns)
    details = {"schema": schema.serialize().to_pybytes()}
    # Fingerprints do not hold these options, so clients compare them here.
    chosen = {**settings, "text_partitions": options.text_partitions}
    details |= {key: str(value).encode() for key, value in chosen.items() if value}
    if options.codecs is not None:
        stored = [*shards[0].file.schema.names, *shards[0].constants] if shards else None
        codecs = parse_codecs(options.codecs, stored)
        details["codecs"] = json.dumps(codecs, sort_keys=True).encode()
    elif unischema := _unischema(part):
        details["unischema"] = unischema
    kept = None
    if tree and shards:
        numbers = [] if options.text_partitions else _written_numbers(constants, shards)
        tested = _schema(known, where.columns_in(tree))
        kept = _filter(files, shards, tested, tree, numbers, str(settings), host)
    lengths = kept.counts if kept else np.array([s.file.page_rows.sum() for s in shards], int)
    # Not the schema's own bytes, which may differ from one pyarrow to the next.
    shared = [json.dumps([schema.names, tree], default=str).encode()]
    shared += [details.get("codecs", b""), details.get("unischema", b"")]
    fingerprints = np.zeros(len(shards), np.uint64)
    for at, (shard, _, sampled) in enumerate(opened):
        added = json.dumps({k: value.as_py() for k, value in shard.constants.items()}, default=str)
        fingerprints[at] = shard_fingerprint_of(sampled, added.encode(), *shared)
    blocks = table_blocks(shards, files.sizes, schema.names, kept)
    pages = sum(len(shard.file.page_rows) for shard in shards)
    cache = functools.partial(_page_cache, host, int(blocks.sizes.sum()), pages)
    rows = kept.files if kept else None
    reader = in_place(shards, schema, rows) if in_place else None
    reader = reader or RowReader(files, shards, schema, rows, cache, str(settings))
    stored_in = (Stored.in_order(files),)
    return Opened(
        WithRowNumbers(reader, rows) if rows else reader,
        lengths,
        files.sizes,
        fingerprints,
        {"rows": lengths} if tree else {},
        details,
        units=("rows",) if tree else (),
        stored=stored_in,
        blocks=blocks,
    )


def _columns(value: object, option: str = "columns") -> list[str]:
    names = listed(option, value) if isinstance(value, str) else value
    if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
        return list(dict.fromkeys(names))
    raise ConfigError(f"The option {option!r} is a list of names, such as 'a,b', not {value!r}.")


def _schema(shards: Sequence[tuple[str, Shard]], names: list[str] | None) -> pa.Schema:
    """Returns the named columns, or all, in types that hold the values of every file.

    Types may differ in form, as `string` and `large_string` do, but nothing else is widened.
    """
    agreed: dict[str, tuple[pa.Field, str]] = {}
    for path, shard in shards:
        fields = {field.name: field for field in shard.file.schema}
        fields |= {name: pa.field(name, value.type) for name, value in shard.constants.items()}
        for name in set(names or ()) - fields.keys():
            raise unknown_name("column", name, fields, f" in {path}")
        if agreed and not names:
            for name in sorted(fields.keys() ^ agreed.keys()):
                raise ConfigError(
                    f"The schemas of {shards[0][0]} and {path} disagree: only one has {name!r}. "
                    "The option 'columns' can leave it out."
                )
        for name in names or fields:
            field, first = agreed.setdefault(name, (fields[name], path))
            if field.equals(fields[name], check_metadata=True):
                continue
            try:
                both = united(field, fields[name])
            except DifferentTypes:
                one, other = map(_described, (field, fields[name]))
                advice = (
                    " The option flat_tensors ignores shapes." if "shape" in one + other else ""
                )
                raise ConfigError(
                    f"The schemas of {first} and {path} disagree: the column {name!r} is {one} in "
                    f"one and {other} in the other.{advice * (field.type == fields[name].type)}"
                ) from None
            agreed[name] = both, first if both.type == field.type else path
    if shards and not agreed:
        raise ConfigError(f"{shards[0][0]} has no columns.")
    return pa.schema([field for field, _ in agreed.values()])


def _described(field: pa.Field) -> str:
    tensors = filter(None, (tensor_of(inner) for inner in fields_in(field) if inner.metadata))
    return str(field.type) + "".join(f" of the shape {tensor.shape}" for tensor in tensors)


def _written_numbers(
    constants: dict[str, dict[str, pa.Scalar]], shards: Sequence[Shard]
) -> list[str]:
    """Returns the partition columns that are text, but whose every value is a number."""
    return [
        name
        for name, value in shards[0].constants.items()
        if pa.types.is_string(value.type)
        and all(name in shard.constants for shard in shards)
        and are_numbers(each[name].as_py() for each in constants.values())
    ]


def _unischema(part: Part[TableOptions]) -> bytes | None:
    """Returns Petastorm's pickle of the codecs, which only clients read."""
    path = next(filter(part.listing.exists, part.side_paths(COMMON_METADATA)), None)
    if not path:
        return None
    files = part.open([path])
    stream = Stream(int(files.sizes[0]), lambda *span: files.read(0, [span])[0])
    try:
        metadata: dict[bytes, bytes] = pq.read_metadata(stream).metadata or {}
    except (pa.ArrowException, OSError) as error:
        raise CorruptDataError(f"{path} is cut, damaged or not Parquet: {error!s:.300}") from None
    return metadata.get(_UNISCHEMA_KEY)


def _filter(
    files: Files,
    shards: list[Shard],
    schema: pa.Schema,
    tree: Tree,
    numbers: list[str],
    reading: str,
    host: Host,
) -> Indexes:
    empty = [pa.nulls(0, type) for type in schema.types]
    kept_rows(tree, pa.RecordBatch.from_arrays(empty, schema=schema), numbers)

    def scan(at: int, emit: Emit, advance: Advance) -> Notes:
        shard, page = shards[at], 0
        first_rows = starts_of(shard.file.page_rows)
        while page < len(first_rows) - 1:
            for batch in shard.read(shard.file.decoded_with(page), schema):
                emit(first_rows[page] + kept_rows(tree, batch, numbers))
                advance(int(files.sizes[at]) * len(batch) // max(1, int(first_rows[-1])))
                page += 1
        return {}

    recipe = f"where {tree!r} {schema.types} {numbers} {reading}"
    recipes = [f"{recipe} {list(map(shard.constants.get, schema.names))}" for shard in shards]
    return load_indexes(files, recipes, scan, host)


def _page_cache(host: Host, size: int, pages: int) -> tuple[PageCache, bool]:
    caches, key = _caches.get(dict), (host.cache_dir, host.cache_size, host.memory_cache_size)
    if key not in caches:
        disk = functools.cache(functools.partial(disk_cache, host.cache_dir, host.cache_size))
        caches.setdefault(key, PageCache(host.memory_cache_size, disk))
    return caches[key], shares_pages(host, caches[key].disk(), size, pages)
