"""Tokens: flat arrays of token ids, as OLMo-core keeps them. A record is a document."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError
from shardwire_core.progress import Advance
from shardwire_core.token_checks import UNMARKED, check_marked
from shardwire_protos.description import shard_fingerprint_of
from shardwire_server.formats.format import Format, Host, Opened, Part, Stored
from shardwire_server.formats.indexes import Emit, Indexes, Notes, load_indexes
from shardwire_server.formats.tokens.checks import check_documents, check_samples
from shardwire_server.formats.tokens.layout import Layout, mask_start, token_layout
from shardwire_server.formats.tokens.listing import SUFFIXES, are_llmc, list_shards, llmc_among
from shardwire_server.formats.tokens.options import TokenOptions
from shardwire_server.formats.tokens.runs import RunReader
from shardwire_server.formats.tokens.scan import scanned_ends, write_index
from shardwire_server.formats.tokens.sidecars import listed_ends
from shardwire_server.storage.files import Files, each_file, sample

# A file of this many tokens is unlikely to be one document.
_LARGE_FILE_TOKENS = 1 << 16

_O = TypeVar("_O", bound=TokenOptions)
_log = logging.getLogger(__name__)


def open_tokens(
    part: Part[_O],
    layout_of: Callable[[Files, int, TokenOptions], Layout] = token_layout,
    index: Callable[[Sequence[Layout]], Indexes] | None = None,
) -> Opened:
    """Opens token files. A format with an index of its own says how to read that."""
    options, paths, masked = part.options, part.paths, "mask" in part.files.side_files
    files = part.open([*paths, *part.side_paths("mask")])

    def look_at(shard: int) -> tuple[Layout, int, int]:
        layout, mask = layout_of(files, shard, options), len(paths) + shard
        if options.check_tokens:
            check_samples(layout, options)
        start = mask_start(files, mask, layout) if masked else 0
        mask_sample = sample(files, mask) if masked else b""
        return layout, start, shard_fingerprint_of(sample(files, shard), mask_sample)

    def is_unmarked(shard: int) -> bool:
        return options.check_tokens and check_documents(layouts[shard], indexes, options)

    seen = each_file(files, look_at, part.host.progress, len(paths))
    layouts, mask_starts = [each for each, _, _ in seen], [at for _, at, _ in seen if masked]
    width = _common_width(layouts)
    scanned = part.open(part.side_paths("sidecar")) if options.sidecar else files
    indexes = index(layouts) if index else _index(scanned, layouts, options, part.host)
    num_tokens = np.array([layout.count for layout in layouts], np.int64)
    unmarked = np.array(each_file(files, is_unmarked, count=len(paths)), np.int64)
    if len(paths) == len(part.files.shards):  # or else the client decides, which sees every shard
        check_marked(paths, num_tokens, unmarked)
    for shard in np.flatnonzero(unmarked * num_tokens >= _LARGE_FILE_TOKENS).tolist():
        eos, bos = options.markers
        marker = f"BOS ({bos}) that starts" if eos is None else f"EOS ({eos}) that ends"
        _log.warning("%s has no %s a document.", paths[shard], marker)

    starts = np.array([layout.start for layout in layouts] + mask_starts, np.int64)
    settings = [*options.markers, options.truncate_at, options.fragment_at]
    # The index's digest stands for a sidecar, whose own bytes hold the time of its writing.
    hashed = [
        json.dumps([samples, notes["digest"], each.dtype.str, *settings]).encode()
        for (each, _, samples), notes in zip(seen, indexes.notes, strict=True)
    ]
    details = {"label_mask": b"1"} if masked else {}
    if options.truncate_at is not None:
        details["truncated"] = b"1"
    if part.files.labels:
        details["labels"] = json.dumps(part.files.labels).encode()
    return Opened(
        RunReader(files, starts, width, masked, indexes.files, num_tokens, options.truncate_at),
        indexes.counts - 1,
        files.sizes.reshape(1 + masked, -1).sum(axis=0),
        np.array(list(map(shard_fingerprint_of, hashed)), np.uint64),
        {
            "tokens": num_tokens,
            "offsets": indexes.counts - 1,
            # By shard, since a header may decide it, and a server reads only its own shards'.
            "token_bytes": np.array([layout.dtype.itemsize for layout in layouts], np.int64),
            "signed": np.array([layout.dtype.kind == "i" for layout in layouts], np.int64),
            UNMARKED: unmarked,
        },
        details,
        units=("tokens", "offsets"),
        stored=(Stored.in_order(files, 1 + masked),),
    )


def _common_width(layouts: Sequence[Layout]) -> int:
    types = {each.dtype: each.path for each in layouts if each.count}
    if len(types) > 1:
        found = " and ".join(f"{path} is {dtype}" for dtype, path in types.items())
        raise ConfigError(f"A dataset has one type of token, but {found}.")
    return next((int(dtype.itemsize) for dtype in types), 1)


def _index(scanned: Files, layouts: Sequence[Layout], options: TokenOptions, host: Host) -> Indexes:
    """Finds the documents in `scanned`, which are the token files or their sidecars."""
    eos, bos = options.markers
    shapes = [(each.dtype.str, each.start, each.count) for each in layouts]
    recipes = [json.dumps(["tokens", shape, eos, bos, options.fragment_at]) for shape in shapes]

    def scan(file: int, emit: Emit, advance: Advance) -> Notes:
        layout = layouts[file]
        ends: Iterable[Ints] = ()
        if options.sidecar:
            ends = listed_ends(scanned, file, layout.count, advance)
        elif eos is not None or bos is not None:
            ends = scanned_ends(layout, eos, bos, advance)
        else:
            advance(int(scanned.sizes[file]))
        return write_index(ends, layout.count, options.fragment_at, emit)

    return load_indexes(scanned, recipes, scan, host)


MIX_OPTIONS = "mix_base_dir", "tokenizer"
FORMAT = Format(
    "tokens",
    "tokens",
    SUFFIXES,
    TokenOptions,
    open_tokens,
    list_shards,
    choosing=MIX_OPTIONS,
    claims=llmc_among,
    recognizes=are_llmc,
)
