"""Measures shardwire against its peers and its targets. Run with `python -m benchmarks`."""
