"""Shares the contract out among the stores, since all of it in each would take too long.

Each variant has one store for its home, and meets every case there. In the others it is only read.
"""

import functools
import itertools

from contract import registry
from shardwire_server.storage.remote.store import STORES

READING = "test_records_are_those_that_were_written", "opened"


def can_hold(store, variant):
    return STORES[store].lists or not _variants()[variant].needs_listing


@functools.cache
def at_home_in(store):
    """Deals the variants in turn, so that those of one format come to different stores."""
    stores = itertools.cycle(registry.names("stores"))
    homes = {each: next(s for s in stores if can_hold(s, each)) for each in _variants()}
    return [variant for variant, home in homes.items() if home == store]


def is_run(store, variant, case, way):
    return variant in at_home_in(store) or ((case, way) == READING and can_hold(store, variant))


_variants = functools.cache(registry.variants)
