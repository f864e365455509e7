"""`shardwire check`: reads everything once, and reports all damage."""

import os
from pathlib import Path
from typing import Annotated

from shardwire.cli import flags
from shardwire.cli.flags import flag
from shardwire.cli.terminal import say, warn
from shardwire_core.errors import ConfigError, CorruptDataError, ShardwireError, list_some
from shardwire_core.text import counted


def check(
    paths: flags.Paths,
    options: flags.Options = None,
    digest_files: Annotated[
        list[Path] | None,
        flag("--digests FILE", "Also compare every file with these. May be repeated.", of="check"),
    ] = None,
    write_digests: Annotated[
        Path | None,
        flag("--write-digests FILE", "If all is well, write every file's SHA-256.", of="check"),
    ] = None,
    present_only: Annotated[
        bool, flag("--present-only", "Check just the shards on this host's disk.", of="check")
    ] = False,
    allow_pickle: flags.AllowPickle = False,
) -> None:
    """Read every record once and report all damage.

    Prints a line for each missing or damaged file and each damaged record, numbered within its
    shard, and fails if there is any. A pickle that needs --allow-pickle is checked only for its
    opcodes without it. A changed byte in a file without checksums may show only in its digest.

    Digests cover shards on a disk, and every file that their records depend on. A file is reported
    as `changed`, `missing` (it has a digest, but is not there) or `extra` (it has none).
    --write-digests replaces its file in one step, and never replaces another kind of file.

    --present-only needs `name@N` or a list. Absent shards are then neither missing nor written;
    give every host's file to --digests to verify the whole.

    \b
    shardwire check data/train@8.bagz --write-digests train.digests
    shardwire check /mnt/train@8.bagz --digests train.digests --present-only
    """
    from shardwire.cli.check import digests
    from shardwire.cli.check.damage import Checker, list_files

    expected = digests.load(digest_files or [])
    if write_digests:
        digests.check_writable(write_digests)
    # The digests will name what a set of shards lacks.
    files, parsed = list_files(paths, options or [], present_only, allow_partial=bool(digest_files))
    hashed = digests.files_of(files) if digest_files or write_digests else {}
    here = [path for path in files.shards if not present_only or os.path.lexists(path)]
    if not here:
        raise ConfigError(f"No shard of {', '.join(paths)} is on this host.")

    shard_of = {key: hashed.get(key._replace(role="shard")) for key in hashed}
    absent = set(files.shards) - set(here)
    elsewhere = {key for key in hashed if shard_of[key] in absent}
    hashed = {k: path for k, path in hashed.items() if k not in elsewhere and os.path.isfile(path)}
    # The shards of files that have a digest and are gone. These are reported once, as missing.
    lost = {shard_of.get(key) for key in expected.digests.keys() - elsewhere - hashed.keys()}

    checker = Checker(files, parsed, allow_pickle)
    whole = checker.try_open(here if present_only else paths, some_shards=present_only)
    if isinstance(whole, ShardwireError):
        tried = [path for path in here if files.shards_are_files and path not in lost]
        checker.read_each(tried, None if lost else whole)
    else:
        checker.read(whole, "Checking")
    found = digests.take(hashed, checker.report) if digest_files or not checker.problems else {}
    compared = {key: digest for key, digest in found.items() if expected.covers(key)}
    if digest_files:
        for difference in digests.differences(expected.digests, compared, excused=elsewhere):
            checker.report(difference)
    if checker.problems:
        raise CorruptDataError(
            f"Found {counted(checker.problems, 'problem')}; "
            f"{counted(checker.intact, 'record')} could be read."
            + (" No digests were written." if write_digests else "")
        )
    others = f" of {len(files.shards):,}" if absent else ""
    say(f"ok: {counted(checker.intact, 'record')} in {counted(checker.shards, 'shard')}{others}")
    if digest_files:
        say(f"verified {counted(len(compared), 'digest')}")
        if uncovered := [str(key) for key in found if key not in compared]:
            warn(f"Digests of version 1 do not cover {list_some(uncovered)}; write them again.")
    if write_digests:
        digests.save(write_digests, found, hashed.values())
        say(f"wrote {counted(len(found), 'digest')} to {write_digests}")
