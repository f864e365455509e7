"""Describes a source from a sample of its records, for `shardwire inspect` and for notebooks.

`sample` reads, `report` counts and `display` lays out. What they know of a kind is its `Traits`.
"""
