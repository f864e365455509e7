"""Writes a run's position as a small JSON dict, and checks one that comes back.

A position counts records of the global order, never batches or ranks. That is why it can be
resumed with any batch size, world size or tail.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any, Final

from shardwire.order.feistel import ORDER
from shardwire_core.arguments import as_integer
from shardwire_core.errors import ConfigError
from shardwire_protos.content import same_content

VERSION: Final = 1
SEQUENTIAL: Final = "sequential"
SHUFFLED: Final = ORDER
# A mix in its own order. The index of a record is the number of records seen before it.
MIXTURE: Final = "mixture-1"
_ORDERS: Final = (SEQUENTIAL, SHUFFLED, MIXTURE)


@dataclass(frozen=True)
class Run:
    """What must stay the same for a position to keep its meaning."""

    length: int
    fingerprint: str | None
    content: str | None
    seed: int
    shuffle: bool
    is_mix: bool

    @property
    def order(self) -> str:
        """The order of a new run. A resumed one goes on in the order that its state names."""
        if not self.shuffle:
            return SEQUENTIAL
        return MIXTURE if self.is_mix else SHUFFLED


@dataclass(frozen=True)
class Position:
    """A place between two steps. The end of an epoch is offset 0 of the next."""

    order: str
    epoch: int = 0
    offset: int = 0
    records_seen: int = 0  # falls behind epoch * length + offset by what tail="drop" left out


def write_state(run: Run, position: Position) -> dict[str, Any]:
    return {
        "version": VERSION,
        "order": position.order,
        "seed": run.seed,
        "length": run.length,
        "fingerprint": run.fingerprint,
        **({"content": run.content} if run.content else {}),
        "epoch": position.epoch,
        "offset": position.offset,
        "records_seen": position.records_seen,
    }


def read_state(state: object, run: Run, check_data: bool) -> Position:
    """The position in `state`, which must belong to `run`. Unknown keys are ignored."""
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
    _check_order(state, run)
    _check_data(state, run, check_data)
    epoch, offset, seen = (_count(state, key) for key in ("epoch", "offset", "records_seen"))
    if offset >= max(run.length, 1):
        raise _damaged("offset", offset)
    if not offset <= seen <= epoch * run.length + offset:
        raise ConfigError(
            f"The state is damaged: 'records_seen' cannot be {seen:,} at offset {offset:,} "
            f"of epoch {epoch:,}."
        )
    if state["order"] == MIXTURE and not run.is_mix:
        raise ConfigError("The state was saved for a mix; make the plan from the mix itself.")
    return Position(state["order"], epoch, offset, seen)


def _check_order(state: Mapping[str, Any], run: Run) -> None:
    order = _field(state, "order")
    if not isinstance(order, str):
        raise _damaged("order", order)
    if order not in _ORDERS:
        raise ConfigError(
            f"The state follows the order {brief(order)}, but this shardwire knows only "
            f"{', '.join(map(repr, _ORDERS))}; upgrade shardwire."
        )
    if (order != SEQUENTIAL) != run.shuffle:
        raise ConfigError(
            f"The state was saved with shuffle={not run.shuffle}, but this plan has "
            f"shuffle={run.shuffle}; resume with the saved setting."
        )
    seed = as_integer(_field(state, "seed"))
    if seed is None:
        raise _damaged("seed", state["seed"])
    if seed != run.seed:
        raise ConfigError(
            f"The state was saved with seed={seed}, but this plan has seed={run.seed}; "
            "resume with the saved seed."
        )


def _check_data(state: Mapping[str, Any], run: Run, check_data: bool) -> None:
    length = _count(state, "length")
    if length != run.length:
        raise ConfigError(
            f"The state was saved for a dataset of {length:,} records, but this one has "
            f"{run.length:,}; resume on the same data, or start without a state."
        )
    fingerprint = _field(state, "fingerprint")
    if not isinstance(fingerprint, str | None):
        raise _damaged("fingerprint", fingerprint)
    if check_data and fingerprint and run.fingerprint and fingerprint != run.fingerprint:
        raise ConfigError(
            f"The state was saved for the dataset with fingerprint {fingerprint}, but this one "
            f"has {run.fingerprint}; pass check_data=False to go on with other data."
        )
    content = state.get("content")
    if not isinstance(content, str | None):
        raise _damaged("content", content)
    if check_data and not same_content(content, run.content):
        raise ConfigError(
            f"The state was saved for data with the content hash {content}, but these files, of "
            f"the same sizes, have {run.content}; pass check_data=False to go on with other data."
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


def _damaged(key: str, value: object) -> ConfigError:
    return ConfigError(f"The state is damaged: {key!r} cannot be {brief(value)}.")
