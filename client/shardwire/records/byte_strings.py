"""Gives each record as `bytes`, decompressed if the description says that its shard is."""

from shardwire_protos.compression import Decompressor, compressed_shards
from shardwire_protos.description import Description


class BytesDecoder(Decompressor):
    def __init__(self, description: Description) -> None:
        super().__init__(description)
        self.expands = bool(compressed_shards(description).any())
        self.apart = not self.expands

    def blank(self) -> bytes:
        return b""
