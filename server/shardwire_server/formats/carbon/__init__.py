"""Decodes CarbonData V3 files to Arrow, with no JVM.

A file is a header, blocklets and a footer. A blocklet has a chunk for each column, and a chunk has
pages, which all columns break at the same rows. Nothing in it is checksummed, so every size is
checked against the bytes that are really there before anything is allocated.
"""
