"""Writes a run's position as a small JSON dict, and checks one that comes back.

A position counts records of the global order, never batches or ranks. That is why it can be
resumed with any batch size, world size or tail.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from reprlib import repr as brief
from typing import Any, Final, Literal, TypeAlias

from shardwire.order.blocks import BlockOrder
from shardwire.order.feistel import Feistel
from shardwire.order.grown import Addition, Grown, grown_into, restored_part
from shardwire.order.order import Layout, Order
from shardwire.order.table import ORDERS, new_order
from shardwire_core.arguments import as_integer
from shardwire_core.errors import ConfigError
from shardwire_protos.content import same_content

VERSION: Final = 1

CheckData: TypeAlias = bool | Literal["grown"]


@dataclass(frozen=True)
class Position:
    """A place between two steps. The end of an epoch is offset 0 of the next."""

    order: Order
    epoch: int = 0
    offset: int = 0
    records_seen: int = 0  # falls behind epoch * length + offset by what tail="drop" left out


def write_state(position: Position) -> dict[str, Any]:
    layout = position.order.layout
    return {
        "version": VERSION,
        **position.order.saved(),
        "length": layout.length,
        "fingerprint": layout.fingerprint,
        **({"content": layout.content} if layout.content else {}),
        "epoch": position.epoch,
        "offset": position.offset,
        "records_seen": position.records_seen,
    }


def read_state(state: object, asked: Order, check_data: CheckData) -> Position:
    """Reads a state that must have the data, seed and `shuffle` of the order that was asked for.

    The position has the order that the state names. Unknown keys are ignored.
    """
    state = _of_known_version(state)
    asked, parts = asked.for_other_epochs, _parts(state)
    order, layout = _named_order(state, asked), asked.layout
    if check_data == "grown" and not _is_of(state, layout):
        old = read_state(state, replace(asked, layout=_earlier(state, layout)), check_data=True)
        return replace(old, order=grown_into(asked, old.order, old.offset))
    _check_data(state, layout, bool(check_data))
    epoch, offset, seen = (_count(state, key) for key in ("epoch", "offset", "records_seen"))
    if offset >= max(layout.length, 1):
        raise _damaged("offset", offset)
    if not offset <= seen <= epoch * layout.length + offset:
        raise ConfigError(
            f"The state is damaged: 'records_seen' cannot be {seen:,} at offset {offset:,} "
            f"of epoch {epoch:,}."
        )
    if not order.fits(layout):
        raise ConfigError(
            f"The state follows the order {order.name!r}, which does not fit this source; make the "
            "plan from the source that it was saved for, such as from the mix itself."
        )
    whole = order.restored(layout, state)
    return Position(_grown(whole, parts) if parts else whole, epoch, offset, seen)


def _parts(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns what a state keeps of each addition, if its source grew within its epoch."""
    if not (isinstance(name := state.get("order"), str) and name == Grown.name):
        return []
    parts, kinds = _field(state, "parts"), (Feistel.name, BlockOrder.name)
    if not (isinstance(parts, list | tuple) and parts):
        raise _damaged("parts", parts)
    if not all(isinstance(part, Mapping) and str(part.get("order")) in kinds for part in parts):
        raise _damaged("parts", parts)
    return list(parts)


def _grown(whole: Order, parts: list[Mapping[str, Any]]) -> Grown:
    additions, start, layout = [], 0, whole.layout
    for part in parts:
        stop, offset = start + _count(part, "length"), _count(part, "offset")
        alike = (part["order"], as_integer(part.get("seed"))) == (whole.name, whole.seed)
        if not (alike and offset <= start < stop <= layout.length):
            raise _damaged("parts", parts)
        additions.append(Addition(restored_part(type(whole), layout, start, stop, part), offset))
        start = stop
    if start != layout.length:
        raise _damaged("parts", parts)
    return Grown(layout, whole.seed, whole, tuple(additions))


def _is_of(state: Mapping[str, Any], layout: Layout) -> bool:
    fingerprints = {_text("fingerprint", _field(state, "fingerprint")), layout.fingerprint}
    return _count(state, "length") == layout.length and len(fingerprints - {None, ""}) < 2


def _earlier(state: Mapping[str, Any], layout: Layout) -> Layout:
    """Finds what the source was when the state was saved."""
    length = _count(state, "length")
    if layout.mixed:
        raise ConfigError(
            "The state is of another mix, and a mix cannot grow: each source's order depends on "
            "its length. Keep the old sources, and add the new shards as a source of their own to "
            "a mix with start=mixed.progress(state['records_seen'])."
        )
    for earlier in layout.history(length) if length <= layout.length else ():
        if _is_of(state, earlier):
            return earlier
    raise ConfigError(
        f"The state was saved for {length:,} records with fingerprint {state['fingerprint']}, and "
        f"this source of {layout.length:,} is not those followed by new shards. Old shards must be "
        "unchanged, come first and not be interleaved. Packing, bucketing and a split without a "
        "key move records when the data grows, so they cannot go on."
    )


def read_as_saved(state: object, source: object, check_data: CheckData) -> Position:
    """Reads a state with its own seed and `shuffle`, and on the records that its run had then."""
    state = _of_known_version(state)
    asked = new_order(source, _seed_in(state), _order_in(state).saved_setting(state))
    if check_data == "grown" and not _is_of(state, asked.layout):
        asked = replace(asked, layout=_earlier(state, asked.layout))
    return read_state(state, asked, bool(check_data))


def _of_known_version(state: object) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise ConfigError(f"A state must be the dict that plan.state(k) gave, not {brief(state)}.")
    version = _count(state, "version")
    if version > VERSION:
        raise ConfigError(
            f"The state has version {version}, but this shardwire reads only version {VERSION}; "
            "upgrade shardwire."
        )
    if version < 1:
        raise _damaged("version", version)
    return state


def _order_in(state: Mapping[str, Any]) -> type[Order]:
    parts = _parts(state)
    name = _field(parts[0] if parts else state, "order")
    if not isinstance(name, str):
        raise _damaged("order", name)
    if name not in ORDERS:
        raise ConfigError(
            f"The state follows the order {brief(name)}, but this shardwire knows only "
            f"{', '.join(map(repr, ORDERS))}; upgrade shardwire."
        )
    return ORDERS[name]


def _seed_in(state: Mapping[str, Any]) -> int:
    seed = as_integer(_field(state, "seed"))
    if seed is None:
        raise _damaged("seed", state["seed"])
    return seed


def _named_order(state: Mapping[str, Any], asked: Order) -> type[Order]:
    order = _order_in(state)
    if (setting := order.saved_setting(state)) != asked.setting:
        raise ConfigError(
            f"The state was saved with shuffle={setting!r}, but this plan has "
            f"shuffle={asked.setting!r}; resume with the saved setting."
        )
    seed = _seed_in(state)
    if seed != asked.seed:
        raise ConfigError(
            f"The state was saved with seed={seed}, but this plan has seed={asked.seed}; "
            "resume with the saved seed."
        )
    return order


def _check_data(state: Mapping[str, Any], layout: Layout, check_data: bool) -> None:
    length = _count(state, "length")
    if length != layout.length:
        raise ConfigError(
            f"The state was saved for a dataset of {length:,} records, but this one has "
            f"{layout.length:,}; resume on the same data, or start without a state."
            + (" If it has gained shards, pass check_data='grown'." * (length < layout.length))
        )
    fingerprint = _text("fingerprint", _field(state, "fingerprint"))
    if check_data and fingerprint and layout.fingerprint and fingerprint != layout.fingerprint:
        raise ConfigError(
            f"The state was saved for the dataset with fingerprint {fingerprint}, but this one "
            f"has {layout.fingerprint}; pass check_data=False to go on with other data."
        )
    content = _text("content", state.get("content"))
    if check_data and not same_content(content, layout.content):
        raise ConfigError(
            f"The state was saved for data with the content hash {content}, but these files, of "
            f"the same sizes, have {layout.content}; pass check_data=False to go on with other "
            "data."
        )


def _field(state: Mapping[str, Any], key: str) -> object:
    if key not in state:
        raise ConfigError(f"The state has no {key!r}; pass the whole dict that plan.state(k) gave.")
    return state[key]


def _count(state: Mapping[str, Any], key: str) -> int:
    number = as_integer(_field(state, key))
    if number is None or number < 0:
        raise _damaged(key, state[key])
    return number


def _text(key: str, value: object) -> str | None:
    if not isinstance(value, str | None):
        raise _damaged(key, value)
    return value


def _damaged(key: str, value: object) -> ConfigError:
    return ConfigError(f"The state is damaged: {key!r} cannot be {brief(value)}.")
