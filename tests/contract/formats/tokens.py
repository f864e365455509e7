import numpy as np

from contract.registry import Format, file_for_each_shard
from support.token_files import llmc_shard

EOS = 1
OPTIONS = {"format": "tokens", "dtype": "uint16", "eos_token_id": EOS}


def record(number):
    return [2 + number] * (1 + number % 7) + [EOS]


def plain(document):
    return document["input_ids"].tolist()


def joined(documents):
    return np.array([token for document in documents for token in document], np.uint16)


def write_bare(path, documents):
    joined(documents).tofile(path)


def write_llmc(path, documents):
    path.write_bytes(llmc_shard(joined(documents)))


def write_with_header(path, documents):
    np.save(path, joined(documents))


VARIANTS = {
    "llmc": Format(record, file_for_each_shard(".bin", write_llmc), plain, {"eos_token_id": EOS}),
    "bare": Format(record, file_for_each_shard(".bin", write_bare), plain, OPTIONS, "*.bin"),
    "npy": Format(record, file_for_each_shard(".npy", write_with_header), plain, OPTIONS, "*.npy"),
}
