"""The arguments and flags that mean the same in every command that takes them.

These have the variable SHARDWIRE_<FLAG>, as have those of `serve` and `get`, and `--json` and
`--shards`. Any other flag has SHARDWIRE_<COMMAND>_<FLAG>, so that a variable set for a server or
for one run of `pack` never steers another command.
"""

import math
from typing import Annotated

import typer

# A person at a prompt wants to hear of a dead server sooner than a training job does.
DEFAULT_TIMEOUT_SECONDS = 10.0


def positive_seconds(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise typer.BadParameter(f"{seconds:g} is not a positive number of seconds.")
    return seconds


Endpoints = Annotated[
    str, typer.Argument(metavar="ENDPOINTS", help="HOST:PORT, or several joined by commas.")
]
Dataset = Annotated[
    str | None,
    typer.Option(
        "--dataset",
        envvar="SHARDWIRE_DATASET",
        metavar="NAME",
        help="The dataset to read, if the server has several.",
    ),
]
Timeout = Annotated[
    float,
    typer.Option(
        "--timeout",
        envvar="SHARDWIRE_TIMEOUT",
        metavar="SECONDS",
        callback=positive_seconds,
        help="How long to keep trying a server that does not answer.",
    ),
]
AllowPickle = Annotated[
    bool,
    typer.Option(
        "--allow-pickle",
        envvar="SHARDWIRE_ALLOW_PICKLE",
        help="Load pickles of any class. They can run any code, so the data must be trusted.",
    ),
]
Options = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        envvar="SHARDWIRE_OPTION",
        metavar="KEY=VALUE",
        help="How to read PATHS, such as format=bagz or layout=interleaved. May be repeated.",
    ),
]


def path_flag(flag: str, help: str) -> typer.models.OptionInfo:
    variable = "SHARDWIRE_" + flag.removeprefix("--").replace("-", "_").upper()
    option: typer.models.OptionInfo = typer.Option(flag, envvar=variable, metavar="FILE", help=help)
    return option


TokenFile = Annotated[
    str | None, path_flag("--token-file", "A file with the token. Or set SHARDWIRE_TOKEN.")
]
Json = Annotated[
    bool, typer.Option("--json", envvar="SHARDWIRE_JSON", help="Print JSON, for scripts.")
]
