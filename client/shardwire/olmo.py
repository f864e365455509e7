"""Wraps a token source as one of OLMo-core's document sources.

documents = shardwire.olmo.document_source(source, work_dir)
instances = PackingInstanceSource(documents, sequence_length=4096, ...)
"""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

from shardwire.sources.source import Source
from shardwire.sources.tokens import TokenSource
from shardwire_core.errors import ConfigError
from shardwire_core.extras import require

require("olmo_core", "olmo")

from olmo_core.data.composable import DocumentSource  # noqa: E402

__all__ = ["document_source"]


def document_source(
    source: Source, work_dir: str | os.PathLike[str], *, label: str | None = None
) -> DocumentSource:
    """Wraps a token source, local or served, to use instead of a `NumpyDocumentSource`.

    `work_dir` is a local folder where OLMo-core caches. `label` names the source in its displays,
    and defaults to the dataset's name. The fingerprint follows the data and not its paths, so
    OLMo-core's loader refuses a checkpoint that was saved with a `NumpyDocumentSource`.
    """
    if not isinstance(source, TokenSource):
        raise ConfigError(
            f"document_source takes the documents of token files, not {source!r:.100}. Windows, "
            "packs, maps and mixes have no token ranges; compose OLMo-core's sources instead."
        )
    return ShardwireDocumentSource(source, work_dir, source.name if label is None else label)


class ShardwireDocumentSource(DocumentSource):  # type: ignore[misc]
    """Serves a token source to OLMo-core. It pickles, since packing runs in other processes."""

    def __init__(self, source: TokenSource, work_dir: str | os.PathLike[str], label: str) -> None:
        super().__init__(work_dir=os.fspath(work_dir), label=label)
        self._source = source

    @property
    def fingerprint(self) -> str:
        # OLMo-core keeps packings under this name. They depend only on the documents' bounds,
        # which the source's fingerprint covers. Checkpoints hold the name, so it must not change.
        identity = f"shardwire,{self._source.fingerprint},{len(self._source)}"
        return hashlib.sha256(identity.encode()).hexdigest()

    @property
    def num_tokens(self) -> int:
        return self._source.num_tokens

    def children(self) -> list[DocumentSource]:
        return []

    def get_token_range(self, start_idx: int, end_idx: int) -> dict[str, Any]:
        # OLMo-core's own arithmetic on offsets gives floats under NumPy 1.
        return self._source.get_token_range(int(start_idx), int(end_idx))

    def get_document_offsets(self) -> Iterator[tuple[int, int]]:
        return self._source.get_document_offsets()
