"""`shardwire ls`: lists what servers hold, and their health."""

import json
from dataclasses import asdict
from typing import Annotated

from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire.cli.flags import flag
from shardwire_core.errors import UnavailableError, list_some


def ls(
    endpoints: flags.Endpoints,
    shards: Annotated[bool, flag("--shards", "List each shard's holders.")] = False,
    replicas: Annotated[
        int | None, flag("--replicas R", "Fail unless each shard has R holders.", of="ls", min=1)
    ] = None,
    as_json: flags.Json = False,
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT_SECONDS,
    *,
    access: Access,
) -> None:
    """List datasets, their holders and the servers' health.

    HOLDERS counts the servers that hold any of a dataset, and LAST READ is the latest since they
    started. Health is `serving`, `not serving` (it is stopping) or `down`. The last lines name
    disagreements, and shards with fewer holders than --replicas or than another shard.

    Fails if no server answers, or a dataset cannot be read from these servers. A server that is
    down is no failure while the rest suffice.

    --json prints one object, also on failure. Its `servers` have `endpoint`, `health` and `reason`.
    Its `datasets` have `name`, `format`; `records`, `bytes` (as stored) and `fingerprint`, null
    unless it can be read; `replicas`; `holders` (shards held, by endpoint); `missing` and
    `too_few_holders` (shard names); `disagreement` (a sentence or null); `idle_seconds`; and
    `shards`, each with `name`, `records`, `bytes`, `holders` and `copies_differ`.
    """
    from shardwire.cli.ls.summary import summarize
    from shardwire.cli.ls.tables import show
    from shardwire.transport.endpoints import parse_endpoints

    credentials = access.credentials()
    datasets, servers, found = summarize(parse_endpoints(endpoints), credentials, timeout, replicas)
    if as_json:
        document = {"datasets": datasets, "servers": servers}
        print(json.dumps(document, default=asdict, indent=2), flush=True)
    else:
        show(datasets, servers, shards)

    if not found.answers:
        raise found.nobody_answered(timeout)
    if unreadable := [repr(each.name) for each in datasets if each.fingerprint is None]:
        raise UnavailableError(f"{list_some(unreadable)} cannot be read from these servers.")
    if replicas and (thin := [repr(each.name) for each in datasets if each.too_few_holders]):
        raise UnavailableError(f"Shards of {list_some(thin)} have fewer than {replicas} holders.")
