import datetime
import gzip
import io
import pickle
import struct

import numpy as np
import pytest
from PIL import Image

from shardwire import ConfigError, CorruptDataError, decode_parts

GREY = np.arange(6, dtype=np.uint8).reshape(2, 3)


def saved(save):
    save(out := io.BytesIO())
    return out.getvalue()


PNG = saved(lambda out: Image.fromarray(GREY).save(out, "PNG"))


def test_parts_are_decoded_by_their_last_extension():
    cases = {
        "__key__": ("a.txt", "a.txt"),
        "en.txt": ("\ufeffé".encode(), "é"),
        "cls": (b"\xef\xbb\xbf7\r\n", 7),
        "json.gz": (gzip.compress(b'\xef\xbb\xbf{"a": 1}'), {"a": 1}),
        "mp": (b"\x92\x01\xa1a", [1, "a"]),
        "pyd": (pickle.dumps((1, "a")), (1, "a")),
        "npy": (saved(lambda out: np.save(out, GREY)), GREY),
        "npz": (saved(lambda out: np.savez_compressed(out, a=GREY)), {"a": GREY}),
        "seg.png": (PNG, np.dstack([GREY] * 3)),
        "flac": (b"sound", b"sound"),
    }
    decoded = decode_parts({name: stored for name, (stored, _) in cases.items()})
    assert repr(decoded) == repr({name: value for name, (_, value) in cases.items()})


def test_decoders_name_a_function_or_an_extension():
    raw = struct.pack("<3I", 3, 2, 1) + b"L" + GREY.tobytes()
    record = {"a.txt": b"abc", "b.txt": b"abc", "Frames": [raw], "image": PNG}
    decoded = decode_parts(record, {"a.txt": len, "Frames": "pil"}, image_mode=None)
    assert repr(decoded) == repr({"a.txt": 3, "b.txt": "abc", "Frames": [GREY], "image": GREY})
    with pytest.raises(ConfigError, match="did you mean 'jpg'"):
        decode_parts(record, {"image": "jpgg"})


def test_a_pickle_runs_no_code_unless_that_is_allowed():
    record = {"pkl": pickle.dumps(day := datetime.date(2020, 1, 2))}
    with pytest.raises(ConfigError, match="allow_pickle=True"):
        decode_parts(record)
    assert decode_parts(record, allow_pickle=True) == {"pkl": day}


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("png", PNG[:45]),
        ("json", b"[" * 100_000),
        ("txt.gz", gzip.compress(b"text")[:-1]),
        ("npy", saved(lambda out: np.save(out, np.array([None])))),
        ("pil", struct.pack("<3I", 1 << 20, 1 << 20, 1) + b"L"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_part_is_named(name, stored):
    with pytest.raises(CorruptDataError, match=f"The part '{name}' of 'k' does not decode"):
        decode_parts({"__key__": "k", name: stored})
