from contract.formats.bagz import record
from contract.registry import Format, file_for_each_shard
from support.record_files import tfrecords


def write(path, records):
    path.write_bytes(tfrecords(records))


VARIANTS = {"plain": Format(record, file_for_each_shard(".tfrecord", write))}
