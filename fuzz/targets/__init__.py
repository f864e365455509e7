"""One module a parser. None needs atheris, so the tests can run them too."""

import importlib
from typing import Protocol, cast

NAMES = (
    "loops",
    "requests",
    "descriptions",
    "replies",
    "frames",
    "rows",
    "cells",
    "pickle_walk",
    "unpickling",
    "arrow",
    "carbon",
    "megatron",
    "indexes",
    "where",
    "tars",
    "mds",
    "json_lines",
    "tfrecords",
    "riegeli",
    "unpacking",
)
# Room for a sample file, but not for a sound zstd frame that holds more than an allocation may.
MOST_INPUT_BYTES = 14_000


class Target(Protocol):
    def seeds(self) -> list[bytes]:
        """Inputs to start from, most of them sound."""

    def run(self, data: bytes, /) -> None:
        """Anything that this raises, other than a ShardwireError, is a finding."""


def load(name: str) -> Target:
    return cast(Target, importlib.import_module(f"{__name__}.{name}"))
