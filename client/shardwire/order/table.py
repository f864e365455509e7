"""The table of orders."""

from shardwire.order.feistel import Feistel
from shardwire.order.layout import Layout
from shardwire.order.mixture import Mixture
from shardwire.order.order import Order
from shardwire.order.sections import Sections
from shardwire.order.sequential import Sequential

# A new run takes the first that suits it. A resumed one takes the one that its state names.
ORDERS: dict[str, type[Order]] = {
    order.name: order
    for order in (
        Sequential,
        Mixture,
        Sections,
        Feistel,
    )
}


def new_order(layout: Layout, seed: int, shuffle: bool) -> Order:
    """Chooses the order of a run that starts without a state."""
    order = next(each for each in ORDERS.values() if each.shuffle == shuffle and each.fits(layout))
    return order(layout, seed)
