"""Lists the folders that Hugging Face's `save_to_disk` writes, from their JSON files."""

import json
import os
from typing import NamedTuple, TypeVar

import msgspec

from shardwire_core.errors import ConfigError, CorruptDataError, list_some, unknown_name
from shardwire_server.config.paths import is_pattern
from shardwire_server.storage import splits
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import search_options
from shardwire_server.storage.search import has_suffix

SPLITS, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"
_MOST_JSON_BYTES = 64 << 20

_S = TypeVar("_S")


class _Splits(msgspec.Struct):
    splits: list[str]


class _File(msgspec.Struct):
    filename: str


class _State(msgspec.Struct, rename=lambda name: f"_{name}"):
    data_files: list[_File]
    format_columns: list[str] | None = None
    output_all_columns: bool = False


class Saved(NamedTuple):
    files: list[str]
    columns: list[list[str] | None]  # of each split: those that `set_format` has left in view


def saved_dataset(listing: Listing, item: str, suffixes: tuple[str, ...]) -> Saved | None:
    """Lists the wanted splits of a folder. Returns None for any other path."""
    folder = os.path.join(listing.locate(item.strip()), "")
    if listing.snapshot(item):
        return None
    if has_suffix(item, suffixes) and not listing.is_folder(item, suffixes, suffixes):
        return None
    if is_pattern(item) and not os.path.isdir(folder):
        return None
    wanted = search_options(listing.options).split
    # In the order of `load_from_disk`, since saving leaves the files of an earlier dataset.
    if listing.holds(item, _STATE) and listing.holds(item, _INFO):
        splits.chosen([folder + "data"], [folder], wanted)  # which refuses any other split
        parts = [folder]
    elif listing.holds(item, SPLITS):
        names = _read(listing, folder, SPLITS, _Splits).splits
        parts = [_within(folder, name, SPLITS) + "/" for name in _chosen(folder, names, wanted)]
    else:
        return None
    saved = Saved([], [])
    for part in parts:
        state = _read(listing, folder, part.removeprefix(folder) + _STATE, _State)
        saved.files.extend(_within(part, each.filename, _STATE) for each in state.data_files)
        saved.columns.append(None if state.output_all_columns else state.format_columns)
    if not saved.files:
        raise ConfigError(f"The dataset in {list_some(parts or [folder])} was saved with no rows.")
    listing.found_in(folder, saved.files)
    return saved


def _chosen(folder: str, names: list[str], wanted: str | None) -> list[str]:
    if wanted in names:
        return [wanted]
    if wanted is None and len(names) > 1:
        raise ConfigError(
            f"{folder} holds the splits {list_some(names, 10)}; choose one with the option split, "
            f"or set split={splits.ALL} to read them as one dataset."
        )
    try:  # by another spelling
        kept = splits.chosen([f"{folder}{name}/data" for name in names], [folder], wanted)
    except ConfigError:
        raise unknown_name("split", wanted, [*names, splits.ALL], f" in {folder}") from None
    return [name for name, keep in zip(names, kept, strict=True) if keep]


def _within(folder: str, name: str, listed_in: str) -> str:
    if {"", ".."} & set(name.split("/")) or "\0" in name:
        raise CorruptDataError(f"{folder}{listed_in} names {name!r}, which is not in its folder.")
    return folder + name


def _read(listing: Listing, folder: str, name: str, kind: type[_S]) -> _S:
    def read() -> _S:
        listing.found_in(folder, [folder + name])
        stored = listing.read(folder + name, _MOST_JSON_BYTES)
        try:
            return msgspec.convert(json.loads(stored), kind)
        except (ValueError, RecursionError) as error:
            raise CorruptDataError(
                f"{folder}{name} is cut, damaged or not from save_to_disk: {error}."
            ) from None

    return listing.once(folder + name, read)
