"""Sources as Ray datasets, and servers and transforms on Ray actors."""

import importlib
from typing import TYPE_CHECKING

from shardwire_core.extras import require

require("ray")
require("pyarrow", "ray")

if TYPE_CHECKING:
    from shardwire.ray.pooling import Pool, pool
    from shardwire.ray.reading import read
    from shardwire.ray.serving import Servers, serve

__all__ = ["Pool", "Servers", "pool", "read", "serve"]

# Modules load on first use: Ray Data would delay every restart of a server's actor by seconds, and
# a read task needs no server.
_HOMES = {
    "Pool": "pooling",
    "Servers": "serving",
    "pool": "pooling",
    "read": "reading",
    "serve": "serving",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardwire.ray' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardwire.ray.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
