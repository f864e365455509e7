"""`shardwire inspect`: describes a dataset, in files or on servers, from a sample."""

import json
import os
import re
from dataclasses import asdict
from typing import Annotated

import typer

import shardwire
from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire.cli.flags import flag
from shardwire.cli.terminal import print_table, say, warn
from shardwire_core.errors import ShardwireError
from shardwire_core.text import counted

_ENDPOINT = re.compile(r"grpc://.*|(\[.*\]|[^/:]+):\d+/?")


def inspect(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="PATHS|ENDPOINTS...",
            help=f"{flags.PATHS_HELP} Or servers, each as HOST:PORT with its port.",
        ),
    ],
    options: flags.Options = None,
    dataset: flags.Dataset = None,
    records: Annotated[
        int, flag("--records N", "How many of the sampled records to show.", of="inspect", min=0)
    ] = 3,
    as_json: flags.Json = False,
    allow_pickle: flags.AllowPickle = False,
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT_SECONDS,
    *,
    access: Access,
) -> None:
    """Describe a dataset: its size, columns, lengths and a few records.

    The format, files, records, tokens and bytes are exact. The rest is from a random sample,
    which ends at 1,000 records, 3 seconds or 256 MiB, and leaves out records of over 32 MiB. A
    pickle that needs --allow-pickle is shown as its size and class. Fails, after printing, if a
    sampled record cannot be read; `check` reads them all.

    A record's length is its tokens, or else its bytes once decompressed. A column's is what `len`
    gives: characters, bytes or items. PRESENT counts the records in which it is not null.

    --json prints one object: `name`, `format`, `files`, `records`, `bytes`, `tokens` (or null) and
    `fingerprint`; `sampled`, and how many of those were `too_large` or `failed`; `columns`, each
    with `name`, `type`, `present`, `median_length` and `max_length`; `more_columns`, true if there
    are over 200; `lengths`, which has for each unit `min`, `median`, `mean`, `max` and a
    `histogram` of `min`, `max` and `records`; `examples`, with `index` and `preview`; and the first
    five `errors`, with `index`, `reason` and `message`.

    \b
    shardwire inspect data/train@8.bagz
    shardwire inspect images --option format=objects --json
    shardwire inspect 127.0.0.1:7470 --dataset train
    """
    from shardwire.cli.records import connect, options_for_paths
    from shardwire.inspection.display import sections
    from shardwire.inspection.report import report_on

    if _are_endpoints(targets):
        if options:
            warn("--option is ignored, since servers read their files with their own options.")
        source = connect(",".join(targets), dataset, timeout, access.credentials())
    else:
        given = {"timeout": timeout, **options_for_paths(options or [])}
        source = shardwire.open(targets if len(targets) > 1 else targets[0], **given)
    with source:
        report = report_on(source._view, records, allow_pickle)
    if as_json:
        print(json.dumps(asdict(report), indent=2), flush=True)
    else:
        for at, section in enumerate(sections(report)):
            if at:
                say("")
            say(section) if isinstance(section, str) else print_table(section)
    if report.failed:
        sampled = counted(report.sampled, "sampled record")
        raise ShardwireError(f"{report.failed:,} of {sampled} could not be read.")


def _are_endpoints(targets: list[str]) -> bool:
    """Tells whether any of the arguments is HOST:PORT, and not the name of a file."""
    items = (item.strip() for target in targets for item in target.split(","))
    return any(_ENDPOINT.fullmatch(item) and not os.path.lexists(item) for item in items)
