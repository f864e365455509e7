"""A client written from the .proto alone: the generated messages, gRPC and XXH3."""

import struct

import grpc
import pytest
import xxhash

from shardwire_protos.v1 import shardwire_pb2 as pb

OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # a connection for each channel
]


def checksum_of(reply, request):
    assert reply[-9] == 0x79
    return xxhash.xxh3_64_intdigest(reply[:-9], xxhash.xxh3_64_intdigest(request))


class Wire:
    """Checks the checksum of every reply and every error."""

    def __init__(self, endpoint):
        self.channel = grpc.insecure_channel(endpoint, OPTIONS)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()

    def call(self, method, request):
        sent = _serialized(request)
        raw = self.channel.unary_unary(f"/shardwire.v1.Shardwire/{method}")(sent, timeout=60)
        reply = getattr(pb, f"{method}Response").FromString(raw)
        assert reply.checksum == checksum_of(raw, sent)
        return reply

    def refusal(self, method, request):
        """The status code's name, and the sentence."""
        with pytest.raises(grpc.RpcError) as caught:
            self.call(method, request)
        raw = dict(caught.value.trailing_metadata())["shardwire-error-bin"]
        error = pb.Error.FromString(raw)
        assert error.checksum == checksum_of(raw, _serialized(request))
        assert error.message == caught.value.details()
        return caught.value.code().name, error.message

    def describe(self, dataset):
        [found] = self.call("Describe", pb.DescribeRequest(dataset=dataset)).datasets
        return found

    def get(self, dataset, indices, **fields):
        request = pb.GetRequest(dataset=dataset, indices=indices, **fields)
        return list(self.call("Get", request).records)

    def fetch_request(self, dataset, places, max_bytes=0):
        """Asks for (shard, index) pairs."""
        fingerprints = self.describe(dataset).shard_fingerprints
        shards, indices = zip(*places, strict=True)
        expected = [fingerprints[shard] for shard in sorted(set(shards))]
        return pb.FetchRequest(
            dataset=dataset,
            shards=struct.pack(f"<{len(shards)}I", *shards),
            indices=struct.pack(f"<{len(indices)}q", *indices),
            fingerprints=struct.pack(f"<{len(expected)}Q", *expected),
            max_bytes=max_bytes,
        )

    def fetch(self, request):
        """The records as stored: none, if they are still loading."""
        reply = self.call("Fetch", request)
        data, records, at = reply.data, [], 0
        for size in struct.unpack(f"<{reply.count}I", reply.sizes):
            records.append(data[at : at + size])
            at += size
        assert at == len(data)
        return records


def _serialized(request):
    return request if isinstance(request, bytes) else request.SerializeToString()
