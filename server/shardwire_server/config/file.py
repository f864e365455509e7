"""Reads a TOML file with a [datasets.NAME] table for each dataset, and notices when it changes.

It is read by its path each time, so it makes no difference whether it was written to, replaced, or
reached through a link that was swapped, as a ConfigMap's is.
"""

import os
import re
import tomllib
from collections.abc import Mapping

from shardwire_core.errors import ConfigError, ShardwireError, unknown_name
from shardwire_core.text import read_text
from shardwire_server.config.spec import (
    DatasetSpec,
    Entries,
    PathLike,
    checked_name,
    spec_from_value,
)

_SOME_SETTING = re.compile(r"^\s*[^\s#]", re.MULTILINE)
# In a Windows path such as "data\train.bagz", TOML reads a tab.
_CONTROL = re.compile(r"[^\s,][\b\t\n\f\r]\S")


class ConfigFile:
    """The datasets of a file, after those that are `fixed` on the command line."""

    def __init__(self, path: PathLike, fixed: Mapping[str, DatasetSpec]) -> None:
        self._path, self._fixed = path, fixed
        self._text = self._seen = read_text(path)
        self.entries = self._parsed(self._text)

    def read_again(self) -> Entries:
        """Returns the datasets. A change counts once seen twice: a writer may be halfway."""
        before, self._seen = self._seen, read_text(self._path)
        if self._seen == before != self._text:
            if not _SOME_SETTING.search(before):  # more likely a full disk or a slip than a wish
                raise ConfigError(f"{self._path} is empty; to retire everything, leave [datasets].")
            self.entries, self._text = self._parsed(before), before
        return self.entries

    def _parsed(self, text: str) -> Entries:
        entries = _entries(text, self._path)
        for name in entries.keys() & self._fixed.keys():
            entries[name] = ConfigError(f"The dataset {name!r} is defined twice.")
        return {**self._fixed, **entries}


def _entries(text: str, path: PathLike) -> dict[str, DatasetSpec | ShardwireError]:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        escapes = "escape" in str(error).lower() or "hex" in str(error)
        hint = "; write paths with forward slashes" if escapes else ""
        raise ConfigError(f"{path} is not valid TOML: {error}{hint}.") from None
    for key in document.keys() - {"datasets"}:
        raise unknown_name("key", key, ["datasets"], f" in {path}")
    if not isinstance(tables := document.get("datasets", {}), dict):
        raise ConfigError(f"{path} must have one [datasets.NAME] table for each dataset.")
    entries: dict[str, DatasetSpec | ShardwireError] = {}
    for name, table in tables.items():  # one by one, so that a bad one does not take down the rest
        try:
            entries[name] = _spec(name, table, path)
        except ConfigError as error:
            entries[name] = error
    return entries


def _spec(name: str, table: object, path: PathLike) -> DatasetSpec:
    if not isinstance(table, dict):
        raise ConfigError(f"In {path}, {name!r} must be a table: [datasets.NAME] with paths.")
    if "paths" not in table:
        for key in table:
            if key.lower().startswith("path"):
                raise unknown_name("key", key, ["paths"], f" in [datasets.{name}] of {path}")
    try:
        checked_name(name)
        spec = spec_from_value(table, os.path.dirname(os.path.abspath(path)))
        # A filter may well run over several lines.
        others = [value for key, value in spec.options.items() if key != "where"]
        for value in (*spec.paths, *others):
            if isinstance(value, str) and _CONTROL.search(value):
                raise ConfigError(
                    f"TOML reads a backslash in {value!r} as an escape; "
                    "write paths with forward slashes."
                )
    except ConfigError as error:
        raise ConfigError(f"In [datasets.{name}] of {path}: {error}") from None
    return spec
