"""Reads the columns that Hive's layout keeps in folder names, as in `year=2024/part-0.parquet`."""

import re
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa

from shardwire_core.errors import ConfigError
from shardwire_server.formats.tables import partition_folders

_NULL = "__HIVE_DEFAULT_PARTITION__"
# As it would be written back, so that `007` stays text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
# What text such as `007` or `0.5` is compared as.
NUMBER = pa.decimal256(70, 30)
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def partitions(
    paths: Sequence[str], outer: Collection[str] = ()
) -> dict[str, dict[str, pa.Scalar]]:
    """Returns each file's values. A column is a number if it is one for all the files."""
    texts = {path: partition_folders(path, outer) for path in paths}
    first = texts[paths[0]]
    for path, values in texts.items():
        if values.keys() != first.keys():
            raise ConfigError(
                f"{paths[0]} is partitioned by {', '.join(first) or 'nothing'}, "
                f"but {path} by {', '.join(values) or 'nothing'}."
            )
    typed: dict[str, dict[str, pa.Scalar]] = {path: {} for path in paths}
    for name in first:
        every = [values[name] for values in texts.values() if values[name] != _NULL]
        numbers = bool(every) and all(map(_INTEGER.fullmatch, every))
        wide = numbers and max(abs(int(text)) for text in every) >= 1 << 31
        type = pa.int64() if wide else pa.int32() if numbers else pa.string()
        for path, values in texts.items():
            text = values[name]
            typed[path][name] = pa.scalar(None if text == _NULL else text, pa.string()).cast(type)
    return typed


def are_numbers(texts: Iterable[str | None]) -> bool:
    """Tells whether NUMBER holds each of them that is not null."""
    distinct = list(set(texts) - {None})
    try:
        return all(_NUMBER.fullmatch(str(text)) for text in distinct) and (
            len(pa.array(distinct, pa.string()).cast(NUMBER)) == len(distinct)
        )
    except pa.ArrowInvalid:
        return False
