import pyarrow as pa
import pyarrow.parquet as pq

from contract.registry import Format, file_for_each_shard

SCHEMA = pa.schema({"id": pa.int64(), "text": pa.string(), "tags": pa.list_(pa.int32())})


def record(number):
    return {"id": number, "text": f"row {number}", "tags": [number] * (number % 3)}


def write(path, rows):
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path, row_group_size=7)


VARIANTS = {"snappy": Format(record, file_for_each_shard(".parquet", write))}
