"""Turns pyarrow's failure to read Parquet into an error that names the file."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa

from shardwire_core.errors import ConfigError, CorruptDataError, ShardwireError


@contextlib.contextmanager
def naming_faults(path: str) -> Iterator[None]:
    try:
        yield
    except ShardwireError:
        raise
    except pa.ArrowNotImplementedError as error:
        raise ConfigError(f"pyarrow cannot read {path}: {error}") from None
    except (pa.ArrowException, OSError, ValueError) as error:
        found = " ".join(str(error).split())[:300].rstrip(".")
        raise CorruptDataError(f"{path} is cut, damaged or not Parquet: {found}.") from None
