"""One record for the restricted unpickler."""

import pickle
from collections import OrderedDict

import numpy as np

from fuzz.inputs import decoded, described, packed
from shardwire.records.pickles import PickleDecoder
from shardwire_core.errors import CorruptDataError

_DECODER = PickleDecoder(described("pickle"), allow_pickle=False)
_KEY = ((1, "a"), frozenset({(2,)}))
_VALUES = [
    (1, 2.5, "é", None, True, 1 << 80, 3 - 2j, b"\xff", bytearray(b"x"), "long" * 70),
    [{_KEY: 1, (_KEY, _KEY): {_KEY}}, OrderedDict(a=[2])],
    {"image": np.arange(6, dtype=">i2").reshape(2, 3).T, "label": np.float32(1)},
    np.zeros(2, [("at", [("x", "f4")], (2,)), (("Name", "name"), "U3"), ("day", "M8[D]")]),
    np.dtype("f4", metadata={"unit": "m"}),
]


def seeds() -> list[bytes]:
    return [pickle.dumps(value, protocol) for value in _VALUES for protocol in (0, 2, 4, 5)]


def run(data: bytes) -> None:
    try:
        [value] = decoded(_DECODER, packed([data]))
    except CorruptDataError as error:
        assert not isinstance(error.__cause__, MemoryError | SystemError)
        raise
    assert not (isinstance(value, np.ndarray) and value.dtype.hasobject)
