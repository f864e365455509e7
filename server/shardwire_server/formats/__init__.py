"""How a file divides into records: one module a format, and one line in this table."""

from dataclasses import replace

from shardwire_protos.errors import ConfigError, unknown_name
from shardwire_server.config import DatasetSpec
from shardwire_server.formats import bagz, objects, pickles, tables, tokens
from shardwire_server.formats.reader import Format
from shardwire_server.paths import without_markers
from shardwire_server.storage import links
from shardwire_server.storage.s3 import addresses
from shardwire_server.storage.snapshots import Snapshot

FORMATS: dict[str, Format] = {
    "bagz": bagz.FORMAT,
    "carbon": tables.CARBON,
    "objects": objects.FORMAT,
    "parquet": tables.PARQUET,
    "pickle": pickles.FORMAT,
    "tokens": tokens.FORMAT,
}


def choose_format(spec: DatasetSpec) -> str:
    """The format that `spec` names or its suffixes show, once its options are known to fit."""
    name = _by_suffix(spec) if spec.format is None else spec.format.lower()
    if name not in FORMATS:
        raise unknown_name("format", spec.format, FORMATS)
    known = ["format", *FORMATS[name].options, links.OPTION, *addresses.OPTIONS]
    for key in spec.options:
        if key not in known:
            raise unknown_name("option", key, known, f" for the format {name}")
    return name


def take_snapshot(spec: DatasetSpec) -> Snapshot:
    """The files that `spec` names now. Its other options are given again when it is served."""
    name = choose_format(spec)
    if name == "objects":
        return Snapshot(name, objects.list_objects(spec), spec.places.confined_folders)
    unshuffled = {k: v for k, v in spec.options.items() if k != "source_permutation_seed"}
    spec = replace(spec, options=unshuffled)
    entries = spec.places.entries(FORMATS[name].list_shards(spec))
    return Snapshot(name, entries, spec.places.confined_folders)


def _by_suffix(spec: DatasetSpec) -> str:
    if snapshot := spec.places.snapshot(spec.paths[0]):
        return snapshot.format
    names = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}
    examples: dict[str, str] = {}
    for file in without_markers(spec.places.expand(spec.paths, tuple(names), tables.NESTED)):
        name = names.get("." + file.rpartition(".")[2].lower())
        if name is None:
            if not addresses.is_s3(file) and not spec.places.exists(file):
                raise ConfigError(f"The file or folder {file} does not exist.")
            raise ConfigError(
                f"{file} does not end in {' or '.join(names)}; check the path, or name its "
                f"format ({', '.join(FORMATS)}) with the option `format`."
            )
        examples.setdefault(name, file)
    if len(examples) > 1:
        found = " and ".join(f"{file} is {name}" for name, file in examples.items())
        raise ConfigError(f"A dataset has one format, but {found}.")
    return next(iter(examples))
