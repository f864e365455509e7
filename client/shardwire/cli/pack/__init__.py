"""`shardwire pack`: writes files or lines as a BagZ dataset."""

from typing import Annotated

import typer

from shardwire.cli import signals
from shardwire.cli.flags import flag
from shardwire.cli.terminal import say, warn
from shardwire_core.errors import list_some
from shardwire_core.text import counted, in_units


def pack(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Files and folders; with --lines, - is stdin."),
    ],
    output: Annotated[
        str, flag("--output NAME", "`train.bagz`, or `train@8.bagz` for 8 shards.", "-o", of="pack")
    ],
    lines: Annotated[
        bool, flag("--lines", "Make a record of each line, not of each file.", of="pack")
    ] = False,
    hidden: Annotated[
        bool, flag("--hidden", "Also pack the names in folders that start with a dot.", of="pack")
    ] = False,
    follow_links: Annotated[
        bool, flag("--follow-links", "Follow links out of a folder, or to hidden names.", of="pack")
    ] = False,
    force: Annotated[bool, flag("--force", "Replace existing shards.", of="pack")] = False,
) -> None:
    """Write files, folders or lines as a BagZ dataset.

    Order: inputs are taken as given, even if hidden or links. A folder is walked depth first, each
    level sorted by the bytes of its names. Shards hold consecutive records, and their lengths
    differ by at most one. File names are not stored. `.bagz` compresses each record with zstd and
    gives it a checksum; `.bag` does neither.

    Lines: gzip and zstd input is unpacked, whatever its name. Lines lose their LF or CR LF, and
    each input its UTF-8 byte order mark. A lone CR ends a line in an input that has more of them
    than of LF. An empty line is an empty record. Pipes are first copied beside the output.

    Refused before any shard is written: a record over 1 GiB, and input with no records; in a
    folder, a link that is broken, loops, leads out of it or to a hidden name, and a special file;
    with --lines, damaged compressed data and whatever is not text, such as an archive, Parquet,
    UTF-16 or any input with a NUL byte.

    Permissions: shards are readable only by those who can read every input, within the umask. A
    private folder above an input counts. Shards from a pipe are private to their owner.

    All or nothing: shards are written in a hidden `.shardwire-pack-*` folder beside the output, and
    renamed at the end. SIGKILL leaves that folder, and may leave shards missing, but never old and
    new ones mixed. --force does not harm a server that has the old files open; restart it to serve
    the new ones. The output is never packed itself, nor are its shards of another count.

    \b
    shardwire pack images/ -o train@8.bagz
    shardwire pack --lines train.jsonl.gz -o train.bagz
    """
    from shardwire.cli.pack.destination import Destination
    from shardwire.cli.pack.shards import write_dataset

    destination = Destination(output, force=force)
    with signals.unwinding():
        count, size = write_dataset(
            inputs, destination, lines=lines, hidden=hidden, follow_links=follow_links
        )
    say(
        f"packed {counted(count, 'record')} into {output} "
        f"({counted(len(destination.shards), 'shard')}, {in_units(size)})"
    )
    if others := destination.other_shards():
        warn(f"Shards of the same name but another count remain: {list_some(others, most=2)}.")
