"""`shardwire serve`: runs a server in the foreground."""

import os
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.flags import flag
from shardwire.cli.terminal import progress
from shardwire_core.errors import ConfigError
from shardwire_protos.limits import DEFAULT_PORT

if TYPE_CHECKING:
    from shardwire_server.config.settings import Listening


def serve(
    datasets: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME=]PATHS...", help=flags.PATHS_HELP)
    ] = None,
    config: Annotated[
        str | None,
        flag("--config FILE", "TOML with a [datasets.NAME] table each. Reloaded when it changes."),
    ] = None,
    keep_going: Annotated[
        bool, flag("--keep-going", "Start even if the config file has bad entries, or none.")
    ] = False,
    options: flags.Options = None,
    host: Annotated[str, flag("--host ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, flag("--port N", "The port; 0 picks a free one.")] = DEFAULT_PORT,
    workers: Annotated[int, flag("--workers N", "Processes that share the port, up to 256.")] = 1,
    part: Annotated[
        str | None, flag("--part I/N", "Hold the shards of server I of N, counted from 0.")
    ] = None,
    replicas: Annotated[int, flag("--replicas R", "With --part: holders of each shard.")] = 1,
    present_only: Annotated[
        bool, flag("--present-only", "Hold just the shards that are on this host's disk.")
    ] = False,
    memory: Annotated[
        str, flag("--memory SIZE", "What each worker may spend on replies, at least 64MiB.")
    ] = "1GiB",
    cache_dir: Annotated[
        str | None,
        flag("--cache-dir DIR", "The folder of the disk cache. By default `~/.cache/shardwire`."),
    ] = None,
    cache_size: Annotated[
        str,
        flag(
            "--cache-size SIZE",
            "The disk cache's limit, for data from stores, decoded tables and indexes, of all "
            "workers together. 0 keeps only indexes, and evicts none.",
        ),
    ] = "10GiB",
    memory_cache_size: Annotated[
        str, flag("--memory-cache-size SIZE", "Each worker's memory for decoded pages of tables.")
    ] = "1GiB",
    token_file: flags.TokenFile = None,
    tls_cert: Annotated[
        str | None, flag("--tls-cert FILE", "Use TLS, with this certificate.")
    ] = None,
    tls_key: Annotated[str | None, flag("--tls-key FILE", "That certificate's key.")] = None,
    tls_client_ca: Annotated[
        str | None, flag("--tls-client-ca FILE", "Require client certificates signed by this CA.")
    ] = None,
    allow_anonymous: Annotated[
        bool, flag("--allow-anonymous", "With no token or --tls-client-ca, let anyone read.")
    ] = False,
    direct_port: Annotated[
        int, flag("--direct-port N", "The port of the direct lane; 0 picks a free one.")
    ] = 0,
    no_direct: Annotated[
        bool, flag("--no-direct", "Offer no direct lane. The variable also keeps clients to gRPC.")
    ] = False,
    metrics_port: Annotated[
        int | None, flag("--metrics-port N", "Serve Prometheus metrics on this port, at /metrics.")
    ] = None,
    health_port: Annotated[
        int | None, flag("--health-port N", "Answer health checks on this port too, without TLS.")
    ] = None,
    log_format: Annotated[str, flag("--log-format FORMAT", "plain or json.")] = "plain",
    log_level: Annotated[
        str, flag("--log-level LEVEL", "error, warning, info or debug.")
    ] = "warning",
) -> None:
    """Serve datasets until Ctrl-C or SIGTERM.

    Each NAME=PATHS is one dataset. All PATHS without a name, as a shell's glob gives them, are one
    more, named after the files. A path that starts like `year=2024/` therefore needs `./` in front.
    Without arguments, the variable SHARDWIRE_DATASETS is split as a shell would.

    The server prints `listening on HOST:PORT` once it can answer, then `metrics on` and `health on`
    if it has those ports. Beyond loopback it needs a token, --tls-client-ca or --allow-anonymous.

    \b
    shardwire serve train=data/train@8.bagz 'eval=data/eval-*.bagz'
    """
    from shardwire_core.arguments import parse_size
    from shardwire_server.config.access import Guard
    from shardwire_server.config.placement import Placement
    from shardwire_server.config.settings import Settings
    from shardwire_server.config.spec import specs_from_arguments
    from shardwire_server.process.imports import without_collections

    specs = specs_from_arguments(datasets or _datasets_in_environment(), options or [])
    with without_collections():
        from shardwire_server.process.main import run
    run(
        specs,
        Settings(
            host,
            port,
            workers,
            Placement.parse(part, replicas, present_only),
            parse_size(memory),
            cache_dir=cache_dir,
            cache_size=parse_size(cache_size),
            memory_cache_size=parse_size(memory_cache_size),
            guard=Guard.read(None, token_file, tls_cert, tls_key, tls_client_ca, allow_anonymous),
            config=config,
            keep_going=keep_going,
            direct=not no_direct,
            direct_port=direct_port,
            metrics_port=metrics_port,
            health_port=health_port,
            log_format=log_format.lower(),
            log_level=log_level.lower(),
        ),
        on_ready=_announce,
        progress=progress,
    )


def _datasets_in_environment() -> list[str]:
    try:
        return shlex.split(os.environ.get("SHARDWIRE_DATASETS", ""))
    except ValueError as error:
        raise ConfigError(f"SHARDWIRE_DATASETS is not written as for a shell: {error}.") from None


def _announce(listening: "Listening") -> None:
    """Prints the endpoints in one write, since a script may close the pipe after a line."""
    named = {
        "listening": listening.endpoint,
        "metrics": listening.metrics,
        "health": listening.health,
    }
    lines = [f"{what} on {endpoint}\n" for what, endpoint in named.items() if endpoint]
    print("".join(lines), end="", flush=True)
