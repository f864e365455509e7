"""Expands sharded names, globs and folders in a store, as `paths` does on a disk. No I/O."""

import fnmatch
import re
from collections.abc import Callable, Sequence

from shardwire_protos.errors import ConfigError
from shardwire_server.paths import chosen_in_folder, expand_sharded
from shardwire_server.storage.s3.addresses import SCHEME, Entry, split


def expand(
    address: str,
    suffixes: tuple[str, ...],
    nested: tuple[str, ...],
    under: Callable[[str], Sequence[Entry]],
    stars_only: bool,
) -> list[str]:
    """`under` lists a prefix. An address with none of `suffixes` may be a folder of such files."""
    if shards := expand_sharded(address, lambda start: [entry.path for entry in under(start)]):
        return shards
    if wildcard := re.search(r"\*" if stars_only else r"[*?[]", address):
        if "/" not in address[: wildcard.start()].removeprefix(SCHEME):
            raise ConfigError(f"{address} has a wildcard in its bucket; only a key may have one.")
        found = [entry.path for entry in under(address[: wildcard.start()])]
        if address in found:
            return [address]
        pattern = (re.sub(r"[?[]", r"[\g<0>]", address) if stars_only else address).split("/")
        found = [path for path in found if _matches(pattern, path.split("/"), hidden=stars_only)]
        if not found:
            raise ConfigError(f"No object matches {address}.")
        return found
    is_folder = address.endswith("/") or not split(address)[1]
    if address.lower().endswith(suffixes) and not is_folder:
        return [address]
    folder = address.removesuffix("/") + "/"
    names = [entry.path.removeprefix(folder) for entry in under(folder)]
    found = [folder + name for name in chosen_in_folder(names, suffixes, nested)]
    if not found and (names or is_folder):
        raise ConfigError(f"{folder} holds no object that ends in {' or '.join(suffixes)}.")
    return found or [address]


def _matches(pattern: list[str], parts: list[str], hidden: bool) -> bool:
    """Without `hidden`, no wildcard stands for the dot that starts a name."""
    if not pattern or not parts:
        return not pattern and not parts
    allowed = hidden or pattern[0].startswith(".") or not parts[0].startswith(".")
    if pattern[0] == "**":
        return _matches(pattern[1:] or ["*"], parts, hidden) or (
            allowed and _matches(pattern, parts[1:], hidden)
        )
    return (
        allowed
        and fnmatch.fnmatchcase(parts[0], pattern[0])
        and _matches(pattern[1:], parts[1:], hidden)
    )
