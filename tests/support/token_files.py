"""Writes token files in the layouts of Megatron and llm.c."""

import struct
from pathlib import Path

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def write_megatron(prefix, sequences, edges=None, dtype="uint16", modes=False):
    """Each sequence is a document, unless `edges` says otherwise."""
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    edges = np.array(range(len(lengths) + 1) if edges is None else edges, "<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, CODES[dtype], len(lengths), len(edges))
    tables = lengths.tobytes() + offsets.tobytes() + edges.tobytes()
    Path(f"{prefix}.idx").write_bytes(header + tables + bytes(len(lengths) * modes))
    np.array([token for each in sequences for token in each], dtype).tofile(f"{prefix}.bin")
    return Path(f"{prefix}.bin")


def llmc_shard(tokens):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    return header.tobytes() + np.array(tokens, "<u2").tobytes()
