"""Serves training records by index, fetched ahead and in exactly the planned order.

source = shardwire.connect("127.0.0.1:7470", "train")
with source.stream(shardwire.Plan(source, batch_size=256, seed=0)) as batches:
    for batch in batches:
        ...
"""

# Libraries that load later need this module, which cannot load once the main thread has returned.
import concurrent.futures.thread  # noqa: F401
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwire.entry.connect import connect as connect
    from shardwire.entry.open import open as open
    from shardwire.entry.pickle_writer import PickleWriter as PickleWriter
    from shardwire.entry.pickle_writer import write_pickles as write_pickles
    from shardwire.entry.serve import Server as Server
    from shardwire.entry.serve import serve as serve
    from shardwire.order.blocks import Blocks as Blocks
    from shardwire.order.plan import Plan as Plan
    from shardwire.prefetch.async_stream import AsyncStream as AsyncStream
    from shardwire.prefetch.stream import Stream as Stream
    from shardwire.records.examples import parse_example as parse_example
    from shardwire.records.extensions import decode_parts as decode_parts
    from shardwire.records.objects import Object as Object
    from shardwire.sources.combine import concat as concat
    from shardwire.sources.explain import explain as explain
    from shardwire.sources.mixes import Mix as Mix
    from shardwire.sources.mixes import mix as mix
    from shardwire.sources.source import Source as Source
    from shardwire.sources.tokens import TokenSource as TokenSource
    from shardwire.transport.credentials import Tls as Tls
    from shardwire.views.origins import Origin as Origin
    from shardwire_core.errors import AuthError as AuthError
    from shardwire_core.errors import ConfigError as ConfigError
    from shardwire_core.errors import CorruptDataError as CorruptDataError
    from shardwire_core.errors import DatasetChangedError as DatasetChangedError
    from shardwire_core.errors import ShardwireError as ShardwireError
    from shardwire_core.errors import UnavailableError as UnavailableError
    from shardwire_protos.shard_map import ShardMap as ShardMap

# Modules load on first use, so that the command line starts at once and a process that only
# connects never loads the server.
_ADAPTERS = ("grain", "lightning", "olmo", "ray", "spark", "tensorflow", "torch", "transformers")
_HOMES = {
    "shardwire.entry.connect": ("connect",),
    "shardwire.entry.open": ("open",),
    "shardwire.entry.pickle_writer": ("PickleWriter", "write_pickles"),
    "shardwire.entry.serve": ("Server", "serve"),
    "shardwire.order.blocks": ("Blocks",),
    "shardwire.order.plan": ("Plan",),
    "shardwire.prefetch.async_stream": ("AsyncStream",),
    "shardwire.prefetch.stream": ("Stream",),
    "shardwire.records.examples": ("parse_example",),
    "shardwire.records.extensions": ("decode_parts",),
    "shardwire.records.objects": ("Object",),
    "shardwire.sources.combine": ("concat",),
    "shardwire.sources.explain": ("explain",),
    "shardwire.sources.mixes": ("Mix", "mix"),
    "shardwire.sources.source": ("Source",),
    "shardwire.sources.tokens": ("TokenSource",),
    "shardwire.transport.credentials": ("Tls",),
    "shardwire.views.origins": ("Origin",),
    "shardwire_core.errors": (
        "AuthError",
        "ConfigError",
        "CorruptDataError",
        "DatasetChangedError",
        "ShardwireError",
        "UnavailableError",
    ),
    "shardwire_protos.shard_map": ("ShardMap",),
}

if not TYPE_CHECKING:  # or type checkers would accept any name
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        if name in _ADAPTERS:
            return importlib.import_module(f"shardwire.{name}")
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'shardwire' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
