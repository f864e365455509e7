"""Reads what users write for paths: comma lists, brace ranges, sharded names, and their slips.

A file or folder that exists under the very text given always wins, so commas, `@` and brackets in
real names need no escaping.
"""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from urllib.parse import unquote

from shardwire_core.errors import ConfigError

# Five digits number the shards of a sharded name.
MAX_SHARDS = 99_999
MAX_BRACE_NAMES = 1_000_000
WILDCARD = re.compile(r"[*?[]")

_SCHEME = re.compile(r"(?!file://(?:localhost)?/)[a-z][a-z0-9]+://")
_SHARDED = re.compile(r"(?P<stem>.*)@(?P<count>\d+|\*)(?P<suffix>(\.[^/@]*)?)", re.DOTALL)
_RANGE = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}")
_ALTERNATIVES = re.compile(r"\{[^{}]*,[^{}]*\}")
_MARKER = re.compile(r"[_.].*|.*\.(crc|carbonindex|carbonindexmerge)", re.DOTALL)
# A dataset is all in a store or all on a disk, so any other comma in an address is part of a key.
_BETWEEN_ADDRESSES = re.compile(rf",[,\s]*+(?={_SCHEME.pattern}|\Z)")


def is_address(path: str) -> bool:
    """Whether the path starts with a scheme such as `s3://`, and so names something in a store."""
    return bool(_SCHEME.match(path))


def is_sharded(name: str) -> bool:
    return bool(_SHARDED.fullmatch(name))


def is_pattern(name: str) -> bool:
    return is_sharded(name) or bool(WILDCARD.search(name))


def split(paths: Sequence[str], folder: str) -> list[str]:
    """Expands comma lists and brace ranges, but not within the name of a real file or folder."""
    items: list[str] = []
    for path in paths:
        if is_address(path.lstrip(", ")):
            items += filter(str.strip, _BETWEEN_ADDRESSES.split(path))
            continue
        up_to_last_comma = re.match(r".*,[^/]*", path, re.DOTALL)
        literal = up_to_last_comma and os.path.lexists(resolve(up_to_last_comma[0], folder))
        if not literal and (braces := _ALTERNATIVES.search(path)):
            raise ConfigError(
                f"{path} has {braces[0]}, but braces hold only ranges such as {{0..9}}; list the "
                "paths in full, with commas between them."
            )
        items += [path] if literal else [item for item in path.split(",") if item.strip()]
    return [name for item in items for name in expand_braces(item, folder)]


def expand_braces(item: str, folder: str) -> list[str]:
    """Returns the names that `part-{00..12}.tar` stands for, in the order that a shell gives."""
    ranges = list(_RANGE.finditer(item))
    if ranges and not is_address(item.strip()):
        ranges = [each for each in ranges if not _is_real(item, each.end(), folder)]
    if not ranges:
        return [item]
    if math.prod(abs(int(each[2]) - int(each[1])) + 1 for each in ranges) > MAX_BRACE_NAMES:
        written = " ".join(each[0] for each in ranges)
        raise ConfigError(f"A path with {written} stands for over {MAX_BRACE_NAMES:,} names.")
    names, end = [""], 0
    for each in ranges:
        first, last, before = int(each[1]), int(each[2]), item[end : each.start()]
        padded = any(len(text) > 1 and text[0] == "0" for text in each.groups())
        width, step = padded * max(map(len, each.groups())), 1 if first <= last else -1
        numbers = [f"{before}{number:0{width}}" for number in range(first, last + step, step)]
        names, end = [name + number for name in names for number in numbers], each.end()
    return [name + item[end:] for name in names]


def _is_real(item: str, at: int, folder: str) -> bool:
    """Whether the file or folder exists whose name has this position of the item in it."""
    return os.path.lexists(locate(item[:at] + item[at:].partition("/")[0], folder))


def searched_folder(item: str, folder: str, stars_only: bool = False) -> str | None:
    """Returns the folder in which an item's files are found, or None if it names them outright."""
    path = locate(item, folder)
    # Whoever can add a link to a folder could also name it like the pattern, which then exists.
    if stars := re.search(r"\*.*", item, re.DOTALL):
        path = path.rsplit("/", stars[0].replace("\\", "/").count("/") + 1)[0] or "/"
    elif is_pattern(os.path.basename(path)) and (os.path.islink(path) or not os.path.isdir(path)):
        path = os.path.dirname(path)
    elif os.path.lexists(path):
        return path if os.path.isdir(path) else None
    elif stars_only or not WILDCARD.search(item):
        return None
    return _existing_folder(path)


def open_ended(paths: Sequence[str], folder: str) -> str | None:
    """Returns an item whose files depend on what is on this disk, if there is one."""
    for item in split(paths, folder):
        path = locate(item, folder)
        if os.path.isdir(path) or (WILDCARD.search(item) and not os.path.lexists(path)):
            return item
    return None


def locate(path: str, folder: str) -> str:
    """Returns the absolute path of one file. Forgives stray spaces, Windows' backslashes, and
    accents that are composed otherwise than on disk, as macOS leaves them."""
    if local := re.match(r"\s*file://(?:localhost)?(/.*)", path, re.DOTALL):
        path = local[1] if os.path.lexists(resolve(local[1], folder)) else unquote(local[1])
    exact = resolve(path, folder)
    if os.path.lexists(exact):
        return exact
    tidy = path.strip().replace("\\", "/")
    texts = (tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy))
    # For a sharded name or a glob, only the folder can exist. A tie goes to the text as written.
    return max(
        (resolve(text, folder) for text in texts),
        key=lambda found: (os.path.lexists(found), os.path.isdir(os.path.dirname(found))),
    )


def is_marker(file: str) -> bool:
    return bool(_MARKER.fullmatch(os.path.basename(file)))


def without_markers(files: list[str]) -> list[str]:
    """Leaves out what writers of tables put beside the data, such as `_SUCCESS`, and the unfinished
    files that a glob finds in `_temporary`."""
    kept = [file for file in files if not is_marker(file)] or files
    shared = os.path.commonprefix(kept).rfind("/")  # noqa: RUF071
    return [file for file in kept if "/_temporary/" not in file[max(0, shared) :]] or kept


def resolve(path: str, folder: str) -> str:
    if "\0" in path:
        raise ConfigError(f"The path {path!r} holds a zero byte.")
    try:
        os.fsencode(path)
    except UnicodeEncodeError:  # a config file's text under an ASCII locale: names are still UTF-8
        path = os.fsdecode(path.encode(errors="surrogatepass"))
    return os.path.join(os.path.abspath(folder), os.path.expanduser(path))


def shard_names(name: str) -> list[str]:
    """Returns the files of `train@8.bagz`, or just `name` if it is not sharded."""
    match = _SHARDED.fullmatch(name)
    if not match or match["count"] == "*":
        return [name]
    count = int(match["count"])
    if not 1 <= count <= MAX_SHARDS:
        raise ConfigError(f"{name} must have from 1 to {MAX_SHARDS:,} shards.")
    return [f"{match['stem']}-{at:05}-of-{count:05}{match['suffix']}" for at in range(count)]


def expand_sharded(name: str, starting_with: Callable[[str], Sequence[str]]) -> list[str]:
    """Returns the files of a sharded name. For `@*`, `starting_with` lists what is there."""
    if not (match := _SHARDED.fullmatch(name)) or match["count"] != "*":
        return shard_names(name)
    count = _only_count(match, starting_with(match["stem"] + "-"))
    return shard_names(f"{match['stem']}@{count}{match['suffix']}")


def shared_folder(files: Sequence[str]) -> str:
    """Returns the folders that all the files' paths start with, up to the last slash."""
    shared = os.path.commonprefix(list(files))  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def short_names(files: Sequence[str]) -> tuple[str, ...]:
    """Returns the files' names without their shared folders, as valid Unicode."""
    start = len(shared_folder(files))
    return tuple(os.fsencode(file[start:]).decode(errors="replace") for file in files)


def _existing_folder(path: str) -> str:
    while not os.path.isdir(path):  # folders that exist are literal, whatever they are called
        path = os.path.dirname(path)
    return path


def _only_count(name: re.Match[str], files: Sequence[str]) -> int:
    """Returns the N that `name@*` stands for, given the files that start like it."""
    digits = "[0-9]" * 5
    stem, suffix = name["stem"], name["suffix"]
    shard = re.compile(f"{re.escape(stem)}-{digits}-of-({digits}){re.escape(suffix)}")
    counts = sorted({int(match[1]) for match in map(shard.fullmatch, files) if match})
    if not counts:
        raise ConfigError(f"No file matches {name[0]}, such as {stem}-00000-of-00001{suffix}.")
    if len(counts) > 1:
        raise ConfigError(
            f"{name[0]} matches sets of {' and '.join(map(str, counts))} shards; "
            f"choose one, as in {stem}@{counts[0]}{suffix}."
        )
    return counts[0]
