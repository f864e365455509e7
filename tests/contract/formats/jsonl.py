import gzip

import zstandard

from contract.registry import Format, file_for_each_shard
from support.record_files import json_lines


def record(number):
    return {"number": number, "text": "x" * (20 + number % 7)}


def written(suffix, pack):
    return file_for_each_shard(suffix, lambda path, each: path.write_bytes(pack(json_lines(each))))


VARIANTS = {
    # With blank lines, whose replies carry line numbers.
    "plain": Format(record, written(".jsonl", lambda text: text.replace(b"\n{", b"\n\n{"))),
    "gzip": Format(record, written(".jsonl.gz", lambda text: gzip.compress(text, mtime=0))),
    "zstd": Format(record, written(".jsonl.zst", zstandard.compress)),
}
