"""How a file divides into records: one module a format, and one line in this table."""

import os

from shardwire_protos.errors import ConfigError, unknown_name
from shardwire_server.config import DatasetSpec
from shardwire_server.formats import bagz, pickles, tokens
from shardwire_server.formats.reader import Format
from shardwire_server.paths import expand, files_in

FORMATS: dict[str, Format] = {
    "bagz": bagz.FORMAT,
    "pickle": pickles.FORMAT,
    "tokens": tokens.FORMAT,
}


def choose_format(spec: DatasetSpec) -> str:
    """The format that `spec` names or its suffixes show, once its options are known to fit."""
    name = _by_suffix(spec) if spec.format is None else spec.format.lower()
    if name not in FORMATS:
        raise unknown_name("format", spec.format, FORMATS)
    for key in spec.options:
        if key not in FORMATS[name].options:
            known = ["format", *FORMATS[name].options]
            raise unknown_name("option", key, known, f" for the format {name}")
    return name


def _by_suffix(spec: DatasetSpec) -> str:
    names = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}
    examples: dict[str, str] = {}
    for path in expand(spec.paths, spec.folder):
        for file in files_in(path, tuple(names)):
            name = names.get("." + file.rpartition(".")[2].lower())
            if name is None:
                if not os.path.lexists(file):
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
