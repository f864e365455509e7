"""The options that every format takes: which files a search finds, and how to reach a store."""

from collections.abc import Callable, Mapping
from typing import Literal

from shardwire_core.errors import ConfigError
from shardwire_server.config.options import Name, Options, names, parse
from shardwire_server.config.paths import split
from shardwire_server.config.spec import DatasetSpec
from shardwire_server.storage.remote.store import StoreOptions
from shardwire_server.storage.snapshots import Snapshot


class SearchOptions(Options):
    """Decides which files are found, and which findings are refused."""

    follow_links: bool = True  # a server's catalog says no unless the user said yes
    hidden: bool | Literal["markers"] = False
    split: Name | None = None
    allow_partial: bool = False
    ignore_log: bool = False  # which only tables take


# These choose among files, so a snapshot's list of files stands for them.
CHOOSING_OPTIONS = ("follow_links", "hidden", "split")
COMMON_OPTIONS = (*CHOOSING_OPTIONS, "allow_partial", *names(StoreOptions))


def search_options(given: Mapping[str, object]) -> SearchOptions:
    """Parses the options. `follow_links=None` means no, so that it cannot undo a server's no."""
    unsure = given.get("follow_links", True) is None
    return parse({**given, "follow_links": False} if unsure else given, SearchOptions)


def with_snapshots(
    spec: DatasetSpec, snapshot_at: Callable[[str], Snapshot | None]
) -> dict[str, object]:
    """Adds the options that snapshots hold to the given ones, which win unless they are None."""
    stored = []
    for item in spec.paths:
        whole = snapshot_at(item)
        for part in [item] if whole else split([item], spec.folder):
            snapshot = snapshot_at(part)
            options = {**snapshot.options, **snapshot.path_options} if snapshot else {}
            if snapshot and (spec.format or snapshot.format).lower() != snapshot.format:
                options = {key: options[key] for key in names(StoreOptions) if key in options}
            stored.append((part, options))
    merged = dict(spec.options)
    for owner, options in stored:
        for key, value in options.items():
            if merged.get(key) is None and key not in CHOOSING_OPTIONS:
                merged[key] = value
                for other in (part for part, each in stored if each.get(key) != value):
                    raise ConfigError(
                        f"The snapshot {owner} has the option {key!r}, which {other} does not "
                        "share; give it for all, or open each alone and use shardwire.concat."
                    )
    return merged
