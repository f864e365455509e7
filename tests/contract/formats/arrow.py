from functools import partial

import pyarrow as pa

from contract.formats.parquet import SCHEMA, record
from contract.registry import Format, file_for_each_shard


def write(new, compression, path, rows):
    with new(path, SCHEMA, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA), max_chunksize=7)


VARIANTS = {
    "stream": Format(
        record, file_for_each_shard(".arrow", partial(write, pa.ipc.new_stream, None))
    ),
    "lz4": Format(record, file_for_each_shard(".feather", partial(write, pa.ipc.new_file, "lz4"))),
}
