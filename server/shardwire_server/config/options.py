"""Validates a dataset's options, which are Python values, TOML values or command-line text.

Whoever takes options declares them as the fields of a subclass of `Options`. A field may be a
`bool`, an `int`, a `Literal` of lower-case words, one of the types here, or `Any`, which passes as
it is.
"""

import numbers
import os
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, inspect

from shardwire_core.errors import ConfigError, unknown_name
from shardwire_server.config.spec import as_paths

_BELOW = 1 << 62  # so that sums of a few stay within 64 bits

Natural = Annotated[int, Meta(ge=0, lt=_BELOW)]
Positive = Annotated[int, Meta(ge=1, lt=_BELOW)]
# Text without the spaces around it.
Name = Annotated[str, Meta(min_length=1)]
Path = str
# Whatever a dataset's own paths may be, still to be expanded.
Paths = tuple[str, ...]

_FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}

_S = TypeVar("_S", bound=msgspec.Struct)


class Options(msgspec.Struct):
    """The parent of each set of options. Every field has a default."""


def parse(given: Mapping[str, object], kind: type[_S]) -> _S:
    """Returns the options that `kind` declares, and ignores the others. None means the default."""
    values = {
        field.name: _converted(field.name, given[field.name], field.type)
        for field in msgspec.structs.fields(kind)
        if given.get(field.name) is not None
    }
    return kind(**values)


def names(kind: type[msgspec.Struct]) -> tuple[str, ...]:
    return kind.__struct_fields__


def _converted(key: str, value: object, annotation: object) -> object:
    info = inspect.type_info(annotation)
    wanted = info.types[0] if isinstance(info, inspect.UnionType) else info
    try:
        return msgspec.convert(_tidied(value, wanted), annotation)
    except ConfigError as error:
        raise ConfigError(f"In the option {key!r}: {error}") from None
    except ValueError:
        if isinstance(wanted, inspect.LiteralType):
            choices = map(str, wanted.values)
            raise unknown_name("value", value, choices, f" for the option {key!r}") from None
        raise ConfigError(
            f"The option {key!r} must be {_words(wanted)}, not {value!r:.100}."
        ) from None


def _tidied(value: Any, wanted: inspect.Type) -> object:
    """Turns the ways in which users write a value into the one that msgspec accepts."""
    match wanted:
        case inspect.BoolType():
            word = str(value).strip().lower()
            return _FLAGS.get(word, word)
        case inspect.LiteralType():
            return str(value).strip().lower()
        case inspect.IntType() if isinstance(value, str | numbers.Integral):
            return value if isinstance(value, bool) else int(value)
        case inspect.StrType(min_length=1) if isinstance(value, str):
            return value.strip()
        case inspect.StrType(min_length=None) if isinstance(value, os.PathLike):
            return os.fspath(value)
        case inspect.VarTupleType():
            return as_paths(value)
    return value


def _words(wanted: inspect.Type) -> str:
    match wanted:
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType(ge=least):
            return "an integer" if least is None else f"an integer from {least} to 2^62"
    return "a name" if wanted == inspect.type_info(Name) else "a path"
