"""Refuses a set of files named `NAME-i-of-N` that a search has found incomplete or doubled."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardwire_core.errors import ConfigError, list_some
from shardwire_server.storage.search import Found

_NUMBERED = re.compile(r"(.*/)([^/]*)(?<!\d)(\d{1,9})([-_]of[-_]0*(\d{1,5}))(?!\d)([^/]*)")
# Hugging Face has put a hash of each file's content after its number.
_HASH = re.compile(r"^-[0-9a-f]{6,}(?=\.|\Z)")
_ADVICE = "To take the files as they are, set allow_partial=true."


class _Shard(NamedTuple):
    path: str
    folder: str
    stem: str
    digits: str
    of: str
    total: int
    rest: str
    search: int

    def sibling(self, number: int) -> str:
        return f"{self.folder}{self.stem}{number:0{len(self.digits)}}{self.of}{self.rest}"


def check_sets(searches: Sequence[Found]) -> None:
    """Raises ConfigError for a set of shards that is incomplete or doubled.

    A shard is missing only if a search would have found it: a glob may choose some on purpose.
    A set may be spread over several folders, and be numbered from 0 or from 1.
    """
    sets: dict[tuple[str, str, int], list[_Shard]] = defaultdict(list)
    for at, found in enumerate(searches):
        shards = [
            _Shard(path, match[1], match[2], match[3], match[4], int(match[5]), match[6], at)
            for path in found.files
            if (match := _NUMBERED.fullmatch(path)) and int(match[3]) <= int(match[5])
        ]
        if found.root:
            _check_single(shards)
        for shard in shards:
            sets[shard.folder, shard.stem, shard.total].append(shard)
    parts: dict[tuple[str, int], list[list[_Shard]]] = defaultdict(list)
    for (_, stem, total), shards in sets.items():
        if not _is_whole(_numbers(shards), total):
            parts[stem, total].append(shards)
    for (_, total), spread in parts.items():
        numbers = [number for shards in spread for number in _numbers(shards)]
        if len(numbers) != len(set(numbers)) or not _is_whole(set(numbers), total):
            for shards in spread:
                for at, example in {shard.search: shard for shard in shards}.items():
                    if searches[at].root:
                        _check_whole(example, _numbers(shards), searches[at].would_find())


def _numbers(shards: Sequence[_Shard]) -> set[int]:
    return {int(shard.digits) for shard in shards}


def _is_whole(numbers: set[int], total: int) -> bool:
    return len(numbers - {0}) == total or len(numbers - {total}) == total


def _check_single(shards: Sequence[_Shard]) -> None:
    first: dict[tuple[object, ...], _Shard] = {}
    for shard in shards:
        name = shard.folder, shard.stem, _HASH.sub("", shard.rest)
        other = first.setdefault(name, shard)
        if other.total == shard.total:
            other = first.setdefault((*name, int(shard.digits)), shard)
        if other is not shard:
            raise ConfigError(
                f"{other.path} and {shard.path} belong to two copies of one set of shards, so "
                f"records would come twice; remove one copy, or name the other. {_ADVICE}"
            )


def _check_whole(example: _Shard, numbers: set[int], would_find: Callable[[str], bool]) -> None:
    def missing(first: int) -> Iterator[int]:
        absent = (n for n in range(first, first + example.total) if n not in numbers)
        return (number for number in absent if would_find(example.sibling(number)))

    firsts = [0] if 0 in numbers else [1] if example.total in numbers else [0, 1]
    if all(list(itertools.islice(missing(first), 1)) for first in firsts):
        raise ConfigError(
            f"{example.path} is one of {example.total:,} shards, but only {len(numbers):,} were "
            f"found; missing: number {list_some(list(map(str, missing(firsts[0]))), 5)}. {_ADVICE}"
        )
