"""Reads a dataset's options, which are Python values, TOML values or command-line text."""

import os
from collections.abc import Sequence

from shardwire_protos.errors import ConfigError, unknown_name
from shardwire_server.config import DatasetSpec


def choice(spec: DatasetSpec, key: str, choices: Sequence[str]) -> str:
    """The option's value. The first choice is the default."""
    value = spec.options.get(key)
    if value is None:
        return choices[0]
    if str(value).lower() not in choices:
        raise unknown_name("value", value, choices, f" for the option {key!r}")
    return str(value).lower()


def path(spec: DatasetSpec, key: str) -> str | None:
    value = spec.options.get(key)
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"The option {key!r} must be a path, not {type(value).__name__}.")
    return os.fspath(value)
