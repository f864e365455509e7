"""Reads records as the commands need them, which is not always as a training job does."""

from typing import Any

import shardwire
from shardwire.sources.source import Source
from shardwire.transport.credentials import Credentials
from shardwire_core.errors import ConfigError


def connect(
    endpoints: str, dataset: str | None, timeout: float, credentials: Credentials
) -> Source:
    """Connects with a command's flags, whose one timeout serves for connecting and reading."""
    return shardwire.connect(
        endpoints,
        dataset,
        timeout=timeout,
        connect_timeout=timeout,
        token=credentials.token,
        tls=credentials.given_tls,
    )


def options_for_paths(options: list[str]) -> dict[str, Any]:
    """Turns each --option into an argument of `shardwire.open`."""
    from shardwire_server.config.spec import parse_options

    parsed = parse_options(options)
    if "allow_pickle" in parsed:
        raise ConfigError("allow_pickle is the flag --allow-pickle, not an option.")
    return parsed


def for_inspection(source: Source, allow_pickle: bool) -> Source:
    """Returns the dataset with a placeholder for each record that may not be loaded."""
    [dataset] = source._view.datasets
    lenient = dataset.traits.lenient
    return (
        Source(dataset.decoded_by(lenient(dataset.description, allow_pickle)))
        if lenient
        else source
    )


def as_bytes(source: Source) -> Source:
    """Returns the dataset with each record as bytes, which are decompressed but not decoded."""
    [dataset] = source._view.datasets
    return Source(dataset.decoded_by(dataset.traits.raw(dataset.description)))
