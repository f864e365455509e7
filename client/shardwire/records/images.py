"""Gives each record as an image's bytes and its label, which travels in the reply's annex."""

from typing import Any

import numpy as np

from shardwire_core.arrays import Ints
from shardwire_core.errors import CorruptDataError
from shardwire_protos.fetch import Packed, Records

_DICT_BYTES = 250


class ImageDecoder:
    expands, apart = False, True

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        if len(packed.annex) != 4 * packed.count:
            raise CorruptDataError("The labels in a reply do not match its images.")
        pairs = zip(packed[:], np.frombuffer(packed.annex, "<u4").tolist(), strict=True)
        records = [{"image": image, "label": label} for image, label in pairs]
        return Records(records, packed.size + _DICT_BYTES * packed.count)

    def blank(self) -> dict[str, Any]:
        return {"image": b"", "label": 0}
