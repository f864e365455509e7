"""The errors that users see, on either side of the wire.

Each holds a sentence for people and a few plain fields for code, so it pickles and travels whole.
"""

import copy
import difflib
from collections.abc import Iterable
from typing import Any, Self


class ShardwireError(Exception):
    """The parent of every error that shardwire defines. All survive pickling.

    An index out of range is a plain `IndexError`, and one that is no integer a `TypeError`.

    Attributes:
        reason: A word for code to compare: `config`, `unavailable`, `auth`, `corrupt` or `changed`,
            or a more exact one such as `timeout`, `credentials` or `closed`.
        shard: The name of the shard at fault, or `None`.
        index: For a damaged record, its index in the source that was read; otherwise `None`.
    """

    reason = "internal"

    def __init__(
        self, *message: object, reason: str = "", shard: str | None = None, index: int | None = None
    ) -> None:
        super().__init__(*message)
        self.reason, self.shard, self.index = reason or self.reason, shard, index

    def replace(self, message: str | None = None, **fields: Any) -> Self:
        """Returns a copy, with no traceback, that has another sentence or other fields."""
        other = copy.copy(self)
        vars(other).update(fields)
        other.args = self.args if message is None else (message,)
        return other


class ConfigError(ShardwireError, ValueError):
    """A path, option, name, port or saved state is wrong. Trying again will not help."""

    reason = "config"


class UnavailableError(ShardwireError):
    """No server or disk delivered the records within `timeout`. The source can be used again."""

    reason = "unavailable"


class AuthError(ShardwireError):
    """Credentials are missing or were refused."""

    reason = "auth"


class CorruptDataError(ShardwireError):
    """A file or a record is damaged, in another format, or over the limit of 1 GiB."""

    reason = "corrupt"


class DatasetChangedError(ShardwireError):
    """The data is no longer what it was when the source was made."""

    reason = "changed"


_KINDS: list[type[Exception]] = [*ShardwireError.__subclasses__(), IndexError]
_BY_NAME = {kind.__name__: kind for kind in _KINDS}
NAMES = tuple(_BY_NAME)


def error_named(kind: str, message: str, reason: str = "", shard: str | None = None) -> Exception:
    """Rebuilds an error that another process reported by its class name."""
    error = _BY_NAME.get(kind, ShardwireError)(message)
    if isinstance(error, ShardwireError):
        error.reason, error.shard = reason or error.reason, shard
    return error


def unknown_name(what: str, name: object, known: Iterable[str], where: str = "") -> ConfigError:
    """Makes the error for a misspelt name, with the nearest known one or else all of them."""
    choices = sorted(known)
    folded = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(name).lower(), folded, n=1):
        hint = f"did you mean {folded[nearest[0]]!r}?"
    elif choices:
        hint = f"choose from {list_some([repr(choice) for choice in choices], most=20)}."
    else:
        hint = "there are none."
    return ConfigError(f"Unknown {what} {name!r}{where}; {hint}")


def list_some(names: Iterable[str], most: int = 5) -> str:
    """Lists names for a sentence, and counts those that would make it too long."""
    every = list(names)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest
