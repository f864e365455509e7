"""Turns runs of tokens into `{"input_ids": array}`, with `"label_mask"` where there are masks.

Each array gets memory of its own, so it is writable, and keeping one keeps no message alive.
"""

import itertools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwire_protos.arrays import Ints, starts_of
from shardwire_protos.description import Description
from shardwire_protos.errors import ConfigError
from shardwire_protos.packing import Packed, Records

TokenRecord: TypeAlias = dict[str, NDArray[Any]]

_BOOL = np.dtype(np.bool_)
_ZERO_OR_ONE = bytes([0] + [1] * 255)  # NumPy's bools misbehave with any other byte


class TokenDecoder:
    def __init__(self, description: Description) -> None:
        self.dtype = _dtype(description)
        self.masked = "label_mask" in description.details
        self.bytes_per_token: int = self.dtype.itemsize + self.masked

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        bounds = packed.start + starts_of(packed.sizes)
        return Records(_Uncut(self, packed.buffer, bounds), packed.size)

    def blank(self, count: int) -> TokenRecord:
        """A record of `count` tokens, to be filled in."""
        mask = {"label_mask": np.empty(count, _BOOL)} if self.masked else {}
        return {"input_ids": np.empty(count, self.dtype), **mask}


@dataclass(frozen=True)
class _Uncut:
    """Record i is `buffer` from `bounds[i]` to `bounds[i + 1]`, and is made when asked for."""

    decoder: TokenDecoder
    buffer: bytes
    bounds: Ints

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, span: slice, /) -> list[TokenRecord]:
        first, last, _ = span.indices(len(self))
        runs = itertools.pairwise(self.bounds[first : last + 1].tolist())
        data, dtype = memoryview(self.buffer), self.decoder.dtype
        # Copied by bytearray: NumPy would release the GIL for each record, and then wait 5 ms to
        # get it back from a busy trainer.
        if not self.decoder.masked:
            return [
                {"input_ids": np.frombuffer(bytearray(data[start:end]), dtype)}
                for start, end in runs
            ]
        records: list[TokenRecord] = []
        for start, end in runs:
            count = (end - start) // self.decoder.bytes_per_token
            tokens, mask = bytearray(data[start : end - count]), bytearray(data[end - count : end])
            records.append(
                {
                    "input_ids": np.frombuffer(tokens, dtype),
                    "label_mask": np.frombuffer(mask.translate(_ZERO_OR_ONE), _BOOL),
                }
            )
        return records


def _dtype(description: Description) -> np.dtype[Any]:
    """The type of the shards that hold any tokens. Each server has checked only its own."""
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
