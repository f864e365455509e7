"""`shardwire get`: prints records."""

import re
import sys
from contextlib import suppress
from typing import Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire_core.errors import ConfigError, unknown_name

# Records in memory at once. Few, because each may be large, and a prompt needs no more speed.
BATCH_RECORDS = 64

# Every control character but tab and the two line endings.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def get(
    context: typer.Context,
    endpoints: flags.Endpoints,
    indices: Annotated[
        list[str], typer.Argument(metavar="INDEX...", help="Counted from 0; -1 is the last record.")
    ],
    dataset: flags.Dataset = None,
    raw: Annotated[
        bool, flags.flag("--raw", "Write the stored bytes, decompressed, with nothing in between.")
    ] = False,
    allow_pickle: flags.AllowPickle = False,
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT_SECONDS,
    *,
    access: Access,
) -> None:
    """Print records: text as it is, anything else escaped.

    A record that is binary or has control characters is printed as a Python bytes literal, and any
    other value as Python shows it. A pickle that needs --allow-pickle is shown as its size and
    class. An object is shown as its bucket, key and size, and --raw gives its data.

    \b
    shardwire get 127.0.0.1:7470 0 7 -1
    shardwire get 127.0.0.1:7470 42 --dataset images --raw > 42.jpg
    """
    from shardwire.cli.records import as_bytes, connect, for_inspection

    for argument in (endpoints, *indices):
        if argument.startswith("--"):  # the parser lets unknown flags through, for the sake of -1
            known = [flag for each in context.command.params for flag in each.opts if "--" in flag]
            raise unknown_name("option", argument, known)
    wanted = [_index(text) for text in indices]

    with connect(endpoints, dataset, timeout, access.credentials()) as source:
        for index in wanted:  # before anything is printed
            if not -len(source) <= index < len(source):
                raise IndexError(f"Index {index} is out of range for {len(source):,} records.")
        records = as_bytes(source) if raw else for_inspection(source, allow_pickle)
        for start in range(0, len(wanted), BATCH_RECORDS):
            for record in records.get_batch(wanted[start : start + BATCH_RECORDS]):
                if raw:
                    sys.stdout.buffer.write(record)
                else:
                    text = _readable(record)
                    print(text, end="" if text.endswith("\n") else "\n")
            sys.stdout.flush()


def _index(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ConfigError(f"An index is an integer such as 7 or -1, not {text!r}.") from None


def _readable(record: object) -> str:
    """Returns text as it is, and anything else as a literal, which cannot steer the terminal."""
    if isinstance(record, bytes):
        with suppress(UnicodeDecodeError):
            if not _NOT_TEXT.search(text := record.decode()):
                return text
    if isinstance(record, str) and not _NOT_TEXT.search(record):
        return record
    return _NOT_TEXT.sub(lambda found: repr(found[0])[1:-1], repr(record))  # a class writes its own
