"""Chooses a dataset's format: the one that is named, or else the one that its files show.

Only names and sizes are judged. Where they leave a doubt, the error names both candidates: a guess
would train on the wrong files without a sign.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from shardwire_core.errors import ConfigError, unknown_name
from shardwire_core.lazy import lazy
from shardwire_server.config.options import names
from shardwire_server.config.paths import is_address, is_marker, without_markers
from shardwire_server.formats import FORMATS
from shardwire_server.formats.format import Format
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import COMMON_OPTIONS, search_options
from shardwire_server.storage.search import has_suffix, no_files

_SEVERAL_FORMATS = "several formats"  # the reason of that error
# A file or folder whose name ends in one of these words, apart from numbers and the suffix.
_DESCRIBING = re.compile(
    r"(?<![a-z])(meta(data)?|manifest|index|idx|stats|statistics|info|schema|preview)"
    r"(of|[-_.\d])*(/|\.\w+(\.gz|\.zstd?)?\Z)"
)
_SMALL_BYTES = 64 << 10  # metadata of this size may be larger than its data


def choose_format(listing: Listing) -> Format[Any]:
    """Returns the format that is named, or else that the files show. Refuses unknown options."""
    name = _detected(listing) if listing.spec.format is None else listing.spec.format
    if not (format := FORMATS.get(name.lower())):
        raise unknown_name("format", name, FORMATS)
    known = _options_of(format)
    for key in listing.options:
        if key not in known:
            raise unknown_name("option", key, known, f" for the format {format.name}")
    return format


def format_by_suffix(path: str) -> Format[Any] | None:
    return next((each for each in FORMATS.values() if has_suffix(path, each.suffixes)), None)


def _options_of(format: Format[Any]) -> set[str]:
    return {"format", *COMMON_OPTIONS, *names(format.options)}


def _suffixes(tables_only: bool = False) -> tuple[str, ...]:
    formats = (each for each in FORMATS.values() if each.is_table or not tables_only)
    return tuple(suffix for each in formats for suffix in each.suffixes)


def _detected(listing: Listing) -> str:
    if snapshot := listing.snapshot(first := listing.paths[0]):
        return snapshot.format
    if name := _by_marker(listing, first):
        return name
    try:
        return listing.once("format", lambda: _by_files(listing))
    except ConfigError as error:
        for each in () if error.reason == _SEVERAL_FORMATS else FORMATS.values():
            if each.recognizes and each.recognizes(listing):
                return each.name
        raise


def _by_marker(listing: Listing, item: str) -> str | None:
    if search_options(listing.options).ignore_log:
        return None
    if format_by_suffix(item) and not listing.is_folder(item, _suffixes(), _suffixes(True)):
        return None
    marked = {each.marker: each for each in FORMATS.values() if each.marker}
    for format in map(marked.__getitem__, listing.held_among(item, list(marked))):
        if not format.recognizes or format.recognizes(listing):
            return format.name
    return None


def _by_files(listing: Listing) -> str:
    suffixes, tables = _suffixes(), _suffixes(tables_only=True)
    examples: dict[str, str] = {}
    named = []
    for item, root in listing.folders(suffixes, tables).items():
        if root:
            examples = _in_folder(listing, root) | examples
        else:
            named.append(item)
    for file in without_markers(listing.expand(named, suffixes, tables)) if named else ():
        if not (format := format_by_suffix(file)):
            if not is_address(file) and not listing.exists(file):
                raise ConfigError(f"The file or folder {file} does not exist.")
            raise ConfigError(
                f"{file} has no suffix that shows its format; check the path, or name its "
                f"format ({', '.join(FORMATS)}) with the option `format`."
            )
        examples.setdefault(format.name, file)
    if len(examples) > 1:
        choices = " or ".join(f"format={name}" for name in examples)
        advice = "name only the files of one" if named else f"choose one with the option {choices}"
        raise _several_formats(examples, advice)
    return next(iter(examples))


def _several_formats(examples: Mapping[str, str], advice: str) -> ConfigError:
    found = " and ".join(f"{file} is {name}" for name, file in examples.items())
    return ConfigError(f"A dataset has one format, but {found}; {advice}.", reason=_SEVERAL_FORMATS)


class _Candidate:
    """The files of one format in a folder. `on_top` says that some lie in the folder itself."""

    def __init__(
        self, listing: Listing, root: str, format: Format[Any], files: list[str], on_top: bool
    ) -> None:
        self._listing, self._root = listing, root
        self.format, self.files, self.on_top = format, files, on_top
        self.is_metadata = all(_DESCRIBING.search(name.lower()) for name in files)
        self.takes_the_options = listing.options.keys() <= _options_of(format)

    @lazy
    def size(self) -> int:
        paths = [self._root + name for name in self.files]
        return sum(entry.size for entry in self._listing.entries(paths))


def _is_data(candidate: _Candidate, rivals: list[_Candidate]) -> bool:
    """Whether the files are data. Those named like metadata are, if they outweigh the others."""
    data = [each for each in rivals if not each.is_metadata]
    if candidate.is_metadata and data:
        return candidate.size > max(_SMALL_BYTES, sum(each.size for each in data))
    return not candidate.is_metadata


def _is_final(candidate: _Candidate, rivals: list[_Candidate]) -> bool:
    """Whether no rival looks as if it was converted from these files."""
    made = (r.format for r in rivals if not r.is_metadata and (r.format.is_table or r.on_top))
    return not any(candidate.format.kind in format.made_from for format in made)


# In order of weight. Each keeps the candidates that pass it, unless none does.
_RANKING: tuple[Callable[[_Candidate, list[_Candidate]], bool], ...] = (
    _is_data,
    _is_final,
    lambda candidate, _: candidate.takes_the_options,
)


def _in_folder(listing: Listing, root: str) -> dict[str, str]:
    """Returns a file of each format that may be the folder's data."""
    top = listing.names_in(root, deep=False)
    if not (best := _candidates(listing, root, top)):
        raise no_files(root, _suffixes(), top)
    for passes in _RANKING:
        best = [each for each in best if passes(each, best)] or best
    if len(best) == 1 and best[0].format.is_flat and not best[0].on_top:
        raise ConfigError(
            f"The folder {root} holds no file that ends in a data suffix, except in subfolders, "
            f"such as {best[0].files[0]}; name those, or a glob. To make a record of each file, "
            "set format=objects."
        )
    examples = {each.format.name: root + each.files[0] for each in best}
    if all(each.is_metadata for each in best):  # as nanoGPT's meta.pkl is
        for bare in (name for name in top if name.endswith(".bin")):
            advice = "set the option format, to tokens for bare ids"
            raise _several_formats(examples | {"unknown": root + bare}, advice)
    return examples


def _candidates(listing: Listing, root: str, top: list[str]) -> list[_Candidate]:
    """Finds the formats of a folder's own files, and of its subfolders' where those may count."""
    on_top = _by_format(listing, root, top)

    def candidate(name: str, files: list[str]) -> _Candidate:
        return _Candidate(listing, root, FORMATS[name], files, name in on_top)

    found = {name: candidate(name, files) for name, files in on_top.items()}
    own = [each.format for each in found.values() if not each.is_metadata]
    if not any(each.is_flat for each in own):
        below = _by_format(listing, root, listing.names_in(root, deep=True))
        has_table = any(FORMATS[name].is_table for name in below)
        for format in map(FORMATS.__getitem__, below):
            # The folder's own data comes first, but a table with no marker may be all partitions.
            passed_over = own or (format.is_flat and has_table)
            if not passed_over or (format.is_table and not format.marker):
                found[format.name] = candidate(format.name, below[format.name])
    return list(found.values())


def _by_format(listing: Listing, root: str, files: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    suffixes, others = _suffixes(), []
    for name in files:
        if not has_suffix(name, suffixes):
            others.append(name)
        elif (format := format_by_suffix(name)) and not (format.is_table and is_marker(name)):
            found.setdefault(format.name, []).append(name)
    for each in FORMATS.values():
        if each.claims and (claimed := each.claims(listing, root, others)):
            found.setdefault(each.name, []).extend(claimed)
    return found
