"""`shardwire snapshot`: freezes a listing."""

import os
from typing import Annotated

from shardwire.cli import flags
from shardwire.cli.flags import flag
from shardwire.cli.terminal import say
from shardwire_core.errors import ConfigError
from shardwire_core.text import counted, in_units


def snapshot(
    paths: flags.Paths,
    output: Annotated[
        str, flag("--output FILE", "The snapshot: a local file.", "-o", of="snapshot")
    ],
    options: flags.Options = None,
    force: Annotated[bool, flag("--force", "Replace the output.", of="snapshot")] = False,
) -> None:
    """Freeze a listing in a file that servers take as their paths.

    Writes the dataset's options, and the names, sizes and ETags of its files. It downloads no data,
    and the output appears whole or not at all. If --force replaces a snapshot with one that
    differs, checkpoints of the old one no longer fit.

    \b
    shardwire snapshot s3://photos/train/ --option format=objects -o train.snapshot
    shardwire serve train=train.snapshot
    """
    from shardwire_server.config.paths import is_address
    from shardwire_server.config.spec import parse_options, spec_from_value
    from shardwire_server.formats.snapshot import take_snapshot
    from shardwire_server.storage import snapshots
    from shardwire_server.storage.listing import Listing

    if is_address(output):
        raise ConfigError(f"A snapshot is a local file, so it cannot be written to {output}.")
    if os.path.lexists(output) and not force:
        raise ConfigError(f"{output} exists, and checkpoints may depend on it; use --force.")
    given = {**parse_options(options or []), "paths": paths if paths[1:] else paths[0]}
    taken = take_snapshot(Listing(spec_from_value(given)))
    if len({is_address(entry.path) for entry in taken.entries}) > 1:
        raise ConfigError("A dataset is on a disk or in a store; take a snapshot of each part.")
    if itself := [entry for entry in taken.entries if _is_file_at(entry.path, output)]:
        if not snapshots.read(output) or len(itself) == len(taken.entries):
            raise ConfigError(f"{output} is one of the files to list; choose another output.")
        taken.entries[:] = [entry for entry in taken.entries if entry not in itself]
    snapshots.write(output, taken)
    size = in_units(sum(entry.size for entry in taken.entries))
    files = counted(len(taken.entries), "file")
    say(f"Wrote {output}: {files} of the format {taken.format}, {size}.")


def _is_file_at(path: str, output: str) -> bool:
    if os.path.basename(path) != os.path.basename(output):  # which spares millions of calls
        return False
    return os.path.exists(path) and os.path.realpath(path) == os.path.realpath(output)
