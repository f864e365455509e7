"""Warns, once for each source, of an order that will be slow or will mix badly."""

import math
import warnings

from shardwire.order.blocks import Blocks
from shardwire.order.order import Order
from shardwire.order.sequential import Sequential
from shardwire.order.strands import Strands


def advise(order: Order, step_size: int, given: set[str]) -> None:
    """`step_size` is the global batch. `given` holds the topics of earlier warnings."""
    layout = order.layout
    if isinstance(order, Sequential) and not layout.mixed:
        return
    shares = order.all_strands
    needs = [(each, min(math.ceil(step_size * share), each.length)) for each, share in shares]
    if short := [(each, count) for each, count in needs if each.count < count]:
        strands, count = max(short, key=lambda need: need[0].window_for(need[1]))
        _say(f"{strands.count} strands", _few_strands(strands, count), given)
    if not layout.over_cache:
        return
    name, cache = layout.over_cache[0]
    if not shares:
        where = "shardwire.mix" if layout.mixed else "the plan or the loader"
        text = (
            f"The dataset {name!r} is larger than the cache, so a global shuffle costs a request "
            "to the store, or the decoding of a block, for nearly every record. Pass "
            f"shuffle='blocks' to {where}, or raise cache_size."
        )
        _say("global shuffle", text, given)
    elif (size := max(each.open_size for each, _ in shares)) > cache:
        text = (
            f"The blocks that are open at once take {size:,} bytes, but the cache of {name!r} "
            f"holds {cache:,}, so they will be loaded again and again. Raise cache_size to twice "
            "the window, or pass a smaller one with shuffle=shardwire.Blocks(window=...)."
        )
        _say("window", text, given)


def _few_strands(strands: Strands, needed: int) -> str:
    window = strands.window_for(needed)
    unit = 1 << (30 if window > 10 << 30 else 20)
    return (
        f"The window holds {strands.count:,} blocks, so the {needed:,} records that a global batch "
        "takes from a source include several of each, and are poorly mixed if neighbours are "
        f"alike. shuffle=shardwire.{Blocks(window + -window % unit)} would do, with a cache of "
        "twice that."
    )


def _say(topic: str, text: str, given: set[str]) -> None:
    if topic not in given:
        given.add(topic)
        warnings.warn(text, stacklevel=4)  # the caller of Plan
