import gzip
from functools import partial

from contract.registry import Format, file_for_each_shard
from support.part_files import members_of, tar_of


def record(number):
    return {
        "__key__": f"é/{number:04}",
        "cls": b"%d" % number,
        "seg.png": bytes(37 * (number % 29)),
    }


def variant(suffix, compress):
    def write(path, records):
        path.write_bytes(compress(tar_of(members_of(records))))

    return Format(record, file_for_each_shard(suffix, write))


VARIANTS = {
    "plain": variant(".tar", bytes),
    "gzip": variant(".tar.gz", partial(gzip.compress, mtime=0)),
}
