"""Tells a dataset's splits apart by the names of files and folders, as Hugging Face does."""

import os
import re
from collections.abc import Sequence

from shardwire_core.errors import ConfigError, list_some, unknown_name

OPTION, ALL = "split", "all"

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9]+")
_SHARD = re.compile(r"([^/]+)-\d{5}-of-\d{5}[^/]*\Z")
# What `push_to_hub` writes, where a split may have any name.
_PUSHED = re.compile(r"/data/([\w.]+)-\d{5}-of-\d{5}[^/]*\.parquet\Z")


def of_shards(files: Sequence[str]) -> list[str]:
    """The split of each file, or empty text if its name shows none."""
    pushed = [match[1] for match in map(_PUSHED.search, files) if match]
    return pushed if len(pushed) == len(files) else list(map(_by_words, _relative(files)))


def of_objects(files: Sequence[str]) -> list[str]:
    """Objects are in splits only if all their topmost folders are called so."""
    tops = [name[: max(0, name.find("/"))] for name in _relative(files)]
    named = all(top in _WORDS for top in set(tops) if top)
    return [_WORDS.get(top, "") for top in tops] if named else [""] * len(files)


def check_one(where: str, splits: Sequence[str]) -> None:
    if len(names := sorted(set(splits) - {""})) > 1:
        raise ConfigError(
            f"{where} holds the splits {list_some(names, 10)}; choose one with the option "
            f"{OPTION}, or set {OPTION}={ALL} to read them as one dataset."
        )


def chosen(files: Sequence[str], splits: Sequence[str], wanted: str) -> list[bool]:
    """Whether each file belongs to the split, which may also be the NAME of `NAME-i-of-N`."""
    stems = [match[1] if (match := _SHARD.search(file)) else "" for file in files]
    usual = _WORDS.get(wanted, wanted)
    for name, names in (wanted, splits), (usual, splits), (wanted, stems):
        if name in names:
            return [each == name for each in names]
    if not any(splits):  # they may all be in a split's folder, and are otherwise for training
        above = [_WORDS.get(part, part) for part in _shared_folder(files).split("/")[:-1]]
        if usual in above or (usual == "train" and above[-1] not in _WORDS):
            return [True] * len(files)
    known = sorted({split or stem for split, stem in zip(splits, stems, strict=True)} - {""})
    raise unknown_name("split", wanted, [*known, ALL], f" in {_shared_folder(files)}")


def _by_words(name: str) -> str:
    """A folder that is called just so counts first, then the file's name, then other folders'."""
    *folders, file = name.split("/")
    folders = [folder for folder in folders if "=" not in folder]  # a partition is a column
    words = [word for part in (*folders, file) for word in _BETWEEN_WORDS.split(part)]
    return next((_WORDS[word] for word in (*folders, *reversed(words)) if word in _WORDS), "")


def _shared_folder(files: Sequence[str]) -> str:
    shared = os.path.commonprefix(list(files))  # noqa: RUF071
    return shared[: shared.rfind("/") + 1] or "/"


def _relative(files: Sequence[str]) -> list[str]:
    shared = _shared_folder(files)
    return [file.removeprefix(shared) for file in files]
