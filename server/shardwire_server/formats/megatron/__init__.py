"""Megatron: bare tokens in `x.bin`, and their documents in `x.idx`. The `.bin` is the shard."""

import contextlib
import json
import os
from collections.abc import Sequence
from functools import partial

from shardwire_core.errors import AuthError, ConfigError
from shardwire_core.progress import Advance
from shardwire_server.config.paths import is_pattern, split
from shardwire_server.config.placement import Placement
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.indexes import Emit, Indexes, Notes, load_indexes
from shardwire_server.formats.megatron.index import Index
from shardwire_server.formats.tokens import MIX_OPTIONS, open_tokens
from shardwire_server.formats.tokens.layout import Layout, agreeing
from shardwire_server.formats.tokens.listing import are_llmc, list_shards
from shardwire_server.formats.tokens.options import TokenOptions
from shardwire_server.formats.tokens.scan import write_index
from shardwire_server.storage.files import Files
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.search import has_suffix

_BIN, _IDX = _SUFFIXES = ".bin", ".idx"


class MegatronOptions(TokenOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sidecar or self.markers != (None, None):
            raise ConfigError(
                "Megatron's .idx says where documents end, so leave out eos_token_id, bos_token_id "
                "and sidecar. To divide a .bin by them, set format=tokens and its dtype."
            )


def _recognizes(listing: Listing) -> bool:
    first, lone = split(listing.paths, listing.folder)[0], None
    with contextlib.suppress(AuthError, ConfigError):
        found = _files_of(listing, first)
        if all(has_suffix(path, _SUFFIXES) for path in found):
            # Any will do, so that a lost index is named.
            if any(listing.exists(_sibling(path, _IDX)) for path in found[:8]):
                return True
            lone = found[0] if listing.exists(found[0]) and not are_llmc(listing) else None
    # Files of another format may be why a folder was refused, so only a named one is explained.
    if lone and not os.path.isdir(listing.locate(first)):
        raise ConfigError(
            f"{lone} has neither Megatron's .idx beside it nor llm.c's header. If it is bare "
            "tokens, set the option `format` to tokens, with their dtype; or name another format."
        )
    return False


def _claims(_: Listing, __: str, names: list[str]) -> list[str]:
    indexed = {_sibling(name, _BIN) for name in names if has_suffix(name, (_IDX,))}
    return [name for name in names if name in indexed]


def _sibling(path: str, suffix: str) -> str:
    if has_suffix(path, (suffix,)):
        return path
    return path[:-4] + (suffix.upper() if path[-4:].isupper() else suffix)


def _files_of(listing: Listing, item: str) -> list[str]:
    """Lists the files that a path names. It may be the prefix of a pair, or of numbered pairs."""
    if listing.snapshot(item) or has_suffix(item.strip(), _SUFFIXES) or item.endswith("/"):
        return listing.expand([item], _SUFFIXES)
    prefix = item.strip()
    for suffix in () if is_pattern(prefix) else (_IDX, _BIN, _IDX.upper()):
        if listing.exists(listing.locate(prefix + suffix)):
            return listing.expand([prefix + suffix], _SUFFIXES)
    if is_pattern(prefix) and not prefix.endswith("*"):
        with contextlib.suppress(ConfigError):
            return listing.expand([prefix + _BIN], _SUFFIXES)
    found = listing.expand([item], _SUFFIXES)
    if has_suffix(found[0], _SUFFIXES) or listing.exists(found[0]):
        return found
    with contextlib.suppress(ConfigError):
        return listing.expand([f"{prefix}-[0-9]*-of-[0-9]*{_BIN}"], _SUFFIXES)
    return listing.expand([prefix + _BIN], _SUFFIXES)


def _find(listing: Listing, items: Sequence[str]) -> list[list[str]]:
    """Returns the `.bin` files of each item. A pair counts once where both its files are named."""
    found = [_files_of(listing, item) for item in items]
    every = [path for paths in found for path in paths]
    for path in every:
        if not has_suffix(path, _SUFFIXES):
            raise ConfigError(f"{path} is neither the .bin nor the .idx of a Megatron dataset.")
    listing.check_found(every, of_table=False)  # by the names that the searches have seen
    named = set(every)
    return [
        [
            listing.beside(path, tokens)
            for path in paths
            if (tokens := _sibling(path, _BIN)) == path or tokens not in named
        ]
        for paths in found
    ]


def _list_shards(listing: Listing, options: MegatronOptions, placement: Placement) -> FileSet:
    index_of = partial(_sibling, suffix=_IDX)
    return list_shards(listing, options, placement, partial(_find, listing), index_of)


def _open(part: Part[MegatronOptions]) -> Opened:
    stored, options = part.open(part.side_paths("index"), mapped=False), part.options

    def index_of(file: int) -> Index:
        size, path = int(stored.sizes[file]), stored.paths[file]
        return Index(path, size, lambda *span: stored.read(file, [span])[0])

    def layout_of(files: Files, file: int, options: TokenOptions) -> Layout:
        index = index_of(file)
        count = index.count_tokens(files.paths[file], int(files.sizes[file]))
        layout = Layout(files, file, 0, count, index.dtype, typed=True)
        return agreeing(layout, options) if count else layout

    def index(layouts: Sequence[Layout]) -> Indexes:
        def scan(file: int, emit: Emit, advance: Advance) -> Notes:
            ends = index_of(file).document_ends(advance)
            return write_index(ends, layouts[file].count, options.fragment_at, emit)

        recipes = [json.dumps(["megatron", options.fragment_at])] * len(layouts)
        return load_indexes(stored, recipes, scan, part.host)

    return open_tokens(part, layout_of, index)


# Neither suffix shows the format alone: other tools write `.idx` files beside tars and TFRecords.
FORMAT = Format(
    "megatron",
    "tokens",
    (),
    MegatronOptions,
    _open,
    _list_shards,
    choosing=MIX_OPTIONS,
    claims=_claims,
    recognizes=_recognizes,
)
