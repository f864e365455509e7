"""Reads a source in PyTorch."""

from shardwire_core.extras import require

require("torch")

from shardwire.torch.iterable import IterableDataset  # noqa: E402
from shardwire.torch.loader import DataLoader  # noqa: E402

__all__ = ["DataLoader", "IterableDataset"]
