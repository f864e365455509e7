"""Finds the files that a folder, a glob or a sharded name stands for, on a disk or in a store.

Each of the two is a `Tree`, which only says what is there. What is chosen, and in which order, is
decided here once for both.
"""

import enum
import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from shardwire_core.errors import ConfigError
from shardwire_server.config.paths import WILDCARD, expand_sharded, is_sharded

Kind: TypeAlias = Literal["file", "folder"] | None
# Says of a file's or a folder's name, relative to where a search began, whether it is wanted.
Wanted: TypeAlias = Callable[[str], bool]

NO_FILES = "no files"  # the reason of the error for a folder without the suffixes
_DOTTED = re.compile(r"(^|/)\.(?!\.?(/|\Z))")  # in a key, `.` and `..` are ordinary names
_APPLE_DOUBLE = re.compile(r"(^|/)\._")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=[^/]*\Z)")
_FOLDER_MARKER = "_$folder$"
_WRITERS_OWN = re.compile(r"(^|/)[_.][^/=]*(/|\Z)")  # such as `_temporary`, but not `_year=2024`
# What Hadoop and Spark leave beside their output, such as `_SUCCESS` and `_committed_123`.
_LEFTOVER = re.compile(r"(^|/)(_temporary/|_spark_metadata/|_\w+\Z)|\.crc\Z")


class Hidden(enum.Enum):
    """Which of the files that a search usually leaves out it keeps."""

    NONE, MARKERS, ALL = False, "markers", True  # as the option `hidden` says it

    def keeps(self, name: str, dotted: re.Pattern[str] = _DOTTED) -> bool:
        if self is Hidden.ALL:
            return True
        return not dotted.search(name) and (
            self is Hidden.MARKERS or not name.endswith(_FOLDER_MARKER)
        )


@dataclass(frozen=True)
class Search:
    """What a format looks for. Only files with `nested` may lie in the folders below a folder.

    With `stars_only` globs are OLMo-core's: `?` and `[` are literal, and dot files match.
    With `underscores` a nested file's own name may start with one, unlike a table's, so a glob
    leaves out only the names that writers are known to leave.
    """

    suffixes: tuple[str, ...]
    nested: tuple[str, ...] = ()
    stars_only: bool = False
    underscores: bool = False

    @property
    def of_folders(self) -> tuple[str, ...]:
        """The suffixes that a folder may have too, as Spark's `events.parquet` does."""
        return () if self.underscores else self.nested

    def is_glob(self, text: str) -> bool:
        return "*" in text if self.stars_only else bool(WILDCARD.search(text))


@dataclass(frozen=True)
class Found:
    """Files in order. `root` is the folder that was searched, or empty if they were named."""

    files: list[str]
    root: str = ""
    pattern: str = "**"

    def would_find(self) -> Callable[[str], bool]:
        """Returns a test of whether this search would have found a file at a path."""
        matches = _matcher([self.pattern, self.pattern + "/**"], dots=True)
        return lambda path: path.startswith(self.root) and matches(path[len(self.root) :])


class Tree(Protocol):
    def kind(self, path: str, search: Search) -> Kind:
        """Says what exists under this very text."""

    def is_folder(self, path: str) -> bool: ...

    def names(self, root: str, start: str, enter: Wanted) -> Iterable[str]:
        """Lists the files below `root`, which ends in a slash, whose names from there begin with
        `start`. Folders that `enter` does not want may be left out."""


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    """Says whether a name ends in one of the lower-case `suffixes`, in any case.

    In a suffix, `-i-of-n` stands for any numbers, such as `-00003-of-00008`.
    """
    name = name.lower()
    return name.endswith(suffixes) or (
        "-of-" in name and _SHARD_NUMBER.sub("-i-of-n", name).endswith(suffixes)
    )


def find(path: str, typed: str, tree: Tree, search: Search, hidden: Hidden) -> Found:
    """Finds the files of `path`, the full form of `typed`. Those that it names need not exist."""
    kind = tree.kind(path, search)
    if kind == "folder":
        return _in_folder(os.path.join(path, ""), tree, search, hidden)
    if kind is None and is_sharded(path):
        root = path[: path.rfind("/") + 1]

        def starting_with(start: str) -> list[str]:
            return [root + name for name in tree.names(root, start[len(root) :], lambda _: False)]

        return Found(expand_sharded(path, starting_with))
    if kind is None and search.is_glob(typed):
        return _matching(path, tree, search, hidden)
    return Found([path])


def names_in(root: str, tree: Tree, hidden: Hidden, deep: bool) -> list[str]:
    """Lists a folder's files, and if `deep` those of its subfolders that may hold data."""

    def enter(folder: str) -> bool:
        return deep and not _WRITERS_OWN.search(folder) and hidden.keeps(folder)

    enters = functools.cache(enter)
    names = [name for name in tree.names(root, "", enter) if hidden.keeps(name)]
    return sorted(name for name in names if "/" not in name or enters(name.rpartition("/")[0]))


def no_files(root: str, suffixes: tuple[str, ...], held: list[str]) -> ConfigError:
    plain = [suffix for suffix in suffixes if suffix[1:].replace("_", "").isalnum()]
    others = "".join(
        f"To read files such as {name}, name them with a glob and give the option format. "
        for name in [name for name in held if not _WRITERS_OWN.search(name)][-1:]
    )
    return ConfigError(
        f"The folder {root} holds no file that ends in {' or '.join(plain)}. {others}To make "
        "a record of each file, set format=objects.",
        reason=NO_FILES,
    )


def is_writers_own(name: str) -> bool:
    return bool(_WRITERS_OWN.search(name))


def _in_folder(root: str, tree: Tree, search: Search, hidden: Hidden) -> Found:
    top = names_in(root, tree, hidden, False)
    names = [name for name in top if has_suffix(name, search.suffixes)]
    if search.nested and all(has_suffix(name, search.nested) for name in names):
        names = [n for n in names_in(root, tree, hidden, True) if has_suffix(n, search.nested)]
        names = [name for name in names if search.underscores or not _WRITERS_OWN.search(name)]
    if not names:
        raise no_files(root, search.suffixes, top)
    return Found([root + name for name in names], root)


def _matching(path: str, tree: Tree, search: Search, hidden: Hidden) -> Found:
    root = path.rpartition("/")[0]
    while root and not tree.is_folder(root):  # one that exists is literal, whatever it is called
        root = root.rpartition("/")[0]
    root, written = root + "/", path[len(root) + 1 :]
    # A backslash is no escape, and only `!` negates a set.
    literal = r"[?[\\]" if search.stars_only else r"\\|(?<=\[)\^"
    parts = [part for part in re.sub(literal, r"\\\g<0>", written).split("/") if part != "."]
    pattern, dots = "/".join(parts), search.stars_only or hidden is Hidden.ALL
    matches = _matcher([pattern], dots)
    above = ["/".join(parts[:end]) for end in range(1, len(parts) + (parts[-1] == "**"))]
    start, leads_on = WILDCARD.split(written)[0], _matcher(above, dots)
    ending = re.findall(r"\.\w+\Z", written.lower())
    endings = (*search.nested, *ending) if search.nested else ()

    @functools.cache
    def in_output(folder: str) -> bool:
        """Whether it is or lies in a match that is named like a file, as Spark's `a.parquet` is."""
        if not (folder and endings) or _WRITERS_OWN.search(folder.rpartition("/")[2]):
            return False
        is_output = has_suffix(folder, endings) and matches(folder)
        return is_output or in_output(folder.rpartition("/")[0])

    def is_wanted(name: str) -> bool:
        folder, _, own = name.rpartition("/")
        if in_output(folder) and has_suffix(own, endings) and not _WRITERS_OWN.search(own):
            return True
        return matches(name)

    names = tree.names(root, start, lambda folder: leads_on(folder) or in_output(folder))
    names = [name for name in names if is_wanted(name) and hidden.keeps(name, _APPLE_DOUBLE)]
    if search.underscores and not any(part.startswith("_") for part in parts):
        names = [name for name in names if not _LEFTOVER.search(name)]
    if not names:
        plain = search.stars_only and re.search(r"[?[]", written)
        hint = ", in which only * and ** are special" if plain else ""
        inside = _matcher([pattern.rstrip("/") + "/**"], dots)
        below = tree.names(root, start, lambda folder: leads_on(folder) or inside(folder + "/x"))
        if "**" not in parts and any(map(inside, below)):
            hint = f", but folders do; name their files, as in {path.rstrip('/')}/**"
        raise ConfigError(f"No file matches {path}{hint}.")
    return Found(sorted(root + name for name in names), root, pattern)


def _matcher(patterns: list[str], dots: bool) -> Wanted:
    from wcmatch import glob  # slow to import

    flags = glob.GLOBSTAR | glob.FORCEUNIX | (glob.DOTGLOB if dots else 0)
    return glob.compile(patterns, flags=flags).match
