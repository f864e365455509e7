"""Tells a dataset's splits apart by the names of its files and folders.

A name shows a split *clearly* if it holds a split's word and little else (`train`, `Val2017`,
`testset-3.parquet`), or if a name beside it differs only in that word (`c4-train`, `c4-val`). Every
other name beside a clear one is then a split of its own. Where no name is clear, a word anywhere in
a name counts, but not within a split's folder: `train/unit-test.parquet` is for training.

Names count from the searched folder's own name downwards. A folder `split=NAME` can be asked for,
but is also a column, so several open together. In `data/NAME-00000-of-00008.parquet`, which Hugging
Face writes, any NAME is a split. The splits that a dataset card defines are not read.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from shardwire_core.errors import ConfigError, list_some, unknown_name
from shardwire_server.config.paths import shared_folder

ALL = "all"

# Each word, and the usual spelling of the same split. `dev` and `eval` are splits of their own.
_WORDS = {
    spelling: spellings[0]
    for spellings in (
        ("train", "training"),
        ("validation", "valid", "val"),
        ("test", "testing"),
        ("dev",),
        ("eval", "evaluation"),
        ("unsupervised", "unsup"),
        ("unlabeled", "unlabelled"),
        ("holdout", "heldout"),
    )
    for spelling in spellings
}
_WORD = re.compile(rf"(?<![^\W\d_])({'|'.join(_WORDS)})(?:set|data|split)?(?![^\W\d_])")
_LITTLE_ELSE = re.compile(r"(?:[-._ \d*]|set|data|split|part|shard|parquet)*")
_NUMBERED = re.compile(r"(?<!\d)[-._]?\d+[-_]of[-_]\d.*", re.DOTALL)
_ENDING = re.compile(r"(\.\w+(\.gz|\.zst)?|/)\Z")
_PUSHED = re.compile(r"[\w.]+-\d{5}-of-\d{5}.*\.parquet")
_PARTS = re.compile(r"[^/]+/?")
_LAST_PARTITIONS = re.compile(r"(?<=/)([^/=]+=[^/]*/)+\Z")
_PARTITION = "split="


class _Name(NamedTuple):
    """The name of a file, or of a folder with its slash."""

    stem: str  # without its ending or its shard's number
    word: str  # of a split; the whole stem if it has several, as `train_val` does
    rest: str  # the stem with a star for the word
    numbered: bool

    @classmethod
    def of(cls, name: str) -> "_Name":
        stem, numbered = _NUMBERED.subn("", _ENDING.sub("", name))
        words = set(_WORD.findall(stem))
        word = stem if len(words) > 1 else "".join(words)
        return cls(stem, word, _WORD.sub("*", stem) if word else stem, bool(numbered))

    @property
    def bare(self) -> bool:
        return bool(self.word and _LITTLE_ELSE.fullmatch(self.rest))


def check_shards(where: str, files: Sequence[str], root: str) -> None:
    """Refuses the shards that were found below `root`, if they belong to several splits."""
    names = "\n".join(file[len(root) :] for file in files).lower()
    if any(sign in names for sign in (*_WORDS, "-of-")):  # which spares most large tables the rest
        top, paths = _below(files, [root], objects=False)
        _check_one(where, _splits(top, paths, objects=False).values())


def check_objects(where: str, files: Sequence[str]) -> None:
    """Refuses objects if two of their topmost folders are splits. One alone may be a class."""
    start = len(shared_folder(files))
    tops = {file[start : file.find("/", start) + 1].lower() for file in files}
    _check_one(where, _clear_words([_Name.of(top) for top in tops if "=" not in top]))


def are_splits(folders: Iterable[str]) -> bool:
    """Whether each of these folders' names shows a split clearly."""
    names = [_Name.of(folder.lower() + "/") for folder in folders]
    return {name.word for name in names} <= _clear_words(names)


def without_splits(folder: str) -> str:
    """Returns the letters of a folder's path that do not show a split."""
    return re.sub(r"[-_ /]", "", _WORD.sub("", folder.lower()))


def chosen(
    files: Sequence[str], roots: Sequence[str], wanted: str | None, objects: bool = False
) -> list[bool]:
    """Says of each file whether it is in the wanted split. Refuses one that no name shows.

    `roots` are the folders that were searched. Of `objects`, only the folders' names count.
    """
    if wanted is None or wanted.lower() == ALL or not files:
        return [True] * len(files)
    top, paths = _below(files, roots, objects)
    splits = _splits(top, paths, objects)
    for path in splits:
        for part in path:
            if part.startswith(_PARTITION) and part.endswith("/"):
                splits[path] = part.removeprefix(_PARTITION).removesuffix("/")
    if members := _members(splits, wanted.lower()):
        return [path in members for path in paths]
    if known := set(splits.values()) - {""}:
        raise unknown_name("split", wanted, [*known, ALL], f" in {top}")
    raise ConfigError(
        f"Unknown split {wanted!r} in {top}, where no name of a file or folder shows one; name the "
        "split's files and leave the option out, or choose a table's rows with the option where."
    )


def _members(splits: dict[tuple[str, ...], str], wanted: str) -> Collection[tuple[str, ...]]:
    """Finds a split by its name, by another spelling, or else by a file's or a folder's name."""
    known, usual = set(splits.values()), _WORDS.get(wanted, wanted)
    same = {each for each in known if _WORDS.get(top := each.partition("/")[0], top) == usual}
    if wanted in known and not any("/" in each for each in same):
        same = {wanted}
    if same or wanted in _WORDS:
        sure = len(same) == 1 and (wanted in same or "/" not in min(same))
        return {path for path, split in splits.items() if sure and split in same}
    named = {path for path in splits if any(_Name.of(part).stem == wanted for part in path)}
    return named if len({splits[path] for path in named}) == 1 else ()


def _splits(
    top: str, paths: Iterable[tuple[str, ...]], objects: bool
) -> dict[tuple[str, ...], str]:
    """Names the split of each path, or gives empty text. One within another is `outer/inner`."""
    top_name = os.path.basename(os.path.normpath(top)).lower()
    outermost = name.word if (name := _Name.of(top_name + "/")).bare else ""
    # Partitions are columns, whatever their values are.
    plain = {path: tuple(p for p in path if "=" not in p or p[-1] != "/") for path in set(paths)}
    folders: dict[tuple[str, ...], dict[str, _Name]] = defaultdict(dict)
    for path in plain.values():
        for depth, part in enumerate(path):
            if part not in (names := folders[path[:depth]]):
                names[part] = _Name.of(part)
    # For each path, the splits that its clear names show, and the words in its other names.
    shown: dict[tuple[str, ...], tuple[list[str], list[str]]] = {(): ([], [])}
    for folder, names in folders.items():  # each comes after the folder above it
        clear, hints = shown[folder]
        outer, words = clear[-1] if clear else outermost, _clear_words(names.values())
        in_data = (folder[-1] if folder else top_name + "/") == "data/"
        pushed = in_data and not outer and all(map(_PUSHED.fullmatch, names))
        if objects and outer:
            divides = len(words) > 1
        else:
            divides = pushed or any(_WORDS.get(w, w) != _WORDS.get(outer, outer) for w in words)
        whole_stems = pushed or any(name.bare for name in names.values())
        for part, name in names.items():
            if divides:
                own = not name.word or (whole_stems and name.numbered and not name.bare)
                shown[*folder, part] = [*clear, (name.stem or part) if own else name.word], hints
            else:
                shown[*folder, part] = clear, [*hints, name.word] if name.word else hints
    divided = any(clear for clear, _ in shown.values())
    found = {}
    for path, parts in plain.items():
        clear, hints = shown[parts]
        # The searched folder's name says nothing where the names in it show other splits.
        usual = outermost if outermost and not divided else "/".join(dict.fromkeys(hints))
        found[path] = "/".join(clear) or usual
    return found


def _clear_words(names: Collection[_Name]) -> set[str]:
    """Returns the splits that the names in one folder show clearly."""
    alike: dict[str, set[str]] = defaultdict(set)
    for name in names:
        if name.word:
            alike[name.rest].add(name.word)
    return {name.word for name in names if name.bare or len(alike.get(name.rest, ())) > 1}


def _check_one(where: str, splits: Iterable[str]) -> None:
    if len(names := sorted(set(splits) - {""})) > 1:
        raise ConfigError(
            f"{where} holds the splits {list_some(names, 10)}; choose one with the option split, "
            f"or set split={ALL} to read them as one dataset."
        )


def _below(
    files: Sequence[str], roots: Sequence[str], objects: bool
) -> tuple[str, list[tuple[str, ...]]]:
    """Returns the folder that holds all files and roots, and each file's lower-case names in it."""
    top = _LAST_PARTITIONS.sub("", shared_folder([*files, *roots]))
    names = [file[len(top) : file.rfind("/") + 1 if objects else None] for file in files]
    parts = {name: tuple(_PARTS.findall(name.lower())) for name in set(names)}
    return top, [parts[name] for name in names]
