"""How files divide into records. A format is one module or folder, and one line in this table."""

from typing import Any

from shardwire_server.formats import (
    arrayrecord,
    arrow,
    bagz,
    carbon,
    delta,
    imagefolder,
    jsonl,
    mds,
    megatron,
    objects,
    parquet,
    pickles,
    tfrecord,
    tokens,
    webdataset,
)
from shardwire_server.formats.format import Format

_TABLE: tuple[Format[Any], ...] = (
    arrayrecord.FORMAT,
    arrow.FORMAT,
    bagz.FORMAT,
    carbon.FORMAT,
    delta.FORMAT,
    imagefolder.FORMAT,
    jsonl.FORMAT,
    mds.FORMAT,
    megatron.FORMAT,
    objects.FORMAT,
    parquet.FORMAT,
    pickles.FORMAT,
    tfrecord.FORMAT,
    tokens.FORMAT,
    webdataset.FORMAT,
)
FORMATS = {format.name: format for format in _TABLE}
# Of an open file whose name shows none, as Chainer's datasets of pickles are given.
OPEN_FILE_FORMAT: Format[Any] = pickles.FORMAT
