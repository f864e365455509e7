"""Writes a Delta table's commits by hand: the same bytes each time, and with no Rust threads."""

import json


def commit(folder, version, *actions):
    path = folder / "_delta_log" / f"{version:020}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(action) + "\n" for action in actions))


def table_of(columns, features=None, **configuration):
    """The first actions of a table, whose `columns` map names to Delta's types."""
    protocol = {"minReaderVersion": 1, "minWriterVersion": 2}
    if features:
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
        protocol |= {"readerFeatures": features, "writerFeatures": features}
    fields = [{"name": n, "type": t, "nullable": True, "metadata": {}} for n, t in columns.items()]
    metadata = {
        "id": "00000000-0000-0000-0000-000000000000",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": [],
        "configuration": configuration,
    }
    return {"protocol": protocol}, {"metaData": metadata}


def added(file, **fields):
    usual = {"partitionValues": {}, "modificationTime": 0, "dataChange": True}
    return {"add": {"path": file.name, "size": file.stat().st_size, **usual, **fields}}
