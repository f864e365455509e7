"""Every format and view over the files that a release stored, built with its documented calls."""

import hashlib
import inspect

import numpy as np

import shardwire

TOKENS = {"format": "tokens", "dtype": "uint16", "eos_token_id": 0}
# The name of each dataset, its paths in a release's folder, and its options.
DATASETS = {
    "packed": ("packed@3.bagz", {}),
    "lines": ("lines.bag", {}),
    "interleaved": ("packed@3.bagz", {"layout": "interleaved"}),
    "pickles": ("pickles-*.pkl", {}),
    "objects": ("objects/", {"format": "objects"}),
    "tokens": ("tokens/*.bin", TOKENS),
    "masked": ("tokens/*.bin", {**TOKENS, "label_mask_paths": "masks/*.bin"}),
    "fragments": (
        "tokens/*.bin",
        {**TOKENS, "max_document_length": 4, "long_doc_strategy": "fragment"},
    ),
    "sidecars": ("tokens/*.bin", {"format": "tokens", "dtype": "uint16", "sidecar": True}),
    "table": ("table", {}),
    "filtered": ("table", {"columns": ["id", "text"], "where": "id >= 7"}),
}
# Those of which there is a snapshot, NAME.snapshot.
SNAPSHOTS = ("packed", "pickles", "objects", "masked", "filtered")


def views():
    """To be called in a release's folder."""
    opened = {name: shardwire.open(paths, **options) for name, (paths, options) in DATASETS.items()}
    packed, lines, tokens = opened["packed"], opened["lines"], opened["tokens"]
    mixed = shardwire.mix([packed, lines], weights=[3, 1], length=29, seed=5)
    # The changelog's upgrade step, for the releases that have it.
    has_flag = "shuffle_mixes" in inspect.signature(shardwire.mix).parameters
    nested = {"shuffle_mixes": True} if has_flag else {}
    return opened | {
        "mapped": packed.map(len),
        "sliced": packed[25:2:-2],
        "selected": opened["table"].select([3, 3, 19, 0, *range(5, 15)]),
        "concat": shardwire.concat([shardwire.concat([lines, packed[:5]]), opened["pickles"]]),
        "mix": mixed,
        "mapped mix": mixed.map(len),
        "later mix": shardwire.mix([packed, lines], [1, 2], 20, seed=5, start=mixed.counts(17)),
        "mix of mixes": shardwire.mix([mixed, packed, packed], length=31, **nested),
        "windows": tokens.windows(5),
        "split": tokens.split_by_source()[1],
    }


def plain(record):
    if isinstance(record, shardwire.Object):
        return record.key, record.data
    if isinstance(record, dict):
        return {key: plain(value) for key, value in record.items()}
    return (record.dtype.str, record.tolist()) if isinstance(record, np.ndarray) else record


def digest(records):
    return hashlib.sha256(repr([plain(record) for record in records]).encode()).hexdigest()[:16]


def rest_of_run(source, plan):
    return digest(record for batch in source.stream(plan) for record in batch)
