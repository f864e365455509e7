from functools import partial

from contract.formats.bagz import record
from contract.registry import Format, file_for_each_shard
from support.record_files import write_array_record

_write_groups = partial(write_array_record, options="group_size:3")

VARIANTS = {
    "single": Format(record, file_for_each_shard(".array_record", write_array_record)),
    "groups": Format(record, file_for_each_shard(".array_record", _write_groups)),
}
