"""Reads a source in PyTorch.

loader = shardwire.torch.DataLoader(source, batch_size=256, seed=0, num_workers=4)
for batch in loader:
    ...
saved = loader.state_dict()  # restores on any number of ranks and workers
"""

from shardwire_core.extras import require

require("torch")

from shardwire.torch.iterable import IterableDataset  # noqa: E402
from shardwire.torch.loader import DataLoader  # noqa: E402

__all__ = ["DataLoader", "IterableDataset"]
