"""Opens the token files that this process holds: checks them, indexes them and describes them."""

import json
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError
from shardwire_core.progress import Advance
from shardwire_core.token_checks import UNMARKED, check_marked
from shardwire_protos.description import shard_fingerprint_of
from shardwire_server.formats.format import Host, Opened, Part, Stored
from shardwire_server.formats.indexes import Emit, Indexes, Notes, load_indexes
from shardwire_server.formats.ranges import OFFSET_BYTES
from shardwire_server.formats.tokens import checks
from shardwire_server.formats.tokens.layout import Layout, mask_start, token_layout
from shardwire_server.formats.tokens.options import TokenOptions
from shardwire_server.formats.tokens.runs import RunReader
from shardwire_server.formats.tokens.scan import scanned_ends, write_index
from shardwire_server.formats.tokens.sidecars import listed_ends
from shardwire_server.storage.files import Files, LeadingFiles, each_file, sample

# A file of this many tokens is unlikely to be one document.
_LARGE_FILE_TOKENS = 1 << 16

_log = logging.getLogger(__name__)


def open_shards(part: Part[TokenOptions]) -> Opened:
    options, host, paths = part.options, part.host, part.paths
    masked = "mask" in part.files.side_files
    files = part.open([*paths, *part.side_paths("mask")])

    def look_at(shard: int) -> tuple[Layout, int, int]:
        layout, mask = token_layout(files, shard, options), len(paths) + shard
        if options.check_tokens:
            checks.check_samples(files, shard, layout, options)
        start = mask_start(files, mask, layout, paths[shard]) if masked else 0
        mask_sample = sample(files, mask) if masked else b""
        return layout, start, shard_fingerprint_of(sample(files, shard), mask_sample)

    seen = each_file(files, look_at, host.progress, len(paths))
    layouts, samples = [layout for layout, _, _ in seen], [each for _, _, each in seen]
    mask_starts = [start for _, start, _ in seen if masked]
    token_bytes = _common_width(paths, layouts)
    scanned: Files = LeadingFiles(files, len(paths))
    if options.sidecar:
        scanned = part.open(part.side_paths("sidecar"))
    indexes = _index(scanned, layouts, options, host)
    num_tokens = np.array([layout.count for layout in layouts], np.int64)

    def is_unmarked(shard: int) -> bool:
        return _check_documents(files, shard, layouts[shard], indexes, options)

    unmarked = np.zeros_like(num_tokens)
    if options.check_tokens:
        unmarked[:] = each_file(files, is_unmarked, count=len(paths))
    if len(paths) == len(part.files.shards):  # or else the client decides, which sees every shard
        check_marked(paths, num_tokens, unmarked)
    for shard in np.flatnonzero(unmarked * num_tokens >= _LARGE_FILE_TOKENS).tolist():
        _log.warning("%s has no EOS (%s) that ends a document.", paths[shard], options.eos_token_id)

    starts = np.array([layout.start for layout in layouts] + mask_starts, np.int64)
    fingerprints = [
        _fingerprint(samples[shard], layouts[shard], indexes.notes[shard], options)
        for shard in range(len(paths))
    ]
    details = {"label_mask": b"1"} if masked else {}
    if part.files.labels:
        details["labels"] = json.dumps(part.files.labels).encode()
    return Opened(
        RunReader(
            files, starts, token_bytes, masked, indexes.files, num_tokens, options.truncate_at
        ),
        indexes.counts - 1,
        files.sizes.reshape(1 + masked, -1).sum(axis=0),
        np.array(fingerprints, np.uint64),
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


def _common_width(paths: Sequence[str], layouts: Sequence[Layout]) -> int:
    types = {each.dtype: path for path, each in zip(paths, layouts, strict=True) if each.count}
    if len(types) > 1:
        found = " and ".join(f"{path} is {dtype}" for dtype, path in types.items())
        raise ConfigError(f"A dataset has one type of token, but {found}.")
    return next((int(dtype.itemsize) for dtype in types), 1)


def _index(scanned: Files, layouts: Sequence[Layout], options: TokenOptions, host: Host) -> Indexes:
    """Finds the documents in `scanned`, which are the token files or their sidecars."""
    eos, bos = options.markers

    def recipe(file: int) -> str:
        # A sidecar's index also depends on how many tokens it must cover.
        shape = layouts[file].count if options.sidecar else layouts[file].dtype.str
        return json.dumps(["tokens", shape, eos, bos, options.fragment_at])

    def scan(file: int, emit: Emit, advance: Advance) -> Notes:
        layout = layouts[file]
        ends: Iterable[Ints] = ()
        if options.sidecar:
            ends = listed_ends(scanned, file, layout.count, advance)
        elif eos is not None:
            ends = scanned_ends(scanned, file, layout, eos, bos, advance)
        else:
            advance(int(scanned.sizes[file]))
        return write_index(ends, layout.count, options.fragment_at, emit)

    return load_indexes(scanned, recipe, scan, host)


def _check_documents(
    files: Files, shard: int, layout: Layout, indexes: Indexes, options: TokenOptions
) -> bool:
    """Refuses a sidecar that does not fit, and tells whether the file lacks its EOS."""
    last_end = indexes.notes[shard]["last_end"]
    if options.sidecar:
        count = min(int(indexes.counts[shard]), 1 + checks.COMPARED_DOCUMENTS)
        [first_ends] = indexes.files.read(shard, [(0, count * OFFSET_BYTES)])
        checks.check_sidecar(
            files, shard, layout, options, np.frombuffer(first_ends, "<i8"), last_end
        )
    if options.sidecar or options.eos_token_id is None or last_end or not layout.count:
        return False
    return not checks.is_one_document(files, shard, layout, options)


def _fingerprint(samples: int, layout: Layout, notes: Notes, options: TokenOptions) -> int:
    """Hashes the index and not a sidecar, whose bytes hold the time of its writing."""
    settings = [layout.dtype.str, *options.markers, options.truncate_at, options.fragment_at]
    return shard_fingerprint_of(json.dumps([samples, notes["digest"], *settings]).encode())
