from contract.registry import Format, file_for_each_shard
from support.carbon_files import carbon, ints


def record(number):
    return {"x": number}


def write(path, rows):
    path.write_bytes(carbon(pages=[ints(*(row["x"] for row in rows))], rows=len(rows)))


VARIANTS = {"snappy": Format(record, file_for_each_shard(".carbondata", write))}
