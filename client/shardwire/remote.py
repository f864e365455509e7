"""Makes a Source that reads from servers."""

import numbers
from collections.abc import Iterable

from shardwire.source import Source
from shardwire.transport.endpoints import parse_endpoints
from shardwire.transport.servers import Servers, describe
from shardwire.view import DatasetView
from shardwire_protos.errors import ConfigError, DatasetChangedError, list_some


def connect(
    endpoints: str | Iterable[str],
    dataset: str | None = None,
    *,
    timeout: float = 600,
    connect_timeout: float = 10,
    fingerprint: str | None = None,
) -> Source:
    """Connects to a dataset. Its name may be left out if the servers have only one.

        source = shardwire.connect("a:7470,b:7470", "train")

    A call keeps retrying for `timeout` seconds without progress, and this one for the shorter of
    that and `connect_timeout`. `fingerprint` demands that very data.
    """
    addresses = parse_endpoints(endpoints)
    for name, seconds in (("timeout", timeout), ("connect_timeout", connect_timeout)):
        if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
            raise ConfigError(f"{name} must be a number of seconds, 0 or more, not {seconds!r}.")
    if not isinstance(dataset, str | None):
        raise ConfigError(f"A dataset's name is text, not {dataset!r}.")
    found = describe(addresses, dataset, min(timeout, connect_timeout))
    if len(found) != 1:
        names = list_some((description.name for description in found), 20)
        raise ConfigError(f"Name one of the datasets of {', '.join(addresses)}: {names}.")
    [description] = found
    if fingerprint not in (None, description.fingerprint):
        raise DatasetChangedError(
            f"The dataset {description.name!r} at {', '.join(addresses)} has the fingerprint "
            f"{description.fingerprint}, but {fingerprint} was asked for."
        )
    return Source(DatasetView(description, Servers(addresses, description, timeout)))
