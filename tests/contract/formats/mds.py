from contract.registry import Format
from support.part_files import write_mds

COLUMNS = [("number", "int", 8), ("text", "str", None)]


def record(number):
    return {"number": number, "text": "é" * (20 + number % 7)}


def variant(compression):
    def write(folder, shards):
        encoded = [
            [(row["number"].to_bytes(8, "little"), row["text"].encode()) for row in rows]
            for rows in shards
        ]
        return write_mds(folder, COLUMNS, encoded, compression)

    return Format(record, write)


VARIANTS = {"plain": variant(None), "zstd": variant("zstd")}
