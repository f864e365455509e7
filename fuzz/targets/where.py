"""The option `where`, parsed and applied to columns of many types."""

import json

import pyarrow as pa

from fuzz.targets.rows import TABLES
from shardwire_server.formats.tables import where
from shardwire_server.formats.tables.filtering import kept_rows

_PAGE = pa.record_batch({name: table[name] for table in TABLES for name in table.schema.names})


def seeds() -> list[bytes]:
    return [
        b"label IN (1, 2.5, 1e30) AND NOT score < 0.5",
        b"good OR (text = 'it''s' AND data != \"x\") OR `point`.name IS NOT NULL",
        b"price BETWEEN -1.5 AND 2e-3 or point.x not in [0, -0.0] or score in (0, 1e999)",
        b"day >= '2020-01-01' and at < '2020-01-02 03:00' and label <> score",
        b"tags is none or pairs = true or nothing in ()",
    ]


def run(data: bytes) -> None:
    text = data.decode(errors="surrogateescape")  # as Python reads a command line
    tree = where.parse(text)
    json.dumps(tree, default=str)  # as a fingerprint does
    if set(where.columns_in(tree)) <= set(_PAGE.schema.names):
        assert len(kept_rows(tree, _PAGE)) <= len(_PAGE)
