"""Reads which datasets to serve: from Python values or command-line arguments."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import TypeAlias

from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_server.config.paths import is_address, split
from shardwire_server.config.signed_urls import Secrets, has_secret, names_of

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]

_NAME = re.compile(r"[^\W\d][\w-]*")
_SHARD_NUMBER = re.compile(r"(@(\d+|\*)|-\d+-of-\d+)$")
_WORD = re.compile(r"[^\W\d_]+|\d+|.")


@dataclass(frozen=True)
class DatasetSpec:
    """A dataset as the user named it. Relative paths, also in options, start at `folder`."""

    paths: tuple[str, ...]
    format: str | None = None
    options: Mapping[str, object] = field(default_factory=dict)
    folder: str = field(default_factory=os.getcwd)
    # Whether the paths came as a list, which makes a difference to the addresses of objects.
    listed: bool = False
    # What was taken out of the URLs among the paths and the options.
    secrets: Secrets = field(default_factory=dict, repr=False)

    @property
    def names_store(self) -> bool:
        """Whether the paths are addresses. A snapshot on a disk may lead to a store too."""
        return is_address(self.paths[0].lstrip(", "))

    @property
    def default_name(self) -> str:
        """What all the files are called, such as `train` for `data/train@8.bagz`."""
        names = [PureWindowsPath(item.strip()).name for item in split(self.paths, self.folder)]
        stems = [_SHARD_NUMBER.sub("", name.split(".")[0]) for name in names]
        # By whole words and numbers, or `part-10` and `part-11` would be called `part-1`.
        words = os.path.commonprefix([_WORD.findall(stem) for stem in stems])  # noqa: RUF071
        match = _NAME.match("".join(words))
        return (match[0].rstrip("-_") if match else "") or "default"


# Datasets by name. An error stands for one that is named, but cannot be had.
Entries: TypeAlias = Mapping[str, DatasetSpec | ShardwireError]


def spec_from_value(value: Paths | Mapping[str, object], folder: str | None = None) -> DatasetSpec:
    """Takes `paths` alone, or a mapping of `paths`, `format` and options."""
    options = dict(value) if isinstance(value, Mapping) else {"paths": value}
    if "paths" not in options:
        found = ", ".join(map(repr, options)) or "nothing"
        raise ConfigError(f"A dataset needs the key 'paths', but has {found}.")
    listed = not isinstance(options["paths"], str | bytes | os.PathLike)
    paths, format = as_paths(options.pop("paths")), options.pop("format", None)
    secrets: Secrets = {}
    names = tuple(name for path in paths for name in names_of(path, secrets))
    for key, given in options.items():
        items = given if isinstance(given, list | tuple) else [given]
        if key != "endpoint_url" and any(map(has_secret, items)):
            hidden = [name for path in as_paths(given) for name in names_of(path, secrets)]
            options[key] = hidden if items is given else ",".join(hidden)
    format, listed = None if format is None else str(format), listed or len(names) > len(paths)
    return DatasetSpec(names, format, options, folder or os.getcwd(), listed, secrets)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(
            f"The dataset name {name!r} must start with a letter and hold only letters, digits, "
            "'_' and '-'."
        )
    return name


def parse_options(options: Sequence[str]) -> dict[str, object]:
    """Splits each KEY=VALUE. Values stay text, which every option accepts."""
    parsed: dict[str, object] = {}
    for option in options:
        key, equals, value = option.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"An option is written KEY=VALUE, but got {option!r}.")
        parsed[key.strip()] = value.strip()
    if "paths" in parsed:
        raise ConfigError("Give paths as arguments, not as an option.")
    return parsed


def specs_from_arguments(
    arguments: Sequence[str], options: Sequence[str]
) -> dict[str, DatasetSpec]:
    """Makes a dataset of each NAME=PATHS, and one of all bare PATHS, as shells expand globs."""
    shared = parse_options(options)
    if shared and not arguments:
        raise ConfigError("Options apply to the paths on the command line, but there are none.")
    named, bare = [], []
    for argument in arguments:
        name, equals, paths = argument.partition("=")
        if equals and _NAME.fullmatch(name):
            named.append((name, spec_from_value({**shared, "paths": paths})))
        else:
            bare.append(argument)
    if bare:
        spec = spec_from_value({**shared, "paths": bare if len(bare) > 1 else bare[0]})
        named.append((spec.default_name, spec))
    specs = {}
    for name, spec in named:
        if name in specs:
            raise ConfigError(f"The dataset {name!r} is defined twice.")
        specs[name] = spec
    return specs


def as_paths(value: object) -> tuple[str, ...]:
    """Returns one path, or each of several, as text."""
    if hasattr(value, "read"):  # or its lines would be taken for paths
        raise ConfigError("An open file can be read only by shardwire.open; give its path here.")
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    paths = []
    for item in value if many and isinstance(value, Iterable) else [value]:
        if not isinstance(item, str | bytes | os.PathLike):
            raise ConfigError(f"A path must be text or a Path, not {type(item).__name__}.")
        paths.append(os.fsdecode(item))
    if not any(path.replace(",", "").strip() for path in paths):
        raise ConfigError("The list of paths is empty; name at least one file.")
    # A set has no order of its own, and the order of the files is the order of the records.
    return tuple(sorted(paths) if isinstance(value, set | frozenset) else paths)
