"""Builds CarbonData files byte by byte, since the real writers need a JVM."""

import gzip
import struct

import pyarrow as pa
import zstandard

STRING, INT, DOUBLE, DECIMAL, TIMESTAMP, DATE, ARRAY = 0, 2, 4, 5, 6, 7, 20
COMPRESS = {
    b"snappy": lambda data: pa.compress(data, "snappy", asbytes=True),
    b"zstd": zstandard.compress,
    b"gzip": gzip.compress,
}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def thrift(value):
    """Its compact type and bytes. A dict is a struct, unless its keys are bytes."""
    if isinstance(value, bool):
        return 2 - value, b""
    if isinstance(value, int):
        return 6, varint(value << 1 ^ value >> 63)
    if isinstance(value, bytes):
        return 8, varint(len(value)) + value
    if isinstance(value, list):
        head = bytes([0xF0 | thrift(value[0] if value else 0)[0]]) + varint(len(value))
        return 9, head + b"".join(thrift(item)[1] for item in value)
    if any(isinstance(key, bytes) for key in value):
        pairs = b"".join(thrift(key)[1] + thrift(item)[1] for key, item in value.items())
        return 11, varint(len(value)) + b"\x88" + pairs
    fields = [(thrift(number)[1], *thrift(item)) for number, item in value.items()]
    return 12, b"".join(bytes([kind]) + number + data for number, kind, data in fields) + b"\0"


def meta(value_type=5, store_type=5, places=0, largest=b""):
    return b"\0\1x" + struct.pack(">BBiiBix", value_type, 4, -1, -1, store_type, places) + largest


def page(data, encodings=(6,), metas=None, compressor=b"snappy", blocks=b"", fields=None):
    packed = COMPRESS.get(compressor, COMPRESS[b"snappy"])(data)
    named = {4: compressor} if compressor else {}
    header = {1: named, 3: len(packed), 8: list(encodings), 9: metas or [meta()]}
    return header | (fields or {}), packed + blocks


def column(kind=INT, name=b"x", fields=None):
    return {1: kind, 2: name} | (fields or {})


def ints(*values, **options):
    return page(struct.pack(f"<{len(values)}i", *values), **options)


def carbon(columns=None, pages=None, rows=2, header=None, writer=b"2.3.2", blocklet=None):
    """A file of one blocklet, with one page for each column."""
    data = thrift({1: 3, 2: columns or [column()]} | (header or {}))[1]
    starts, sizes = [], []
    for fields, body in pages or [ints(1, 2)]:
        chunk = thrift({1: [{11: rows} | fields], 2: [0], 3: [len(body)]})[1]
        starts.append(len(data))
        sizes.append(len(chunk))
        data += chunk + body
    footer = {1: rows, 4: [{1: rows, 2: starts, 3: sizes, 6: 1} | (blocklet or {})]}
    footer |= {7: {b"version": writer}} if writer else {}
    return data + thrift(footer)[1] + struct.pack(">q", len(data))


def array_of(count):
    return page(struct.pack(">ii", count, 0))


def texts(*values):
    return b"".join(struct.pack(">H", len(value)) + value for value in values)
