from contract.formats import parquet
from contract.registry import Format, file_for_each_shard
from support.delta_logs import added, commit, table_of

TAGS = {"type": "array", "elementType": "integer", "containsNull": True}


def write(folder, shards):
    files = file_for_each_shard(".parquet", parquet.write)(folder, shards)
    parquet.write(folder / "uncommitted.parquet", [parquet.record(9999)])
    commit(folder, 0, *table_of({"id": "long", "text": "string", "tags": TAGS}), *map(added, files))
    return files


VARIANTS = {"table": Format(parquet.record, write, needs_listing=True)}
