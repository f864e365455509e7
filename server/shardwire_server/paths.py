"""Expands what users write for paths into the list of a dataset's files.

A file that exists under the very text given always wins, so commas, `@` and brackets in real
names need no escaping.
"""

import glob
import os
import re
from collections.abc import Sequence

from shardwire_protos.errors import ConfigError

# Five digits number the shards of a sharded name.
MAX_SHARDS = 99_999

_SHARDED = re.compile(r"(?P<stem>.*)@(?P<count>\d+|\*)(?P<suffix>(\.[^/@]*)?)", re.DOTALL)


def expand(paths: Sequence[str], folder: str = "") -> list[str]:
    """The absolute paths that `paths` name, in order. They need not exist, unless matched."""
    files = []
    for path in paths:
        items = [path] if os.path.lexists(resolve(path, folder)) else path.split(",")
        for item in items:
            if item.strip():
                files += _expand_item(item, folder)
    return files


def files_in(path: str, suffixes: tuple[str, ...]) -> list[str]:
    """The files with these suffixes directly in a folder, or just `path` if it is no folder."""
    if not os.path.isdir(path):
        return [path]
    names = [name for name in sorted(glob.glob("*", root_dir=path)) if name.endswith(suffixes)]
    if not names:
        raise ConfigError(f"The folder {path} holds no file that ends in {' or '.join(suffixes)}.")
    return [os.path.join(path, name) for name in names]


def resolve(path: str, folder: str) -> str:
    if "\0" in path:
        raise ConfigError(f"The path {path!r} holds a zero byte.")
    return os.path.join(os.path.abspath(folder), os.path.expanduser(path))


def shard_names(name: str) -> list[str]:
    """The files of `train@8.bagz`, or just `name` if it is not sharded."""
    match = _SHARDED.fullmatch(name)
    if not match or match["count"] == "*":
        return [name]
    count = int(match["count"])
    if not 1 <= count <= MAX_SHARDS:
        raise ConfigError(f"{name} must have from 1 to {MAX_SHARDS:,} shards.")
    return [f"{match['stem']}-{at:05}-of-{count:05}{match['suffix']}" for at in range(count)]


def short_names(files: Sequence[str]) -> tuple[str, ...]:
    """The files' names without the folders that they all share, as valid Unicode."""
    start = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071
    return tuple(os.fsencode(file[start:]).decode(errors="replace") for file in files)


def _expand_item(item: str, folder: str) -> list[str]:
    # The second form is for spaces after commas, and for backslashes typed on Windows.
    tidy = item.strip().replace("\\", "/")
    for text in (item, tidy):
        if os.path.lexists(resolve(text, folder)):
            return [resolve(text, folder)]
    path = resolve(tidy, folder)
    if match := _SHARDED.fullmatch(path):
        count = _count_on_disk(match) if match["count"] == "*" else match["count"]
        return shard_names(f"{match['stem']}@{count}{match['suffix']}")
    return _matches(path) if glob.has_magic(tidy) else [path]


def _matches(pattern: str) -> list[str]:
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):  # folders that exist are literal, whatever they are called
        root = os.path.dirname(root)
    found = glob.glob(pattern[len(root) :].lstrip("/"), root_dir=root, recursive=True)
    files = sorted(filter(_is_file, {os.path.join(root, name) for name in found}))
    if not files:
        raise ConfigError(f"No file matches {pattern}.")
    return files


def _is_file(path: str) -> bool:
    return not os.path.isdir(path)  # a broken link stays in, to be named when it is opened


def _count_on_disk(name: re.Match[str]) -> int:
    digits = "[0-9]" * 5
    stem, suffix = name["stem"], name["suffix"]
    files = glob.glob(f"{glob.escape(stem)}-{digits}-of-{digits}{glob.escape(suffix)}")
    counts = sorted({int(file.removesuffix(suffix)[-5:]) for file in files})
    if not counts:
        raise ConfigError(f"No file matches {name[0]}, such as {stem}-00000-of-00001{suffix}.")
    if len(counts) > 1:
        raise ConfigError(
            f"{name[0]} matches sets of {' and '.join(map(str, counts))} shards; "
            f"choose one, as in {stem}@{counts[0]}{suffix}."
        )
    return counts[0]
