"""Measures shardwire against its peers and its targets. Run with `python -m benchmarks`."""

import sys
from pathlib import Path

# The tests' servers and bad links are used here too, and import each other by their bare names.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
