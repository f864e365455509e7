"""Recognizes a file that is no bare array of tokens by its first bytes."""

import re
import zlib

# Each is four bytes or more, so tokens hardly ever start like one.
_SIGNATURES = {
    rb"(\x88\xd8\x34\x01|\xa1\xd9\x34\x01).\0\0\0": "an llm.c shard, with a 1,024-byte header",
    rb"\x8a\xd8\x34\x01.\0\0\0": "an llm.c evaluation file, with a header",
    rb"MMIDIDX\0\0|TNTIDX\0\0": "a Megatron or fairseq index",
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


def other_format(head: bytes) -> str | None:
    """Names the format of a file that starts with `head`, unless it may be bare tokens."""
    if head.startswith(b"\x1f\x8b\x08") and _unpacks(head):
        return "compressed with gzip"
    return next((name for at, name in _SIGNATURES.items() if re.match(at, head, re.DOTALL)), None)


def _unpacks(head: bytes) -> bool:
    try:
        return bool(zlib.decompressobj(wbits=31).decompress(head, len(head)))
    except zlib.error:
        return False
