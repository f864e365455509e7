"""The calls as a client in any language sees them."""

import os
import random
import struct

import grpc
import pytest
import zstandard
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import shardwire
from shardwire_protos.v1 import shardwire_pb2 as pb
from support.shards import make_records, write_shards
from support.wire import Wire

MIB = 1 << 20
SMALL = make_records(30, smallest=100, largest=100)
TEXT = [b"%d" % index * 1000 for index in range(10)]
BIG = random.Random(0).randbytes(40_000_000)


def write_zeros(path, sizes):
    """A sparse file of records with these sizes."""
    with open(path, "wb") as file:
        file.seek(sum(sizes))
        for count in range(len(sizes)):
            file.write(struct.pack("<Q", sum(sizes[: count + 1])))
    return path


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    return {
        "small": write_shards(folder / "small@3.bag", SMALL),
        "text": write_shards(folder / "text.bagz", TEXT),
        "big": write_shards(folder / "big.bag", [b"a", BIG]),
        "bigz": write_shards(folder / "big.bagz", [b"a", BIG]),
        "zeros": write_zeros(folder / "zeros.bag", [MIB, (1 << 30) + 1, 1 << 38, 3]),
        "damaged": {"paths": write_shards(folder / "raw.bag", [b"raw"]), "compression": "zstd"},
        "doomed": write_shards(folder / "doomed.bag", make_records(2000)),
    }


@pytest.fixture(scope="module")
def endpoint(datasets):
    with shardwire.serve(datasets) as server:
        yield server.endpoint


@pytest.fixture
def wire(endpoint):
    with Wire(endpoint) as wire:
        yield wire
        assert wire.get("small", [0]) == SMALL[:1], "the server must still answer"


@pytest.mark.parametrize("service", ["", "shardwire.v1.Shardwire"])
def test_the_standard_health_check_passes(wire, service):
    request = health_pb2.HealthCheckRequest(service=service)
    reply = health_pb2_grpc.HealthStub(wire.channel).Check(request, timeout=30)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_lists_the_service_and_gives_its_methods(wire):
    requests = [
        reflection_pb2.ServerReflectionRequest(list_services=""),
        reflection_pb2.ServerReflectionRequest(file_containing_symbol="shardwire.v1.Shardwire"),
    ]
    stub = reflection_pb2_grpc.ServerReflectionStub(wire.channel)
    listed, found = stub.ServerReflectionInfo(iter(requests), timeout=30)
    names = {service.name for service in listed.list_services_response.service}
    assert names >= {"shardwire.v1.Shardwire", "grpc.health.v1.Health"}
    [raw] = found.file_descriptor_response.file_descriptor_proto
    [service] = descriptor_pb2.FileDescriptorProto.FromString(raw).service
    assert [method.name for method in service.method] == [
        "Describe",
        "Get",
        "Fetch",
        "Hint",
        "Stats",
    ]


def test_describe_lists_every_dataset_with_its_shards(wire, datasets):
    found = wire.call("Describe", pb.DescribeRequest()).datasets
    assert [dataset.name for dataset in found] == list(datasets)
    small = wire.describe("small")
    assert small == found[0]
    assert (small.format, small.length) == ("bagz", 30)
    assert small.fingerprint == shardwire.open(datasets["small"]).fingerprint
    assert small.shard_names == [f"small-0000{shard}-of-00003.bag" for shard in range(3)]
    assert (small.shard_lengths, small.shard_sizes) == ([10] * 3, [1080] * 3)
    assert small.shard_details["compressed"].values == [0, 0, 0]


def test_get_gives_finished_records_in_the_order_asked(wire):
    indices = [9, 2, -1, 9, 0]
    assert wire.get("small", indices) == [SMALL[index] for index in indices]
    assert wire.get("text", indices) == [TEXT[index] for index in indices]
    assert wire.get("text", [1], fingerprint=wire.describe("text").fingerprint) == [TEXT[1]]
    assert wire.get("text", []) == []


def test_get_needs_no_name_where_there_is_one_dataset(server, records):
    with Wire(server.endpoint) as wire:
        assert wire.get("", [4999]) == [records[4999]]


def test_get_takes_as_many_indices_as_its_limit(wire):
    assert wire.get("small", [-1] * (1 << 18)) == SMALL[-1:] * (1 << 18)


@pytest.mark.parametrize(("max_bytes", "count"), [(1, 1), (2999, 2), (3000, 3), (1 << 63, 10)])
def test_get_counts_decompressed_bytes_against_its_budget(wire, max_bytes, count):
    assert wire.get("text", range(10), max_bytes=max_bytes) == TEXT[:count]


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"dataset": "smal"}, "INVALID_ARGUMENT", "did you mean 'small'?"),
        ({"dataset": "数" * 100_000}, "INVALID_ARGUMENT", "Unknown dataset"),
        ({"dataset": ""}, "INVALID_ARGUMENT", "Name one of the datasets: small, text"),
        ({"indices": [0, 30]}, "OUT_OF_RANGE", "Index 30 is out of range for 'small'"),
        ({"indices": [-(1 << 63)]}, "OUT_OF_RANGE", "out of range"),
        ({"indices": [0] * 262_145}, "INVALID_ARGUMENT", "limit is 262,144"),
        ({"fingerprint": "v1-0"}, "FAILED_PRECONDITION", "has the fingerprint v1-"),
        ({"dataset": "damaged"}, "DATA_LOSS", "Record 0 of raw.bag"),
        ({"dataset": "zeros", "indices": [0] * 65}, "INVALID_ARGUMENT", "exceed 64 MiB"),
    ],
)
def test_a_wrong_get_has_the_code_in_the_proto(wire, fields, code, words):
    request = pb.GetRequest(**{"dataset": "small", "indices": [0], **fields})
    found, sentence = wire.refusal("Get", request)
    assert found == code
    assert words in sentence


def test_a_fetch_reply_is_ordinary_protobuf_with_records_as_stored(wire):
    request = wire.fetch_request("small", [(2, 9), (0, 0), (2, 9), (1, 3)])
    assert wire.fetch(request) == [SMALL[29], SMALL[0], SMALL[29], SMALL[13]]
    [frame] = wire.fetch(wire.fetch_request("text", [(0, 4)]))
    assert zstandard.decompress(frame) == TEXT[4]


@pytest.mark.parametrize(("max_bytes", "count"), [(1, 1), (299, 2), (300, 3), (0, 10)])
def test_a_fetch_gives_the_leading_records_that_fit_and_at_least_one(wire, max_bytes, count):
    request = wire.fetch_request("small", [(0, index) for index in range(10)], max_bytes)
    assert wire.fetch(request) == SMALL[:count]


@pytest.mark.parametrize("max_bytes", [0, (1 << 64) - 1])
def test_a_fetch_stops_at_16_mib(wire, max_bytes):
    request = wire.fetch_request("zeros", [(0, 0)] * 100, max_bytes)
    while not (found := wire.fetch(request)):
        pass
    assert len(found) == 16


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"fingerprints": bytes(8)}, "FAILED_PRECONDITION", "small-00001-of-00003.bag of 'small'"),
        ({"shards": struct.pack("<I", 3)}, "FAILED_PRECONDITION", "has 3 shards"),
        ({"shards": b"\xff" * 4}, "FAILED_PRECONDITION", "has 3 shards"),
        ({"indices": struct.pack("<q", 10)}, "OUT_OF_RANGE", "Index 10 "),
        ({"indices": struct.pack("<q", -1)}, "OUT_OF_RANGE", "Index -1 "),
        ({"fingerprints": b""}, "INVALID_ARGUMENT", "has 0 fingerprints"),
        ({"fingerprints": bytes(7)}, "INVALID_ARGUMENT", "7 of fingerprints"),
        ({"indices": bytes(16)}, "INVALID_ARGUMENT", "equally long"),
        ({"shards": b"", "indices": b""}, "INVALID_ARGUMENT", "names no record"),
        ({"shards": bytes(2 * MIB), "indices": bytes(4 * MIB)}, "INVALID_ARGUMENT", "262,144"),
        ({"dataset": "txet"}, "INVALID_ARGUMENT", "did you mean 'text'?"),
    ],
)
def test_a_wrong_fetch_has_the_code_in_the_proto(wire, fields, code, words):
    request = wire.fetch_request("small", [(1, 0)])
    for key, value in fields.items():
        setattr(request, key, value)
    found, sentence = wire.refusal("Fetch", request)
    assert found == code
    assert words in sentence


@pytest.mark.parametrize("method", ["Describe", "Get", "Fetch"])
@pytest.mark.parametrize("message", [b"\xff" * 11, b"\x0a\x7fcut", b"\x0a\x01\xff"])
def test_a_request_that_is_no_protobuf_is_refused(wire, method, message):
    sentence = f"The request is not a {method}Request."
    assert wire.refusal(method, message) == ("INVALID_ARGUMENT", sentence)


def test_no_damaged_request_makes_the_server_fail(wire):
    rng, codes = random.Random(0), set()
    intact = wire.fetch_request("small", [(0, 1), (2, 3)], 500).SerializeToString()
    for _ in range(200):
        message = bytearray(intact)
        message[rng.randrange(len(message))] = rng.randrange(256)
        try:
            wire.call("Fetch", bytes(message))
        except grpc.RpcError as error:
            codes.add(error.code().name)
    assert codes == {"INVALID_ARGUMENT", "OUT_OF_RANGE", "FAILED_PRECONDITION"}


def test_a_request_over_8_mib_is_refused(wire):
    with pytest.raises(grpc.RpcError) as caught:
        wire.call("Fetch", bytes(8 * MIB + 1))
    assert caught.value.code().name == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("name", ["big", "bigz"])
def test_a_40_mb_record_arrives_whole(wire, endpoint, datasets, name):
    with shardwire.connect(endpoint, name) as remote:
        batches = [remote.get_batch([0, 1, 0]), shardwire.open(datasets[name]).get_batch([0, 1, 0])]
    batches.append(wire.get(name, [0, 1, 0]))
    assert [batch == [b"a", BIG, b"a"] for batch in batches] == [True] * 3


@pytest.mark.parametrize("index", [1, 2])
def test_a_record_over_1_gib_is_refused_unread(wire, endpoint, datasets, index):
    """Record 2 is 256 GiB, so a reader that looked at it first would never get here."""
    with shardwire.connect(endpoint, "zeros") as remote:
        for source in (remote, shardwire.open(datasets["zeros"])):
            with pytest.raises(shardwire.CorruptDataError, match=f"Record {index} .* is 1 GiB"):
                source.get_batch([3, index])
            assert source[3] == bytes(3)
    assert wire.refusal("Get", pb.GetRequest(dataset="zeros", indices=[index]))[0] == "DATA_LOSS"


def test_a_file_that_is_cut_under_the_server_is_named(wire, datasets):
    os.truncate(datasets["doomed"], 100)
    for count in (1, 2000, 2000, 1):  # few and many records are copied in different ways
        request = wire.fetch_request("doomed", [(0, index) for index in range(count)])
        code, sentence = wire.refusal("Fetch", request)
        assert code == "FAILED_PRECONDITION"
        assert "doomed.bag was cut" in sentence


def hint_of(wire, runs, unit="records"):
    """Names (shard, start, count) runs of the small dataset, whose shards have 10 records."""
    request = wire.fetch_request("small", [run[:2] for run in runs])
    request.unit = unit
    request.counts = struct.pack(f"<{len(runs)}I", *(run[2] for run in runs)) if unit else b""
    return request


def test_a_hint_is_answered(wire):
    assert wire.call("Hint", hint_of(wire, [(2, 0, 10), (0, 3, 0)])).checksum


@pytest.mark.parametrize(
    ("runs", "unit", "code", "words"),
    [
        ([(0, 5, 6)], "records", "OUT_OF_RANGE", "of 10 records"),
        ([(0, -1, 1)], "records", "OUT_OF_RANGE", "Index -1"),
        ([(0, 2**63 - 1, 2**32 - 1)], "records", "OUT_OF_RANGE", "of 10 records"),
        ([(0, 0, 1)], "tokens", "INVALID_ARGUMENT", "tokens"),
        ([(0, 0, 1)], "", "INVALID_ARGUMENT", "no unit"),
        ([(0, 0, 1)] * 16_385, "records", "INVALID_ARGUMENT", "1 to 16,384 runs"),
    ],
)
def test_a_wrong_hint_is_refused(wire, runs, unit, code, words):
    found, sentence = wire.refusal("Hint", hint_of(wire, runs, unit))
    assert found == code
    assert words in sentence


def test_a_hint_for_other_data_is_refused(wire):
    request = hint_of(wire, [(0, 0, 1)])
    request.fingerprints = bytes(8)
    assert wire.refusal("Hint", request)[0] == "FAILED_PRECONDITION"
