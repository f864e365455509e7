"""Makes a Source that reads from servers."""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from shardwire.sources.kinds import source_for
from shardwire.sources.source import Source
from shardwire.transport.cluster.assembly import assemble
from shardwire.transport.cluster.discover import Discovery, discover
from shardwire.transport.cluster.retry import DEFAULT_TIMEOUT_SECONDS, checked_seconds
from shardwire.transport.cluster.servers import Servers
from shardwire.transport.credentials import Credentials, Tls
from shardwire.transport.endpoints import Address, is_name, parse_endpoints
from shardwire.transport.link import LinkOptions
from shardwire.views.damage import OnDamage, check_on_damage
from shardwire_core.errors import ConfigError, DatasetChangedError, UnavailableError, list_some
from shardwire_protos.description import Description


def connect(
    endpoints: str | Iterable[str],
    dataset: str | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    connect_timeout: float = 10,
    fingerprint: str | None = None,
    token: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    tls: Tls | bool | None = None,
    allow_pickle: bool = False,
    direct: bool | Mapping[str, int] | None = None,
    on_damage: OnDamage | None = None,
) -> Source:
    """Connects to a dataset on one server or many.

    ```python
    source = shardwire.connect("a:7470,b:7470", "train")
    ```

    It asks every server what it holds, and returns once every shard has a holder, after waiting up
    to 0.5 s more for the others. Servers that were down are used when they are back.

    Args:
        endpoints: `HOST:PORT`, a comma list of them, or a sequence. The port defaults to 7470. A
            name with several addresses stands for all of them.
        dataset: The dataset's name. It may be left out if there is only one.
        timeout: Seconds that a read keeps retrying without progress.
        connect_timeout: `connect` itself waits for the shorter of this and `timeout`.
        fingerprint: Requires that very data.
        token: The servers' token. By default from `SHARDWIRE_TOKEN_FILE` or `SHARDWIRE_TOKEN`.
        token_file: A file with the token. A pickled source then holds the path, not the secret.
        tls: A `Tls`, `True` or `False`. By default from the `SHARDWIRE_TLS*` variables. Beyond
            loopback, a token needs TLS or an explicit `False`.
        allow_pickle: Loads pickles of any class, which lets the data and the server run code here.
        direct: `False` keeps to gRPC. A dict gives, by endpoint, the port that its direct lane was
            forwarded to.
        on_damage: `on_damage(error)` returns a substitute for a damaged record, which is logged and
            counted. By default the `CorruptDataError` is raised.

    Raises:
        UnavailableError: No server answers, or some shards have no holder.
        DatasetChangedError: Two servers disagree about the data, or `fingerprint` differs.
        ConfigError: No server has the dataset, or there are several and none was named.
        CorruptDataError: No server has the dataset, since its files are damaged.
        AuthError: A token or a certificate is missing or refused.
    """
    check_on_damage(on_damage)
    addresses = parse_endpoints(endpoints)
    timeout = checked_seconds("timeout", timeout)
    connect_timeout = checked_seconds("connect_timeout", connect_timeout)
    if not isinstance(dataset, str | None):
        raise ConfigError(f"A dataset's name is text, not {dataset!r}.")
    waited = min(timeout, connect_timeout)
    credentials = Credentials(token, tls, token_file).checked()
    link_options = LinkOptions.of(credentials, direct)
    found = discover(addresses, credentials, dataset, waited, _covers_a_dataset)
    described = _only_dataset(found, waited)
    description = assemble({str(address): each for address, each in described.items()})
    if not description.shard_map.whole:
        raise _incomplete(description, found)
    if fingerprint not in (None, description.fingerprint):
        raise DatasetChangedError(
            f"The dataset {description.name!r} at {', '.join(addresses)} has the fingerprint "
            f"{description.fingerprint}, but {fingerprint} was asked for."
        )
    nothing = np.zeros(len(description.shard_map), np.bool_)
    holdings = {
        each: nothing for each in [*found.down, *found.refusals] if not is_name(each.numeric)
    }
    holdings |= {address: each.shard_map.held for address, each in described.items()}
    servers = Servers(addresses, link_options, description, holdings, timeout)
    return source_for(description, servers, allow_pickle, tuple(addresses), on_damage)


def _covers_a_dataset(found: Discovery) -> bool:
    """Says whether every shard has a holder, or no further answer could help."""
    described = [each for answer in found.answers.values() for each in answer]
    if len({(each.name, len(each.shard_map)) for each in described}) != 1:
        return bool(described)
    return bool(np.any([each.shard_map.held for each in described], axis=0).all())


def _only_dataset(found: Discovery, waited: float) -> dict[Address, Description]:
    if not found.answers:
        for refusal in found.refusals.values():
            raise refusal
        raise found.nobody_answered(waited)
    answers = sorted(found.answers.items())
    names = sorted({each.name for _, answer in answers for each in answer})
    if len(names) != 1:
        servers = list_some(str(address) for address, _ in answers)
        if not names:
            raise ConfigError(f"There is no dataset at {servers}.")
        raise ConfigError(f"Name one of the datasets of {servers}: {list_some(names, 20)}.")
    return {address: each for address, answer in answers for each in answer}


def _incomplete(description: Description, found: Discovery) -> UnavailableError:
    shards = description.shard_map
    files = list_some(shards.names[shard] for shard in np.flatnonzero(~shards.held))
    cause = "are all the servers listed, with the same N in --part I/N?"
    if found.down:
        cause = f"there is no answer from {found.describe_down()}."
    elif found.refusals:
        reason = next(iter(found.refusals.values()))
        cause = f"{list_some(map(str, found.refusals))} did not have the dataset open. {reason}"
    return UnavailableError(f"No server holds {files} of {description.name!r}; {cause}")
