"""Divides an input of `pack --lines` into lines, after unpacking it if it is gzip or zstd.

Everything here takes and gives chunks of bytes, so memory holds a chunk and a line at a time.
"""

import codecs
import itertools
from collections.abc import Iterable, Iterator

from shardwire_core.errors import ConfigError
from shardwire_core.unpacking import codec_of, other_than_text, unpacked, with_head
from shardwire_protos.limits import MAX_RECORD_BYTES


def text_of(chunks: Iterable[bytes], label: str) -> Iterator[bytes]:
    """Yields the input unpacked and without a byte order mark. No chunk ends inside a CR LF."""
    head, text = with_head(chunks)
    if codec := codec_of(head):  # with no limit on the ratio, since none of it is kept unpacked
        head, text = with_head(unpacked(text, codec, label, limited=False))
    if advice := other_than_text(head):
        raise ConfigError(f"{label} is {advice}.")
    held = b""
    for chunk in itertools.chain([next(text, b"").removeprefix(codecs.BOM_UTF8)], text):
        chunk = held + chunk
        held = b"\r" if chunk.endswith(b"\r") else b""
        yield chunk.removesuffix(held)
    yield held


def count_lines(text: Iterable[bytes], label: str) -> tuple[int, bool]:
    """Counts the lines, and refuses binary data.

    Also returns whether a lone CR ends a line, which it does if most line endings are such.
    """
    feeds = returns = 0
    last = b""
    open_bytes = 0  # since the last CR or LF
    for chunk in filter(None, text):
        chunk, nul, _ = chunk.partition(b"\0")
        feeds += chunk.count(b"\n")
        if b"\r" in chunk:
            returns += chunk.count(b"\r") - chunk.count(b"\r\n")
        if nul:
            raise ConfigError(
                f"{label} is not lines of text: it has a NUL byte in line "
                f"{max(feeds, returns) + 1:,}. Leave out --lines to pack whole files, convert "
                "UTF-16 to UTF-8, or remove stray bytes with `tr -d '\\000'`."
            )
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
        open_bytes = open_bytes + len(chunk) if end < 0 else len(chunk) - end - 1
        if open_bytes > MAX_RECORD_BYTES:
            raise too_large(f"Line {max(feeds, returns) + 1:,} of {label}")
        last = chunk[-1:]
    if returns > feeds:
        return feeds + returns + (last not in b"\r\n"), True
    return feeds + (last not in b"\n"), False


def split_lines(text: Iterable[bytes], at_returns: bool, label: str) -> Iterator[bytes]:
    begun: list[bytes] = []
    size = 0
    for chunk in text:
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n")
            chunk = chunk.replace(b"\r", b"\n") if at_returns else chunk
        first, *others = chunk.split(b"\n")
        begun.append(first)
        if (size := size + len(first)) > MAX_RECORD_BYTES:
            raise too_large(f"A line of {label}")
        if others:
            yield b"".join(begun)
            begun = [others.pop()]
            size = len(begun[0])
            yield from others
    if size:
        yield b"".join(begun)


def too_large(what: str) -> ConfigError:
    return ConfigError(f"{what} is over the {MAX_RECORD_BYTES >> 30} GiB limit of a record.")
