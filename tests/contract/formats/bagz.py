import bagz

from contract.registry import Format, file_for_each_shard
from support.shards import write_bag


def record(number):
    return b"record %d;" % number * (1 + number % 7)


def write_with_separate_limits(path, records):
    options = bagz.Writer.Options(limits_placement=bagz.LimitsPlacement.SEPARATE)
    with bagz.Writer(path, options) as writer:
        for each in records:
            writer.write(each)


VARIANTS = {
    "plain": Format(record, file_for_each_shard(".bag", write_bag)),
    "zstd": Format(record, file_for_each_shard(".bagz", write_bag)),
    "separate": Format(
        record,
        file_for_each_shard(".bagz", write_with_separate_limits),
        options={"limits": "separate"},
    ),
}
