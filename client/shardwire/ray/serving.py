"""Turns the arguments of `serve` into those of each server, on the driver."""

import inspect
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from shardwire.entry.open_files import is_open_file
from shardwire.entry.serve import serve as serve_here
from shardwire.ray.actor import ServerSpec
from shardwire.ray.servers import Servers
from shardwire.transport.cluster.retry import checked_seconds
from shardwire.transport.credentials import Credentials, tls_switch
from shardwire_core.arguments import checked_integer, is_set
from shardwire_core.errors import ConfigError, unknown_name
from shardwire_core.secrets import find_tokens

# A bundle must reserve something, and any share of a CPU would keep a whole one from tasks.
_RESERVED = {"memory": float(256 << 20)}
# Servers may share a node, so each adds its number to these.
_PORT_ARGUMENTS = ("port", "direct_port", "metrics_port")


def serve(
    datasets: Mapping[str, Any],
    servers: int = 3,
    replicas: int | None = None,
    *,
    resources: Mapping[str, float] | None = None,
    placement_timeout: float = 120,
    **arguments: Any,
) -> Servers:
    """Starts servers on the Ray cluster, and returns once all of them can answer.

        with shardwire.ray.serve({"train": "data/train@8.bagz"}, servers=3, replicas=2) as servers:
            source = servers.connect("train")

    Every node needs shardwire, and must see the files under the same path or in a store. Relative
    paths start at the driver's working folder; `~` and environment variables are each node's own.
    Servers that are given no credentials get a random token. Tokens travel through Ray, so its
    network must be trusted; of `token_file` only the path does.

    Args:
        servers: How many actors, each with one server.
        replicas: How many of them hold each shard: two by default, if there are two.
        resources: What each reserves, 256 MiB of `memory` by default. A custom resource, as in
            `{"disk": 1}`, keeps servers on the nodes that have it.
        placement_timeout: Seconds to wait for those resources.
        **arguments: Those of `shardwire.serve` except `part`. `host` defaults to the node's
            address, or to loopback on a cluster of one machine. Server i adds i to each port that
            is given, and without `port` takes one from 20000 to 29999.
    """
    servers = checked_integer("servers", servers, least=1)
    replicas = min(2, servers) if replicas is None else checked_integer("replicas", replicas, 1)
    if replicas > servers:
        raise ConfigError(f"replicas must be at most the {servers} of servers, not {replicas}.")
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError("serve takes datasets by name, as in {'train': 'train@8.bagz'}.")
    known = inspect.signature(serve_here).parameters.keys() - {"datasets", "part"}
    for name in arguments.keys() - known:
        raise unknown_name("argument", name, sorted({*known, "servers", "resources"}))
    placement_timeout = checked_seconds("placement_timeout", placement_timeout)
    datasets = _sendable(datasets)
    arguments, access = _with_token(arguments)
    if not ray.is_initialized():
        ray.init()
    if arguments.get("host") is None:
        arguments.pop("host", None)
        if _on_one_machine():
            arguments["host"] = "127.0.0.1"
    specs = [
        ServerSpec(datasets, _arguments_of(part, servers, replicas, arguments), os.getcwd())
        for part in range(servers)
    ]
    return Servers(specs, access, dict(resources or _RESERVED), placement_timeout)


def _with_token(arguments: dict[str, Any]) -> tuple[dict[str, Any], Credentials]:
    """Returns the servers' arguments with their token, and the credentials of their clients.

    The driver's variables become arguments, since other nodes need not have them.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in ("tls_cert", "tls_key", "tls_client_ca"):
        if path := os.environ.get(f"SHARDWIRE_{name.upper()}"):
            given.setdefault(name, path)
    given.setdefault("allow_anonymous", is_set("SHARDWIRE_ALLOW_ANONYMOUS"))
    tokens = find_tokens(given.get("token"), given.get("token_file"))
    made = not (tokens or given["allow_anonymous"] or "tls_client_ca" in given)
    if "token_file" not in given and (tokens or made):
        given["token"] = secrets.token_urlsafe() if made else tokens[0]
    # A token that was made here opens nothing else, and crosses Ray's own network in any case.
    clear_text = "tls_cert" not in given and (made or tls_switch() is False)
    tls = False if clear_text else None
    return given, Credentials(given.get("token"), tls, given.get("token_file")).checked()


def _arguments_of(part: int, parts: int, replicas: int, shared: dict[str, Any]) -> dict[str, Any]:
    ports = {
        name: port + part
        for name in _PORT_ARGUMENTS
        if type(port := shared.get(name)) is int and port > 0
    }
    return {**shared, **ports, "part": f"{part}/{parts}", "replicas": replicas}


def _sendable(value: Any) -> Any:
    """Lists iterators, such as that of `Path.glob`, which can be neither pickled nor used twice."""
    if isinstance(value, Mapping):
        return {key: _sendable(item) for key, item in value.items()}
    if is_open_file(value):
        raise ConfigError("An open file can be read only by shardwire.open; give its path here.")
    return list(value) if isinstance(value, Iterator) else value


def _on_one_machine() -> bool:
    """Whether the cluster is all on this machine and will stay there.

    A lone node that this process did not start may be the head of a cluster that will grow.
    """
    nodes = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
    addresses = [node["NodeManagerAddress"] for node in nodes if node["Alive"]]
    own_node = getattr(ray._private.worker, "_global_node", None)
    return len(set(addresses)) == 1 and (len(addresses) > 1 or getattr(own_node, "head", False))
