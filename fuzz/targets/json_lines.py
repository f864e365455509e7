"""The scan for lines, wherever chunks are cut, and the parser, which must agree with `json`."""

import json

import numpy as np

from fuzz.inputs import decoded, described, packed, samples
from shardwire.records.json_lines import JsonDecoder
from shardwire_core.arrays import Ints
from shardwire_server.formats.jsonl import scan_lines


def seeds() -> list[bytes]:
    own = [b'{"a": [1, 2.5e3, null]}\n\n \r\n"\\ud800"\r\nNaN\n' * 9 + b"123456789012345678901234"]
    return own + samples("more/jsonl/*.jsonl")


def run(data: bytes) -> None:
    data = b"0\n" + data  # which settles the line ending
    emitted: list[Ints] = []
    size = 1 + len(data) % 50
    chunks = (data[at : at + size] for at in range(0, len(data), size))
    count = scan_lines("a", chunks, emitted.append)["records"]
    ends = np.concatenate(emitted)[:count].tolist()
    records = [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    lines = [line.strip() for line in data.split(b"\n") if line.strip()]
    assert [record.strip() for record in records] == lines
    for value, line in zip(
        decoded(JsonDecoder(described("json")), packed(records)), lines, strict=False
    ):
        assert repr(value) == repr(json.loads(line.decode().lstrip("\ufeff \t\r\n\v\f")))
