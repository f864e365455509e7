"""Opens the files of a table: agrees on one schema, chooses columns, and filters rows once."""

import contextlib
import functools
import json
import posixpath
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError, ShardwireError, unknown_name
from shardwire_core.per_process import PerProcess
from shardwire_core.progress import Advance
from shardwire_core.tables.codecs import listed, parse_codecs
from shardwire_core.tables.tensors import tensor_of
from shardwire_core.tables.types import DifferentTypes, fields_in, united
from shardwire_protos.description import shard_fingerprint_of
from shardwire_server.config import options
from shardwire_server.formats.carbon.file import CarbonFile
from shardwire_server.formats.indexes import Indexes, Notes, load_indexes
from shardwire_server.formats.reader import Host, Opened, Stored
from shardwire_server.formats.tables import int96, where
from shardwire_server.formats.tables.filtering import kept_rows
from shardwire_server.formats.tables.page_cache import PageCache
from shardwire_server.formats.tables.parquet import ParquetFile
from shardwire_server.formats.tables.partitions import are_numbers, partitions
from shardwire_server.formats.tables.rows import RowReader, Shard
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import Files, each_file, sample
from shardwire_server.storage.listing import Listing

_UNISCHEMA_FILE, _UNISCHEMA_KEY = "_common_metadata", b"dataset-toolkit.unischema.v1"

# All the tables of a process share one cache, and so its bound.
_caches: PerProcess[dict[tuple[object, ...], PageCache]] = PerProcess()


def open_table(
    format: str, listing: Listing, paths: Sequence[str], every: Sequence[str], host: Host
) -> Opened:
    """`paths` are the files to hold, among `every` file of the table."""
    files, constants = host.open_files(listing, paths), partitions(every)
    text, declared = listing.options.get("where"), listing.options.get("codecs")
    tree = None if text is None else where.parse(text)

    unit, flat = (
        options.choice(listing.options, "int96_unit", int96.UNITS),
        options.flag(listing.options, "flat_tensors"),
    )
    as_text, columns = options.flag(listing.options, "text_partitions"), _columns(listing)

    def open_shard(path: str, files: Files, at: int) -> tuple[Shard, bytes]:
        ranges = _ranges_of(files, at)
        file = CarbonFile(*ranges) if format == "carbon" else ParquetFile(*ranges, unit, not flat)
        added = {k: v for k, v in constants[path].items() if k not in file.schema.names}
        sampled = sample(files, at)
        return Shard(file, added, shard_fingerprint_of(sampled)), sampled

    opened = each_file(files, lambda at: open_shard(paths[at], files, at), host.progress)
    shards = [shard for shard, _ in opened]
    known = list(zip(paths, shards, strict=True))
    if shards and paths[0] != every[0]:
        # The first file decides the order of columns, which fingerprints hold, for every server.
        with contextlib.suppress(ShardwireError):  # its holder says what is wrong with it
            known.insert(
                0, (every[0], open_shard(every[0], host.open_files(listing, every[:1]), 0)[0])
            )
    if unit == "auto":
        read = columns and [*columns, *(where.columns_in(tree) if tree else ())]
        _choose_units([s.file for _, s in known if isinstance(s.file, ParquetFile)], read)
    schema = _schema(known, columns)
    details = {"schema": schema.serialize().to_pybytes()}
    # Fingerprints do not hold these options, so clients compare them here.
    chosen = {
        "int96_unit": unit != "auto" and unit,
        "flat_tensors": flat,
        "text_partitions": as_text,
    }
    details |= {key: str(value).encode() for key, value in chosen.items() if value}
    if declared is not None:
        stored = [*shards[0].file.schema.names, *shards[0].constants] if shards else None
        codecs = parse_codecs(declared, stored)
        details["codecs"] = json.dumps(codecs, sort_keys=True).encode()
    elif unischema := _unischema(listing, every[0], len(constants[every[0]]), host):
        details["unischema"] = unischema
    kept = None
    if tree and shards:
        numbers = [] if as_text else _written_numbers(constants, shards)
        kept = _filter(files, shards, _schema(known, where.columns_in(tree)), tree, numbers, host)
    lengths = kept.counts if kept else [shard.file.page_rows.sum() for shard in shards]
    # Not the schema's own bytes, which may differ from one pyarrow to the next.
    settings = [json.dumps([schema.names, tree], default=str).encode()]
    settings += [details.get("codecs", b""), details.get("unischema", b"")]
    fingerprints = [
        shard_fingerprint_of(sampled, _constants_text(shard).encode(), *settings)
        for shard, sampled in opened
    ]
    cache = functools.partial(_page_cache, host)
    reader = RowReader(files, shards, schema, kept.files if kept else None, cache, unit)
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


def _columns(listing: Listing) -> list[str] | None:
    value = listing.options.get("columns")
    if value is None:
        return None
    names = listed("columns", value) if isinstance(value, str) else value
    if (
        not isinstance(names, list | tuple)
        or not names
        or not all(isinstance(n, str) for n in names)
    ):
        raise ConfigError(f"The option 'columns' is a list of names, such as 'a,b', not {value!r}.")
    return list(dict.fromkeys(names))


def _choose_units(files: Sequence[ParquetFile], read: Sequence[str] | None) -> None:
    """INT96 is read in microseconds, unless its first rows or another file have nanoseconds."""
    for name in {name for file in files for name in file.units if not read or name in read}:
        old = [file for file in files if name in file.units]
        others = [f.schema.field(name) for f in files if name in set(f.schema.names) - set(f.units)]
        first = next((file for file in old if len(file.page_rows)), old[0])
        if first.needs_nanoseconds(name) or any(
            inner.type == pa.timestamp("ns") for field in others for inner in fields_in(field)
        ):
            for file in old:
                file.use_nanoseconds([name])


def _schema(shards: Sequence[tuple[str, Shard]], names: list[str] | None) -> pa.Schema:
    """The named columns, or all, in types that hold the values of every file."""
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
    """The partition columns that are text, but whose every value is a number."""
    return [
        name
        for name, value in shards[0].constants.items()
        if pa.types.is_string(value.type)
        and all(name in shard.constants for shard in shards)
        and are_numbers(each[name].as_py() for each in constants.values())
    ]


def _unischema(listing: Listing, first: str, depth: int, host: Host) -> bytes | None:
    """Petastorm's pickle, untouched, from the folder above any partitions. Clients read it."""
    folder = first
    for _ in range(depth + 1):
        folder = posixpath.dirname(folder)
    path = listing.beside(first, posixpath.join(folder, _UNISCHEMA_FILE))
    if not listing.exists(path):
        return None
    file = ParquetFile(*_ranges_of(host.open_files(listing, [path]), 0))
    pickled: bytes | None = (file.metadata.metadata or {}).get(_UNISCHEMA_KEY)
    return pickled


def _filter(
    files: Files,
    shards: Sequence[Shard],
    schema: pa.Schema,
    tree: where.Tree,
    numbers: list[str],
    host: Host,
) -> Indexes:
    empty = [pa.nulls(0, type) for type in schema.types]
    kept_rows(tree, pa.RecordBatch.from_arrays(empty, schema=schema), numbers)

    def scan(at: int, emit: Callable[[Ints], None], advance: Advance) -> Notes:
        shard, page = shards[at], 0
        first_rows = starts_of(shard.file.page_rows)
        while page < len(first_rows) - 1:
            for batch in shard.read(shard.file.decoded_with(page), schema):
                emit(first_rows[page] + kept_rows(tree, batch, numbers))
                advance(int(files.sizes[at]) * len(batch) // max(1, int(first_rows[-1])))
                page += 1
        return {}

    return load_indexes(files, lambda at: f"where {tree!r} {schema.types} {numbers}", scan, host)


def _page_cache(host: Host) -> PageCache:
    caches, key = _caches.get(dict), (host.cache_dir, host.cache_size, host.memory_cache_size)
    if key not in caches:
        disk = functools.cache(functools.partial(disk_cache, host.cache_dir, host.cache_size))
        caches.setdefault(key, PageCache(host.memory_cache_size, disk))
    return caches[key]
