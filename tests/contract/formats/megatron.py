from contract.formats.tokens import plain, record
from contract.registry import Format, file_for_each_shard
from support.token_files import write_megatron


def write(path, documents):
    write_megatron(path.with_suffix(""), documents)


VARIANTS = {"uint16": Format(record, file_for_each_shard(".bin", write), plain)}
