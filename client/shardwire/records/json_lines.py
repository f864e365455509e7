"""Parses each record as one JSON value, with the results of `json.loads`.

msgspec is several times faster, but refuses what Python's own writer can produce: NaN, Infinity
and lone surrogates. So a line that it refuses goes to `json.loads`, which has the last word.
"""

import json
from typing import Any

import msgspec
import numpy as np

from shardwire_core.arrays import Ints, fitting
from shardwire_core.errors import CorruptDataError
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records

# Long text loads at about its stored size, and a list of token ids at six times that.
_EXPANSION = 3

_decode = msgspec.json.Decoder().decode


class JsonDecoder:
    expands, apart = True, False

    def __init__(self, description: Description) -> None:
        self._names = description.shard_map.names

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        count = fitting(packed.sizes * _EXPANSION, max_bytes)
        values: list[Any] = []
        for line in packed[:count]:
            try:
                values.append(_decode(line))
            except (ValueError, RecursionError):
                values.append(self._loads(line, packed, len(values), shards, indices))
        return Records(values, int(packed.sizes[:count].sum()) * _EXPANSION)

    def _loads(self, line: bytes, packed: Packed, at: int, shards: Ints, indices: Ints) -> Any:
        try:
            # Files that were joined have a byte order mark on later lines too.
            text = line.decode().lstrip("\ufeff \t\r\n\v\f").rstrip("\r\n")
            return json.loads(text)
        except UnicodeDecodeError as error:
            fault = f"is not UTF-8: it holds the byte {line[error.start]:#04x}"
        except json.JSONDecodeError as error:
            fault = f"is not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1:,})"
        except RecursionError:
            fault = "is nested more deeply than Python's recursion limit allows"
        except ValueError as error:  # such as an integer of too many digits
            fault = f"does not load ({error})"
        numbered = len(packed.annex) == 8 * packed.count
        number = np.frombuffer(packed.annex, "<i8")[at] if numbered else indices[at] + 1
        raise CorruptDataError(f"Line {number:,} of {self._names[shards[at]]} {fault}.")
