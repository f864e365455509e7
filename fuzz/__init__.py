"""Feeds damaged input to shardwire's own parsers. See "Fuzzing" in docs/contributing.md."""
