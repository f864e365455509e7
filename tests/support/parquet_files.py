"""Writes small Parquet tables, and counts what is decoded."""

from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from shardwire_server.formats.parquet.file import ParquetFile


def numbered(start, stop, width=1):
    ids = range(start, stop)
    return pa.table({"id": pa.array(ids, pa.int64()), "text": texts(ids, width)})


def texts(ids, width):
    return pa.array([f"row {id};" * width for id in ids], pa.string())


def write(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def write_parts(folder, table, files, **options):
    step = -(-len(table) // files)
    for at in range(files):
        write(folder / f"part-{at}.parquet", table.slice(at * step, step), **options)
    return folder


def ids(rows):
    return [row["id"] for row in rows]


def count_decodes(monkeypatch):
    """How often this process decodes each row group from now on."""
    counts, read = Counter(), ParquetFile.read

    def counted(self, pages, columns):
        counts[self._path, pages.start] += 1
        return read(self, pages, columns)

    monkeypatch.setattr(ParquetFile, "read", counted)
    return counts


def damage_column(path, group, column):
    chunk = pq.read_metadata(path).row_group(group).column(column)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
