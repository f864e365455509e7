"""`shardwire snapshot`: freezes a listing."""

from typing import Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.terminal import in_units, say


def snapshot(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATHS...", help="What `serve` would be given, such as a prefix."),
    ],
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            envvar="SHARDWIRE_SNAPSHOT_OUTPUT",
            metavar="FILE",
            help="The snapshot.",
        ),
    ],
    options: flags.Options = None,
    force: Annotated[
        bool, typer.Option("--force", envvar="SHARDWIRE_SNAPSHOT_FORCE", help="Replace the output.")
    ] = False,
) -> None:
    """Freeze names, sizes and ETags in a file that any server takes as its paths."""
    import os

    from shardwire_protos.errors import ConfigError
    from shardwire_server.config import parse_options, spec_from_value
    from shardwire_server.formats import take_snapshot
    from shardwire_server.storage import snapshots

    if os.path.lexists(output) and not force:
        raise ConfigError(f"{output} exists, and checkpoints may depend on it; use --force.")
    taken = take_snapshot(
        spec_from_value({**parse_options(options or []), "paths": paths if paths[1:] else paths[0]})
    )
    snapshots.write(output, taken)
    size = in_units(sum(entry.size for entry in taken.entries))
    say(f"Wrote {output}: {len(taken.entries):,} files of the format {taken.format}, {size}.")
