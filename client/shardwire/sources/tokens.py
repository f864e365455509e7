"""A source of documents, which can also be read as one long run of tokens.

For a dataset, that run is the files' tokens in order, whatever the options say about documents. For
a selection or a concatenation, it is the documents end to end. Ranges and windows are cut from it.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np

from shardwire.records.tokens import TokenRecord
from shardwire.sources.source import Source
from shardwire.views.dataset import DatasetView
from shardwire.views.documents import StoredDocuments, in_blocks
from shardwire.views.selected import Picks, Selected
from shardwire.views.view import View, count_wait
from shardwire.views.windows import DocumentWindows, Tokens, Windows
from shardwire_core.arguments import as_integer, checked_flag, checked_integer
from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_core.token_checks import UNMARKED, check_marked


class TokenSource(Source):
    """The documents of token files, each as `{"input_ids": array}`, with any `"label_mask"`.

    Slices, selections and concatenations of token sources are token sources. Their positions count
    their own documents' tokens. A whole dataset's positions count the files' tokens, so its ranges
    and windows also hold what `truncate` leaves out.
    """

    def __init__(self, view: View, *, whole: bool = True) -> None:
        super().__init__(view)
        if isinstance(view, DatasetView):
            shards = view.description.shard_map
            if whole and UNMARKED in shards.details:
                check_marked(shards.names, shards.details["tokens"], shards.details[UNMARKED])

    @lazy
    def _documents(self) -> StoredDocuments:
        return StoredDocuments(self._view, tails=isinstance(self._view, DatasetView))

    @lazy
    def _tokens(self) -> Tokens | StoredDocuments:
        return Tokens(self._view) if isinstance(self._view, DatasetView) else self._documents

    @property
    def num_tokens(self) -> int:
        """The length of its run of tokens. A selection with gaps first fetches its offsets."""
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
        count_wait(self._view, time.perf_counter() - started)
        return record

    def get_document_offsets(self) -> Iterator[tuple[int, int]]:
        """Yields the token range of each document in turn, fetched a block at a time."""
        served, total = StoredDocuments(self._view), 0
        for indices in in_blocks(len(self)):
            starts, lengths = served.find(indices, threading.Event())
            if not isinstance(self._view, DatasetView):
                starts = total + starts_of(lengths)[:-1]
                total += int(lengths.sum())
            yield from zip(starts.tolist(), (starts + lengths).tolist(), strict=True)

    def windows(self, length: int, stride: int | None = None, boundaries: bool = False) -> Source:
        """Returns a source of sequences of `length` tokens, cut across documents and files.

            sequences = source.windows(2048)

        One starts every `stride` tokens, by default where the last ended. Only the remainder at
        the very end is dropped. With `boundaries`, records have the four arrays of `packed`.
        """
        length = checked_integer("A window's length", length, least=1)
        stride = length if stride is None else checked_integer("stride", stride, least=1)
        borders = checked_flag("boundaries", boundaries)
        if isinstance(self._tokens, Tokens) and not borders:
            return Source(Windows(self._tokens, length, stride))
        return Source(DocumentWindows(self._documents, length, stride, borders))

    def split_by_source(self, group_size: int = 1) -> list["TokenSource"]:
        """Returns a token source for each `group_size` files in turn.

        Each keeps every option, and has the fingerprint that its files would have if opened alone.
        """
        size = checked_integer("group_size", group_size, least=1)
        shards, labels = np.arange(len(self._dataset.description.shard_map)), self._labels()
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

    def _picked(self, picks: Picks) -> "TokenSource":
        return TokenSource(Selected(self._view, picks))

    @property
    def _dataset(self) -> DatasetView:
        if not isinstance(self._view, DatasetView):
            raise ConfigError(
                f"Only a whole dataset can be split by its files, and this source of {self.name!r} "
                "is a selection or a concatenation. Split the dataset first."
            )
        return self._view

    def _joined(self, sources: Sequence[Source], view: View) -> Source:
        are_tokens = all(isinstance(source, TokenSource) for source in sources)
        return TokenSource(view) if are_tokens else Source(view)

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
