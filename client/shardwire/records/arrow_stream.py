"""Reads the one batch of an Arrow stream that is not trusted.

Arrow checks that a batch is consistent, not that it is small. A few bytes can state a compressed
buffer of any size, or billions of nulls, and many buffers or views can lie over the same bytes. So
the batch's header, a FlatBuffer (Arrow's Message.fbs), is measured before Arrow acts on it.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwire_core.tables.arrays import conformed_batch
from shardwire_core.tables.flatbuffers import Table
from shardwire_core.tables.types import DifferentTypes, united_members

# Values that a batch may have beyond one a row in each column. Nulls take no bytes, and bools a
# bit, which counts again for each struct around it.
_FREE_VALUES, _VALUES_PER_BYTE = 1 << 22, 64
# The numbers of the fields of a Message, and of its RecordBatch.
_HEADER, _CUSTOM_METADATA = 2, 4
_NODES, _BUFFERS, _COMPRESSION = 1, 2, 3
_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_BYTE_VIEWS = (pa.string_view(), pa.binary_view())


def check_schema(schema: pa.Schema) -> None:
    """Raises ValueError for what no server sends, such as types that repeat values at no cost."""
    if len(set(schema.names)) < len(schema):
        raise ValueError("two columns have one name")
    for type in _types_in(schema):
        if isinstance(type, pa.DictionaryType | pa.RunEndEncodedType | pa.UnionType):
            raise ValueError(f"no table has the type {type}")


def has_views(schema: pa.Schema) -> bool:
    return any(isinstance(type, _LIST_VIEWS) or type in _BYTE_VIEWS for type in _types_in(schema))


def read_batch(data: pa.Buffer, schema: pa.Schema, rows: int, views: bool) -> pa.RecordBatch:
    """Reads the batch, or raises ValueError or Arrow's errors. `views` is from `has_views`."""
    messages = pa.ipc.MessageReader.open_stream(data)
    first, second = next(messages, None), next(messages, None)
    if first is None or second is None or (first.type, second.type) != ("schema", "record batch"):
        raise ValueError("it is not a schema and then a batch")
    if (sent := pa.ipc.read_schema(first)) != schema:
        # A server has the types of its own files, which are a form of the dataset's.
        check_schema(sent)
        try:
            if has_views(sent) or pa.schema(united_members(list(schema), list(sent))) != schema:
                raise DifferentTypes
        except DifferentTypes:
            raise ValueError("it has other columns than the dataset") from None
    most_values = _FREE_VALUES + _VALUES_PER_BYTE * len(data)
    lengths, buffer_sizes = _stated_sizes(second.metadata.to_pybytes())
    if sum(map(abs, buffer_sizes)) > len(data):
        raise ValueError("its buffers are larger than it is")
    if sum(length - rows for length in lengths if length > rows) > most_values:
        raise ValueError("it states far more values than it holds")
    batch = pa.ipc.read_record_batch(second, sent)
    if len(batch) != rows:
        raise ValueError(f"it has {len(batch):,} rows in the place of {rows:,}")
    batch.validate(full=True)
    if views and sum((_values(column) - 1).sum() for column in batch.columns) > most_values:
        raise ValueError("its views repeat far more values than it holds")
    return batch if sent == schema else conformed_batch(batch, schema)


def _stated_sizes(metadata: bytes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Reads the lengths of arrays and the sizes of buffers in a header that Arrow has verified."""
    message = Table.root(metadata)
    if not (batch := message.child(_HEADER)):
        raise ValueError("its batch has no header")
    # Before Arrow 1.0, custom metadata named the compression.
    if batch.child(_COMPRESSION) or message.child(_CUSTOM_METADATA):
        raise ValueError("its buffers are compressed")
    return batch.structs(_NODES, 2)[::2], batch.structs(_BUFFERS, 2)[1::2]


def _types_in(schema: pa.Schema) -> list[pa.DataType]:
    types = list(schema.types)
    for type in types:  # which grows
        if isinstance(type, pa.BaseExtensionType):
            types.append(type.storage_type)
        else:
            types += (type.field(at).type for at in range(type.num_fields))
    return types


def _values(array: pa.Array) -> NDArray[np.float64]:
    """Counts the values of each item once every view is followed. A viewed byte is one."""
    type, counts = array.type, np.ones(len(array))
    if isinstance(type, pa.BaseExtensionType):
        return _values(array.storage)
    if pa.types.is_struct(type):
        return sum((_values(array.field(at)) for at in range(type.num_fields)), counts)
    if not len(array):
        return counts
    if type in _BYTE_VIEWS:  # each is 16 bytes, and starts with its size
        counts += np.frombuffer(array.buffers()[1], "<u4", 4 * len(array))[::4]
        return counts
    if isinstance(type, _LIST_VIEWS):
        starts = array.offsets.to_numpy().astype(np.int64)
        ends = starts + array.sizes.to_numpy()
    elif pa.types.is_fixed_size_list(type):
        starts = np.arange(len(array)) * type.list_size
        ends = starts + type.list_size
    elif pa.types.is_nested(type):
        starts, ends = array.offsets.to_numpy()[:-1], array.offsets.to_numpy()[1:]
    elif type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        width = 8 if type in (pa.large_string(), pa.large_binary()) else 4
        counts += np.diff(np.frombuffer(array.buffers()[1], f"<i{width}", len(array) + 1))
        return counts
    else:
        counts += type.byte_width if pa.types.is_fixed_size_binary(type) else 0
        return counts
    before = np.concatenate([[0.0], np.cumsum(_values(array.values))])
    counts += before[ends] - before[starts]
    return counts
