"""Takes nested records apart by field, and names a field in an error."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from shardwire.records.objects import Object
from shardwire_core.errors import ConfigError

# The dataset's name, and then the keys that lead from a record to one of its fields.
FieldPath: TypeAlias = tuple[Any, ...]


def field_of(values: list[Any], key: Any, path: FieldPath) -> list[Any]:
    """That field of each value. A list of structs gives a list of fields."""

    def part(value: Any) -> Any:
        if isinstance(value, list) and isinstance(key, str):
            return [part(item) for item in value]
        if isinstance(value, Object):
            return getattr(value, key)
        return None if value is None else value[key]

    try:
        return [part(value) for value in values]
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(f"A record lacks {named((*path, key))}.") from None


def tuple_like(model: Any, parts: Iterable[Any]) -> tuple[Any, ...]:
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)


def named(path: FieldPath) -> str:
    return f"{path[0]}[i]" + "".join(f"[{key!r}]" for key in path[1:])
