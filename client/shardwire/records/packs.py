"""Joins pieces of documents into a record of tokens, and marks where each piece lies.

The arrays are joined as bytes: NumPy would release the GIL for each copy, and wait for it behind a
busy trainer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from shardwire.records.tokens import TokenRecord
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy

IGNORED_LABEL: Final = -100
# Our own name, and those of Hugging Face's chat templates, TRL and padding tokenizers.
_MASKS = ("label_mask", "assistant_masks", "completion_mask", "attention_mask")
_INT32, _BOOL = np.dtype("<i4"), np.dtype(np.bool_)


class Bucket(list[Any]):
    """A record of `bucketed`: a list of records that make one batch."""


@dataclass(frozen=True)
class Joiner:
    """Makes records of `length` tokens. Without `borders` they are like a document's."""

    length: int
    dtype: np.dtype[Any]
    masked: bool = True
    borders: bool = True
    pad_token_id: int = 0

    @property
    def size(self) -> int:
        """The bytes of one record."""
        return self.length * (self.dtype.itemsize + (9 if self.borders else self.masked))

    @lazy
    def _positions(self) -> bytes:
        return np.arange(self.length, dtype=_INT32).tobytes()

    @lazy
    def _padding(self) -> bytes:
        return np.array(self.pad_token_id, self.dtype).tobytes()

    def of_records(self, pieces: Sequence[TokenRecord], counts: list[int]) -> TokenRecord:
        ids = [np.ascontiguousarray(piece["input_ids"], self.dtype) for piece in pieces]
        masks = [
            piece["label_mask"] if "label_mask" in piece else b"\1" * count
            for piece, count in zip(pieces, counts, strict=True)
        ]
        return self.of_buffers(ids, counts, masks)

    def of_buffers(
        self, ids: list[Any], counts: list[int], masks: list[Any] | None = None
    ) -> TokenRecord:
        join, array = bytearray().join, np.frombuffer
        used = sum(counts)
        spare = self.length - used
        record = {"input_ids": array(join([*ids, self._padding * spare]), self.dtype)}
        if self.borders:
            ramp = memoryview(self._positions)
            positions = [ramp[: 4 * count] for count in (*counts, spare)]
            segments = [n.to_bytes(4, "little") * count for n, count in enumerate(counts, 1)]
            record["position_ids"] = array(join(positions), _INT32)
            record["segment_ids"] = array(join([*segments, bytes(4 * spare)]), _INT32)
        if self.borders or self.masked:
            record["label_mask"] = array(join([*(masks or [b"\1" * used]), bytes(spare)]), _BOOL)
        return record


@dataclass(frozen=True)
class Unjoined:
    """Record i is the pieces from `bounds[i]` to `bounds[i + 1]`, and is made when asked for."""

    joiner: Joiner
    pieces: list[Any]  # all bytes or all records
    counts: list[int]
    bounds: list[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, span: slice, /) -> list[TokenRecord]:
        pieces, counts, joiner = self.pieces, self.counts, self.joiner
        join = joiner.of_records if isinstance(pieces[0], dict) else joiner.of_buffers
        first, last, _ = span.indices(len(self))
        runs = map(slice, self.bounds[first:last], self.bounds[first + 1 : last + 1])
        return [join(pieces[run], counts[run]) for run in runs]


def ids_of(record: Any) -> Any:
    """The tokens of a user's record, unchecked, or None if it shows none."""
    if isinstance(record, Mapping):
        return record.get("input_ids")
    return record if isinstance(record, np.ndarray | list) else None


def as_tokens(record: Any, where: str) -> TokenRecord:
    """Makes a user's record into ids and one mask, which is false wherever any of its masks is."""
    ids = np.asarray(ids_of(record))
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise ConfigError(
            f"Packing needs records like {{'input_ids': [integers]}}, but {where} is "
            f"{record!r:.100}. Tokenize it with source.map first."
        )
    mask = np.ones(len(ids), np.bool_)
    for key in (*_MASKS, "labels") if isinstance(record, Mapping) else ():
        if record.get(key) is None:
            continue
        values = np.asarray(record[key])
        if values.shape != ids.shape:
            raise ConfigError(
                f"The {key} of {where} has the shape {values.shape}, but it has "
                f"{len(ids):,} input_ids."
            )
        if key == "labels" and ((values != ids) & (values != IGNORED_LABEL)).any():
            raise ConfigError(
                f"The labels of {where} differ from its input_ids, but a pack keeps only a mask. "
                "Give unshifted labels, with -100 for tokens that are not learned."
            )
        mask &= values != (IGNORED_LABEL if key == "labels" else 0)
    return {"input_ids": ids, "label_mask": mask}
