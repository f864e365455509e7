"""Checks the numbers and flags that users pass, alike wherever they are taken."""

import operator
import os
import re
import sys
from reprlib import repr as brief
from typing import Any

from shardwire_core.errors import ConfigError


def as_integer(value: Any) -> int | None:
    """Returns `value` as an int if it is any library's integer, and no bool."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def checked_integer(name: str, value: object, least: int | None = None) -> int:
    number = as_integer(value)
    if number is None:
        raise ConfigError(f"{name} must be an integer, not {brief(value)}.")
    if least is not None and number < least:
        raise ConfigError(f"{name} must be at least {least}, not {number}.")
    return number


def checked_flag(name: str, value: object) -> bool:
    # `serve` starts its process before it loads NumPy.
    numpy_bool = getattr(sys.modules.get("numpy"), "bool_", bool)
    if not isinstance(value, bool | numpy_bool):
        raise ConfigError(f"{name} must be True or False, not {brief(value)}.")
    return bool(value)


def is_set(switch: str) -> bool:
    """Says whether an environment variable is on, as the command line reads it."""
    return os.environ.get(switch, "").strip().lower() in ("1", "true", "t", "yes", "y", "on")


def absolute_path(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else os.path.abspath(os.path.expanduser(path))


def parse_size(size: str | int) -> int:
    """Bytes, from a number or from text such as `10GiB`, `500 MB` or `2Gi`."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size), re.IGNORECASE)
    if not match:
        raise ConfigError(f"A size is written like 10GiB or 500MB, not {size!r}.")
    power = " kmgt".index((match[2] or " ").lower())
    unit: int = (1024 if match[3] else 1000) ** power
    return int(float(match[1]) * unit)
