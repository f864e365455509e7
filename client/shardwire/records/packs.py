"""Joins pieces of documents into records of tokens, and marks where each piece lies.

Several records are made at once, as the rows of four arrays: a third of the time of making each.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from shardwire.records.tokens import TokenRecord
from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_protos.fetch import Packed, Records, Values

IGNORED_LABEL: Final = -100
# Our own name, and those of Hugging Face's chat templates, TRL and padding tokenizers.
_MASKS = ("label_mask", "assistant_masks", "completion_mask", "attention_mask")
# Records share arrays of about this many tokens, which one record that is kept holds on to.
_BLOCK_TOKENS = 1 << 16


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
        return np.arange(self.length, dtype=np.int32).tobytes()

    @lazy
    def _padding(self) -> bytes:
        return np.array(self.pad_token_id, self.dtype).tobytes()

    def of_records(self, pieces: Sequence[TokenRecord], counts: list[int]) -> TokenRecord:
        return self.joined(list(pieces), counts, [0, len(counts)])[0]

    def joined(self, pieces: list[Any], counts: list[int], bounds: list[int]) -> list[TokenRecord]:
        """Makes record i of the pieces from `bounds[i]` to `bounds[i + 1]`: records or bytes."""
        ids, masks, join = pieces, None, bytearray().join
        if pieces and isinstance(pieces[0], dict):
            ids = [np.ascontiguousarray(piece["input_ids"], self.dtype) for piece in pieces]
            masks = [
                piece["label_mask"] if "label_mask" in piece else b"\1" * count
                for piece, count in zip(pieces, counts, strict=True)
            ]
        parts: list[Any] = []
        sizes: list[int] = []
        numbers: list[int] = []
        for first, last in itertools.pairwise(bounds):
            spare = self.length - sum(held := counts[first:last])
            parts += *ids[first:last], self._padding * spare
            sizes += *held, spare
            numbers += *range(1, last - first + 1), 0
        arrays = {"input_ids": np.frombuffer(join(parts), self.dtype)}
        segments, repeats = np.array(numbers, np.int32), np.array(sizes)
        if self.borders:
            ramp = memoryview(self._positions)
            arrays["position_ids"] = np.frombuffer(join([ramp[: 4 * n] for n in sizes]), np.int32)
            arrays["segment_ids"] = segments.repeat(repeats)
        if masks:
            own = iter(masks)
            parts = [
                next(own) if n else bytes(size) for n, size in zip(numbers, sizes, strict=True)
            ]
            if self.borders or self.masked:
                arrays["label_mask"] = np.frombuffer(join(parts), np.bool_)
        elif self.borders:
            arrays["label_mask"] = (segments > 0).repeat(repeats)
        rows = zip(*(array.reshape(-1, self.length) for array in arrays.values()), strict=True)
        return [dict(zip(arrays, row, strict=True)) for row in rows]


@dataclass(frozen=True)
class Unjoined:
    """Record i is the pieces from `bounds[i]` to `bounds[i + 1]`, and is made when asked for."""

    joiner: Joiner
    pieces: Values
    counts: list[int]
    bounds: list[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, span: slice, /) -> list[TokenRecord]:
        first, last, _ = span.indices(len(self))
        records, step = [], max(1, _BLOCK_TOKENS // self.joiner.length)
        for at in range(first, last, step):
            bounds = self.bounds[at : min(at + step, last) + 1]
            run, within = slice(bounds[0], bounds[-1]), [each - bounds[0] for each in bounds]
            records += self.joiner.joined(self.pieces[run], self.counts[run], within)
        return records


@dataclass(frozen=True)
class _Slices:
    buffer: memoryview
    bounds: list[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, span: slice, /) -> list[memoryview]:
        first, last, _ = span.indices(len(self))
        return [self.buffer[a:b] for a, b in itertools.pairwise(self.bounds[first : last + 1])]


def as_slices(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
    """Leaves each piece where it lies in the reply, so that joining is its only copy."""
    bounds = packed.start + starts_of(packed.sizes)
    return Records(_Slices(memoryview(packed.buffer), bounds.tolist()), packed.size)


def ids_of(record: Any) -> Any:
    """The tokens of a user's record, unchecked, or None if it shows none."""
    if isinstance(record, Mapping):
        return record.get("input_ids")
    return record if isinstance(record, np.ndarray | list) else None


def shortened(record: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Keeps the first `count` tokens, in every array that is as long as the record's ids."""
    length = len(record["input_ids"])

    def cut(value: Any) -> Any:
        is_array = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        return value[:count] if is_array and len(value) == length else value

    return {key: cut(value) for key, value in record.items()}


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
