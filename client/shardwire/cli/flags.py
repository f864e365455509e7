"""Declares flags, and holds those that mean the same in every command that takes them.

A shared flag has the variable SHARDWIRE_<FLAG>, as have those of `serve` and `get`. Any other has
SHARDWIRE_<COMMAND>_<FLAG>, so that a variable set for a server or for one run of `pack` never
steers another command.
"""

import math
from typing import Annotated, Any

import typer

# A person at a prompt wants to hear of a dead server sooner than a training job does.
DEFAULT_TIMEOUT_SECONDS = 10.0


def flag(usage: str, help: str, *short: str, of: str = "", **settings: Any) -> Any:
    """Declares a flag such as "--port NUMBER" with its variable. `of` is its one command."""
    name, _, metavar = usage.partition(" ")
    words = ["SHARDWIRE", of, *name.partition("/")[0].split("-")]
    variable = "_".join(filter(None, words)).upper()
    return typer.Option(
        name, *short, envvar=variable, metavar=metavar or None, help=help, **settings
    )


def positive_seconds(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise typer.BadParameter(f"{seconds:g} is not a positive number of seconds.")
    return seconds


PATHS_HELP = (
    "A file, a folder, a glob, a sharded name such as `train@8.bagz` or a comma list of these, on "
    "a disk or in a store; or a snapshot."
)
Paths = Annotated[list[str], typer.Argument(metavar="PATHS...", help=PATHS_HELP)]
Endpoints = Annotated[
    str, typer.Argument(metavar="ENDPOINTS", help="HOST:PORT, or several joined by commas.")
]
Dataset = Annotated[
    str | None, flag("--dataset NAME", "The dataset to read, if the servers have several.")
]
Timeout = Annotated[
    float, flag("--timeout SECONDS", "How long to wait for a server.", callback=positive_seconds)
]
AllowPickle = Annotated[
    bool, flag("--allow-pickle", "Load pickles of any class, which lets the data run code here.")
]
Options = Annotated[
    list[str] | None,
    flag(
        "--option KEY=VALUE",
        "`format`, or an option of the format or the store, for PATHS. May be repeated. The "
        "variable holds several, separated by spaces.",
    ),
]
TokenFile = Annotated[
    str | None, flag("--token-file FILE", "A file with the token. Or set SHARDWIRE_TOKEN.")
]
Json = Annotated[bool, flag("--json", "Print JSON, for scripts.")]
