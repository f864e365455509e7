"""Image folders: objects that are labelled by their subfolder, in torchvision's order.

A label is a class's place among the sorted names. A class that is overlooked would shift all later
labels, so a subfolder without images is refused unless the option `classes` settles the list.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError, list_some
from shardwire_protos.description import shard_fingerprint_of
from shardwire_protos.fetch import Request, Selection
from shardwire_server.config.paths import is_address, is_pattern
from shardwire_server.config.placement import Placement
from shardwire_server.formats import objects
from shardwire_server.formats.format import FileSet, Format, Hintable, Opened, Part, Reader
from shardwire_server.storage import splits
from shardwire_server.storage.files import Entry
from shardwire_server.storage.listing import Listing

_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_LITTER = ("__MACOSX", "lost+found", "@eaDir")


class ImageOptions(objects.ObjectOptions):
    classes: Any = None  # a list, or text with commas


@dataclass(frozen=True)
class _Images(FileSet):
    classes: Sequence[str] = ()
    record_labels: Ints = field(default_factory=lambda: np.empty(0, np.int64))


def _list_shards(listing: Listing, options: ImageOptions, placement: Placement) -> FileSet:
    if placement.present_only:
        raise ConfigError("Images cannot be served as they are present; use a part I/N.")
    suffixes = objects.parse_suffixes(options.suffixes or ()) or _SUFFIXES
    given = None if options.classes is None else _parse_classes(options.classes)
    items = [item for item in listing.paths if item.strip()]
    found = [image for item in items for image in _labelled(listing, item, suffixes, given)]
    present = {name for name, _ in found}
    trained = _trained_classes(listing, items[0], suffixes)
    classes = given or sorted(trained if present < trained else present)
    if unknown := sorted(present - set(classes)):
        raise ConfigError(f"The option 'classes' lacks the folders {list_some(unknown)}.")
    numbers = {name: number for number, name in enumerate(classes)}
    return _Images(
        objects.shard_names(len(found)),
        records=[entry for _, entry in found],
        implied={"classes": classes},
        classes=classes,
        record_labels=np.array([numbers[name] for name, _ in found], np.int64),
    )


def _parse_classes(value: object) -> list[str]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not (is_text and isinstance(names, list | tuple) and 0 < len(set(names)) == len(names)):
        raise ConfigError(f"The option 'classes' is a list of distinct names, not {value!r:.100}.")
    return list(names)


def _labelled(
    listing: Listing, item: str, suffixes: tuple[str, ...], classes: list[str] | None
) -> list[tuple[str, Entry]]:
    """Lists the images of a folder, a glob or a snapshot in order, each after its class."""
    root, folders = _root(listing, item), []
    if listing.snapshot(item):
        entries = listing.objects([item], False, suffixes)
        depth = _depth_of_classes(entries, classes)
    elif is_pattern(item) and not os.path.isdir(root):
        files = listing.expand([item], suffixes)
        entries = listing.entries([file for file in files if file.lower().endswith(suffixes)])
        if not entries:
            raise ConfigError(f"No file of {item} ends in {' or '.join(suffixes)}.")
        depth = _depth_of_classes(entries, classes)
    else:
        if not is_address(root) and not os.path.isdir(root):
            raise ConfigError(f"{root[:-1]} is not a folder with a subfolder for each class.")
        # In a store, only its other files show a folder that has no image.
        listed = listing.objects([root], False, () if is_address(root) else suffixes)
        entries = [entry for entry in listed if entry.path.lower().endswith(suffixes)]
        depth = root.count("/") + _starts_with_split(listing, root, entries)
        if not classes:
            folders = listing.once(("classes", root), lambda: _subfolders(listed, depth))
    placed = sorted(filter(None, (_place(entry, depth) for entry in entries)))
    if not placed:
        raise ConfigError(
            f"{item} has no subfolder with files that end in {' or '.join(suffixes)}. To read "
            "files without labels, set format=objects."
        )
    if empty := sorted(set(folders) - {place[1] for place in placed}):
        raise ConfigError(
            f"In {item}, the folders {list_some(empty)} hold no image. Remove them, or list the "
            "classes, with or without them, in the option `classes`."
        )
    return [(place[1], place[-1]) for place in placed]


def _root(listing: Listing, item: str) -> str:
    return os.path.join(listing.locate_item(item), "")


def _trained_classes(listing: Listing, item: str, suffixes: tuple[str, ...]) -> set[str]:
    """Returns the classes of the folder `train`, which a split beside it may have only some of."""
    root = _root(listing, item)
    if listing.options.get("split") is None or (is_pattern(item) and not os.path.isdir(root)):
        return set()
    every = listing.objects([item if listing.snapshot(item) else root], False, suffixes, splits.ALL)
    places = filter(None, (_place(entry, root.count("/") + 1) for entry in every))
    return {name for top, name, *_ in places if top[len(root) :].lower() in ("train", "training")}


def _place(entry: Entry, depth: int) -> tuple[str, str, str, str, Entry] | None:
    """Returns what an image sorts by: the folder above its class, the class, its folder, name."""
    *folders, name = entry.path.split("/")
    if len(folders) <= depth or any(folder in _LITTER for folder in folders[depth:]):
        return None
    return "/".join(folders[:depth]), folders[depth], "/".join(folders), name, entry


def _starts_with_split(listing: Listing, root: str, entries: list[Entry]) -> bool:
    """Whether the folders in `root` are splits, so that the classes lie below those."""
    if (split := listing.options.get("split")) is None:
        return False
    below = [entry.path[len(root) :].split("/") for entry in entries]
    tops = {names[0] for names in below if len(names) > 1}
    if any(len(names) == 2 for names in below):
        return False
    return splits.are_splits(tops) if str(split).strip().lower() == splits.ALL else len(tops) == 1


def _subfolders(entries: list[Entry], depth: int) -> list[str]:
    places = [place for entry in entries if (place := _place(entry, depth))]
    names = {place[1] for place in places}
    for root in {place[0] or "/" for place in places if not is_address(place[2])}:
        with os.scandir(root) as listed:
            names.update(each.name for each in listed if each.is_dir() and each.name[0] != ".")
    return sorted(names.difference(_LITTER))


def _depth_of_classes(entries: Sequence[Entry], classes: list[str] | None) -> int:
    """Finds which part of the images' paths is the class, where no folder was named."""
    folders = [folder.split("/") for folder in {each.path.rpartition("/")[0] for each in entries}]
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071
    known = set(classes or ())
    nested = all(len(folder) > shared + 1 for folder in folders)
    if not known and nested and splits.are_splits({folder[shared] for folder in folders}):
        return shared + 1
    for depth in (shared, shared + 1, *range(shared - 1, -1, -1)):
        names = {folder[depth] for folder in folders if len(folder) > depth}
        if names and (names <= known or not known):
            return depth
    return shared


def _open(part: Part[ImageOptions]) -> Opened:
    images = part.files
    assert isinstance(images, _Images)
    opened = objects.FORMAT.open_shards(part)
    borders = objects.borders_of(images)
    groups = [images.record_labels[borders[at] : borders[at + 1]].astype("<u4") for at in part.held]
    fingerprints = [
        shard_fingerprint_of(b"images", str(files).encode(), labels.tobytes())
        for files, labels in zip(opened.fingerprints.tolist(), groups, strict=True)
    ]
    labels = np.concatenate([np.empty(0, "<u4"), *groups])
    return replace(
        opened,
        reader=_Reader(opened.reader, labels, starts_of(opened.lengths)),
        fingerprints=np.array(fingerprints, np.uint64),
        details={**opened.details, "classes": json.dumps(list(images.classes)).encode()},
    )


@dataclass(frozen=True)
class _Reader:
    """Sends labels in place of the objects' names."""

    objects: Reader
    labels: np.ndarray
    firsts: Ints

    def select(self, request: Request) -> Selection:
        selection = self.objects.select(request)
        if request.units:
            return selection
        numbers = (self.firsts[request.shards] + request.indices)[: selection.count]
        return replace(selection, annex=self.labels[numbers].tobytes())

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        if isinstance(self.objects, Hintable):
            self.objects.hint(shards, starts, stops, unit)


FORMAT = Format("imagefolder", "image", (), ImageOptions, _open, _list_shards, grows=True)
