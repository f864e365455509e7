import struct

import numpy as np
import pytest

from shardwire import CorruptDataError, parse_example


def field(number, *parts):
    data = b"".join(parts)
    return bytes([number << 3 | 2, len(data)]) + data


def entry(name, value):
    return field(1, field(1, name), field(2, value))


def test_features_have_their_types_whether_packed_or_not():
    minus_one = b"\xff" * 9 + b"\x01"
    found = parse_example(
        field(
            1,
            entry(b"b", field(1, field(1, b"a\0"), field(1, b""))),
            entry(b"f", field(2, field(1, struct.pack("<2f", 0.5, -2)))),
            entry(b"i", field(3, b"\x08\x07\x08" + minus_one)),
            entry(b"empty", field(3)),
            entry(b"none", b""),
        )
    )
    assert {key: list(values) for key, values in found.items()} == {
        "b": [b"a\0", b""],
        "f": [0.5, -2],
        "i": [7, -1],
        "empty": [],
        "none": [],
    }
    assert [found[key].dtype for key in ("f", "i", "empty")] == [np.float32, np.int64, np.int64]


def test_a_sequence_example_keeps_its_lists():
    steps = field(1, field(1, field(1, b"x"))) + field(1, field(1, field(1, b"y")))
    assert parse_example(field(2, entry(b"words", steps))) == {"words": [[b"x"], [b"y"]]}


@pytest.mark.parametrize("record", [b"plain text", field(1, entry(b"a", b""))[:-1], b"\x08\x01"])
def test_other_bytes_are_refused(record):
    with pytest.raises(CorruptDataError, match=r"not a tf\.train\.Example"):
        parse_example(record)
