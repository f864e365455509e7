"""`shardwire serve`: runs a server in the foreground."""

import os
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.terminal import progress
from shardwire_core.errors import ConfigError
from shardwire_protos.limits import DEFAULT_PORT

if TYPE_CHECKING:
    from shardwire_server.config.settings import Listening


def _port(text: str | int) -> int:
    text = str(text)
    if not text.isdecimal() or int(text) > 65535:
        raise typer.BadParameter(f"{text!r} is not a port from 0 to 65535.")
    return int(text)


def serve(
    datasets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]PATHS...",
            help="A file, a glob, a sharded name such as train@8.bagz, or a comma list of these. "
            "By default the words of SHARDWIRE_DATASETS.",
        ),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(
            envvar="SHARDWIRE_CONFIG",
            metavar="FILE.toml",
            help="A file with a [datasets.NAME] table for each dataset. It is followed live.",
        ),
    ] = None,
    keep_going: Annotated[
        bool,
        typer.Option(
            "--keep-going",
            envvar="SHARDWIRE_KEEP_GOING",
            help="Start even if entries of the config file are bad.",
        ),
    ] = False,
    options: flags.Options = None,
    host: Annotated[
        str,
        typer.Option(
            envvar="SHARDWIRE_HOST",
            metavar="ADDRESS",
            help="The address to listen on. Beyond loopback it needs a token, --tls-client-ca or "
            "--allow-anonymous.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            envvar="SHARDWIRE_PORT",
            metavar="NUMBER",
            parser=_port,
            help="The port to listen on; 0 picks a free one.",
        ),
    ] = DEFAULT_PORT,
    workers: Annotated[
        int,
        typer.Option(
            envvar="SHARDWIRE_WORKERS", metavar="N", help="Processes that share the port."
        ),
    ] = 1,
    part: Annotated[
        str | None,
        typer.Option(
            envvar="SHARDWIRE_PART",
            metavar="I/N",
            help="Hold the shards of server I of N, counted from 0.",
        ),
    ] = None,
    replicas: Annotated[
        int,
        typer.Option(
            envvar="SHARDWIRE_REPLICAS",
            metavar="R",
            help="With --part: how many of the servers hold each shard.",
        ),
    ] = 1,
    present_only: Annotated[
        bool,
        typer.Option(
            "--present-only",
            envvar="SHARDWIRE_PRESENT_ONLY",
            help="Hold just the shards that are on this host's disk.",
        ),
    ] = False,
    memory: Annotated[
        str,
        typer.Option(
            envvar="SHARDWIRE_MEMORY", metavar="SIZE", help="What each worker may spend on replies."
        ),
    ] = "1GiB",
    cache_dir: Annotated[
        str | None,
        typer.Option(
            envvar="SHARDWIRE_CACHE_DIR",
            metavar="DIR",
            help="Where indexes and cached data are kept. By default ~/.cache/shardwire.",
        ),
    ] = None,
    cache_size: Annotated[
        str,
        typer.Option(
            envvar="SHARDWIRE_CACHE_SIZE",
            metavar="SIZE",
            help="The most that cached data may take on disk. 0 turns it off.",
        ),
    ] = "10GiB",
    memory_cache_size: Annotated[
        str,
        typer.Option(
            envvar="SHARDWIRE_MEMORY_CACHE_SIZE",
            metavar="SIZE",
            help="The most that decoded pages of tables may take in each worker's memory.",
        ),
    ] = "1GiB",
    token_file: flags.TokenFile = None,
    tls_cert: Annotated[
        str | None,
        typer.Option(
            envvar="SHARDWIRE_TLS_CERT", metavar="FILE", help="Speak TLS, with this certificate."
        ),
    ] = None,
    tls_key: Annotated[
        str | None,
        typer.Option(envvar="SHARDWIRE_TLS_KEY", metavar="FILE", help="That certificate's key."),
    ] = None,
    tls_client_ca: Annotated[
        str | None,
        typer.Option(
            envvar="SHARDWIRE_TLS_CLIENT_CA",
            metavar="FILE",
            help="Demand a client certificate that this CA has signed.",
        ),
    ] = None,
    allow_anonymous: Annotated[
        bool,
        typer.Option(
            "--allow-anonymous",
            envvar="SHARDWIRE_ALLOW_ANONYMOUS",
            help="Without a token or --tls-client-ca, let anyone read who can reach the server.",
        ),
    ] = False,
    direct_port: Annotated[
        int,
        typer.Option(
            envvar="SHARDWIRE_DIRECT_PORT",
            metavar="NUMBER",
            help="The port of the direct lane; 0 picks a free one.",
        ),
    ] = 0,
    no_direct: Annotated[
        bool,
        typer.Option(
            "--no-direct", envvar="SHARDWIRE_NO_DIRECT", help="Offer no direct lane, as under TLS."
        ),
    ] = False,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            envvar="SHARDWIRE_METRICS_PORT",
            metavar="NUMBER",
            help="Serve Prometheus metrics on this port, at /metrics.",
        ),
    ] = None,
    health_port: Annotated[
        int | None,
        typer.Option(
            envvar="SHARDWIRE_HEALTH_PORT",
            metavar="NUMBER",
            help="Answer health checks on this port too, without TLS.",
        ),
    ] = None,
    log_format: Annotated[
        str, typer.Option(envvar="SHARDWIRE_LOG_FORMAT", metavar="FORMAT", help="plain or json.")
    ] = "plain",
    log_level: Annotated[
        str,
        typer.Option(
            envvar="SHARDWIRE_LOG_LEVEL", metavar="LEVEL", help="error, warning, info or debug."
        ),
    ] = "warning",
) -> None:
    """Serve datasets until Ctrl-C or SIGTERM.

    Prints "listening on HOST:PORT" once it can answer.
    """
    from shardwire_server.config.access import Guard
    from shardwire_server.config.placement import Placement
    from shardwire_server.config.settings import Settings, parse_size
    from shardwire_server.config.spec import specs_from_arguments
    from shardwire_server.process.main import run

    run(
        specs_from_arguments(datasets or _datasets_in_environment(), options or []),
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
    """In one write, since a script may close the pipe after the first line."""
    named = {
        "listening": listening.endpoint,
        "metrics": listening.metrics,
        "health": listening.health,
    }
    lines = [f"{what} on {endpoint}\n" for what, endpoint in named.items() if endpoint]
    print("".join(lines), end="", flush=True)
