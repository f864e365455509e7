import pickle

from contract.registry import Format, file_for_each_shard


def record(number):
    return {"number": number, "text": "x" * (20 + number % 7)}


def write(path, records):
    path.write_bytes(b"".join(pickle.dumps(each, 4) for each in records))


VARIANTS = {"plain": Format(record, file_for_each_shard(".pkl", write))}
