"""Tells the orders how a view's records are arranged."""

from shardwire.order.blocks import Blocks
from shardwire.order.order import History, Layout
from shardwire.views.growth import earlier
from shardwire.views.mixed import Mixed
from shardwire.views.view import View, innermost_first
from shardwire_core.errors import ConfigError
from shardwire_protos.content import joined_content


def content_of(view: View) -> str | None:
    return joined_content(each.description.content_hash for each in view.datasets)


def layout_of(view: View, blocks: Blocks | None) -> Layout:
    """`blocks` is the plan's setting. A mix in block order has no need of it."""
    mixes = (
        [each for each in innermost_first(view) if isinstance(each, Mixed)] if view.mixed else []
    )
    if sum(map(len, view.mixed)) < view.length or not all(mix.blocks for mix in mixes):
        mixes = []
    for mix in mixes:
        if blocks not in (None, Blocks(), mix.blocks):
            raise ConfigError(
                f"The mix was made with shuffle={mix.blocks}, and a plan cannot change that to "
                f"{blocks}; pass it to shardwire.mix."
            )
    described = [dataset.description for dataset in view.datasets]
    return Layout(
        view.length,
        view.fingerprint,
        content_of(view),
        view.mixed,
        endless=view.reach > view.length,
        division=view.division if blocks and not mixes else None,
        strands=tuple(each for mix in mixes for each in mix.strands),
        over_cache=tuple((each.name, each.cache_bytes) for each in described if each.over_cache),
        history=History(lambda n: (layout_of(each, blocks) for each in earlier(view, n, n))),
    )
