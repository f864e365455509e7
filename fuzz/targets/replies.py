"""A FetchResponse whose checksum is right. The first byte picks the kind that decodes it."""

import pickle

import numpy as np
import zstandard

from fuzz.inputs import decoded, described, packed
from shardwire.records.objects import Object
from shardwire.sources.kinds import decoder_for
from shardwire_protos.checksum import SEAL_BYTES, GarbledError, sealed
from shardwire_protos.fetch import Selection, pack_reply, unpack_reply

_ASKED = 64
_TOKENS = {"tokens": 100, "offsets": 100, "signed": 0}
_CASES = [
    (described("bytes"), packed([b"one", b"", b"three"])),
    (described("bytes", compressed=1), packed([zstandard.compress(b"ab" * 40), b""])),
    (described("object"), packed([b"one", b"two"], b'[["", "a"], ["bucket", "b"]]')),
    (described("pickle"), packed([pickle.dumps({"a": (1, 2)}), b"N."])),
    (described("tokens", None, token_bytes=4, **_TOKENS), packed([bytes(8), bytes(8)])),
    (described("tokens", {"label_mask": b"1"}, token_bytes=2, **_TOKENS), packed([bytes(6), b""])),
]
_DECODERS = [decoder_for(description, allow_pickle=False) for description, _ in _CASES]


def seeds() -> list[bytes]:
    def body(case: int) -> bytes:
        reply = _CASES[case][1]
        found = Selection(
            reply.count, reply.sizes, lambda out: np.copyto(out, reply.array()), reply.annex
        )
        return pack_reply(found, 0)[:-SEAL_BYTES]

    return [bytes([case]) + body(case) for case in range(len(_CASES))]


def run(data: bytes) -> None:
    try:
        reply = unpack_reply(sealed(data[1:], 0), _ASKED)
    except GarbledError:
        return
    if reply.count:
        for record in decoded(_DECODERS[data[0] % len(_DECODERS)], reply):
            assert not isinstance(record, Object) or type(record.bucket) is type(record.key) is str
