"""A server whose checksums are right and whose replies are wrong costs a client only an error."""

import contextlib
import json
import pickle
import re
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pyarrow as pa
import pytest
import zstandard

import shardwire
from fuzz.inputs import described
from fuzz.targets.rows import stream_of
from shardwire_protos import methods
from shardwire_protos.checksum import sealed, seed_for
from shardwire_protos.v1 import shardwire_pb2 as pb
from support.apart import Apart

# A gRPC server must not be in a process that forks. These allocators reserve no spare addresses.
apart = Apart({"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"})
process = apart.fixture()

MOST_CPU_SECONDS, MOST_MIB = 10, 400
GIB = 1 << 30


@contextlib.contextmanager
def mock_server(dataset, reply):
    def answering(message):
        body = message.SerializeToString()
        return grpc.unary_unary_rpc_method_handler(lambda got, _: sealed(body, seed_for(got)))

    calls = {"Describe": answering(pb.DescribeResponse(datasets=[dataset]))}
    calls["Fetch"] = answering(reply)
    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(methods.SERVICE, calls)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def first_record(dataset, reply, timeout=30):
    with (
        mock_server(dataset, reply) as endpoint,
        shardwire.connect(endpoint, timeout=timeout) as source,
    ):
        return source[0]


def peak_mib():
    """Of the address space, which also shows an allocation that is never written to."""
    return int(re.search(r"VmPeak:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def dataset(kind="bytes", details=None, lengths=(9, 9), sizes=(9, 9), **shard_details):
    description = described(kind, details, **shard_details)
    shard_map = replace(description.shard_map, lengths=np.array(lengths), sizes=np.array(sizes))
    return replace(description, shard_map=shard_map).to_message()


def tokens(details=None, **changes):
    found = {"tokens": 90, "offsets": 9, "token_bytes": 2, "signed": 0} | changes
    return dataset("tokens", details, **{k: v for k, v in found.items() if v is not None})


def table(schema, **details):
    return dataset("rows", {"schema": schema.serialize().to_pybytes(), **details})


def reply(data=b"x", sizes=None, count=1, annex=b""):
    sizes = np.array([len(data)] if sizes is None else sizes, "<u4").tobytes()
    return pb.FetchResponse(count=count, sizes=sizes, data=data, annex=annex)


def one_row(column, compression=None, change=None):
    """A table of one column, and a reply with its row. `change` is some bytes, old and new."""
    batch = pa.record_batch({"a": column})
    stream = stream_of(batch, compression)
    assert not change or change[0] in stream
    return table(batch.schema), reply(stream.replace(*change) if change else stream)


def runs_of_zeros(blocks, stated=None):
    """A zstd frame whose blocks each give 128 KiB."""
    head = b"\x00\x38" if stated is None else b"\xa0" + struct.pack("<I", stated)
    return zstandard.FRAME_HEADER + head + b"\x02\x00\x10\0" * (blocks - 1) + b"\x03\x00\x10\0"


def list_of(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def views_of_the_same(count):
    starts, sizes = np.zeros(count, np.int32), np.full(count, count, np.int32)
    return list_of(pa.ListViewArray.from_arrays(starts, sizes, np.zeros(count, np.int8)))


def repeated_text_view(count):
    view = struct.pack("<I4sII", count, b"xxxx", 0, 0)
    buffers = [None, pa.py_buffer(view * count), pa.py_buffer(b"x" * count)]
    return list_of(pa.Array.from_buffers(pa.string_view(), count, buffers))


def longs(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


NUMBERS, ZSTD = pa.schema({"a": pa.int64()}), dataset(compressed=1)
UNREAD = "no description of datasets"
DESCRIPTIONS = {
    "no shards": (pb.Dataset(name="data", format="bagz"), UNREAD),
    "negative length": (dataset(lengths=(9, -2)), UNREAD),
    "negative size": (dataset(sizes=(9, -1)), UNREAD),
    "lengths that overflow": (dataset(lengths=(1 << 62, 1 << 62)), UNREAD),
    "sizes that overflow": (dataset(sizes=(1 << 62, 1 << 62)), UNREAD),
    "too many records in all": (dataset(lengths=(1 << 56, 1 << 56)), "claim more than"),
    "negative tokens": (tokens(tokens=-5), UNREAD),
    "too many tokens in all": (tokens(tokens=1 << 56), "claim more than"),
    "no count of tokens": (tokens(tokens=None), "lacks the detail 'tokens'"),
    "no sign of tokens": (tokens(signed=None), "lacks the detail 'signed'"),
    "tokens of no bytes": (tokens(token_bytes=0), "tokens of 0 bytes"),
    "tokens of three bytes": (tokens(token_bytes=3), "tokens of 3 bytes"),
    "labels that are no JSON": (tokens({"labels": b"[" * 100_000}), "one label for each"),
    "too few labels": (tokens({"labels": b'["a"]'}), "one label for each"),
    "no schema": (dataset("rows"), "no sound schema"),
    "damaged schema": (dataset("rows", {"schema": b"\xff" * 4 + b"\x08\0\0\0junkjunk"}), "sound"),
    "one name twice": (table(pa.schema([("a", pa.binary())] * 2)), "one name"),
    "runs": (table(pa.schema({"a": pa.list_(pa.run_end_encoded("int64", "int8"))})), "no table"),
    "codecs that are no JSON": (table(NUMBERS, codecs=b"{"), "no sound schema or codecs"),
    "codecs in a list": (table(NUMBERS, codecs=b"[1]"), "a codec for each column"),
    "unknown codec": (table(NUMBERS, codecs=b'{"a": 7}'), "Unknown codec"),
    "damaged Unischema": (table(NUMBERS, unischema=b"(."), "Unischema"),
}
REPLIES = {
    "more records than asked": lambda: (dataset(), reply(b"xx", [1, 1], 2), "do not add up"),
    "a count without sizes": lambda: (dataset(), reply(b"x", []), "do not add up"),
    "a size beyond the data": lambda: (dataset(), reply(b"x", [GIB]), "do not add up"),
    "data beyond the sizes": lambda: (dataset(), reply(b"xx", [1]), "do not add up"),
    "a frame with a false size": lambda: (ZSTD, reply(runs_of_zeros(1, GIB)), "cannot hold"),
    "a frame of a stated 3 GiB": lambda: (ZSTD, reply(runs_of_zeros(24_576, 3 * GIB)), "limit"),
    "a frame of an unstated 8 GiB": lambda: (ZSTD, reply(runs_of_zeros(1 << 16)), "limit"),
    "half a token": lambda: (tokens(), reply(b"xxx"), "each token takes 2"),
    "a token with no mask": lambda: (tokens({"label_mask": b"1"}), reply(b"xx"), "takes 3"),
    "no Arrow stream": lambda: (
        table(NUMBERS),
        reply(b"\xff\xff\xff\xff\xf8\xff\xff\x7f"),
        "Arrow",
    ),
    "other columns": lambda: (table(NUMBERS), one_row(["x"])[1], "other columns"),
    "too many rows": lambda: (*one_row([1, 2]), "2 rows in the place of 1"),
    "a compressed buffer": lambda: (
        *one_row([bytes(12_345)], "zstd", (longs(12_345)[:4] + bytes(4) + b"(", longs(GIB) + b"(")),
        "compressed",
    ),
    "an offset beyond its buffer": lambda: (
        *one_row(["x" * 777], change=(struct.pack("<2i", 0, 777), struct.pack("<2i", 0, GIB))),
        "Arrow batch",
    ),
    "buffers over the same bytes": lambda: (
        *one_row([b"x" * 7777], change=(longs(0, 0, 0, 8), longs(0, 7777, 0, 8))),
        "buffers are larger",
    ),
    "a billion nulls": lambda: (
        *one_row(list_of(pa.Array.from_buffers(pa.null(), GIB, [None]))),
        "far more values",
    ),
    "views of one list": lambda: (*one_row(views_of_the_same(30_000)), "views repeat"),
    "views of one text": lambda: (*one_row(repeated_text_view(30_000)), "views repeat"),
    "a huge memo in a pickle": lambda: (
        dataset("pickle"),
        reply(b"Nr\xff\xff\xff\x7fj\xfe\xff\xff\x7f."),
        "outside itself",
    ),
}
ANNEXES = [b"", b"\xff", b"[" * 100_000, b"[]", b"7", b'["ab"]', b'{"ab": 1}', b'[["", 1]]']


def check_refused(dataset, reply, message):
    first_record(table(NUMBERS), one_row([1])[1])  # which loads and starts all that is needed
    peak, started = peak_mib(), time.process_time()
    with pytest.raises(shardwire.ShardwireError, match=message):
        first_record(dataset, reply, timeout=0.3)  # what looks garbled is asked for again
    assert time.process_time() - started < MOST_CPU_SECONDS
    assert peak_mib() - peak < MOST_MIB


@apart
def test_the_mock_is_believed_where_it_is_right():
    assert first_record(dataset(lengths=(1 << 50, 0)), reply()) == b"x"
    assert first_record(ZSTD, reply(runs_of_zeros(2))) == bytes(256 << 10)
    assert first_record(dataset("pickle"), reply(pickle.dumps(3))) == 3
    assert first_record(tokens(), reply(b"\1\0"))["input_ids"].tolist() == [1]
    assert first_record(dataset("object"), reply(annex=json.dumps([["", "a"]]).encode())).key == "a"
    assert first_record(*one_row(views_of_the_same(2))) == {"a": [[0, 0], [0, 0]]}
    assert first_record(*one_row(repeated_text_view(20))) == {"a": ["x" * 20] * 20}


@pytest.mark.parametrize("case", DESCRIPTIONS)
@apart
def test_a_wrong_description_is_refused(case):
    check_refused(DESCRIPTIONS[case][0], reply(), DESCRIPTIONS[case][1])


@pytest.mark.parametrize("case", REPLIES)
@apart
def test_a_wrong_reply_is_refused_quickly_and_allocates_little(case):
    check_refused(*REPLIES[case]())


@pytest.mark.parametrize("case", range(len(ANNEXES)))
@apart
def test_objects_with_wrong_names_are_refused(case):
    check_refused(dataset("object"), reply(annex=ANNEXES[case]), "names in a reply")


RUNS = {
    "no tokens": (tokens(), b"", lambda source: source.get_token_range(0, 5)),
    "too many tokens": (tokens(), bytes(12), lambda source: source.get_token_range(0, 5)),
    "a short window": (tokens(), bytes(2), lambda source: source.windows(4)[0]),
    "no offsets": (tokens(), b"", lambda source: list(source.get_document_offsets())),
    "keys that are no JSON": (dataset("object"), b"[", lambda source: source.keys()),
    "endless keys": (dataset("object", lengths=(1 << 50, 0)), b"[]", lambda source: source.keys()),
}


@pytest.mark.parametrize("case", RUNS)
@apart
def test_a_run_of_another_length_than_asked_is_refused(case):
    described, data, read = RUNS[case]
    with (
        mock_server(described, reply(data)) as endpoint,
        shardwire.connect(endpoint, timeout=30) as source,
        pytest.raises(shardwire.CorruptDataError, match="as asked"),
    ):
        read(source)
