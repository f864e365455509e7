"""Reads a dataset's options, which are Python values, TOML values or command-line text."""

import contextlib
import numbers
import os
from collections.abc import Sequence

from shardwire_core.errors import ConfigError, unknown_name
from shardwire_server.config.paths import split
from shardwire_server.config.spec import DatasetSpec, spec_from_value
from shardwire_server.storage import splits, table_logs
from shardwire_server.storage.listing import Rules
from shardwire_server.storage.local import links
from shardwire_server.storage.remote import addresses
from shardwire_server.storage.remote.addresses import StoreOptions
from shardwire_server.storage.search import Hidden

# Every format takes these. They choose among files, so a snapshot's list of files stands for them.
LISTING_OPTIONS = (links.OPTION, "hidden", splits.OPTION)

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


def listing_rules(spec: DatasetSpec) -> Rules:
    if str(spec.options.get("hidden")).strip().lower() == "markers":
        hidden = Hidden.MARKERS
    else:
        hidden = Hidden.ALL if flag(spec, "hidden") else Hidden.NONE
    return Rules(
        # A server's catalog says no unless the user said yes.
        links.OPTION not in spec.options or flag(spec, links.OPTION),
        hidden,
        text(spec, splits.OPTION),
        flag(spec, "allow_partial"),
        flag(spec, table_logs.OPTION),
    )


def with_snapshots(spec: DatasetSpec) -> dict[str, object]:
    """Adds the options that snapshots hold to the given ones, which win unless they are None."""
    stored = []
    for item in spec.paths:
        whole = spec.answers.snapshot(item, spec.folder)
        for part in [item] if whole else split([item], spec.folder):
            snapshot = spec.answers.snapshot(part, spec.folder)
            options = {**snapshot.options, **snapshot.path_options} if snapshot else {}
            if snapshot and (spec.format or snapshot.format).lower() != snapshot.format:
                options = {key: options[key] for key in addresses.OPTIONS if key in options}
            stored.append((part, options))
    merged = dict(spec.given_options)
    for owner, options in stored:
        for key, value in options.items():
            if merged.get(key) is None and key not in LISTING_OPTIONS:
                merged[key] = value
                for other in (part for part, each in stored if each.get(key) != value):
                    raise ConfigError(
                        f"The snapshot {owner} has the option {key!r}, which {other} does not "
                        "share; give it for all, or open each alone and use shardwire.concat."
                    )
    return merged


def store_options(spec: DatasetSpec) -> StoreOptions:
    """The options that every format takes, for paths in a store."""
    return StoreOptions(
        text(spec, "region"),
        text(spec, "endpoint_url"),
        flag(spec, "anonymous"),
        flag(spec, "path_style"),
    )
