"""A program that has `deltalake` replay a table's log, and prints the outcome as an Arrow stream.

It runs in a process of its own, since the threads of Rust's runtime do not survive a fork: a worker
that opens a table would hang or fail if its parent had ever opened one. It imports no shardwire.
"""

import json
import sys


def main(folder: str, version: str) -> None:
    import deltalake
    import pyarrow as pa

    table = deltalake.DeltaTable(folder, version=int(version))
    protocol, metadata = table.protocol(), table.metadata()
    facts = {
        "reader": protocol.min_reader_version,
        "features": protocol.reader_features or [],
        "mapping": metadata.configuration.get("delta.columnMapping.mode", "none"),
        "partitions": metadata.partition_columns,
    }
    schema = pa.schema(table.schema().to_arrow()).serialize().to_pybytes()
    files = pa.table(table.get_add_actions())
    wanted = ("path", "size_bytes", "partition", "deletion_vector")
    files = files.select([name for name in wanted if name in files.column_names])
    files = files.replace_schema_metadata({"facts": json.dumps(facts), "schema": schema})
    with pa.ipc.new_stream(sys.stdout.buffer, files.schema) as writer:
        writer.write_table(files)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(str(error))
