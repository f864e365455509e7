"""Turns runs of tokens into `{"input_ids": array}`, with `"label_mask"` where there are masks.

Arrays are copied out of their message, so they are writable and keep no message alive. `bytearray`
does the copying: NumPy would release the GIL each time, and wait 5 ms for it behind a busy trainer.
"""

import itertools
import json
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwire_core.arrays import Ints, among, starts_of
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records

TokenRecord: TypeAlias = dict[str, NDArray[Any]]

# Records of one size, as windows are, are rows of blocks this large: a third of the time to make.
_BLOCK_BYTES = 64 << 10
_TOKEN_BYTES = (1, 2, 4, 8)
_BOOL = np.dtype(np.bool_)
_ZERO_OR_ONE = bytes([0] + [1] * 255)  # NumPy's bools misbehave with any other byte


class TokenDecoder:
    expands = apart = False

    def __init__(self, description: Description) -> None:
        _check_details(description)
        self._names = description.shard_map.names
        self.dtype = _dtype(description)
        self.masked = "label_mask" in description.details
        self.bytes_per_token: int = self.dtype.itemsize + self.masked

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        for at in np.flatnonzero(packed.sizes % self.bytes_per_token):
            raise CorruptDataError(
                f"A reply has {packed.sizes[at]:,} bytes for {indices[at]} of "
                f"{self._names[shards[at]]}, but each token takes {self.bytes_per_token}."
            )
        bounds = packed.start + starts_of(packed.sizes)
        equal_bytes = int(packed.sizes[0]) if (packed.sizes == packed.sizes[0]).all() else 0
        return Records(_Uncut(self, packed.buffer, bounds, equal_bytes), packed.size)

    def blank(self, count: int = 0) -> TokenRecord:
        """Makes a record of `count` tokens, to be filled in."""
        mask = {"label_mask": np.empty(count, _BOOL)} if self.masked else {}
        return {"input_ids": np.empty(count, self.dtype), **mask}


@dataclass(frozen=True)
class _Uncut:
    """Record i is `buffer` from `bounds[i]` to `bounds[i + 1]`, and is made when asked for."""

    decoder: TokenDecoder
    buffer: bytes
    bounds: Ints
    equal_bytes: int  # the size of every record, or 0 if they differ

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, span: slice, /) -> list[TokenRecord]:
        first, last, _ = span.indices(len(self))
        bounds = self.bounds[first : max(first, last) + 1].tolist()
        data, dtype = memoryview(self.buffer), self.decoder.dtype
        if self.decoder.masked:
            return [self._masked(data[start:end]) for start, end in itertools.pairwise(bounds)]
        if 0 < self.equal_bytes < _BLOCK_BYTES:
            blocks = itertools.pairwise(
                bounds[: -1 : _BLOCK_BYTES // self.equal_bytes] + bounds[-1:]
            )
            shape = -1, self.equal_bytes // dtype.itemsize
            return [
                {"input_ids": row}
                for start, end in blocks
                for row in np.frombuffer(bytearray(data[start:end]), dtype).reshape(shape)
            ]
        return [
            {"input_ids": np.frombuffer(bytearray(data[start:end]), dtype)}
            for start, end in itertools.pairwise(bounds)
        ]

    def _masked(self, run: memoryview) -> TokenRecord:
        cut = len(run) - len(run) // self.decoder.bytes_per_token
        return {
            "input_ids": np.frombuffer(bytearray(run[:cut]), self.decoder.dtype),
            "label_mask": np.frombuffer(bytearray(run[cut:]).translate(_ZERO_OR_ONE), _BOOL),
        }


def _check_details(description: Description) -> None:
    shard_map, wrong = description.shard_map, f"The description of {description.name!r}"
    for key in ("tokens", "token_bytes", "signed"):
        if key not in shard_map.details:
            raise CorruptDataError(f"{wrong} lacks the detail {key!r} of its shards.")
    widths = shard_map.details["token_bytes"]
    for shard in np.flatnonzero(~among(widths, _TOKEN_BYTES) & (shard_map.details["tokens"] > 0)):
        raise CorruptDataError(
            f"{wrong} gives {shard_map.names[shard]} tokens of {widths[shard]:,} bytes."
        )
    if "labels" in description.details:
        try:
            labels = json.loads(description.details["labels"])
        except (ValueError, RecursionError):
            labels = None
        if type(labels) is not list or list(map(type, labels)) != [str] * len(shard_map):
            raise CorruptDataError(f"{wrong} does not have one label for each shard.")


def _dtype(description: Description) -> np.dtype[Any]:
    """Finds the one type of all shards that hold tokens. Each server has checked only its own."""
    shard_map = description.shard_map
    signed, widths = shard_map.details["signed"].tolist(), shard_map.details["token_bytes"].tolist()
    types = {
        f"<{'i' if signed[shard] else 'u'}{widths[shard]}": shard_map.names[shard]
        for shard in np.flatnonzero(shard_map.details["tokens"]).tolist()
    }
    if len(types) > 1:
        found = " and ".join(f"{name} is {np.dtype(code)}" for code, name in types.items())
        raise ConfigError(f"The dataset {description.name!r} needs one type of token, but {found}.")
    return np.dtype(next(iter(types), "u1"))
