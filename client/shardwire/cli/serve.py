"""`shardwire serve`: runs a server in the foreground."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.terminal import progress, say
from shardwire_protos.limits import DEFAULT_PORT


def _port(text: str | int) -> int:
    text = str(text)
    # Kubernetes sets SHARDWIRE_PORT=tcp://IP:PORT in every pod near a Service named shardwire.
    if text.startswith("tcp://") and text == os.environ.get("SHARDWIRE_PORT"):
        return DEFAULT_PORT
    if not text.isdecimal() or int(text) > 65535:
        raise typer.BadParameter(f"{text!r} is not a port from 0 to 65535.")
    return int(text)


def serve(
    datasets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]PATHS...",
            help="A file, a glob, a sharded name such as train@8.bagz, or a comma list of these.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            envvar="SHARDWIRE_CONFIG",
            metavar="FILE.toml",
            help="A file with a [datasets.NAME] table for each dataset.",
        ),
    ] = None,
    options: flags.Options = None,
    host: Annotated[
        str,
        typer.Option(
            envvar="SHARDWIRE_HOST",
            metavar="ADDRESS",
            help="The address to listen on. Whoever can reach it can read every record.",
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
) -> None:
    """Serve datasets until Ctrl-C or SIGTERM.

    Prints "listening on HOST:PORT" once it can answer.
    """
    from shardwire_server.config import specs_from_arguments
    from shardwire_server.placement import Placement
    from shardwire_server.server import run
    from shardwire_server.settings import Settings, parse_size

    run(
        specs_from_arguments(datasets or [], options or [], config),
        Settings(
            host,
            port,
            workers,
            Placement.parse(part, replicas, present_only),
            parse_size(memory),
            cache_dir=cache_dir,
            cache_size=parse_size(cache_size),
            memory_cache_size=parse_size(memory_cache_size),
        ),
        on_ready=lambda endpoint: say(f"listening on {endpoint}"),
        progress=progress,
    )
