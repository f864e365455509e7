"""Reads a dataset's options, which are Python values, TOML values or command-line text."""

import contextlib
import numbers
import os
from collections.abc import Sequence

from shardwire_protos.errors import ConfigError, unknown_name
from shardwire_server.config import DatasetSpec, spec_from_value
from shardwire_server.storage import links
from shardwire_server.storage.s3.addresses import StoreOptions

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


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


def paths(spec: DatasetSpec, key: str) -> tuple[str, ...]:
    """Whatever a dataset's own paths may be, still to be expanded."""
    value = spec.options.get(key)
    try:
        return () if value is None else spec_from_value({"paths": value}).paths
    except ConfigError as error:
        raise ConfigError(f"In the option {key!r}: {error}") from None


def text(spec: DatasetSpec, key: str) -> str | None:
    value = spec.options.get(key)
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ConfigError(f"The option {key!r} must be a name, not {value!r}.")
    return value and value.strip()


def integer(spec: DatasetSpec, key: str, least: int | None = None) -> int | None:
    value = spec.options.get(key)
    if value is None:
        return None
    if isinstance(value, str | numbers.Integral) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            if least is None or least <= int(value) < 1 << 62:
                return int(value)
    bounds = "" if least is None else f" from {least} to 2^62"
    raise ConfigError(f"The option {key!r} must be an integer{bounds}, not {value!r}.")


def flag(spec: DatasetSpec, key: str) -> bool:
    value = spec.options.get(key)
    word = str(False if value is None else value).strip().lower()
    if word not in _YES + _NO:
        raise ConfigError(f"The option {key!r} must be true or false, not {value!r}.")
    return word in _YES


def follows_links(spec: DatasetSpec) -> bool:
    """Whether links may leave a folder. A server's catalog says no unless the user said yes."""
    return links.OPTION not in spec.options or flag(spec, links.OPTION)


def store_options(spec: DatasetSpec) -> StoreOptions:
    """The options that every format takes, for paths in a store."""
    return StoreOptions(
        text(spec, "region"),
        text(spec, "endpoint_url"),
        flag(spec, "anonymous"),
        flag(spec, "path_style"),
    )
