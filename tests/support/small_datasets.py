"""A few records of each format, for the tests of adapters."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardwire

ZERO_ENDED = [b"a\0\0", b"", b"\0", b"bcd", b"\xff\0", b"e"]
DOCUMENTS = [[5, 6, 0], [7, 0], [60000, 8, 9, 0], [0]]
TOKEN_OPTIONS = {"format": "tokens", "dtype": "uint16", "eos_token_id": 0}


def write_table(folder, columns, files=1):
    table = pa.table(columns)
    for file in range(files):
        start, end = (len(table) * at // files for at in (file, file + 1))
        pq.write_table(table[start:end], folder / f"part-{file}.parquet")
    return str(folder)


def write_tokens(folder):
    np.concatenate(DOCUMENTS).astype(np.uint16).tofile(folder / "tokens.bin")
    return str(folder / "tokens.bin")


def write_objects(folder):
    for index, data in enumerate(ZERO_ENDED):
        (folder / f"{index}.bin").write_bytes(data)
    return f"{folder}/"


def open_pickles(folder, values):
    with shardwire.write_pickles(folder / "values.pkl") as writer:
        for value in values:
            writer.write(value)
    return shardwire.open(folder / "values.pkl", allow_pickle=True)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
