from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ("dataset", "lane_only")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    LANE_ONLY_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    lane_only: bool
    def __init__(self, dataset: _Optional[str] = ..., lane_only: bool = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("datasets", "lane", "checksum")
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedCompositeFieldContainer[Dataset]
    lane: Lane
    checksum: int
    def __init__(self, datasets: _Optional[_Iterable[_Union[Dataset, _Mapping]]] = ..., lane: _Optional[_Union[Lane, _Mapping]] = ..., checksum: _Optional[int] = ...) -> None: ...

class Lane(_message.Message):
    __slots__ = ("port", "ticket", "grpc_port")
    PORT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    GRPC_PORT_FIELD_NUMBER: _ClassVar[int]
    port: int
    ticket: bytes
    grpc_port: int
    def __init__(self, port: _Optional[int] = ..., ticket: _Optional[bytes] = ..., grpc_port: _Optional[int] = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("name", "format", "length", "fingerprint", "interleaved", "shard_names", "shard_lengths", "shard_sizes", "shard_fingerprints", "shard_details", "details", "shard_contents", "kind", "blocks", "takes_hints", "over_cache", "cache_bytes")
    class ShardDetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Numbers
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Numbers, _Mapping]] = ...) -> None: ...
    class DetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVED_FIELD_NUMBER: _ClassVar[int]
    SHARD_NAMES_FIELD_NUMBER: _ClassVar[int]
    SHARD_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    SHARD_SIZES_FIELD_NUMBER: _ClassVar[int]
    SHARD_FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    SHARD_DETAILS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    SHARD_CONTENTS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TAKES_HINTS_FIELD_NUMBER: _ClassVar[int]
    OVER_CACHE_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    format: str
    length: int
    fingerprint: str
    interleaved: bool
    shard_names: _containers.RepeatedScalarFieldContainer[str]
    shard_lengths: _containers.RepeatedScalarFieldContainer[int]
    shard_sizes: _containers.RepeatedScalarFieldContainer[int]
    shard_fingerprints: _containers.RepeatedScalarFieldContainer[int]
    shard_details: _containers.MessageMap[str, Numbers]
    details: _containers.ScalarMap[str, bytes]
    shard_contents: _containers.RepeatedScalarFieldContainer[int]
    kind: str
    blocks: Blocks
    takes_hints: bool
    over_cache: bool
    cache_bytes: int
    def __init__(self, name: _Optional[str] = ..., format: _Optional[str] = ..., length: _Optional[int] = ..., fingerprint: _Optional[str] = ..., interleaved: bool = ..., shard_names: _Optional[_Iterable[str]] = ..., shard_lengths: _Optional[_Iterable[int]] = ..., shard_sizes: _Optional[_Iterable[int]] = ..., shard_fingerprints: _Optional[_Iterable[int]] = ..., shard_details: _Optional[_Mapping[str, Numbers]] = ..., details: _Optional[_Mapping[str, bytes]] = ..., shard_contents: _Optional[_Iterable[int]] = ..., kind: _Optional[str] = ..., blocks: _Optional[_Union[Blocks, _Mapping]] = ..., takes_hints: bool = ..., over_cache: bool = ..., cache_bytes: _Optional[int] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("shards", "records", "sizes")
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    shards: _containers.RepeatedScalarFieldContainer[int]
    records: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shards: _Optional[_Iterable[int]] = ..., records: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Numbers(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("dataset", "indices", "fingerprint", "max_bytes")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    indices: _containers.RepeatedScalarFieldContainer[int]
    fingerprint: str
    max_bytes: int
    def __init__(self, dataset: _Optional[str] = ..., indices: _Optional[_Iterable[int]] = ..., fingerprint: _Optional[str] = ..., max_bytes: _Optional[int] = ...) -> None: ...

class GetResponse(_message.Message):
    __slots__ = ("records", "checksum")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedScalarFieldContainer[bytes]
    checksum: int
    def __init__(self, records: _Optional[_Iterable[bytes]] = ..., checksum: _Optional[int] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("dataset", "shards", "indices", "fingerprints", "max_bytes", "unit", "counts", "contents")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    shards: bytes
    indices: bytes
    fingerprints: bytes
    max_bytes: int
    unit: str
    counts: bytes
    contents: bytes
    def __init__(self, dataset: _Optional[str] = ..., shards: _Optional[bytes] = ..., indices: _Optional[bytes] = ..., fingerprints: _Optional[bytes] = ..., max_bytes: _Optional[int] = ..., unit: _Optional[str] = ..., counts: _Optional[bytes] = ..., contents: _Optional[bytes] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("count", "sizes", "data", "annex", "server_microseconds", "store_microseconds", "stalled_millionths", "checksum")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ANNEX_FIELD_NUMBER: _ClassVar[int]
    SERVER_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
    STORE_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
    STALLED_MILLIONTHS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    count: int
    sizes: bytes
    data: bytes
    annex: bytes
    server_microseconds: int
    store_microseconds: int
    stalled_millionths: int
    checksum: int
    def __init__(self, count: _Optional[int] = ..., sizes: _Optional[bytes] = ..., data: _Optional[bytes] = ..., annex: _Optional[bytes] = ..., server_microseconds: _Optional[int] = ..., store_microseconds: _Optional[int] = ..., stalled_millionths: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...

class HintResponse(_message.Message):
    __slots__ = ("checksum",)
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    checksum: int
    def __init__(self, checksum: _Optional[int] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatsResponse(_message.Message):
    __slots__ = ("uptime_seconds", "records", "bytes", "errors", "cache_hits", "cache_misses", "store_requests", "latency_bounds", "latency_counts", "idle_seconds", "server_seconds", "store_seconds", "checksum")
    class IdleSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    CACHE_MISSES_FIELD_NUMBER: _ClassVar[int]
    STORE_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_COUNTS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SERVER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STORE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    uptime_seconds: float
    records: int
    bytes: int
    errors: int
    cache_hits: int
    cache_misses: int
    store_requests: int
    latency_bounds: _containers.RepeatedScalarFieldContainer[float]
    latency_counts: _containers.RepeatedScalarFieldContainer[int]
    idle_seconds: _containers.ScalarMap[str, float]
    server_seconds: float
    store_seconds: float
    checksum: int
    def __init__(self, uptime_seconds: _Optional[float] = ..., records: _Optional[int] = ..., bytes: _Optional[int] = ..., errors: _Optional[int] = ..., cache_hits: _Optional[int] = ..., cache_misses: _Optional[int] = ..., store_requests: _Optional[int] = ..., latency_bounds: _Optional[_Iterable[float]] = ..., latency_counts: _Optional[_Iterable[int]] = ..., idle_seconds: _Optional[_Mapping[str, float]] = ..., server_seconds: _Optional[float] = ..., store_seconds: _Optional[float] = ..., checksum: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message", "reason", "shard", "index", "checksum")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    reason: str
    shard: str
    index: int
    checksum: int
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., reason: _Optional[str] = ..., shard: _Optional[str] = ..., index: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...
