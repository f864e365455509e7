"""Chooses a unit for Parquet's INT96 timestamps, as Spark, Hive and Impala write them.

They hold nanoseconds of any year. Arrow's 64 bits hold either microseconds of any year, or
nanoseconds from 1677 to 2262, and pyarrow cuts or wraps the rest. Reading in both units shows it.
"""

import numpy as np
import pyarrow as pa

from shardwire_core.tables.arrays import leaves_of


def exact_units(micro: pa.Array, nano: pa.Array) -> set[str]:
    """Returns the units that hold every timestamp of a column, which was read in both."""
    units = {"us", "ns"}
    for coarse, fine in zip(leaves_of(micro), leaves_of(nano), strict=True):
        if coarse.type != fine.type:
            us, ns = (each.view(pa.int64()).fill_null(0).to_numpy() for each in (coarse, fine))
            if not np.array_equal(us * 1000, ns):  # both sides wrap alike
                units.discard("us")
            if not np.array_equal(ns // 1000, us):
                units.discard("ns")
    return units
