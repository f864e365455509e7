"""A source of documents, which can also be read as one long run of tokens.

That run is the files' tokens in order, whatever the options say about documents. Ranges and windows
are cut from it, and are fetched as pieces that each lie within one shard.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import numpy as np

from shardwire.records.tokens import TokenRecord
from shardwire.sources.source import Source
from shardwire.views.dataset import DatasetView
from shardwire.views.view import count_wait
from shardwire.views.windows import Tokens, Windows
from shardwire_core.arguments import as_integer, checked_integer
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError
from shardwire_core.token_checks import UNMARKED, check_marked

# Documents whose offsets are fetched at once: 1 MiB on the wire.
_OFFSETS_AT_ONCE = 1 << 16
_OFFSETS_BYTES = 16  # of one document


class TokenSource(Source):
    """The documents of token files, each as `{"input_ids": array}`, with any `"label_mask"`.

    Positions count the files' own tokens, so ranges and windows hold what `truncate` leaves out.
    """

    def __init__(self, view: DatasetView, *, whole: bool = True) -> None:
        super().__init__(view)
        self._dataset = view
        self._tokens = Tokens(view)
        shards = view.description.shard_map
        if whole and UNMARKED in shards.details:
            check_marked(shards.names, shards.details["tokens"], shards.details[UNMARKED])

    @property
    def num_tokens(self) -> int:
        """All the tokens of the files, also those that `truncate` leaves out of documents."""
        return self._tokens.count

    def get_token_range(self, start: SupportsIndex, end: SupportsIndex) -> TokenRecord:
        """Returns the tokens from `start` up to `end`. A negative bound counts from the last token.

        An empty or reversed range is a ValueError, and one outside the data an IndexError.
        """
        total, asked = self.num_tokens, f"The token range from {start} to {end}"
        first, last = _position(start, total), _position(end, total)
        if last <= first:
            raise ConfigError(f"{asked} is empty, or ends before it starts.")
        if first < 0 or last > total:
            raise IndexError(f"{asked} is out of range for {self.name!r}, of {total:,} tokens.")
        started = time.perf_counter()
        record = self._tokens.read_range(first, last - first, threading.Event())
        count_wait(self._dataset, time.perf_counter() - started)
        return record

    def get_document_offsets(self) -> Iterator[tuple[int, int]]:
        """Yields the token range of each document in turn, fetched a block at a time."""
        most_bytes = _OFFSETS_AT_ONCE * _OFFSETS_BYTES
        runs = self._dataset.listing("offsets", _OFFSETS_AT_ONCE, most_bytes, _OFFSETS_BYTES)
        for shard, _, run in runs:
            offsets = np.frombuffer(run, "<i8") + self._tokens.starts[shard]
            yield from zip(offsets[::2].tolist(), offsets[1::2].tolist(), strict=True)

    def windows(self, length: int) -> Source:
        """Returns a source of sequences of `length` tokens, cut across documents and files.

            sequences = source.windows(2048)

        Only the remainder at the very end is dropped.
        """
        return Source(Windows(self._tokens, checked_integer("A window's length", length, least=1)))

    def split_by_source(self, group_size: int = 1) -> list["TokenSource"]:
        """Returns a token source for each `group_size` files in turn.

        Each keeps every option, and has the fingerprint that its files would have if opened alone.
        """
        size = checked_integer("group_size", group_size, least=1)
        shards, labels = np.arange(len(self.shard_map)), self._labels()
        return [self._part(shards[at : at + size], labels) for at in range(0, len(shards), size)]

    def split_by_label(self) -> dict[str, "TokenSource"]:
        """Returns a token source for each label of a mix, in the order of their first files."""
        labels = self._labels()
        if not labels:
            raise ConfigError(f"The dataset {self.name!r} has no labels: only a mix gives them.")
        shards: dict[str, list[int]] = {}
        for shard, label in enumerate(labels):
            shards.setdefault(label, []).append(shard)
        return {label: self._part(np.array(some), labels) for label, some in shards.items()}

    def map(  # type: ignore[override]
        self,
        function: Callable[[Any], Any],
        on_error: Callable[[Any, Exception], Any] | None = None,
    ) -> Source:
        """Like `Source.map`. The result has no token methods, which would bypass the function."""
        return Source(self._view).map(function, on_error)

    def _labels(self) -> list[str]:
        labels: list[str] = json.loads(self._dataset.description.details.get("labels", b"[]"))
        return labels

    def _part(self, shards: Ints, labels: list[str]) -> "TokenSource":
        details = dict(self._dataset.description.details)
        if labels:
            details["labels"] = json.dumps([labels[shard] for shard in shards]).encode()
        return TokenSource(self._dataset.part(shards, details), whole=False)


def _position(bound: SupportsIndex, total: int) -> int:
    if (position := as_integer(bound)) is None:
        raise TypeError(f"A token range's bound must be an integer, not {type(bound).__name__}.")
    return position + total if position < 0 else position
