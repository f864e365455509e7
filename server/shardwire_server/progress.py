"""How long work reports its progress, without knowing who shows it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], None]
# Called with a label and a total.
Progress: TypeAlias = Callable[[str, int], contextlib.AbstractContextManager[Advance]]


@contextlib.contextmanager
def silent(label: str, total: int) -> Iterator[Advance]:
    yield lambda amount: None
