"""Walks the members of a tar, and names them as WebDataset does.

A member is a header of 512 bytes and its data, padded to 512. A long name or a large size stands in
a member of its own before it. `tarfile` is about 30 times slower, and takes a cut or damaged header
for the end of the archive.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

BLOCK_BYTES = 512
KEY = "__key__"

# Gives the bytes at an offset: as many as are asked for, unless the tar ends before.
Read: TypeAlias = Callable[[int, int], bytes]

_MOST_EXTENDED_BYTES = 16 << 20  # macOS keeps extended attributes in such a header
_FILES, _WITHOUT_DATA, _EXTENDED = b"0\x007", b"123456", b"xXgLK"
_LONG_NAME, _PAX, _SPARSE = ord("L"), b"xX", ord("S")
_BLANK_CHECKSUM, _ADLER_MODULUS = 8 * ord(" "), 65521
_ZEROS = bytes(BLOCK_BYTES)
_PAX_MATTERS = re.compile(rb" (?:path=|size=|GNU\.sparse\.)").search
_PAX_FIELD = re.compile(rb"(\d{1,9}) ([^=]+)=").match
_METADATA = re.compile(r"__[^/]*__(\Z|/)").match


class TarError(Exception):
    """The message completes a sentence that starts with the tar's name."""


class Members:
    """Iterates over the regular files: each one's name, first header, data's start, and size.

    Afterwards `end` is where the last member ends, with its padding.
    """

    def __init__(self, read: Read) -> None:
        self._read, self.end = read, 0

    def __iter__(self) -> Iterator[tuple[str, int, int, int]]:
        read, at, first = self._read, 0, 0
        fields: dict[bytes, bytes] = {}
        while len(header := read(at, BLOCK_BYTES)) == BLOCK_BYTES and header != _ZEROS:
            size, kind = _checked_size(header, at), header[156]
            if kind in _EXTENDED:
                fields |= self._extended(kind, at, size)
                at += BLOCK_BYTES + size + -size % BLOCK_BYTES
                continue
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if fields:
                name, size = fields.get(b"path", name), int(fields.get(b"size", size))
            if kind == _SPARSE or b"sparse" in fields:
                raise TarError(f"has a sparse file at byte {at:,}; pack it without --sparse")
            at += BLOCK_BYTES
            if kind in _FILES and not name.endswith(b"/"):
                yield name.decode(errors="surrogateescape"), first, at, size
            if kind not in _WITHOUT_DATA:
                at += size + -size % BLOCK_BYTES
            first, fields = at, {}
        if first < at and header == _ZEROS and fields:
            raise TarError(f"lacks the header that must follow at byte {at:,}")
        self.end = at

    def _extended(self, kind: int, at: int, size: int) -> dict[bytes, bytes]:
        """Reads what a member says about the next one."""
        if size > _MOST_EXTENDED_BYTES:
            raise TarError(
                f"has an extended header of {size:,} bytes at byte {at:,}, but the limit is "
                f"{_MOST_EXTENDED_BYTES >> 20} MiB"
            )
        data = self._read(at + BLOCK_BYTES, size)
        if kind == _LONG_NAME:
            return {b"path": data.partition(b"\0")[0]}
        if kind not in _PAX or len(data) < size or not _PAX_MATTERS(data):
            return {}
        fields, place = {}, 0
        while (field := _PAX_FIELD(data, place)) and field.end() < place + int(field[1]) <= size:
            place += int(field[1])
            key = b"sparse" if field[2].startswith(b"GNU.sparse.") else field[2]
            if key in (b"path", b"size", b"sparse"):
                fields[key] = data[field.end() : place - 1]
        if data[place:].strip(b"\0") or not re.fullmatch(rb"\d{1,18}", fields.get(b"size", b"0")):
            raise TarError(f"has a damaged extended header at byte {at:,}")
        return fields


def _checked_size(header: bytes, at: int) -> int:
    checksum, size = header[148:156], header[124:136]
    try:
        stored = _octal(checksum) + sum(checksum) - _BLANK_CHECKSUM
        # The lower half of Adler-32 is the sum of the bytes, at a tenth of the cost of `sum`.
        if zlib.adler32(header, 0) & 0xFFFF != stored % _ADLER_MODULUS:
            signed = sum(memoryview(header).cast("b"))  # as some old writers count
            if signed != stored:
                raise ValueError
        number = int.from_bytes(size[1:]) if size[0] == 0x80 else _octal(size)
        if number >= 0:
            return number
    except ValueError:
        pass
    raise TarError(
        f"has a damaged header at byte {at:,}" if at else "does not start with a tar header"
    )


def _octal(field: bytes) -> int:
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def key_and_extension(name: str) -> tuple[str, str] | None:
    """Cuts a name at the first dot of its last part. None stands for a file that is no part."""
    last = name.rfind("/") + 1
    dot = name.find(".", last)
    if dot < 0 or (name.startswith("__") and _METADATA(name)):
        return None
    if dot == last:  # the folder is the key, if its own name has no dot
        litter = name.startswith("._", last) or name[last:] == ".DS_Store"
        if litter or not last or "." in name[: last - 1].rpartition("/")[2]:
            return None
    return name[:dot], name[dot + 1 :].lower()
