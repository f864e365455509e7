"""Pairs label masks with token files by what their names have in common.

`part-1.npy` sorts before `part-10.npy`, but `part-1_mask.npy` after `part-10_mask.npy`, so the
order of two globs does not tell which mask is whose.
"""

import os
import re
from collections.abc import Sequence

from shardwire_core.errors import ConfigError
from shardwire_server.formats.tokens.options import UNLESS_UNCHECKED

# Numbers without their leading zeros, and runs of letters.
_WORD = re.compile(r"0*([0-9]+|[^\W0-9_]+)")


def paired(paths: Sequence[str], masks: Sequence[str], keep_order: bool) -> list[str]:
    """Returns the mask of each path: by name or, where the names say nothing, by position."""
    path_keys, mask_keys = _keys(paths), _keys(masks)
    owners = {key: path for path, key in path_keys.items()}
    by_key = {key: mask for mask, key in mask_keys.items()}
    if len(owners) < len(path_keys) or len(by_key) < len(mask_keys):
        return list(masks)
    if owners.keys() == by_key.keys() and not keep_order:
        return [by_key[path_keys[path]] for path in paths]
    for path, mask in zip(paths, masks, strict=True):
        if (owner := owners.get(mask_keys[mask], path)) != path and mask_keys[mask]:
            raise ConfigError(
                f"By its place in label_mask_paths {mask} is the mask of {path}, but by its name "
                f"it is that of {owner}. List the masks in the order of the token files. "
                + UNLESS_UNCHECKED
            )
    return list(masks)


def _keys(paths: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Returns the words that tell each path from the others."""
    names = [_WORD.findall(path) for path in paths]
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    names = [name[start:] for name in names]
    end = len(os.path.commonprefix([name[::-1] for name in names]))  # noqa: RUF071
    names = [name[: len(name) - end] for name in names]
    shared = {word for word in set(names[0]).intersection(*names) if not word.isdigit()}
    return {
        path: tuple(word for word in name if word not in shared)
        for path, name in zip(paths, names, strict=True)
    }
