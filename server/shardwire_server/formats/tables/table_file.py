"""The seam between the reader of rows and the two kinds of file."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from shardwire_core.arrays import Ints


class TableFile(Protocol):
    """A file whose rows come in pages, the smallest runs that are worth decoding alone."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def page_rows(self) -> Ints: ...

    def decoded_with(self, page: int) -> range:
        """The pages that can only be decoded together with this one."""

    def read(self, pages: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Decodes what `decoded_with` gave, a page at a time, in any form of the schema's types."""
