"""Writes a value as a short Python literal, in a time that does not depend on its size.

`repr` and `reprlib` both write out the whole of a bytes object or a dict's subclass, and a small
pickle can hold one list a billion times over.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

_CHARACTERS = 600  # of a whole record
_TEXT, _INNER_TEXT, _BINARY = 240, 80, 24  # of a record that is text, of text within one, of bytes
_ITEMS, _DEPTH = 8, 6  # of a list; of nesting
_INTEGER_BITS = 256


def preview(value: object) -> str:
    text = ""
    for piece in _pieces(value, 0):
        if len(text := text + piece) > _CHARACTERS:
            return text[:_CHARACTERS] + "..."
    return text


def _pieces(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str | bytes | bytearray):
        yield _quoted(value, _INNER_TEXT if depth else _TEXT)
    elif isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
        yield f"<an integer of {value.bit_length():,} bits>"
    elif depth > _DEPTH:
        yield "..."
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype.name}{list(value.shape)} "
        yield from _pieces(list(value.flat[: _ITEMS + 1]), depth)
    elif isinstance(value, np.number | np.bool_ | np.datetime64):
        yield str(value)
    elif isinstance(value, np.generic):
        yield from _pieces(value.item(), depth + 1)
    elif isinstance(value, Mapping):
        yield "{"
        for at, (key, item) in enumerate(value.items()):
            yield ", " if at else ""
            yield from _pieces(key, depth + 1)
            yield ": "
            yield from _pieces(item, depth + 1)
        yield "}"
    elif isinstance(value, list | tuple | set | frozenset | deque):
        ends = "()" if isinstance(value, tuple) else "[]" if isinstance(value, list) else "{}"
        yield ends[0]
        for at, item in enumerate(itertools.islice(value, _ITEMS)):
            yield ", " if at else ""
            yield from _pieces(item, depth + 1)
        yield (", ..." if len(value) > _ITEMS else "") + ends[1]
    else:
        try:
            yield repr(value)
        except Exception:  # a class writes its own
            yield f"<a {type(value).__name__}>"


def _quoted(value: str | bytes | bytearray, most: int) -> str:
    start = value[:most]
    if not isinstance(start, str):
        text = start.decode(errors="replace")
        if "\0" in text or "\ufffd" in text[:-1]:  # the last character may have been cut
            start = start[:_BINARY]
        elif len(value) > most or "\ufffd" not in text:
            # As text, so that every script can be read.
            return f"b{text.removesuffix(chr(0xFFFD))!r}{'...' if len(value) > most else ''}"
    return repr(start) + ("..." if len(value) > len(start) else "")
