"""Finds the array in a file: all of it, or what follows the header of `np.save` or llm.c."""

import contextlib
import io
import logging
import math
import re
import struct
import tokenize
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_server.formats.tokens.options import (
    UNLESS_UNCHECKED,
    Dtype,
    TokenOptions,
    is_token_type,
)
from shardwire_server.storage.files import Files

_MAGIC, _BYTE = b"\x93NUMPY", np.dtype(np.uint8)
# NumPy itself refuses to read a header of over 10,000 bytes.
_HEADER_BYTES = 12 << 10
# An llm.c shard starts with 256 int32: a magic number, a version, the count of tokens, and zeros.
LLMC_TYPES: dict[bytes, Dtype] = {
    struct.pack("<2i", 20240520, 1): np.dtype("<u2"),
    struct.pack("<2i", 20240801, 7): np.dtype("<u4"),
}
_LLMC_BYTES = 1024
# How other formats start. Each is four bytes or more, so tokens hardly ever start like one.
_SIGNATURES = {
    rb"(\x88\xd8\x34\x01|\xa1\xd9\x34\x01).\0\0\0": "an llm.c shard of an unknown version",
    rb"\x8a\xd8\x34\x01.\0\0\0": "an llm.c evaluation file, with a header",
    rb"MMIDIDX\0\0|TNTIDX\0\0": "a Megatron or fairseq index (see format=megatron)",
    rb"LITPKDS": "a LitGPT packed file, with a header",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\xfd7zXZ\0": "compressed with xz",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\x04\x22\x4d\x18[\x40-\x7f]": "compressed with LZ4",
    rb"PK\x03\x04[\0-\x3f]\0": "a zip archive, such as np.savez and torch.save write",
    rb".{257}ustar[\0 ]": "a tar archive",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0\0\0\x0a\0": "an Arrow file",
    rb"\x89HDF\r\n": "an HDF5 file",
    rb'...\0{5}\{"[ -~]{8}': "a safetensors file",
    rb"\x80[\x04\x05]\x95...\0{5}[]}(\x8c]": "a pickle",
    rb"\0\x05\x16\x07\0\x02\0\0|\0\0\0\x01Bud1": "a file of macOS's Finder",
    rb"version https://git-lfs": "a Git LFS pointer, whose data was not fetched",
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """The array in one of `files`: `count` items from byte `start` on."""

    files: Files
    file: int
    start: int = 0
    count: int = 0
    dtype: Dtype = _BYTE
    typed: bool = False  # whether the files state the type, and not the options

    @property
    def path(self) -> str:
        return self.files.paths[self.file]

    def read(self, runs: Iterable[tuple[int, int]]) -> NDArray[Any]:
        """Reads the items of some (first, count) runs, end to end."""
        width = self.dtype.itemsize
        ranges = [(self.start + first * width, count * width) for first, count in runs]
        return np.frombuffer(b"".join(self.files.read(self.file, ranges)), self.dtype)


def token_layout(files: Files, file: int, options: TokenOptions) -> Layout:
    path, size = files.paths[file], int(files.sizes[file])
    if not size:
        return Layout(files, file)
    head = _head(files, file)
    layout = _saved_layout(files, file, head)
    if options.check_tokens or (options.dtype is None and options.vocab_size is None):
        layout = layout or _llmc_layout(files, file, head)
    elif head[:8] in LLMC_TYPES:
        _log.warning(
            "The llm.c header of %s is read as tokens, since check_tokens is false and a type is "
            "given. To skip it, leave out dtype and vocab_size.",
            path,
        )
    if layout is None:
        if options.check_tokens and (found := _other_format(head)):
            raise ConfigError(
                f"{path} is not a bare array of tokens: it is {found}. Convert it, or leave it out "
                f"of the paths. {UNLESS_UNCHECKED}"
            )
        dtype = options.dtype
        if dtype is None and options.vocab_size is not None:
            dtype = np.min_scalar_type(options.vocab_size - 1)
        if dtype is None:
            raise ConfigError(
                f"{path} has no header that gives its type; set the option dtype or vocab_size."
            )
        if size % dtype.itemsize:
            raise CorruptDataError(
                f"{path} is {size:,} bytes, which is no multiple of the {dtype.itemsize} bytes of "
                f"a {dtype} token. Is the type wrong, or was the copy cut short?"
            )
        layout = Layout(files, file, 0, size // dtype.itemsize, dtype)
    elif not layout.count:  # np.save(path, []) says float64
        return Layout(files, file)
    elif not is_token_type(layout.dtype):
        raise ConfigError(f"{path} holds {layout.dtype}, but tokens are little-endian integers.")
    return agreeing(layout, options)


def agreeing(layout: Layout, options: TokenOptions) -> Layout:
    """Returns the layout, unless its type contradicts the options."""
    path = layout.path
    if options.dtype is not None and options.dtype != layout.dtype:
        raise ConfigError(
            f"The header of {path} says {layout.dtype}, but the option dtype is {options.dtype}."
        )
    most, (eos, bos) = np.iinfo(layout.dtype).max, options.markers
    last = options.vocab_size and options.vocab_size - 1
    ids = {"eos_token_id": eos, "bos_token_id": bos, "the last id of vocab_size": last}
    for name, value in ids.items():
        if value is not None and value > most:
            raise ConfigError(
                f"The tokens of {path} are {layout.dtype}, which ends at {most:,}, but {name} is "
                f"{value:,}."
            )
    return layout


def mask_start(files: Files, file: int, tokens: Layout) -> int:
    """Checks that a label mask has a byte for each token, and returns where they begin."""
    path = files.paths[file]
    saved = _saved_layout(files, file, _head(files, file))
    mask = saved or Layout(files, file, 0, int(files.sizes[file]))
    if mask.count and (mask.dtype.itemsize != 1 or mask.dtype.kind not in "bui"):
        raise ConfigError(f"The label mask {path} holds {mask.dtype}, but must hold bool.")
    if mask.count != tokens.count:
        raise CorruptDataError(
            f"The label mask {path} has {mask.count:,} entries, but {tokens.path} has "
            f"{tokens.count:,} tokens."
        )
    return mask.start


def _head(files: Files, file: int) -> bytes:
    return files.read(file, [(0, min(int(files.sizes[file]), _HEADER_BYTES))])[0]


def _saved_layout(files: Files, file: int, head: bytes) -> Layout | None:
    path = files.paths[file]
    if not head.startswith(_MAGIC):
        return None
    stream = io.BytesIO(head)
    try:
        major, _ = npy.read_magic(stream)
        # Version 3 differs from 2 only in the encoding of field names, which integers lack.
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise CorruptDataError(
            f"{path} starts as np.save writes, but its header is damaged."
        ) from None
    if by_column and sum(length > 1 for length in shape) > 1:
        raise ConfigError(f"{path} is stored column by column; save np.ascontiguousarray of it.")
    return _whole(Layout(files, file, stream.tell(), math.prod(shape), dtype, typed=True))


def _llmc_layout(files: Files, file: int, head: bytes) -> Layout | None:
    if (dtype := LLMC_TYPES.get(head[:8])) is None:
        return None
    count = int.from_bytes(head[8:12], "little")
    return _whole(Layout(files, file, _LLMC_BYTES, count, dtype, typed=True))


def _whole(layout: Layout) -> Layout:
    size = int(layout.files.sizes[layout.file])
    expected = layout.start + layout.count * layout.dtype.itemsize
    if size != expected and not layout.dtype.hasobject:
        raise CorruptDataError(
            f"{layout.path} is {size:,} bytes, but its header makes it {expected:,}. Was the "
            "copy cut short, or appended to?"
        )
    return layout


def _other_format(head: bytes) -> str | None:
    with contextlib.suppress(zlib.error):
        if zlib.decompressobj(wbits=31).decompress(head, len(head)):
            return "compressed with gzip"
    return next((name for at, name in _SIGNATURES.items() if re.match(at, head, re.DOTALL)), None)
