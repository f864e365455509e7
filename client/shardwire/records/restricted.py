"""Loads plain values and NumPy arrays from a pickle that is not trusted.

A list of allowed names is not enough, since NumPy believes whatever a pickle says of a dtype or an
array. So a pickle never gets the real thing behind a name, only a stand-in that checks its
arguments. Nor does it get to set any object's state: each BUILD opcode is rewritten to call
`_Maker.build`. So are the opcodes that hash keys, once the pickle has made a tuple: Python hashes
nested tuples with no bound on depth or time. Python's fast unpickler does the rest.

There is no time limit: keys crafted to share a hash take quadratic time, and deeply nested dtypes
are slow to compare. The checks cost some microseconds a record and some tens an array.
"""

import functools
import io
import pickle
import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from shardwire.records import excerpt
from shardwire_core.pickle_opcodes import Outline

# What stands in for an opcode. It makes two values of the operands on the stack, and hands them to
# `persistent_load` with the number of the function in `_STEPS` that does the opcode's work.
_CALLS = {
    opcode[0]: before + pickle.BININT1 + bytes([step]) + pickle.TUPLE3 + pickle.BINPERSID
    for opcode, before, step in (
        (pickle.BUILD, b"", 0),
        (pickle.SETITEM, pickle.TUPLE2, 1),
        (pickle.SETITEMS, pickle.TUPLE, 1),
        (pickle.ADDITEMS, pickle.TUPLE, 2),
        (pickle.DICT, pickle.TUPLE + pickle.EMPTY_DICT, 3),
        (pickle.FROZENSET, pickle.TUPLE + pickle.NONE, 4),
    )
}
_NESTED = frozenset({tuple, frozenset, np.void})
_DEEPEST_KEY = 100
# How many parts all the keys of a pickle may have. A shared part counts each time it is hashed.
_KEY_PARTS, _KEY_PARTS_PER_BYTE = 1 << 18, 16
# An honest pickle has its data copied twice at most: from text to bytes, and on into an array.
_MOST_COPIES = 4
# See `_Maker._dtype_of`. It allows half a million fields, or 19 levels of them.
_HEAVIEST_DTYPE = 1 << 20
_DTYPE_CODE = re.compile(r"[biufcmMSUV][0-9]{1,10}")
_ALIGNED_STRUCT = 0x80


class ForeignError(Exception):
    """The pickle needs more than plain values and arrays. The text says what."""


def load_restricted(record: bytes, outline: Outline) -> Any:
    """Loads a pickle. Raises ForeignError, or any other error if it is damaged."""
    if outline.extensions:  # their cache would get around `find_class`
        raise ForeignError("a class from copyreg's extension registry")
    pieces: list[bytes | memoryview] = []
    view, start = memoryview(record), 0
    for at in sorted(outline.builds + outline.hashings) if outline.hashings else outline.builds:
        pieces += view[start:at], _CALLS[record[at]]
        start = at + 1
    unpickler = _Unpickler(in_one_frame(*pieces, view[start:]), encoding="latin1")
    maker = unpickler.maker = _Maker(len(record))
    value = unpickler.load()
    del unpickler  # and with its memo, every stand-in that is not part of the value
    maker.finish()
    return value


def in_one_frame(*pieces: bytes | memoryview) -> io.BytesIO:
    """Frames a pickle, so that the unpickler takes it in one read and not one for each opcode."""
    size = sum(map(len, pieces))
    return io.BytesIO(b"".join((pickle.FRAME, size.to_bytes(8, "little"), *pieces)))


def array_over(
    data: bytes | bytearray, dtype: np.dtype[Any], shape: Any, order: Any, axes: Any = None
) -> np.ndarray:
    """Makes a writable array from what NumPy pickles at protocol 5."""
    # frombuffer keeps a bytearray from being resized under the array, which ndarray does not.
    memory = np.frombuffer(data if isinstance(data, bytearray) else bytearray(data), np.uint8)
    array = np.ndarray(shape, dtype, memory, order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(axes)


class _Unpickler(pickle.Unpickler):
    maker: "_Maker"

    def find_class(self, module: str, name: str, /) -> Any:
        return self.maker.stand_in(module, name)

    def persistent_load(self, call: Any, /) -> Any:
        first, second, step = call
        return _STEPS[step](self.maker, first, second)


class _Maker:
    """Makes the objects of one pickle.

    A dtype or an array is made blank and then given its state, in place, since the pickle may
    refer to it again. A dtype cannot be used before that, or changed after it. Arrays stay empty
    or read-only until `finish`, so that no opcode can assign to their items.
    """

    def __init__(self, size: int) -> None:
        self._allowance = _MOST_COPIES * size
        self._key_parts = _KEY_PARTS + _KEY_PARTS_PER_BYTE * size
        self._lent: list[tuple[str, weakref.ref[Any]]] = []
        # By id. Each entry holds its object, so that the id is not used again.
        self._blank: dict[int, Any] = {}
        self._dtypes: dict[int, tuple[np.dtype[Any], int]] = {}
        self._last_steps: list[Callable[[], object]] = []

    def stand_in(self, module: str, name: str) -> Callable[..., Any]:
        method = _STAND_INS.get((module, name))
        if method is None:
            raise ForeignError(repr(excerpt(f"{module}.{name}")))
        stand_in = functools.partial(method, self)
        self._lent.append((f"{module}.{name}", weakref.ref(stand_in)))
        return stand_in

    def build(self, target: Any, state: Any) -> Any:
        if self._blank.pop(id(target), None) is None:
            if type(target) is OrderedDict:
                raise ForeignError("an OrderedDict with attributes")
            raise ValueError("it sets the state of something that takes none")
        if isinstance(target, np.dtype):
            dtype, weight = self._dtype_of(target, state)
            sound = dtype.__reduce__()
            _expect(sound[1] == target.__reduce__()[1], "a dtype")  # of the same kind and size
            target.__setstate__(sound[2])  # type: ignore[attr-defined]
            self._dtypes[id(target)] = target, weight
        else:
            _, shape, dtype, fortran, data = state
            data = self._contents(data, dtype, shape)
            state = (1, shape, dtype, bool(fortran), bytes(data))
            self._last_steps.append(lambda: target.__setstate__(state))
        return target

    def set_items(self, target: Any, items: tuple[Any, ...]) -> Any:
        """Fills a dict from keys and values in turn."""
        if (type(target) is not dict and type(target) is not OrderedDict) or len(items) % 2:
            raise ValueError("it describes a dict wrongly")
        for at in range(0, len(items), 2):
            if type(key := items[at]) in _NESTED:
                self._keys((key,))
            target[key] = items[at + 1]
        return target

    def add_items(self, target: Any, items: tuple[Any, ...]) -> Any:
        _expect(type(target) is set, "a set")
        target.update(self._keys(items))
        return target

    def finish(self) -> None:
        for name, stand_in in self._lent:
            if stand_in() is not None:
                raise ForeignError(f"{name!r} itself")
        if self._blank:
            raise ValueError("it leaves an array or a dtype without its state")
        for step in self._last_steps:
            step()

    def bytes_(self, text: Any = "", encoding: Any = "latin1") -> bytes:
        _expect(type(text) is str and encoding in ("latin1", "latin-1"), "bytes")
        self._spend(len(text))
        return str.encode(text, "latin1")

    def bytearray_(self, data: Any = b"", *encoding: Any) -> bytearray:
        data = self.bytes_(data, *encoding) if encoding else data
        _expect(type(data) is bytes, "a bytearray")
        self._spend(len(data))
        return bytearray(data)

    def complex_(self, real: Any, imaginary: Any) -> complex:
        _expect(type(real) is type(imaginary) is float, "a complex number")
        return complex(real, imaginary)

    def set_(self, items: Any = ()) -> set[Any]:
        return set(self._keys(self._items(items)))

    def frozenset_(self, items: Any = ()) -> frozenset[Any]:
        return frozenset(self._keys(self._items(items)))

    def ordered_dict(self, pairs: Any = ()) -> OrderedDict[Any, Any]:
        pairs = [self._items(pair) for pair in self._items(pairs)]
        self._keys([key for key, _ in pairs])
        return OrderedDict(pairs)

    def instance(self, *arguments: Any) -> NoReturn:
        """Refuses only when called, so that an error names the class that comes after this."""
        raise ForeignError("'copyreg._reconstructor'")

    def ndarray(self, *arguments: Any) -> NoReturn:
        raise ValueError("it calls numpy.ndarray, which NumPy's own pickles only name")

    def blank_dtype(self, code: Any, align: Any, copy: Any) -> np.dtype[Any]:
        _expect(type(code) is str, "a dtype")
        if code.startswith("O"):
            raise ForeignError("NumPy's dtype 'object'")
        _expect(_DTYPE_CODE.fullmatch(code), "a dtype")
        dtype: np.dtype[Any] = np.dtype(code, False, True)
        self._blank[id(dtype)] = dtype
        return dtype

    def blank_array(self, kind: Any, shape: Any, code: Any) -> np.ndarray:
        _expect(isinstance(kind, functools.partial) and kind.func is _Maker.ndarray, "an array")
        array = np.empty(0, np.int8)
        array.setflags(write=False)
        self._blank[id(array)] = array
        return array

    def array(self, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
        _expect(type(order) is str and (axes is None or _is_shape(axes)), "an array")
        array = array_over(self._contents(data, dtype, shape), dtype, shape, order, axes)
        array.setflags(write=False)
        self._last_steps.append(lambda: array.setflags(write=True))
        return array

    def scalar(self, dtype: Any, data: Any) -> Any:
        return np.ndarray((), dtype, bytes(self._contents(data, dtype, ())))[()]

    def _contents(self, data: Any, dtype: Any, shape: Any) -> bytes | bytearray:
        """Returns the data, if it is exactly that of an array of this dtype and shape."""
        if type(data) is str:  # from Python 2
            data = self.bytes_(data)
        _expect(id(dtype) in self._dtypes and dtype.subdtype is None, "an array's dtype")
        _expect(type(data) in (bytes, bytearray) and _is_shape(shape), "an array")
        _expect(np.ndarray(shape, dtype, data).nbytes == len(data), "an array's size")
        self._spend(len(data))
        return data  # type: ignore[no-any-return]

    def _dtype_of(self, blank: np.dtype[Any], state: Any) -> tuple[np.dtype[Any], int]:
        """Builds the dtype of `state` with NumPy's constructor, which checks what it gets.

        With it comes a weight: twice that of its parts, so that it bounds both width and depth.
        """
        _, order, subarray, names, fields, size, _, flags, *rest = self._items(state)
        metadata: Any = rest[0] if rest else None
        _expect(order in ("<", ">", "|", "="), "a dtype")
        parts: list[Any] = []
        layout: Any
        if subarray is not None:
            base, shape = subarray
            _expect(id(base) in self._dtypes and _is_shape(shape), "a dtype")
            parts, layout = [base], (base, shape)
        elif names is not None:
            _expect(type(fields) is dict and type(size) is type(flags) is int, "a dtype")
            _expect(all(type(name) is str for name in self._items(names)), "a dtype")
            entries = [(*self._items(fields[name]), None)[:3] for name in names]
            for part, offset, title in entries:
                plain = type(offset) is int and isinstance(title, str | None)
                _expect(plain and id(part) in self._dtypes, "a dtype")
            parts = [entry[0] for entry in entries]
            layout = {
                "names": list(names),
                "formats": parts,
                "offsets": [entry[1] for entry in entries],
                "titles": [entry[2] for entry in entries],
                "itemsize": size,
                "aligned": bool(flags & _ALIGNED_STRUCT),
            }
        elif blank.kind in "mM":
            metadata, (unit, count, _, _) = metadata
            unit = unit.decode() if type(unit) is bytes else unit
            _expect(type(unit) is str and unit.isalpha() and type(count) is int, "a dtype")
            layout = f"{order}{blank.kind}8" + ("" if unit == "generic" else f"[{count}{unit}]")
        else:
            layout = order + blank.str[1:]
        weight = 1 + 2 * sum(self._dtypes[id(part)][1] for part in parts)
        _expect(weight <= _HEAVIEST_DTYPE and isinstance(metadata, dict | None), "a dtype")
        if metadata:
            self._spend(len(metadata))
            return np.dtype(np.dtype(layout), metadata=dict(metadata)), weight
        return np.dtype(layout), weight

    def _items(self, items: Any) -> Any:
        _expect(type(items) in (list, tuple), "a collection")
        self._spend(len(items))
        return items

    def _keys(self, keys: Sequence[Any]) -> Sequence[Any]:
        """Returns the keys, once they are known to be quick to hash and to compare."""
        level = [key for key in keys if type(key) in _NESTED]
        for _ in range(_DEEPEST_KEY + 1):
            if not level:
                return keys
            self._key_parts -= sum(map(len, level))
            if self._key_parts < 0:
                raise ValueError("its keys have far more parts than it holds")
            level = [part for key in level for part in key if type(part) in _NESTED]
        raise ValueError(f"it has a key that is nested more than {_DEEPEST_KEY} deep")

    def _spend(self, amount: int) -> None:
        """Keeps a pickle from having the same data copied over and over."""
        self._allowance -= amount
        if self._allowance < 0:
            raise ValueError("it asks for far more data than it holds")


def _expect(sound: object, what: str) -> None:
    if not sound:
        raise ValueError(f"it describes {what} wrongly")


def _is_shape(shape: Any) -> bool:
    return type(shape) is tuple and all(type(size) is int and size >= 0 for size in shape)


_STEPS: tuple[Callable[[_Maker, Any, Any], Any], ...] = (
    _Maker.build,
    _Maker.set_items,
    _Maker.add_items,
    lambda maker, items, empty: maker.set_items(empty, items),
    lambda maker, items, _: maker.frozenset_(items),
)
_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("_codecs", "encode"): _Maker.bytes_,
    ("collections", "OrderedDict"): _Maker.ordered_dict,
    ("copy_reg", "_reconstructor"): _Maker.instance,
    ("copyreg", "_reconstructor"): _Maker.instance,
    ("numpy", "dtype"): _Maker.blank_dtype,
    ("numpy", "ndarray"): _Maker.ndarray,
    **{
        (module, name): getattr(_Maker, f"{name}_")
        for module in ("builtins", "__builtin__")
        for name in ("bytearray", "bytes", "complex", "frozenset", "set")
    },
    **{
        (f"{core}.{module}", name): method
        for core in ("numpy.core", "numpy._core")
        for module, name, method in (
            ("multiarray", "_reconstruct", _Maker.blank_array),
            ("multiarray", "scalar", _Maker.scalar),
            ("numeric", "_frombuffer", _Maker.array),
        )
    },
}
