"""Finds the formats and stores that the contract is held against.

A format registers by a module in `formats/` that has its name in the table of formats. The module
defines `VARIANTS`: a `Format` for each way of storing it that takes another path through the code.

A store registers by a module in `stores/` that has its scheme for a name. The module defines
`running()`, a context manager that starts a server on loopback and yields a `Store`. If it stands
for further schemes, it lists them in `ALSO`.
"""

import importlib
import itertools
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path


def _unchanged(record):
    return record


@dataclass(frozen=True)
class Format:
    """How to write a dataset of a format, and what reading it must give."""

    # Makes a record of a number below 10,000. Different numbers give different records.
    record: Callable[[int], object]
    # Given an empty folder and a list of records for each shard, writes the dataset. It returns
    # the files that hold records, in their order.
    write: Callable[[Path, list[list]], list[Path]]
    # Turns a record that was read into the form that `record` gives, so that == compares them.
    plain: Callable[[object], object] = _unchanged
    # What `shardwire.open` needs besides the path. Without `format`, the files must show it.
    options: Mapping[str, object] = field(default_factory=dict)
    # What to open, within the folder. The default is the folder itself.
    path: str = ""
    # Whether a file can be told to be cut, when it is left with an odd number of bytes.
    shows_cuts: bool = True
    # Whether a dataset can have no records. If not, one without any is a ConfigError.
    may_be_empty: bool = True
    # Whether only a listing finds its records, so that a store without listings cannot hold it.
    needs_listing: bool = False


@dataclass(frozen=True)
class Store:
    """A running store with room for files."""

    # The address under which `write` puts files, with no slash at its end.
    root: str
    # Creates or overwrites files, given by their paths below the root.
    write: Callable[[Mapping[str, bytes]], None]
    # What `shardwire.open` needs to reach it: a loopback endpoint above all.
    options: Mapping[str, object] = field(default_factory=dict)
    # Variables with dummy credentials. They are set for the tests and for their server.
    environment: Mapping[str, str] = field(default_factory=dict)
    # Whether it lists folders. If not, a dataset is opened by the addresses of its files.
    lists: bool = True


def file_for_each_shard(suffix, write_file):
    """The `write` of a format whose shards are single files, from `write_file(path, records)`."""

    def write(folder, shards):
        paths = [folder / f"part-{number}{suffix}" for number in range(len(shards))]
        for path, records in zip(paths, shards, strict=True):
            write_file(path, records)
        return paths

    return write


def names(kind):
    """The registered "formats" or "stores"."""
    return sorted(each.name for each in pkgutil.iter_modules([str(Path(__file__).parent / kind)]))


def module(kind, name):
    return importlib.import_module(f"contract.{kind}.{name}")


def variants():
    """Every `Format`, by a name such as `bagz-zstd`."""
    return {
        f"{name}-{label}": format
        for name in names("formats")
        for label, format in module("formats", name).VARIANTS.items()
    }


def schemes():
    """Those that a registered store stands for."""
    further = (getattr(module("stores", name), "ALSO", ()) for name in names("stores"))
    return sorted(itertools.chain(names("stores"), *further))
