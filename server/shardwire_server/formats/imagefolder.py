"""Image folders: objects that are labelled by their subfolder, in torchvision's order.

A label is a class's place among the sorted names. A class that is overlooked would shift all later
labels, so a subfolder without images is refused unless the option `classes` settles the list.
For the same reason, a split's labels are numbered by the classes of all the splits.
"""

import contextlib
import itertools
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
from shardwire_server.config.paths import is_address, is_pattern, shared_folder
from shardwire_server.config.placement import Placement
from shardwire_server.formats import objects
from shardwire_server.formats.format import FileSet, Format, Hintable, Opened, Part, Reader
from shardwire_server.storage import splits
from shardwire_server.storage.files import Entry
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import search_options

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
    listed = [_labelled(listing, item, suffixes, given) for item in items]
    found = [image for images, _ in listed for image in images]
    present = {name for name, _ in found}
    classes = given or _classes(present, {each for _, folders in listed for each in folders})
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


def _classes(present: set[str], folders: set[tuple[str, str]]) -> list[str]:
    """Orders the classes: those of the training split, and then any that only other splits have.

    `folders` holds the classes of every split, each after the folder above it.
    """
    tops, trained = sorted({top for top, _ in folders}), set[str]()
    with contextlib.suppress(ConfigError):  # no split is for training
        kept = splits.chosen([top + "/" for top in tops], [], "train", objects=True)
        training = set(itertools.compress(tops, kept))
        trained = {name for top, name in folders if top in training}
    others = set() if present <= trained else {name for _, name in folders} - trained
    return sorted(trained) + sorted(others)


def _labelled(
    listing: Listing, item: str, suffixes: tuple[str, ...], classes: list[str] | None
) -> tuple[list[tuple[str, Entry]], set[tuple[str, str]]]:
    """Lists the images of a folder, a glob or a snapshot in order, each after its class.

    Also returns the classes of every split, each after the folder above it.
    """
    root, split = os.path.join(listing.locate_item(item), ""), search_options(listing.options).split
    is_folder, folders = False, []
    if listing.snapshot(item):
        entries = listing.objects([item], False, suffixes)
        every = listing.objects([item], False, suffixes, splits.ALL)
    elif is_pattern(item) and not os.path.isdir(root):
        files = listing.expand([item], suffixes, every_split=True)
        every = [Entry(file, 0) for file in files if file.lower().endswith(suffixes)]
        files = listing.expand([item], suffixes)
        entries = listing.entries([file for file in files if file.lower().endswith(suffixes)])
        if not entries:
            raise ConfigError(f"No file of {item} ends in {' or '.join(suffixes)}.")
        if split is None:
            splits.check_objects(item, [entry.path for entry in entries])
    else:
        if not is_address(root) and not os.path.isdir(root):
            raise ConfigError(f"{root[:-1]} is not a folder with a subfolder for each class.")
        # In a store, only its other files show a folder that has no image.
        endings, is_folder = () if is_address(root) else suffixes, True
        listed = listing.objects([root], False, endings)
        entries = [entry for entry in listed if entry.path.lower().endswith(suffixes)]
        every = listing.objects([root], False, endings, splits.ALL) if split else entries
        every = [entry for entry in every if entry.path.lower().endswith(suffixes)]
    root = root if is_folder else shared_folder([entry.path for entry in every])
    in_splits = _starts_with_split(
        root, every, split or ("" if is_folder or classes else splits.ALL)
    )
    if in_splits:
        depth = _depth_in_splits(root, every, is_folder)
    else:
        depth = root.count("/") if is_folder else _depth_of_classes(entries, classes)
    if is_folder and not classes:
        folders = listing.once(("classes", root), lambda: _subfolders(listed, depth))
    placed = sorted(filter(None, (_place(entry, depth) for entry in entries)))
    flat = _tops(root, entries) - _tops(root, [it[-1] for it in placed]) if in_splits else set()
    if flat or not placed:
        raise ConfigError(
            f"{root + min(flat) if flat else item} has no subfolder with files that end in "
            f"{' or '.join(suffixes)}. To read files without labels, set format=objects."
        )
    if empty := sorted(set(folders) - {place[1] for place in placed}):
        raise ConfigError(
            f"In {item}, the folders {list_some(empty)} hold no image. Remove them, or list the "
            "classes, with or without them, in the option `classes`."
        )
    return [(place[1], place[-1]) for place in placed], _folders(every, depth)


def _place(entry: Entry, depth: int) -> tuple[str, str, str, str, Entry] | None:
    """Returns what an image sorts by: the folder above its class, the class, its folder, name."""
    *folders, name = entry.path.split("/")
    if len(folders) <= depth or any(folder in _LITTER for folder in folders[depth:]):
        return None
    return "/".join(folders[:depth]), folders[depth], "/".join(folders), name, entry


def _tops(root: str, entries: Sequence[Entry], levels: int = 1) -> set[str]:
    """Returns the folders in `root` that have images at least so many folders below it."""
    below = (each.path[len(root) :] for each in entries)
    return {name.partition("/")[0] for name in below if name.count("/") >= levels} - {*_LITTER}


def _starts_with_split(root: str, every: Sequence[Entry], split: str) -> bool:
    """Whether the folders in `root` are splits, so that the classes lie below those."""
    if not split or not (tops := _tops(root, every)):
        return False
    nested = _tops(root, every, 2)
    if split.lower() == splits.ALL:
        named = tops if splits.are_splits(tops) else {t for t in tops if splits.are_splits([t])}
        return bool(named & nested) and (len(named) > 1 or named == tops)
    try:
        kept = splits.chosen([f"{root}{top}/" for top in tops], [root], split, objects=True)
    except ConfigError:  # the split is further down
        return len(tops) == 1 and bool(nested)
    return not all(kept) or splits.are_splits(tops) or (len(tops) == 1 and bool(nested))


def _depth_in_splits(root: str, every: Sequence[Entry], is_folder: bool) -> int:
    """Passes over a split's only subfolder: any in a glob, and else one as in `train/train/cat`."""
    depth = root.count("/") + 1
    while True:
        folders = _folders(every, depth)
        alone = len(folders) == len({top for top, _ in folders})
        repeated = all(top.endswith("/" + name) for top, name in folders)
        if not (alone and (repeated or not is_folder) and _folders(every, depth + 1)):
            return depth
        depth += 1


def _folders(entries: Sequence[Entry], depth: int) -> set[tuple[str, str]]:
    """Returns the classes, each after the folder above it."""
    examples = {entry.path.rpartition("/")[0]: entry for entry in entries}
    return {place[:2] for entry in examples.values() if (place := _place(entry, depth))}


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
